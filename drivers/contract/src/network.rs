//! A target's loopback, as errand's egress uses it: a port for the proxy, and host names whose
//! connections errand forwards.

use async_trait::async_trait;
use futures_core::future::BoxFuture;
use futures_core::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::{Result, Socket};

/// The `/etc/resolv.conf` of a sandbox whose names errand serves.
pub const RESOLV_CONF: &str = "nameserver 127.0.0.1\nsearch .\n";
/// The `/etc/hosts` of such a sandbox. It has only `localhost`, since a name listed here would
/// never reach errand's DNS server.
pub const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";

/// A connection that a program on the target has made.
pub struct Arrival {
    /// The connection itself.
    pub socket: Socket,
    /// The published name and the port that the program connected to, if it used one.
    pub destination: Option<(String, u16)>,
    /// Completes once the program has fully closed its socket. EOF does not show that, since the
    /// program may have closed only its sending side and still wait for a reply.
    pub gone: BoxFuture<'static, ()>,
}

/// A stream of incoming connections. It ends when the backend does. While it is not polled, clients
/// wait.
pub type Arrivals = BoxStream<'static, Arrival>;

/// A DNS query from the target that [`Network::publish`] has not answered yet.
#[derive(Debug, Deserialize, Serialize)]
pub enum Lookup {
    /// A query for the address of this name. The program waits until the name is published.
    Address(String),
    /// Like `Address`, for one of the target's own names. If it is published with no ports, it
    /// resolves to 127.0.0.1.
    OwnName(String),
    /// A query for another type of record: the type, and the name. The program has already been
    /// told that there is none.
    Record(String, String),
}

/// The loopback of one backend.
#[async_trait]
pub trait Network: Send + Sync {
    /// Opens a port of 127.0.0.1: the wanted one if that is free and not 0, or else any. Gives its
    /// number, and holds it open until the stream is dropped.
    async fn listen(&self, wanted_port: u16) -> Result<(u16, Arrivals)>;

    /// The connections to all published names. Only one caller gets them.
    async fn arrivals(&self) -> Result<Arrivals>;

    /// Starts to answer DNS on 127.0.0.1. It fails if the target's programs would not ask there.
    async fn serve_dns(&self) -> Result<()>;

    /// Waits for the next question.
    async fn next_lookup(&self) -> Result<Lookup>;

    /// Gives a name an address of its own in 127.0.0.0/8, and listens there on exactly these ports.
    /// `localhost` keeps its usual addresses, and a name with no ports does not exist. Returns the
    /// ports that could not be opened.
    async fn publish(&self, name: &str, ports: &[u16]) -> Result<Vec<u16>>;

    /// Shows this mark to the other sessions on the same loopback, in place of any earlier one, for
    /// as long as the backend lasts. Returns their marks. A mark has up to 64 letters and digits.
    async fn mark(&self, mark: &str) -> Result<Vec<String>>;
}
