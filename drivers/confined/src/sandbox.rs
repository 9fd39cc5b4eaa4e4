//! One run of bubblewrap, as a transport.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use errand_autorun::Watch;
use errand_core::host::detached;
use errand_core::keys::MEMORY;
use errand_core::{
    Channel, Delivery, Error, ErrorKind, Facts, Observer, Refusal, Result, Transport,
};
use errand_guest::sandbox::GUEST;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Child;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::cgroup::Groups;
use crate::options::PIDS;
use crate::store::Store;
use crate::{hints, kernel};

/// How long a close waits for the session's directory to be removed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Sandbox {
    pub program: PathBuf,
    /// The session's directory, which the wrapper removes.
    pub directory: PathBuf,
    pub groups: Groups,
    pub watch: Arc<Watch>,
    pub project: PathBuf,
    /// What `terminal.cwd` is relative to.
    pub base: PathBuf,
    pub has_egress: bool,
    pub refusals: Refusal,
    pub notices: Vec<String>,
    pub java_stores: Vec<String>,
    /// What is needed to start the sandbox. It is taken on the first and only start.
    pub start: Mutex<Option<Start>>,
    /// Cancel `stop` to end the sandbox. `ended` is cancelled once it has ended.
    pub stop: CancellationToken,
    pub ended: CancellationToken,
}

pub struct Start {
    pub arguments: Vec<OsString>,
    /// It is held for as long as the sandbox runs.
    pub store: Store,
}

impl Sandbox {
    /// The host's id for the sandbox's first process.
    pub fn first_process(&self) -> io::Result<i32> {
        let info: serde_json::Value =
            serde_json::from_slice(&fs::read(self.directory.join("info"))?)?;
        Ok(serde_json::from_value(info["child-pid"].clone())?)
    }

    /// Does the wrapper's work, if that never started.
    async fn discard(&self) {
        self.groups.remove();
        self.watch.finish().await;
        let _ = fs::remove_dir_all(&self.directory);
    }

    fn launch(&self, arguments: &[OsString], argv: &[String]) -> io::Result<(Child, Channel)> {
        // Pass the arguments in a file, so that neither `ps` nor a program on the host gets the
        // variables.
        let words = arguments.iter().flat_map(|word| [word.as_bytes(), b"\0"]);
        fs::write(self.directory.join("arguments"), Vec::from_iter(words).concat())?;
        let entries = self.groups.entries.iter().flat_map(|it| [it.as_os_str().as_bytes(), b"\n"]);
        fs::write(self.directory.join("groups"), Vec::from_iter(entries).concat())?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = detached("/bin/sh");
        command.env("PATH", errand_core::DEFAULT_PATH.to_owned() + ":/run/current-system/sw/bin");
        command.args(["-c", include_str!("wrapper.sh"), "errand-confined"]);
        command
            .args([&self.directory, &self.program])
            .arg(self.groups.properties.join(" "))
            .args(argv);
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{}", rustix::process::getuid().as_raw()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(OwnedFd::from(theirs));
        kernel::inherit_nothing(command.as_std_mut());
        let stderr = tokio::net::UnixStream::from_std(ours)?;
        let mut child = command.spawn()?;
        let (stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((child, Channel::over_pipes(stdin, stdout, stderr)))
    }
}

#[async_trait]
impl Transport for Sandbox {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        let Some(Start { arguments, store }) = self.start.lock().take() else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a confined sandbox has one user and one connection",
            ));
        };
        let (stop, ended) = (self.stop.clone(), self.ended.clone().drop_guard());
        let (mut child, channel) = match self.launch(&arguments, argv) {
            Ok(launched) => launched,
            Err(why) => {
                self.discard().await;
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("cannot start bubblewrap: {why}"),
                ));
            }
        };
        let watch = self.watch.clone();
        tokio::spawn(async move {
            let _ended = ended;
            let group = child.id().and_then(|id| Pid::from_raw(id as i32));
            // The wrapper has not been reaped, so its process group id cannot have been reused.
            if let (None, Some(group)) = (stop.run_until_cancelled(child.wait()).await, group) {
                let _ = kill_process_group(group, Signal::TERM);
                let _ = child.wait().await;
            }
            watch.finish().await;
            drop(store);
        });
        Ok(channel)
    }

    fn delivery(&self) -> Delivery {
        Delivery::Placed(GUEST.into())
    }

    fn mirrors_host(&self) -> bool {
        true
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        Some(self.watch.clone())
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id = format!("bubblewrap on {}", self.project.display());
        facts.cwd = self.base.to_string_lossy().into();
        facts.notices.extend_from_slice(&self.notices);
        facts.java_stores.clone_from(&self.java_stores);
        facts.read_only_hint = Some(hints::READ_ONLY.into());
        let applied = self.first_process().map(|pid| self.groups.applied(pid)).unwrap_or_default();
        facts.limits.memory = Some(MEMORY.name).filter(|it| applied.contains(it));
        facts.limits.processes = Some(PIDS.name).filter(|it| applied.contains(it));
        facts.limits.disk = Some(hints::FULL);
        facts.limits.refusal = Some(self.refusals.clone());
        facts.limits.network = (!self.has_egress).then_some(hints::OFFLINE);
    }

    async fn close(&self) -> Result<()> {
        self.stop.cancel();
        let unused = self.start.lock().take();
        if unused.is_some() {
            self.discard().await;
        } else {
            let _ = timeout(CLOSE_TIMEOUT, self.ended.cancelled()).await;
        }
        Ok(())
    }
}
