//! The errand driver for SSH hosts.
//!
//! It speaks the protocol itself, and reads the files that OpenSSH reads. `route` turns the
//! settings and `~/.ssh/config` into a list of hops, `connection` logs in along them, and
//! `transport` runs programs on the connections. `system` runs the user's own `ssh` in place of all
//! that.

mod algorithms;
mod auth;
mod banner;
mod channel;
mod config;
mod connection;
mod destination;
mod keys;
mod known_hosts;
mod pattern;
mod route;
mod system;
mod transport;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::host::blocking;
use errand_core::{Backend, Driver, OpenRequest, Provider, Result, unless_closed};

use crate::destination::Destination;
use crate::route::Route;
use crate::transport::SshTransport;

/// The driver for `terminal.backend: ssh`.
pub const DRIVER: Driver = Driver::new("ssh", keys::KEYS, |settings| {
    let destination = Destination::new(settings)?;
    if settings.get::<String>(&keys::CLIENT)? == "system" {
        return Ok(Arc::new(system::System::new(destination)?));
    }
    Ok(Arc::new(Ssh(Arc::new(destination))))
});

struct Ssh(Arc<Destination>);

impl Ssh {
    /// Reads the SSH config each time, so that a reconnect picks up a corrected file.
    async fn route(&self) -> Result<Route> {
        let destination = self.0.clone();
        blocking(move || Route::resolve(&destination)).await
    }
}

#[async_trait]
impl Provider for Ssh {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let opening = async { SshTransport::open(self.route().await?, request).await };
        let transport = unless_closed(request, opening).await?;
        errand_core::connect(Arc::new(transport), request).await
    }

    fn description(&self) -> Option<String> {
        Some(destination::describe(&self.0.address.host))
    }

    fn keeps_processes(&self, _persistent: bool) -> bool {
        true
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(self.route().await?.to_string())
    }
}
