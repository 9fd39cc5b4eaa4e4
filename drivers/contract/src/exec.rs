//! The request that starts a process, and the handle on it.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::mpsc;

use crate::mailbox::Letter;
use crate::{Error, ErrorKind, Result};

/// Where programs are looked for when there is no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Bytes that come from a target, with back-pressure.
pub type Reader = Pin<Box<dyn AsyncRead + Send>>;

/// Bytes that go to a target. Shutting it down or dropping it sends EOF.
pub type Writer = Pin<Box<dyn AsyncWrite + Send>>;

/// A process to start. It leads a session of its own, and inherits no other descriptors.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct ExecRequest {
    /// The program and its arguments. A bare name is looked up in the process's own `PATH`.
    pub argv: Vec<String>,
    /// The working directory; by default [`Facts::cwd`](crate::Facts::cwd).
    pub cwd: Option<String>,
    /// Variables to set. Their values never show in a command line.
    pub env: Vec<(String, String)>,
    /// Whether `env` is the whole environment, and not an addition to the target's.
    pub clear_env: bool,
    /// What the process reads.
    pub stdin: Stdin,
    /// Where its errors go.
    pub stderr: Stderr,
    /// Makes a terminal its controlling terminal and all three of its standard streams.
    pub pty: Option<PtySize>,
    /// A directory to make before the process starts, and to remove before its outcome is reported.
    pub run_dir: Option<RunDir>,
    /// Opens the side channel: descriptor 8 reads these bytes, and what is written to descriptor
    /// 9 comes back as [`Outcome::side`]. Both are regular files with no name.
    pub side: Option<Bytes>,
    /// After this long the whole tree is ended.
    pub timeout: Option<Duration>,
    /// What becomes of its descendants when it exits by itself.
    pub leftovers: Leftovers,
    /// Whether a backend may start the program before it is asked to, in `/` and with a pipe as its
    /// stdin. Set it only for a program that first reads its stdin to the end, and then learns its
    /// work and its directory from the side channel. A backend is free to ignore it.
    pub may_start_early: bool,
}

impl ExecRequest {
    /// The most bytes of [`Outcome::side`]; the rest is dropped.
    pub const MAX_SIDE: usize = 8 << 20;

    /// A request with the defaults: no stdin, separate stderr, no timeout.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Refuses a request that no system could start. Every backend calls this first.
    pub fn validate(&self) -> Result<()> {
        let invalid = |why: &str| Err(Error::new(ErrorKind::Invalid, why));
        if self.argv.first().is_none_or(String::is_empty) {
            return invalid("there is no program to run: name one");
        }
        if self.env.iter().any(|(name, _)| name.is_empty() || name.contains('=')) {
            return invalid("the name of a variable is empty or holds '=': rename it");
        }
        let variables = self.env.iter().flat_map(|(name, value)| [name, value]);
        if self.argv.iter().chain(&self.cwd).chain(variables).any(|text| text.contains('\0')) {
            return invalid("an argument, a variable or the directory holds a NUL: remove it");
        }
        Ok(())
    }
}

/// What a process reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Stdin {
    /// Nothing.
    #[default]
    Null,
    /// What is written to [`Process::stdin`].
    Piped,
}

/// Where a process's errors go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Stderr {
    /// To [`Process::stderr`].
    #[default]
    Separate,
    /// To [`Process::stdout`], in the order written.
    Merged,
}

/// What becomes of the descendants of a process that exits by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Leftovers {
    /// The descendants live until the sandbox stops, and their later output is discarded.
    #[default]
    Keep,
    /// The descendants are ended.
    End,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PtySize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub cols: u16,
}

/// A private (0700) directory that lives as long as one process.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct RunDir {
    /// A new name directly in [`Facts::scratch_dir`](crate::Facts::scratch_dir).
    pub path: String,
    /// Small files to place in it, by plain name.
    pub files: Vec<(String, Bytes)>,
    /// Whether to serve a [mailbox](crate::mailbox) in it.
    pub mailbox: bool,
}

impl RunDir {
    /// An empty directory with a fresh name in `scratch_dir`.
    pub fn new(scratch_dir: &str) -> Self {
        Self { path: format!("{scratch_dir}/run-{}", crate::random_hex(8)), ..Self::default() }
    }

    /// Refuses a directory that is not directly in `scratch_dir`, and a file that is not in it.
    pub fn validate(&self, scratch_dir: &str) -> Result<()> {
        let plain = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']);
        let name = self.path.strip_prefix(scratch_dir).and_then(|rest| rest.strip_prefix('/'));
        if name.is_some_and(plain) && self.files.iter().all(|(name, _)| plain(name)) {
            return Ok(());
        }
        let why = format!("a run directory must be directly in {scratch_dir}, its files in it");
        Err(Error::new(ErrorKind::Invalid, why))
    }
}

/// A signal, by name, since numbers differ between systems.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`.
    Hangup,
    /// `SIGINT`.
    Interrupt,
    /// `SIGTERM`.
    Terminate,
    /// `SIGKILL`.
    Kill,
}

impl Signal {
    /// The signal that has this [`number`](Self::number), if it is one of these.
    pub fn from_number(number: i32) -> Option<Self> {
        let all = [Self::Hangup, Self::Interrupt, Self::Terminate, Self::Kill];
        all.into_iter().find(|signal| signal.number() == number)
    }

    /// Its number, which POSIX fixes for these four.
    pub fn number(self) -> i32 {
        match self {
            Self::Hangup => 1,
            Self::Interrupt => 2,
            Self::Kill => 9,
            Self::Terminate => 15,
        }
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This signal killed it.
    Signal(i32),
    /// The backend went away first.
    Lost,
}

/// The end of a process.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// How it ended.
    pub exit: Exit,
    /// Whether the request's timeout ended it.
    pub timed_out: bool,
    /// What it wrote to the side channel.
    pub side: Bytes,
}

impl Outcome {
    /// An end with no timeout and nothing on the side channel.
    pub fn new(exit: Exit) -> Self {
        Self { exit, timed_out: false, side: Bytes::new() }
    }
}

/// Signals and waits for a process. Dropping the last reference ends its tree, if it still runs.
#[async_trait]
pub trait Control: Send + Sync {
    /// Sends a signal to the process's group. After the exit it does nothing.
    async fn signal(&self, signal: Signal) -> Result<()>;

    /// Starts to end the process and all its descendants: TERM, then KILL after a second.
    /// After the exit it does nothing.
    fn kill_tree(&self);

    /// Changes the size of its terminal.
    async fn resize(&self, size: PtySize) -> Result<()>;

    /// Waits for the exit, whether or not the output is read, and for the death of the whole
    /// tree if that is being ended. Any number of callers may wait, any number of times.
    async fn wait(&self) -> Outcome;
}

/// A running process.
///
/// The output streams give all that the process wrote before it exited, and then end. If a
/// descendant still holds them, they end at most about 50 ms after the exit. Dropping a stream
/// discards that output.
#[non_exhaustive]
pub struct Process {
    /// Its id on the target.
    pub pid: u32,
    /// Its input, if piped or a terminal. On a terminal, shutting it down types the EOF key.
    pub stdin: Option<Writer>,
    /// Its output.
    pub stdout: Reader,
    /// Its errors; empty if merged or on a terminal.
    pub stderr: Reader,
    /// What it sends to its mailbox, if it has one.
    pub letters: Option<mpsc::Receiver<Letter>>,
    /// The handle for signalling the process and waiting for it.
    pub control: Arc<dyn Control>,
}

impl Process {
    /// A process with no input, no separate errors and no mailbox.
    pub fn new(pid: u32, stdout: Reader, control: Arc<dyn Control>) -> Self {
        let stderr = Box::pin(tokio::io::empty());
        Self { pid, stdin: None, stdout, stderr, letters: None, control }
    }

    /// Closes its input, and waits for its end and all its output. If a stream has over 256 MiB,
    /// that ends the process and is `TooLarge`. A lost backend is an error too.
    pub async fn output(self) -> Result<ProcessOutput> {
        const MOST: usize = 256 << 20;
        let Self { stdin, stdout, stderr, control, .. } = self;
        drop(stdin);
        let collect = async |stream: Reader| {
            let mut bytes = Vec::new();
            let read = stream.take(MOST as u64 + 1).read_to_end(&mut bytes).await;
            read.map_err(|why| Error::io("the process's output", &why))?;
            let why =
                "the process wrote over 256 MiB, and was ended: read its streams as they come";
            if bytes.len() > MOST { Err(Error::new(ErrorKind::TooLarge, why)) } else { Ok(bytes) }
        };
        let streams = tokio::try_join!(collect(stdout), collect(stderr));
        if streams.is_err() {
            control.kill_tree();
        }
        let Outcome { exit, timed_out, .. } = control.wait().await;
        if exit == Exit::Lost {
            return Err(Error::new(ErrorKind::Lost, "the backend was lost while the process ran")
                .after_start());
        }
        let (stdout, stderr) = streams.map_err(Error::after_start)?;
        Ok(ProcessOutput { exit, timed_out, stdout, stderr })
    }
}

/// How a process ended, and all that it wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// Its code or its signal.
    pub exit: Exit,
    /// Whether the request's timeout ended it.
    pub timed_out: bool,
    /// Its output.
    pub stdout: Vec<u8>,
    /// Its errors.
    pub stderr: Vec<u8>,
}
