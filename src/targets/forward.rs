//! Forwards a port on the host to a port on the target.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use errand_core::{Error, ErrorKind, Result, Socket, no_sockets};
use errand_native::sockets::{listen, splice};
use tokio_util::task::AbortOnDropHandle;

use super::{Target, sockets};

/// A port of the host's loopback that leads to one on the backend's. It closes when it is dropped
/// or its session closes, and so do its connections.
#[derive(Debug)]
#[must_use = "the port closes when this is dropped"]
pub struct Forward {
    address: SocketAddr,
    task: AbortOnDropHandle<()>,
}

impl Forward {
    /// Where to connect: 127.0.0.1, and a port that was free.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes the port, and waits until it is closed.
    pub async fn close(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

impl Target {
    pub(crate) async fn forward(self: &Arc<Self>, port: u16) -> Result<Forward> {
        if port == 0 {
            return Err(Error::new(ErrorKind::Invalid, "a port is a number from 1 to 65535"));
        }
        let capabilities = self.connection.backend().await?.capabilities();
        if !capabilities.resident && !capabilities.host {
            return Err(no_sockets());
        }
        let (own_port, arrivals) = listen(0).await?;
        let address = (Ipv4Addr::LOCALHOST, own_port).into();
        let target = self.clone();
        let carry = move |client: Socket, _| {
            let target = target.clone();
            async move {
                match async { target.connection.backend().await?.dial(port).await }.await {
                    Ok(server) => splice(client, server).await,
                    Err(why) => tracing::warn!("a connection to {address} was dropped: {why}"),
                }
            }
        };
        let (closing, report) = (self.closing.clone(), self.report.clone());
        let task = self.tasks.spawn(async move {
            let name = format!("The forward of port {port}");
            closing.run_until_cancelled(sockets::serve(arrivals, &name, &report, carry)).await;
        });
        Ok(Forward { address, task: AbortOnDropHandle::new(task) })
    }
}
