//! TCP on this machine's loopback.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use errand_contract::{Error, ErrorKind, Listener, Result, Socket};
use futures::StreamExt;
use tokio::net::{TcpListener, TcpStream};

/// Connects to a port of this machine's loopback. If nothing listens there, it is `NotFound`.
pub async fn dial(port: u16) -> Result<Socket> {
    let either: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let refused = |_| Error::new(ErrorKind::NotFound, format!("nothing listens on port {port}"));
    TcpStream::connect(&either[..]).await.map(socket).map_err(refused)
}

/// Opens a port of this machine's 127.0.0.1: the wanted one if that is free and not 0, or else any.
pub async fn listen(wanted_port: u16) -> Result<Listener> {
    let failed = |why| Error::io("cannot open a port on 127.0.0.1", &why);
    let either = [wanted_port, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let listener = TcpListener::bind(&either[..]).await.map_err(failed)?;
    let port = listener.local_addr().map_err(failed)?.port();
    let accept = |listener: TcpListener| async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => return Some((socket(stream), listener)),
                // No descriptor is free.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    };
    Ok(Listener { port, connections: futures::stream::unfold(listener, accept).boxed() })
}

fn socket(stream: TcpStream) -> Socket {
    let _ = stream.set_nodelay(true);
    Box::new(stream)
}
