//! TCP on the target's loopback. Each connection is one stream, which the host opens.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use errand_contract::{Error, ErrorKind, Listener, Result, Socket};
use errand_native::sockets;
use futures::StreamExt;
use parking_lot::Mutex;

use crate::wire::frame::{Kind, Lane};
use crate::wire::{Download, Request, Stream, Upload, pump};

/// The open ports, by the ids of their streams. One accepts a connection only for a stream that the
/// host has opened, so the host bounds their number.
#[derive(Default)]
pub(super) struct Listeners(Mutex<HashMap<u32, Weak<tokio::sync::Mutex<Listener>>>>);

impl Listeners {
    pub async fn serve(&self, request: Request, stream: &Arc<Stream>) -> Result<()> {
        let closed = || Error::new(ErrorKind::Other, "the listener is closed");
        let socket = match request {
            Request::Listen(port) => return self.listen(port, stream).await,
            Request::Dial(port) => sockets::dial(port).await?,
            Request::Accept(id) => {
                let listener = self.0.lock().get(&id).and_then(Weak::upgrade).ok_or_else(closed)?;
                listener.lock().await.connections.next().await.ok_or_else(closed)?
            }
            _ => return Err(Error::new(ErrorKind::Invalid, "that is no request for a socket")),
        };
        carry(socket, stream).await;
        Ok(())
    }

    /// Holds the port open until the host cancels the stream.
    async fn listen(&self, wanted_port: u16, stream: &Stream) -> Result<()> {
        let listener = sockets::listen(wanted_port).await?;
        stream.send(Kind::Started, Lane::Main, &u32::from(listener.port).to_be_bytes());
        let listener = Arc::new(tokio::sync::Mutex::new(listener));
        {
            let mut all = self.0.lock();
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(stream.id(), Arc::downgrade(&listener));
        }
        std::future::pending().await
    }
}

async fn carry(socket: Socket, stream: &Arc<Stream>) {
    stream.send(Kind::Started, Lane::Main, &[0; 4]);
    let (from_peer, to_peer) = tokio::io::split(socket);
    let receiving = async {
        let mut upload = Upload::new(stream.clone(), Lane::Main);
        // A connection that is reset ends as one that is closed does.
        let _ = pump(from_peer, &mut upload).await;
        upload.end();
    };
    let sending = async {
        let mut download = Download::new(stream.clone(), Lane::Main);
        let _ = pump(&mut download, to_peer).await;
        // The host waits for this, to know that all has been written.
        download.refuse();
    };
    tokio::join!(receiving, sending);
}
