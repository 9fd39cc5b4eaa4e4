//! A target's loopback, as errand's egress uses it: a port for the proxy, and names that lead out.

use async_trait::async_trait;
use futures_core::future::BoxFuture;
use futures_core::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::{Result, Socket};

/// The `/etc/resolv.conf` of a sandbox whose names errand serves.
pub const RESOLV_CONF: &str = "nameserver 127.0.0.1\nsearch .\n";
/// Its `/etc/hosts`. Any other entry would keep a name from reaching errand.
pub const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";

/// A connection that a program on the target has made.
pub struct Arrival {
    /// Its bytes.
    pub socket: Socket,
    /// The published name and the port that the program connected to, if it used one.
    pub destination: Option<(String, u16)>,
    /// Ready once the program has closed its socket altogether. The end of its bytes does not show
    /// that, since it may still wait for a reply.
    pub gone: BoxFuture<'static, ()>,
}

/// It ends with the backend. While it is not polled, clients wait.
pub type Arrivals = BoxStream<'static, Arrival>;

/// A question to the target's DNS that [`Network::publish`] has not answered yet.
#[derive(Debug, Deserialize, Serialize)]
pub enum Lookup {
    /// For the address of this name. The program waits until the name is published.
    Address(String),
    /// The same, for a name of the target itself. It means 127.0.0.1 if it gets no ports.
    OwnName(String),
    /// For a record of this type and this name. The program has been told that there is none.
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
