//! TCP and DNS on the target's loopback. Each connection is one stream, which the host opens.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use errand_contract::network::{Arrival, Arrivals, Network};
use errand_contract::{Error, ErrorKind, Result, Socket};
use errand_native::network::ThisNetwork;
use errand_native::sockets::{self, relay};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use crate::wire::frame::{Kind, Lane};
use crate::wire::{Download, Request, Stream, Upload, encode};

/// How long a peer gets to read the bytes that were sent before a reset.
const BEFORE_A_RESET: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Sockets {
    network: ThisNetwork,
    /// The listeners, by the ids of their streams. A listener accepts a connection only when the
    /// host opens a stream for it, so the host bounds the number of connections.
    listeners: Mutex<HashMap<u32, Weak<tokio::sync::Mutex<Arrivals>>>>,
}

fn closed() -> Error {
    Error::new(ErrorKind::Other, "the socket is closed")
}

impl Sockets {
    pub async fn serve(
        &self,
        request: Request,
        stream: &Arc<Stream>,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let begun = cancel.run_until_cancelled(self.begin(request, stream)).await;
        let Some(Arrival { socket, destination, gone }) = begun.ok_or_else(closed)?? else {
            return Ok(());
        };
        stream.send(Kind::Started, Lane::Main, &[0; 4]);
        stream.send(Kind::Data, Lane::Mail, &encode(&destination)?);
        stream.send(Kind::End, Lane::Mail, &[]);
        let watching = async {
            gone.await;
            stream.send(Kind::End, Lane::Errors, &[]);
            std::future::pending().await
        };
        tokio::select! {
            carried = carry(socket, stream, cancel) => carried,
            never = watching => never,
        }
    }

    /// Carries out a request. If it yields a connection, returns that for the caller to relay.
    async fn begin(&self, request: Request, stream: &Arc<Stream>) -> Result<Option<Arrival>> {
        let network = &self.network;
        let value = match request {
            Request::Dial(port) => {
                let (socket, gone) = (sockets::dial(port).await?, Box::pin(std::future::pending()));
                return Ok(Some(Arrival { socket, destination: None, gone }));
            }
            Request::Accept(id) => {
                let listener = self.listeners.lock().get(&id).and_then(Weak::upgrade);
                let arrival = listener.ok_or_else(closed)?.lock().await.next().await;
                return arrival.ok_or_else(closed).map(Some);
            }
            Request::Listen(port) => return self.hold(network.listen(port).await?, stream).await,
            Request::Arrivals => return self.hold((0, network.arrivals().await?), stream).await,
            Request::ServeDns => encode(&network.serve_dns().await?),
            Request::NextLookup => encode(&network.next_lookup().await?),
            Request::Publish(name, ports) => encode(&network.publish(&name, &ports).await?),
            Request::Mark(mark) => encode(&network.mark(&mark).await?),
            _ => Err(Error::new(ErrorKind::Invalid, "that is no request for a socket")),
        }?;
        // If this fails, the host no longer wants the answer.
        let _ = Upload::new(stream.clone(), Lane::Main).write_all(&value).await;
        Ok(None)
    }

    /// Holds a port open until the host cancels the stream.
    async fn hold<T>(&self, (port, arrivals): (u16, Arrivals), stream: &Stream) -> T {
        stream.send(Kind::Started, Lane::Main, &u32::from(port).to_be_bytes());
        let listener = Arc::new(tokio::sync::Mutex::new(arrivals));
        {
            let mut all = self.listeners.lock();
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(stream.id(), Arc::downgrade(&listener));
        }
        std::future::pending().await
    }
}

/// A reset by the peer fails the stream, and a cancel by the host resets the peer.
async fn carry(socket: Socket, stream: &Arc<Stream>, cancel: &CancellationToken) -> Result<()> {
    let (from_peer, to_peer) = tokio::io::split(socket);
    let receiving = relay(from_peer, Upload::new(stream.clone(), Lane::Main));
    let sending = async {
        let mut download = Download::of_connection(stream.clone());
        let sent = relay(&mut download, to_peer).await;
        // The host waits for this `Unwanted` frame to know that everything has been written.
        download.refuse();
        sent
    };
    let mut sending = pin!(futures::future::maybe_done(sending));
    let both = async { tokio::try_join!(receiving, sending.as_mut().map(Ok)) };
    if let Some(carried) = cancel.run_until_cancelled(both).await {
        return carried.map(drop).map_err(|why| Error::io("the connection", &why));
    }
    stream.finish(Err(closed()));
    let _ = tokio::time::timeout(BEFORE_A_RESET, sending).await;
    Err(closed())
}
