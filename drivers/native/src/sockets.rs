//! TCP on this machine's loopback, and relaying between two connections.

mod table;
mod tcp;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use errand_contract::network::{Arrival, Arrivals};
use errand_contract::{Duplex, Error, ErrorKind, Result, Socket};
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(crate) use self::table::udp_socket_at;
use self::tcp::Tcp;

/// The most bytes that one step of a copy moves.
const PIECE: usize = 256 << 10;

/// Connects to a port of this machine's loopback. If nothing listens there, it is `NotFound`.
pub async fn dial(port: u16) -> Result<Socket> {
    let either: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let refused = |_| Error::new(ErrorKind::NotFound, format!("nothing listens on port {port}"));
    TcpStream::connect(&either[..]).await.map(socket).map_err(refused)
}

/// Opens a port of this machine's 127.0.0.1: the wanted one if that is free and not 0, or else any.
pub async fn listen(wanted_port: u16) -> Result<(u16, Arrivals)> {
    let failed = |why| Error::io("cannot open a port on 127.0.0.1", &why);
    let either = [wanted_port, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let listener = TcpListener::bind(&either[..]).await.map_err(failed)?;
    Ok((listener.local_addr().map_err(failed)?.port(), arrivals(listener)))
}

pub(crate) fn arrivals(listener: TcpListener) -> Arrivals {
    let accept = |listener: TcpListener| async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let socket = Tcp::new(stream);
                    let gone = socket.gone().boxed();
                    let arrival = Arrival { socket: Box::new(socket), destination: None, gone };
                    return Some((arrival, listener));
                }
                // No descriptor is free.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    };
    futures::stream::unfold(listener, accept).boxed()
}

/// A connection that behaves as [`Socket`] says.
pub fn socket(stream: TcpStream) -> Socket {
    Box::new(Tcp::new(stream))
}

/// Copies one direction of a connection, and passes on its EOF. It fails only if `from` does. If
/// `to` fails, the code that reads from that connection gets the error, after the data that had
/// already arrived.
pub async fn relay(from: impl AsyncRead, to: impl AsyncWrite) -> io::Result<()> {
    let (mut from, mut to, mut piece) = (pin!(from), pin!(to), Vec::with_capacity(PIECE));
    loop {
        match from.read_buf(&mut piece).await {
            Ok(0) => break,
            // Many servers close a TLS connection without sending `close_notify`.
            Err(why) if why.kind() == io::ErrorKind::UnexpectedEof => break,
            read => read?,
        };
        if to.write_all(&piece).await.is_err() || to.flush().await.is_err() {
            return Ok(());
        }
        piece.clear();
    }
    let _ = to.shutdown().await;
    Ok(())
}

/// Copies bytes and EOF in both directions. If one side is reset, so is the other.
pub async fn splice(one: impl Duplex, other: impl Duplex) {
    let ((from_one, to_one), (from_other, to_other)) =
        (tokio::io::split(one), tokio::io::split(other));
    let _ = tokio::try_join!(relay(from_one, to_other), relay(from_other, to_one));
}
