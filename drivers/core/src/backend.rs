//! An open sandbox.

use async_trait::async_trait;
use futures::StreamExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use crate::defaults::{self, trees};
use crate::disk::Disk;
use crate::{
    Capabilities, Copied, Download, Error, ErrorKind, ExecRequest, Facts, LinesRequest, Links,
    Listener, Page, Process, ReadRequest, Reader, Result, SearchRequest, SearchResult, Socket,
    Stat, TreeRequest, WriteRequest, Written,
};

/// An open sandbox: it runs processes and moves files. Every path is absolute and the target's.
///
/// Dropping the future of a call abandons it without harm to other calls. Dropping the backend
/// ends its running processes, as [`close`](Self::close) does, without waiting.
#[async_trait]
pub trait Backend: Send + Sync {
    /// What the probe of the target found.
    fn facts(&self) -> &Facts;

    /// What this backend can do.
    fn capabilities(&self) -> Capabilities;

    /// Whether the connection is known to be gone. A lost backend never recovers: open another.
    fn is_lost(&self) -> bool {
        false
    }

    /// Starts a process, and returns once it runs.
    ///
    /// A missing program is `NotFound`; a working directory that is missing or is no directory
    /// is `NotDirectory`. Neither starts anything.
    async fn exec(&self, request: ExecRequest) -> Result<Process>;

    /// Describes what is at `path`.
    async fn stat(&self, path: &str, links: Links) -> Result<Stat> {
        defaults::files::stat(self, path, links).await
    }

    /// Opens a regular file. A FIFO or a device is `NotRegular`, at once.
    async fn read(&self, request: ReadRequest) -> Result<Download> {
        defaults::files::read(self, request).await
    }

    /// Gives some lines of a regular file, and its totals, in bounded memory.
    async fn read_lines(&self, request: LinesRequest) -> Result<Page> {
        defaults::files::read_lines(self, request).await
    }

    /// Replaces the content of a regular file with `data`, whole or not at all.
    ///
    /// The file keeps its mode, its owner and the links to it. It is replaced by a rename where
    /// that keeps them, and else overwritten while a recovery copy exists.
    async fn write(&self, request: WriteRequest, data: Reader) -> Result<Written> {
        defaults::files::write(self, request, data).await
    }

    /// The names in a directory, sorted. More than [`MAX_NAMES`](crate::MAX_NAMES) is `TooLarge`.
    async fn list(&self, path: &str) -> Result<Vec<String>> {
        defaults::files::list(self, path).await
    }

    /// Removes a file, a symbolic link or an empty directory.
    async fn remove(&self, path: &str) -> Result<()> {
        defaults::files::remove(self, path).await
    }

    /// Moves a regular file or a symbolic link to a name that is free, and makes its parents.
    async fn rename(&self, from: &str, to: &str) -> Result<Written> {
        defaults::files::rename(self, from, to).await
    }

    /// Finds lines or files. The answer is the same on every backend.
    async fn search(&self, request: SearchRequest) -> Result<SearchResult> {
        defaults::search::search(self, request).await
    }

    /// Copies a tree from the host. A broken transfer changes nothing.
    async fn upload_tree(&self, request: TreeRequest) -> Result<Copied> {
        trees::upload(self, request).await
    }

    /// Copies a tree to the host. A broken transfer changes nothing, and whatever the target
    /// sends, nothing is written outside the destination.
    async fn download_tree(&self, request: TreeRequest) -> Result<Copied> {
        trees::download(self, request).await
    }

    /// Connects to a port of the target's loopback. If nothing listens there, it is `NotFound`.
    async fn dial(&self, _port: u16) -> Result<Socket> {
        Err(no_sockets())
    }

    /// Opens a port of the target's 127.0.0.1: the wanted one if that is free and not 0, or else any.
    async fn listen(&self, wanted_port: u16) -> Result<Listener> {
        let (port, arrivals) = self.network()?.listen(wanted_port).await?;
        Ok(Listener { port, connections: arrivals.map(|arrival| arrival.socket).boxed() })
    }

    /// The target's loopback network, which `egress` uses.
    fn network(&self) -> Result<std::sync::Arc<dyn crate::network::Network>> {
        Err(no_sockets())
    }

    /// Bulk access to the target's files, for checkpoints. Once `abandoned` is cancelled, the
    /// disk's methods stop waiting for the target.
    fn disk(&self, _abandoned: CancellationToken) -> Result<Box<dyn Disk>> {
        Err(needs_the_guest("checkpoints need the resident layer"))
    }

    /// The first words of a command that starts errand's helper on the target. By default this is
    /// [`Facts::helper`], but a backend may instead send the helper to the target on demand.
    async fn helper(&self) -> Result<Vec<String>> {
        self.facts().helper.clone().ok_or_else(|| needs_the_guest("that needs errand's guest"))
    }

    /// The transport that it runs over, if it has one.
    fn transport(&self) -> Option<std::sync::Arc<dyn crate::Transport>> {
        None
    }

    /// Hands over the transport of a lost backend. The backend then no longer closes it.
    fn take_transport(&self) -> Option<std::sync::Arc<dyn crate::Transport>> {
        None
    }

    /// Ends the processes that still run, and removes the scratch directory. Persistent data stays.
    async fn close(&self) -> Result<()>;
}

/// The error of a backend that cannot carry connections.
pub fn no_sockets() -> Error {
    needs_the_guest("only the resident guest can carry a connection")
}

fn needs_the_guest(what: &str) -> Error {
    let why = format!(
        "{what}: turn terminal.resident on. If it is on, `errand doctor` \
         says why the guest cannot run on this target"
    );
    Error::new(ErrorKind::Unsupported, why)
}

/// Copies a directory's contents from one backend to another. The request's `host` is not used.
pub async fn copy_tree(
    from: (&dyn Backend, &str),
    to: &dyn Backend,
    request: TreeRequest,
    sieve: trees::Sieve,
) -> Result<Copied> {
    trees::copy(from, to, request, sieve).await
}

impl<B: Backend + ?Sized> defaults::Executor for B {
    fn facts(&self) -> &Facts {
        Backend::facts(self)
    }

    fn exec(&self, request: ExecRequest) -> BoxFuture<'_, Result<Process>> {
        Backend::exec(self, request)
    }
}
