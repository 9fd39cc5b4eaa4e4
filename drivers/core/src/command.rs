//! A transport over a program on the host.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;

use async_trait::async_trait;

use crate::{Channel, Error, ErrorKind, Facts, Result, Transport};

/// A [`Transport`] that reaches its sandbox through a local program, such as
/// `apptainer exec IMAGE` or `chroot DIR`.
///
/// ```
/// let transport = errand_core::Command::new(["chroot", "/srv/jail"]).env("HOME", "/root");
/// ```
#[derive(Clone)]
pub struct Command {
    prefix: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    clear_env: bool,
}

impl Command {
    /// Runs each program as further arguments of `prefix`, in the host's environment.
    pub fn new(prefix: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let prefix = prefix.into_iter().map(Into::into).collect();
        Self { prefix, env: Vec::new(), clear_env: false }
    }

    /// Sets a variable for the local program.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Gives the local program no variables but those from [`env`](Self::env).
    #[must_use]
    pub fn clear_env(mut self) -> Self {
        self.clear_env = true;
        self
    }
}

#[async_trait]
impl Transport for Command {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        let mut words = self.prefix.iter().cloned().chain(argv.iter().map(OsString::from));
        let program = words.next().unwrap_or_default();
        let mut command = tokio::process::Command::new(&program);
        if self.clear_env {
            command.env_clear();
        }
        // Its own process group keeps it from receiving a Ctrl-C that is meant for errand.
        command.args(words).envs(self.env.iter().cloned()).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let failed = |error: io::Error| {
            let cause = Error::io(format_args!("cannot run {}", program.display()), &error);
            Error::new(ErrorKind::Unavailable, cause.to_string())
        };
        let mut child = command.spawn().map_err(failed)?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(failed(io::ErrorKind::BrokenPipe.into()));
        };
        tokio::spawn(async move { child.wait().await });
        Ok(Channel::over_pipes(stdin, stdout, stderr))
    }

    fn describe(&self, facts: &mut Facts) {
        let words: Vec<_> = self.prefix.iter().map(|word| word.to_string_lossy()).collect();
        facts.id = words.join(" ");
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
