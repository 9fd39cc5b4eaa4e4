//! One run of bubblewrap, as a transport.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use errand_core::host::detached;
use errand_core::{Channel, Delivery, Error, ErrorKind, Facts, Refusal, Result, Transport};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Child;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::hints;
use crate::placeholder::Placeholder;

/// How long a close waits for the session's directory to be removed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the sandbox has errand's guest. `/dev` is the sandbox's own, whatever else it is shown.
pub const GUEST: &str = "/dev/.errand-guest";

pub struct Sandbox {
    pub program: PathBuf,
    /// The session's directory, which the wrapper removes.
    pub directory: PathBuf,
    pub project: PathBuf,
    /// What `terminal.cwd` is relative to.
    pub base: PathBuf,
    pub has_egress: bool,
    pub refusals: Refusal,
    pub notices: Vec<String>,
    pub java_stores: Vec<String>,
    /// Taken by the one start.
    pub start: Mutex<Option<Start>>,
    /// Asks for the end, and tells of it.
    pub stop: CancellationToken,
    pub ended: CancellationToken,
}

pub struct Start {
    pub arguments: Vec<OsString>,
    pub placeholders: Vec<Placeholder>,
}

impl Sandbox {
    /// The host's id for the sandbox's first process.
    #[cfg(target_os = "linux")]
    pub fn first_process(&self) -> io::Result<i32> {
        let info: serde_json::Value =
            serde_json::from_slice(&fs::read(self.directory.join("info"))?)?;
        Ok(serde_json::from_value(info["child-pid"].clone())?)
    }

    fn launch(&self, arguments: &[OsString], argv: &[String]) -> io::Result<(Child, Channel)> {
        // In a file, so that the variables reach neither `ps` nor a program on the host.
        let words = arguments.iter().flat_map(|word| [word.as_bytes(), b"\0"]);
        fs::write(self.directory.join("arguments"), Vec::from_iter(words).concat())?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = detached("/bin/sh");
        command.env("PATH", errand_core::DEFAULT_PATH.to_owned() + ":/run/current-system/sw/bin");
        command.args(["-c", include_str!("wrapper.sh"), "errand-confined"]);
        command.args([&self.directory, &self.program]).args(argv);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(OwnedFd::from(theirs));
        #[cfg(target_os = "linux")]
        crate::inherit::nothing(command.as_std_mut());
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
        let Some(Start { arguments, placeholders }) = self.start.lock().take() else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a confined sandbox has one user and one connection",
            ));
        };
        let (stop, ended) = (self.stop.clone(), self.ended.clone().drop_guard());
        let (mut child, channel) = match self.launch(&arguments, argv) {
            Ok(launched) => launched,
            Err(why) => {
                placeholders.into_iter().for_each(Placeholder::release);
                let _ = fs::remove_dir_all(&self.directory);
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("cannot start bubblewrap: {why}"),
                ));
            }
        };
        tokio::spawn(async move {
            let _ended = ended;
            let group = child.id().and_then(|id| Pid::from_raw(id as i32));
            // The wrapper has not been collected, so its group's id cannot be another's.
            if let (None, Some(group)) = (stop.run_until_cancelled(child.wait()).await, group) {
                let _ = kill_process_group(group, Signal::TERM);
                let _ = child.wait().await;
            }
            placeholders.into_iter().for_each(Placeholder::release);
        });
        Ok(channel)
    }

    fn delivery(&self) -> Delivery {
        Delivery::Placed(GUEST.into())
    }

    fn mirrors_host(&self) -> bool {
        true
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id = format!("bubblewrap on {}", self.project.display());
        facts.cwd = self.base.to_string_lossy().into();
        facts.notices.extend_from_slice(&self.notices);
        facts.java_stores.clone_from(&self.java_stores);
        facts.read_only_hint = Some(hints::READ_ONLY.into());
        facts.limits.refusal = Some(self.refusals.clone());
        facts.limits.network = (!self.has_egress)
            .then_some("The sandbox has no network. The user can list hosts in egress.allow.");
    }

    async fn close(&self) -> Result<()> {
        self.stop.cancel();
        let unused = self.start.lock().take();
        if let Some(Start { placeholders, .. }) = unused {
            placeholders.into_iter().for_each(Placeholder::release);
            let _ = fs::remove_dir_all(&self.directory);
        } else {
            let _ = timeout(CLOSE_TIMEOUT, self.ended.cancelled()).await;
        }
        Ok(())
    }
}
