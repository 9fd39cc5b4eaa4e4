//! The errand driver for SSH hosts.
//!
//! It speaks the protocol itself, and reads the files that OpenSSH reads. `route` turns the
//! settings and `~/.ssh/config` into a list of hops, `connection` logs in along them, and
//! `transport` runs programs on the connections.

mod auth;
mod channel;
mod config;
mod connection;
mod known_hosts;
mod pattern;
mod route;
mod transport;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::KeyKind::{Choice, Integer, Path, Text};
use errand_core::{Backend, Driver, Error, ErrorKind, Key, OpenRequest, Provider, Result};

use crate::route::{Route, Wishes};
use crate::transport::SshTransport;

/// The driver for `terminal.backend: ssh`.
pub const DRIVER: Driver =
    Driver::new("ssh", KEYS, |settings| Ok(Arc::new(Ssh(Arc::new(Wishes::new(settings)?)))));

const KEYS: &[&Key] = &[&HOST, &USER, &PORT, &KEY, &CONFIG, &KNOWN_HOSTS, &HOST_KEY_CHECKING];

const HOST: Key = Key::new(
    "terminal.ssh_host",
    Text,
    "",
    "The host to log in to: an alias from `~/.ssh/config`, or `[user@]host[:port]`.",
);
const USER: Key = Key::new(
    "terminal.ssh_user",
    Text,
    "",
    "The account to log in as; by default the SSH config's `User`, or your own name.",
);
const PORT: Key = Key::new(
    "terminal.ssh_port",
    Integer,
    "",
    "The server's port; by default the SSH config's `Port`, or 22.",
);
const KEY: Key = Key::new(
    "terminal.ssh_key",
    Path,
    "",
    "A private key to offer first. If it is encrypted, add it to the agent or set `SSH_KEY_PASSPHRASE`.",
);
const CONFIG: Key = Key::new(
    "terminal.ssh_config",
    Path,
    "",
    "An SSH config file to read in place of `~/.ssh/config` and `/etc/ssh/ssh_config`.",
);
const KNOWN_HOSTS: Key = Key::new(
    "terminal.ssh_known_hosts",
    Path,
    "",
    "The file of host keys; by default the SSH config's `UserKnownHostsFile`, or `~/.ssh/known_hosts`.",
);
const HOST_KEY_CHECKING: Key = Key::new(
    "terminal.ssh_host_key_checking",
    Choice(&["accept-new", "strict"]),
    "",
    "`accept-new` records the key of a new host, and `strict` refuses it. By default the SSH config's `StrictHostKeyChecking` decides, or else `accept-new`. A changed key is always refused.",
);

struct Ssh(Arc<Wishes>);

impl Ssh {
    /// Reads the SSH config afresh, so that a reconnect sees a file that was mended.
    async fn route(&self) -> Result<Route> {
        let wishes = self.0.clone();
        blocking(move || Route::resolve(&wishes)).await?
    }
}

#[async_trait]
impl Provider for Ssh {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let transport = SshTransport::open(self.route().await?, request.patience).await?;
        errand_core::connect(Arc::new(transport), request).await
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(self.route().await?.to_string())
    }
}

/// Runs work that reads files or derives a key, off the runtime's threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|why| Error::new(ErrorKind::Other, format!("the SSH driver failed: {why}")))
}
