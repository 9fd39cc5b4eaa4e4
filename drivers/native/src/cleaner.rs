//! Helper processes on the host that outlive errand.

use std::io::{self, PipeWriter};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use errand_contract::DEFAULT_PATH;
use tokio::process::{Child, Command};

/// Defines the shell function `errand_undo`, which undoes the writes whose writers were killed.
pub const UNDO_DRAFTS: &str = include_str!("drafts.sh");

/// A shell that removes a path when this value is dropped, or errand dies. If that is a scratch
/// directory, it first undoes the writes that are noted there.
pub struct Cleaner {
    child: Child,
    _lifeline: PipeWriter,
    /// The removal waits while any process has this open.
    pub hold: Arc<PipeWriter>,
}

impl Cleaner {
    /// `path` is absolute.
    pub fn start(path: &Path) -> io::Result<Self> {
        let ((held, hold), (watched, lifeline)) = (io::pipe()?, io::pipe()?);
        let script = [UNDO_DRAFTS, include_str!("cleaner.sh")].concat();
        let mut shell = detached("/bin/sh");
        let child = shell.args(["-c", &script, "cleaner"]).arg(path).stdin(held).stdout(watched);
        Ok(Self { child: child.spawn()?, _lifeline: lifeline, hold: hold.into() })
    }

    /// Ends the shell before it does anything.
    pub async fn dismiss(mut self) {
        let _ = self.child.kill().await;
    }
}

/// A command for a helper that outlives errand: out of reach of the terminal's signals, and
/// holding no directory, no secret and none of errand's standard streams.
pub fn detached(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let path = format!("{DEFAULT_PATH}:{}", std::env::var("PATH").unwrap_or_default());
    let mut command = Command::new(program);
    command.env_clear().env("PATH", path).current_dir("/").process_group(0);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}
