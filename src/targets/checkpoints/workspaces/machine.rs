//! The machine that has a copy's files. Its methods block.

use std::process::Stdio;
use std::sync::Arc;

use errand_core::disk::Disk;
use errand_core::host::detached;
use errand_core::{Backend, Error, ErrorKind, ExecRequest, Exit, Result};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::super::copy_record::WorkspaceRecord;
use super::super::mapped::Mapped;

const SCRIPT: &str = include_str!("place.sh");

#[derive(Clone)]
pub(super) enum Machine {
    Host,
    Sandbox(Arc<dyn Backend>),
}

/// The path of the files within a copy's directory. It ends with the project's name, since tools
/// may depend on that.
pub(super) fn files_in(dir: &str, project: &str) -> String {
    let name = project.rsplit('/').next().unwrap_or_default().trim_start_matches('.');
    format!("{dir}/{}", if name.is_empty() { "project" } else { name })
}

/// The directory for the overlay layers in which a sandbox's writes to the project's caches land.
pub(super) fn layers_in(dir: &str) -> String {
    format!("{dir}/.layers")
}

impl Machine {
    pub(super) fn disk(
        &self,
        about: &WorkspaceRecord,
        abandoned: &CancellationToken,
    ) -> Result<Box<dyn Disk>> {
        let real = files_in(&about.place.dir, &about.project);
        match self {
            Self::Host => Ok(Box::new(Mapped::new(&about.place.root, real.as_bytes()))),
            Self::Sandbox(backend) => backend.disk(abandoned.clone()),
        }
    }

    /// Whether the copy is where its record says.
    pub(super) fn has(&self, about: &WorkspaceRecord) -> Result<bool> {
        Ok(!self.run("find", about, &[])?.is_empty())
    }

    /// Runs an action of `place.sh`, and returns what it printed.
    pub(super) fn run(
        &self,
        action: &str,
        about: &WorkspaceRecord,
        more: &[String],
    ) -> Result<String> {
        let words = ["-c", SCRIPT, "sh", action, &about.place.dir, &about.token];
        let words = words.into_iter().chain(more.iter().map(String::as_str));
        let (is_done, stdout, stderr) = match self {
            Self::Host => {
                let mut shell = detached("/bin/sh");
                shell.args(words).env("LATER", "1").stdin(Stdio::null()).stdout(Stdio::piped());
                let output = shell.stderr(Stdio::piped()).as_std_mut().output();
                let output = output.map_err(|why| Error::io("sh", &why))?;
                (output.status.success(), output.stdout, output.stderr)
            }
            Self::Sandbox(backend) => {
                let request = ExecRequest::new(["/bin/sh"].into_iter().chain(words));
                let output = Handle::current()
                    .block_on(async { backend.exec(request).await?.output().await })?;
                (output.exit == Exit::Code(0), output.stdout, output.stderr)
            }
        };
        if !is_done {
            let setting =
                if matches!(self, Self::Host) { "terminal.sandbox_dir" } else { "terminal.cwd" };
            let why = format!(
                "cannot keep a copy in {} ({:.300}): set {setting} to a directory that can be written",
                about.place.dir,
                String::from_utf8_lossy(&stderr).trim().replace(char::is_control, " ")
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        Ok(format!("{:.4096}", String::from_utf8_lossy(&stdout).trim_end()))
    }
}
