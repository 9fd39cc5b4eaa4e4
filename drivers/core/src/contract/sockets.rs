//! TCP connections on a target's loopback.

use futures::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Error, ErrorKind};

/// Both directions of a connection.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// One connection. Shut it down before dropping it, or its last bytes may be lost.
pub type Socket = Box<dyn Duplex>;

/// An open port. Dropping it closes the port.
pub struct Listener {
    /// Its number.
    pub port: u16,
    /// It ends with the backend. While it is not polled, clients wait.
    pub connections: BoxStream<'static, Socket>,
}

/// The error of a backend that cannot carry connections.
pub fn no_sockets() -> Error {
    let why = "only the resident guest can carry a connection: turn terminal.resident on, and \
        give the target Python 3.6 or later";
    Error::new(ErrorKind::Unsupported, why)
}
