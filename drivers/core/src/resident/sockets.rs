//! TCP on the target's loopback.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::StreamExt;
use tokio::io::AsyncWrite;

use super::frame::PROCESS_WINDOW;
use super::link::Link;
use super::stream::{CancelOnDrop, Download, Upload};
use crate::Result;
use crate::contract::sockets::{Listener, Socket};

/// How many streams wait for a connection, so that accepting one costs no round trip.
const READY: usize = 8;

pub(super) async fn dial(link: &Link, port: u16) -> Result<Socket> {
    connection(link, "dial", port.into()).await
}

pub(super) async fn listen(link: &Link, wanted_port: u16) -> Result<Listener> {
    let listening = CancelOnDrop(link.open("listen", &wanted_port, &[], 0)?);
    let (port, link) = (listening.0.started().await? as u16, link.clone());
    let accept = move || {
        let (link, listening) = (link.clone(), &listening);
        let id = listening.0.id;
        async move { connection(&link, "accept", id).await.ok() }
    };
    let accepted = futures::stream::repeat_with(accept).buffer_unordered(READY);
    let connections = accepted.scan((), |(), socket| std::future::ready(socket)).boxed();
    Ok(Listener { port, connections })
}

async fn connection(link: &Link, operation: &str, argument: u32) -> Result<Socket> {
    let stream = link.open(operation, &argument, &[], PROCESS_WINDOW)?;
    let cancel = Arc::new(CancelOnDrop(stream.clone()));
    stream.started().await?;
    let sending = Sending(Upload::of_call(stream.clone()));
    Ok(Box::new(tokio::io::join(Download::of_call(stream, cancel), sending)))
}

/// Its shutdown waits until the guest has written everything, since a drop discards what it holds.
struct Sending(Upload);

impl AsyncWrite for Sending {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_shutdown(context))?;
        self.0.poll_unwanted(context).map(Ok)
    }
}
