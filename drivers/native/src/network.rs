//! Gives host names addresses on this machine's loopback, and hands the connections to them to the
//! caller, which forwards them.
//!
//! `names` holds the addresses and their listeners, and `dns` tells programs those addresses.
//! Several sessions may share one container, and `neighbours` lets each serve its own programs.

mod dns;
mod names;
mod neighbours;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use errand_contract::network::{Arrival, Arrivals, Lookup, Network};
use errand_contract::{Error, ErrorKind, Result};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::net::UnixDatagram;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::dns::Server;
use self::names::Names;
use crate::sockets;

/// The loopback of the machine on which this code runs.
pub struct ThisNetwork {
    names: Arc<Mutex<Names>>,
    arrivals: Mutex<Option<mpsc::Receiver<Arrival>>>,
    lookups: (mpsc::Sender<Lookup>, tokio::sync::Mutex<mpsc::Receiver<Lookup>>),
    dns: OnceLock<(Arc<Server>, AbortOnDropHandle<()>)>,
    /// This session's mark, and the socket whose name shows it to other sessions.
    mark: Mutex<Option<(String, UnixDatagram)>>,
}

impl Default for ThisNetwork {
    fn default() -> Self {
        let (arrived, arrivals) = mpsc::channel(1);
        let (asked, lookups) = mpsc::channel(dns::MAX_WAITING);
        Self {
            names: Arc::new(Mutex::new(Names::new(arrived))),
            arrivals: Mutex::new(Some(arrivals)),
            lookups: (asked, lookups.into()),
            dns: OnceLock::new(),
            mark: Mutex::default(),
        }
    }
}

#[async_trait]
impl Network for ThisNetwork {
    async fn listen(&self, wanted_port: u16) -> Result<(u16, Arrivals)> {
        sockets::listen(wanted_port).await
    }

    async fn arrivals(&self) -> Result<Arrivals> {
        let taken = || Error::new(ErrorKind::Invalid, "the names' connections have a taker");
        let mut arrivals = self.arrivals.lock().take().ok_or_else(taken)?;
        Ok(futures::stream::poll_fn(move |context| arrivals.poll_recv(context)).boxed())
    }

    async fn serve_dns(&self) -> Result<()> {
        let is_shared = self.mark.lock().is_some();
        let server = Arc::new(Server::new(self.names.clone(), self.lookups.0.clone(), is_shared)?);
        let task = AbortOnDropHandle::new(tokio::spawn(server.clone().serve()));
        let twice = |_| Error::new(ErrorKind::Invalid, "DNS is served already");
        self.dns.set((server, task)).map_err(twice)
    }

    async fn next_lookup(&self) -> Result<Lookup> {
        let closed = || Error::new(ErrorKind::Other, "DNS is no longer served");
        self.lookups.1.lock().await.recv().await.ok_or_else(closed)
    }

    async fn publish(&self, name: &str, ports: &[u16]) -> Result<Vec<u16>> {
        let (address, busy) = self.names.lock().publish(name, ports);
        if let Some((server, _)) = self.dns.get() {
            server.settle(name, address).await;
        }
        Ok(busy)
    }

    async fn mark(&self, mark: &str) -> Result<Vec<String>> {
        let mut own = self.mark.lock();
        if own.as_ref().is_none_or(|(shown, _)| shown != mark) {
            let failed = |why| Error::io("cannot show this session to others in the sandbox", &why);
            *own = Some((mark.into(), neighbours::show_mark(mark).map_err(failed)?));
        }
        Ok(neighbours::marks())
    }
}
