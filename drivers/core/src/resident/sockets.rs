//! TCP on the target's loopback.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use errand_guest::wire::frame::Lane;
use errand_guest::wire::{CancelOnDrop, Download, Request, Upload};
use futures::StreamExt;
use tokio::io::AsyncWrite;

use super::link::Link;
use crate::{Listener, Result, Socket};

/// How many streams wait for a connection, so that accepting one costs no round trip.
const READY: usize = 8;

pub(super) async fn dial(link: &Link, port: u16) -> Result<Socket> {
    connection(link, Request::Dial(port)).await
}

pub(super) async fn listen(link: &Link, wanted_port: u16) -> Result<Listener> {
    let listening = CancelOnDrop(link.open(&Request::Listen(wanted_port))?);
    let (port, link) = (listening.0.started().await? as u16, link.clone());
    let accept = move || {
        let (link, listening) = (link.clone(), &listening);
        let id = listening.0.id();
        async move { connection(&link, Request::Accept(id)).await.ok() }
    };
    let accepted = futures::stream::repeat_with(accept).buffer_unordered(READY);
    let connections = accepted.scan((), |(), socket| std::future::ready(socket)).boxed();
    Ok(Listener { port, connections })
}

async fn connection(link: &Link, request: Request) -> Result<Socket> {
    let stream = link.open(&request)?;
    let cancel = Arc::new(CancelOnDrop(stream.clone()));
    stream.started().await?;
    let sending = Sending(Upload::new(stream, Lane::Main));
    Ok(Box::new(tokio::io::join(Download::of_call(cancel), sending)))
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
