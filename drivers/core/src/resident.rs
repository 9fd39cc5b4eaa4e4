//! The resident layer: errand's guest on the target, and one stream to it that carries every
//! process, file operation and connection.
//!
//! This is the host's side. [`link`] is the connection, and [`process`], [`call`] and [`sockets`]
//! are the kinds of conversation on it. The protocol is [`errand_guest::wire`].

mod call;
mod disk;
mod files;
mod link;
mod mail;
mod process;
mod sockets;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use errand_guest::wire::{Hello, Request};
use tokio_util::sync::CancellationToken;

use self::call::SMALL;
use self::link::Link;
#[cfg(feature = "conformance")]
pub use self::link::accepts_frames;
use crate::disk::Disk;
use crate::network::Network;
use crate::{
    Backend, Capabilities, Channel, Download, ExecRequest, Facts, LinesRequest, Links, OpenRequest,
    Page, Process, ReadRequest, Reader, Result, SearchRequest, SearchResult, Socket, Stat,
    Transport, WriteRequest, Written,
};

/// A target that the guest serves.
pub(crate) struct Resident {
    transport: Arc<dyn Transport>,
    facts: Facts,
    link: Link,
    closed: AtomicBool,
}

impl Resident {
    /// Takes over the channel on which the guest has just sent its greeting.
    pub fn new(
        transport: Arc<dyn Transport>,
        facts: Facts,
        environment: Vec<u8>,
        request: &OpenRequest,
        channel: Channel,
    ) -> Self {
        // A sandbox that mirrors the host is under errand's own memory limit, even without one of
        // its own.
        let has_memory_limit = facts.limits.memory.is_some() || transport.mirrors_host();
        // A guest that was sent is started again through its `/proc` entry, so it must stay
        // traceable.
        let is_placed = facts.helper.iter().flatten().all(|path| !path.starts_with("/proc/"));
        let is_untraceable = is_placed && transport.observer().is_some();
        let (environment, cwd) = (environment.into(), facts.cwd.clone());
        let hello = Hello { environment, cwd, has_memory_limit, is_untraceable };
        let link = Link::start(channel, &hello, request);
        Self { transport, facts, link, closed: AtomicBool::new(false) }
    }
}

#[async_trait]
impl Backend for Resident {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        (capabilities.pty, capabilities.resident) = (true, true);
        capabilities.mirrors_host = self.transport.mirrors_host();
        capabilities
    }

    fn is_lost(&self) -> bool {
        self.link.is_lost()
    }

    async fn exec(&self, request: ExecRequest) -> Result<Process> {
        process::start(&self.link, request).await
    }

    async fn stat(&self, path: &str, links: Links) -> Result<Stat> {
        self.link.call(Request::Stat(path.into(), links), SMALL, path).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Download> {
        files::read(&self.link, request).await
    }

    async fn read_lines(&self, request: LinesRequest) -> Result<Page> {
        files::read_lines(&self.link, request).await
    }

    async fn write(&self, request: WriteRequest, data: Reader) -> Result<Written> {
        files::write(&self.link, request, data).await
    }

    async fn list(&self, path: &str) -> Result<Vec<String>> {
        files::list(&self.link, path).await
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.link.call(Request::Remove(path.into()), SMALL, path).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<Written> {
        self.link.call(Request::Rename(from.into(), to.into()), SMALL, from).await
    }

    async fn search(&self, request: SearchRequest) -> Result<SearchResult> {
        // The `skip` filter can run only on the host, so use the search in which the host picks the
        // files.
        if request.skip.is_some() {
            return crate::defaults::search::search(self, request).await;
        }
        files::search(&self.link, request).await
    }

    async fn dial(&self, port: u16) -> Result<Socket> {
        Ok(sockets::connection(&self.link, Request::Dial(port)).await?.socket)
    }

    fn network(&self) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(self.link.clone()))
    }

    fn disk(&self, abandoned: CancellationToken) -> Result<Box<dyn Disk>> {
        let (link, runtime) = (self.link.clone(), tokio::runtime::Handle::current());
        Ok(Box::new(disk::RemoteDisk {
            link,
            runtime,
            abandoned,
            ahead: Default::default(),
            expected: Default::default(),
        }))
    }

    fn transport(&self) -> Option<Arc<dyn Transport>> {
        Some(self.transport.clone())
    }

    fn take_transport(&self) -> Option<Arc<dyn Transport>> {
        (!self.closed.swap(true, Ordering::Relaxed)).then(|| self.transport.clone())
    }

    async fn close(&self) -> Result<()> {
        self.link.close().await;
        if self.closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        self.transport.close().await
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.link.send_bye();
        if let (false, Ok(runtime)) =
            (*self.closed.get_mut(), tokio::runtime::Handle::try_current())
        {
            let (link, transport) = (self.link.clone(), self.transport.clone());
            runtime.spawn(async move {
                link.close().await;
                transport.close().await
            });
        }
    }
}
