//! Helper processes on the host that outlive errand.

use std::io::{self, PipeWriter};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use errand_contract::DEFAULT_PATH;
use tokio::process::{Child, Command};

/// Defines the shell function `errand_undo`, which undoes the writes whose writers were killed.
pub const UNDO_DRAFTS: &str = include_str!("drafts.sh");

/// A shell that removes a path when this value is dropped or errand dies. If the path is a scratch
/// directory, the shell first undoes the unfinished writes that are recorded there.
pub struct Cleaner {
    child: Child,
    _lifeline: PipeWriter,
    /// The removal waits while any process has this open.
    pub hold: Arc<PipeWriter>,
}

impl Cleaner {
    /// Starts a cleaner for `path`, which must be absolute.
    pub fn start(path: &Path) -> io::Result<Self> {
        let ((held, hold), (watched, lifeline)) = (io::pipe()?, io::pipe()?);
        let script = [UNDO_DRAFTS, include_str!("cleaner.sh")].concat();
        let mut shell = detached("/bin/sh");
        let child = shell.args(["-c", &script, "cleaner"]).arg(path).stdin(held).stdout(watched);
        Ok(Self { child: child.spawn()?, _lifeline: lifeline, hold: hold.into() })
    }

    /// Kills the shell, so that the path is not removed.
    pub async fn dismiss(mut self) {
        let _ = self.child.kill().await;
    }
}

/// Builds a command for a process that outlives errand. The terminal's signals do not reach it. It
/// inherits no working directory, no secret variables and none of errand's standard streams.
pub fn detached(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let path = format!("{DEFAULT_PATH}:{}", std::env::var("PATH").unwrap_or_default());
    let mut command = Command::new(program);
    command.env_clear().env("PATH", path).current_dir("/").process_group(0);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}
