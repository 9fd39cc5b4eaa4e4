//! The published names: an address for each, and a listener for each of its ports.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use errand_contract::network::Arrival;
use futures::StreamExt;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::sockets;

/// The second byte of the first session's addresses. Lower ones are avoided, since programs pick
/// their own addresses from the start of 127.0.0.0/8.
const FIRST_BLOCK: u8 = 64;
/// How many sessions can serve names on one loopback.
pub(super) const BLOCKS: u8 = u8::MAX - FIRST_BLOCK;

/// The names that this session has published, with their addresses and listeners.
pub(super) struct Names {
    /// Which 65,536 addresses are this session's.
    pub block: u8,
    entries: HashMap<String, Entry>,
    arrived: mpsc::Sender<Arrival>,
}

struct Entry {
    address: Ipv4Addr,
    listeners: HashMap<u16, AbortOnDropHandle<()>>,
    /// False while a port could not be opened. The next lookup then tries again.
    is_complete: bool,
}

impl Names {
    pub fn new(arrived: mpsc::Sender<Arrival>) -> Self {
        Self { block: 0, entries: HashMap::new(), arrived }
    }

    pub fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        self.entries.get(name).filter(|entry| entry.is_complete).map(|entry| entry.address)
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        self.entries.iter().find(|(_, entry)| entry.address == address).map(|(name, _)| &**name)
    }

    /// Returns the name's address, if it now has one, and the ports that could not be opened.
    pub fn publish(&mut self, name: &str, ports: &[u16]) -> (Option<Ipv4Addr>, Vec<u16>) {
        let old = self.entries.remove(name).map(|entry| (entry.address, entry.listeners));
        if ports.is_empty() {
            return (None, Vec::new());
        }
        let entry = old.or_else(|| Some((self.free_address(name)?, HashMap::new())));
        let Some((address, mut listeners)) = entry else {
            return (None, ports.into());
        };
        listeners.retain(|port, _| ports.contains(port));
        let mut busy = Vec::new();
        let missing = Vec::from_iter(ports.iter().filter(|port| !listeners.contains_key(port)));
        for &port in missing {
            match self.listen(name, address, port) {
                Ok(task) => drop(listeners.insert(port, task)),
                Err(_) => busy.push(port),
            }
        }
        let entry = Entry { address, listeners, is_complete: busy.is_empty() };
        self.entries.insert(name.into(), entry);
        (Some(address), busy)
    }

    /// Picks an unused address from a hash of the name. A name thus tends to keep its address, so a
    /// program that outlives a session does not reach another host at an address that it has
    /// cached.
    fn free_address(&self, name: &str) -> Option<Ipv4Addr> {
        if name == "localhost" {
            return Some(Ipv4Addr::LOCALHOST);
        }
        let start = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as u16;
        let candidates = (0..=u16::MAX).map(|step| start.wrapping_add(step).to_be_bytes());
        candidates
            .filter(|[_, low]| !matches!(low, 0 | 255))
            .map(|[high, low]| Ipv4Addr::new(127, FIRST_BLOCK + self.block, high, low))
            .find(|address| self.name_of(*address).is_none())
    }

    fn listen(&self, name: &str, at: Ipv4Addr, port: u16) -> io::Result<AbortOnDropHandle<()>> {
        let mut listeners = vec![bind(at.into(), port)?];
        if at == Ipv4Addr::LOCALHOST {
            listeners.extend(bind(Ipv6Addr::LOCALHOST.into(), port));
        }
        let mut arrivals =
            futures::stream::select_all(listeners.into_iter().map(sockets::arrivals));
        let (arrived, destination) = (self.arrived.clone(), Some((name.to_owned(), port)));
        Ok(AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(arrival) = arrivals.next().await {
                let _ = arrived.send(Arrival { destination: destination.clone(), ..arrival }).await;
            }
        })))
    }
}

/// Listens with `SO_REUSEPORT`, since all sessions of a container use the same ports of
/// `localhost`.
fn bind(address: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(SocketAddr::new(address, port))?;
    socket.listen(4096)
}
