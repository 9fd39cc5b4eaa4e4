//! Finds the other sessions on the same loopback, by the names of their Unix sockets.
//!
//! The names are in Linux's abstract namespace, which is part of the network namespace. So exactly
//! the processes that share the loopback see a name, and it disappears when its process exits.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net;
use std::time::Duration;
use std::{fs, io};

use tokio::net::UnixDatagram;

use super::names::BLOCKS;
use crate::lineage::{lineage, processes};
use crate::sockets::udp_socket_at;

/// Prefixes of socket names. Both are followed by a pid, and `MARK` then by a slash and the mark.
const MARK: &str = "errand-mark/";
const QUERY_SOCKET: &str = "errand-dns/";
/// The prefix of the socket name that claims a block of addresses. The block's number follows it.
const BLOCK: &str = "errand-block/";
/// The most bytes of a DNS query.
pub(super) const MAX_QUERY: usize = 1232;
const MAX_MARKS: usize = 256;

#[cfg(target_os = "linux")]
fn address(name: String) -> io::Result<net::SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    net::SocketAddr::from_abstract_name(name)
}

#[cfg(not(target_os = "linux"))]
fn address(_: String) -> io::Result<net::SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}

fn claim(name: String) -> io::Result<UnixDatagram> {
    let socket = net::UnixDatagram::bind_addr(&address(name)?)?;
    socket.set_nonblocking(true)?;
    UnixDatagram::from_std(socket)
}

/// Lists other processes' sockets whose names start with `prefix`. Returns the pid in each name,
/// and the text after it.
fn others(prefix: &str) -> Vec<(i32, String)> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let entry = |line: &str| {
        let rest = line.split_once(" @")?.1.strip_prefix(prefix)?;
        let (pid, rest) = rest.split_once('/').unwrap_or((rest, ""));
        Some((pid.parse().ok().filter(|pid| *pid != std::process::id() as i32)?, rest.into()))
    };
    String::from_utf8_lossy(&table).lines().filter_map(entry).collect()
}

pub(super) fn show_mark(mark: &str) -> io::Result<UnixDatagram> {
    claim(format!("{MARK}{}/{mark}", std::process::id()))
}

pub(super) fn marks() -> Vec<String> {
    others(MARK).into_iter().map(|(_, mark)| mark).take(MAX_MARKS).collect()
}

/// The socket on which other sessions forward the DNS queries of this session's programs. A program
/// thus gets an address from its own session, so its connections and their notices do not depend on
/// another session.
pub(super) struct QuerySocket {
    pub block: u8,
    socket: UnixDatagram,
    _block: UnixDatagram,
}

impl QuerySocket {
    pub fn open() -> io::Result<Self> {
        let free =
            (0..BLOCKS).find_map(|block| Some((block, claim(format!("{BLOCK}{block}")).ok()?)));
        let too_many = || io::Error::other(format!("it has {BLOCKS} sessions already"));
        let (block, claimed) = free.ok_or_else(too_many)?;
        let socket = claim(format!("{QUERY_SOCKET}{}", std::process::id()))?;
        Ok(Self { block, socket, _block: claimed })
    }

    /// Forwards a query to the session whose program sent it. Returns false if this session should
    /// answer it instead.
    pub async fn pass_to_its_session(&self, (client, message): &(SocketAddr, Vec<u8>)) -> bool {
        let (SocketAddr::V4(client), sessions) = (*client, others(QUERY_SOCKET)) else {
            return false;
        };
        if sessions.is_empty() {
            return false;
        }
        let letter = [&client.ip().octets()[..], &client.port().to_be_bytes(), message].concat();
        let send_to_session = move || {
            let is_session = |pid: &i32| sessions.iter().any(|it| it.0 == *pid);
            let session = lineage(udp_port_owner(client.port())?).find(is_session)?;
            let socket = net::UnixDatagram::unbound().ok()?;
            // A session that has been stopped must not hold up this one.
            socket.set_write_timeout(Some(Duration::from_millis(250))).ok()?;
            socket.send_to_addr(&letter, &address(format!("{QUERY_SOCKET}{session}")).ok()?).ok()
        };
        matches!(tokio::task::spawn_blocking(send_to_session).await, Ok(Some(_)))
    }

    pub async fn receive(&self) -> (SocketAddr, Vec<u8>) {
        let mut buffer = [0; 6 + MAX_QUERY];
        loop {
            if let Ok(length) = self.socket.recv(&mut buffer).await
                && let [a, b, c, d, high, low, ref message @ ..] = buffer[..length]
            {
                let client = (Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low]));
                return (client.into(), message.into());
            }
        }
    }
}

/// The process that holds the UDP socket with this port.
fn udp_port_owner(port: u16) -> Option<i32> {
    let socket = format!("socket:[{}]", udp_socket_at(port)?);
    let holds = |pid: &i32| {
        let mut descriptors =
            fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|to| *to == *socket))
    };
    // Search from the highest pid, since the asker is most likely a new process.
    Vec::from_iter(processes()).into_iter().rev().find(holds)
}
