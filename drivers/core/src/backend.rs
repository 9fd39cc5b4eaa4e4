//! An open sandbox.

use std::collections::BTreeMap;
use std::pin::Pin;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Copied, Download, ExecRequest, LinesRequest, Links, Page, Process, ReadRequest, Result,
    SearchRequest, SearchResult, Stat, TreeRequest, WriteRequest, Written, posix, search, trees,
};

/// Bytes that come from a target, with back-pressure.
pub type Reader = Pin<Box<dyn AsyncRead + Send>>;

/// Bytes that go to a target. Shutting it down or dropping it sends EOF.
pub type Writer = Pin<Box<dyn AsyncWrite + Send>>;

/// What a backend can do. Code above the trait asks this, never which driver it has.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Capabilities {
    /// Processes run on the host itself: its files are theirs, and so is its environment.
    pub host: bool,
    /// A process can have a terminal.
    pub pty: bool,
    /// The resident guest serves it.
    pub resident: bool,
    /// A process whose output is not read may run on: the service buffers it, up to a limit.
    pub buffers_output: bool,
}

/// What one probe of the target found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Facts {
    /// The name of the sandbox at its provider. It may change across a restart.
    pub id: String,
    /// The kernel's name, as `uname -s` gives it.
    pub os: String,
    /// The account's home directory.
    pub home: String,
    /// Where a session starts unless `terminal.cwd` says otherwise.
    pub cwd: String,
    /// The path of bash, if the target has it.
    pub bash: Option<String>,
    /// The path of the first `python3` on the target's `PATH`, if there is one.
    pub python: Option<String>,
    /// A private directory of this connection, in the target's `TMPDIR` if that is usable and
    /// else in `/tmp`. It goes when the backend closes or errand dies.
    pub scratch_dir: String,
    /// The environment that the target gives a process.
    pub env: BTreeMap<String, String>,
    /// What the owner should know of how the sandbox started, such as a limit not applied.
    pub notices: Vec<String>,
    /// What to tell a caller who meets a read-only filesystem, if the driver made it so.
    pub read_only_hint: Option<String>,
}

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
        posix::files::stat(self, path, links).await
    }

    /// Opens a regular file. A FIFO or a device is `NotRegular`, at once.
    async fn read(&self, request: ReadRequest) -> Result<Download> {
        posix::files::read(self, request).await
    }

    /// Gives some lines of a regular file, and its totals, in bounded memory.
    async fn read_lines(&self, request: LinesRequest) -> Result<Page> {
        posix::files::read_lines(self, request).await
    }

    /// Replaces the content of a regular file with `data`, whole or not at all.
    ///
    /// The file keeps its mode, its owner and the links to it. It is replaced by a rename where
    /// that keeps them, and else overwritten while a recovery copy exists.
    async fn write(&self, request: WriteRequest, data: Reader) -> Result<Written> {
        posix::files::write(self, request, data).await
    }

    /// The names in a directory, sorted. More than [`MAX_NAMES`](crate::MAX_NAMES) is `TooLarge`.
    async fn list(&self, path: &str) -> Result<Vec<String>> {
        posix::files::list(self, path).await
    }

    /// Removes a file, a symbolic link or an empty directory.
    async fn remove(&self, path: &str) -> Result<()> {
        posix::files::remove(self, path).await
    }

    /// Moves a regular file or a symbolic link to a name that is free, and makes its parents.
    async fn rename(&self, from: &str, to: &str) -> Result<Written> {
        posix::files::rename(self, from, to).await
    }

    /// Finds lines or files. The answer is the same on every backend.
    async fn search(&self, request: SearchRequest) -> Result<SearchResult> {
        search::shell::search(self, request).await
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

    /// Ends what still runs and removes the scratch directory. What is persistent stays.
    async fn close(&self) -> Result<()>;
}
