//! TCP and DNS on the target's loopback.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use errand_guest::wire::frame::Lane;
use errand_guest::wire::{CancelOnDrop, Download, Request, Upload};
use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::call::{SMALL, value};
use super::link::Link;
use crate::Result;
use crate::network::{Arrival, Arrivals, Lookup, Network};

/// How many streams wait for a connection, so that accepting one costs no round trip.
const READY: usize = 8;
/// The most bytes of an answer that holds a name, and of one that holds a list.
const NAME: usize = 1 << 10;
const LIST: usize = 256 << 10;
const SUBJECT: &str = "the sandbox's network";

#[async_trait]
impl Network for Link {
    async fn listen(&self, wanted_port: u16) -> Result<(u16, Arrivals)> {
        listener(self, Request::Listen(wanted_port)).await
    }

    async fn arrivals(&self) -> Result<Arrivals> {
        Ok(listener(self, Request::Arrivals).await?.1)
    }

    async fn serve_dns(&self) -> Result<()> {
        self.call(Request::ServeDns, SMALL, SUBJECT).await
    }

    async fn next_lookup(&self) -> Result<Lookup> {
        self.call(Request::NextLookup, NAME, SUBJECT).await
    }

    async fn publish(&self, name: &str, ports: &[u16]) -> Result<Vec<u16>> {
        self.call(Request::Publish(name.into(), ports.into()), LIST, SUBJECT).await
    }

    async fn mark(&self, mark: &str) -> Result<Vec<String>> {
        self.call(Request::Mark(mark.into()), LIST, SUBJECT).await
    }
}

async fn listener(link: &Link, request: Request) -> Result<(u16, Arrivals)> {
    let listening = CancelOnDrop(link.open(&request)?);
    let (port, link) = (listening.0.started().await? as u16, link.clone());
    let accept = move || {
        let (link, listening) = (link.clone(), &listening);
        let id = listening.0.id();
        async move { connection(&link, Request::Accept(id)).await.ok() }
    };
    let accepted = futures::stream::repeat_with(accept).buffer_unordered(READY);
    Ok((port, accepted.scan((), |(), arrival| std::future::ready(arrival)).boxed()))
}

pub(super) async fn connection(link: &Link, request: Request) -> Result<Arrival> {
    let stream = link.open(&request)?;
    let cancel = Arc::new(CancelOnDrop(stream.clone()));
    stream.started().await?;
    let destination = value(Download::new(stream.clone(), Lane::Mail), NAME, SUBJECT).await?;
    let mut presence = Download::new(stream.clone(), Lane::Errors);
    let gone = Box::pin(async move { drop(presence.read_u8().await) });
    let sending = WriteHalf(Upload::new(stream, Lane::Main));
    let socket = Box::new(tokio::io::join(Download::of_call(cancel), sending));
    Ok(Arrival { socket, destination, gone })
}

/// The write half of a connection. Its shutdown waits until the guest has written everything, since
/// dropping the connection discards what the guest still holds.
struct WriteHalf(Upload);

impl AsyncWrite for WriteHalf {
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
