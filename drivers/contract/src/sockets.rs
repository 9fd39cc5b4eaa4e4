//! TCP connections on a target's loopback.

use futures_core::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncWrite};

/// Both directions of a connection.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// One connection. Shut it down before dropping it: otherwise it is reset, and its last bytes may
/// be lost. A read fails if the other end has reset it.
pub type Socket = Box<dyn Duplex>;

/// An open port. Dropping it closes the port.
pub struct Listener {
    /// Its number.
    pub port: u16,
    /// The incoming connections. The stream ends when the backend does. While it is not polled,
    /// clients wait.
    pub connections: BoxStream<'static, Socket>,
}
