//! Runs programs in a container through the engine's exec.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bollard::errors::Error as ApiError;
use bollard::exec::{ResizeExecOptions, StartExecOptions, StartExecResults};
use bollard::models::ExecConfig;
use errand_autorun::Watch;
use errand_core::images::{Mode, trust_repositories};
use errand_core::keys::MEMORY;
use errand_core::{
    Channel, Delivery, Error, ErrorKind, Facts, Observer, PtySize, Resize, Result, Settings,
    Transport, quote,
};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;

use crate::channel::{self, Eof};
use crate::container::Container;
use crate::discovery;
use crate::engine::{Engine, Force};
use crate::keys::PIDS;
use crate::options::{Options, WORKSPACE};

/// Unlikely keys, since detaching cannot be disabled and programs use the default Ctrl-P Ctrl-Q.
const DETACH_KEYS: &str = "ctrl-^,ctrl-],ctrl-^,ctrl-_,ctrl-],ctrl-_,ctrl-^,ctrl-^,ctrl-],ctrl-_";

/// Sets the terminal's size before the program can ask for it: `ROWS COLUMNS PROGRAM...`.
const SIZED: &str = r#"stty rows "$1" cols "$2" 2>/dev/null; shift 2; exec "$@""#;

const READ_ONLY_HINT: &str = "the container's root is read-only: write under $HOME, /workspace or \
    /tmp, or set terminal.docker_read_only_root: false";

pub const PROTECTED: &str =
    "The user can allow a path by mounting it at its own place in terminal.docker_volumes.";

const THROWAWAY_IS_FULL: &str = "This sandbox keeps its files in memory: remove some, raise \
    terminal.container_memory, or set terminal.container_persistent to have a disk.";
const DISK_IS_FULL: &str = "This sandbox keeps its files on the engine's disk, within \
    terminal.container_disk where that applies. Remove some files.";
const PERSISTENT_IS_FULL: &str = "/tmp is small and kept in memory, within \
    terminal.container_memory; $HOME and /workspace are on the engine's disk. Remove some files.";

#[derive(Clone)]
pub struct Exec {
    container: Arc<Container>,
    options: Arc<Options>,
    user: String,
    /// What each program gets besides the container's variables. The engine stores none of it.
    env: BTreeMap<String, String>,
    /// Watches the project, if the container has one mounted.
    pub watch: Option<Arc<Watch>>,
    /// If Compose has started the container, the names by which it reaches the other services.
    pub services: Option<Vec<String>>,
}

impl Exec {
    pub fn new(container: Arc<Container>, options: Arc<Options>, settings: &Settings) -> Self {
        let mut env = BTreeMap::new();
        if options.run.host.network_mode.as_deref() != Some("none") {
            env.extend(discovery::proxies(settings, &container.engine.endpoint));
            env.retain(|name, _| !options.run.env.contains_key(name));
        }
        // Docker and Podman fill in an empty HOME from passwd. If it were unset, Podman would use
        // root's.
        if options.mode == Mode::Image && container.spec.named_home.is_none() {
            env.insert("HOME".into(), String::new());
        }
        env.extend(options.run.forwarded.clone());
        Self { user: container.user.clone(), container, options, env, watch: None, services: None }
    }

    pub async fn start(&self, argv: &[String], user: &str, tty: bool) -> Result<Channel> {
        let Container { engine, id, spec, .. } = &*self.container;
        let lost = |error: ApiError| {
            let doing = format!("run a program in the container {}", spec.name);
            Error::new(ErrorKind::Lost, engine.failure(&doing, &error).to_string())
        };
        let config = ExecConfig {
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            tty: Some(tty),
            detach_keys: Some(DETACH_KEYS.into()),
            env: Some(self.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: Some(user.into()),
            cmd: Some(argv.to_vec()),
            ..Default::default()
        };
        let exec = engine.api.create_exec(id, config).await.map_err(lost)?.id;
        // With `tty` off here, Docker frames even a terminal's output. Raw output would leave
        // bollard to guess the framing, and it guesses wrong for the bytes 0 to 2.
        let how = StartExecOptions { detach: false, tty: false, output_capacity: Some(64 << 10) };
        let started = engine.api.start_exec(&exec, Some(how)).await;
        let StartExecResults::Attached { mut output, input } =
            started.map_err(|error| lost(error).after_start())?
        else {
            return Err(
                Error::new(ErrorKind::Lost, "the engine detached the program").after_start()
            );
        };
        let (mut channel, outputs) =
            channel::open(input, if tty { Eof::Withheld } else { Eof::Sent });
        tokio::spawn(async move {
            while let Some(chunk) = output.next().await
                && outputs.forward(chunk).await
            {}
        });
        if tty {
            channel.resize = Some(Box::new(Terminal { engine: engine.clone(), exec }));
        }
        Ok(channel)
    }

    /// The shell that a new container offers, with the variables that an exec would have.
    async fn first_shell(&self) -> Option<Channel> {
        let is_name = |name: &String| {
            !name.starts_with(|first: char| first.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let attachment = self.container.attachment.as_ref();
        let fits = self.user == self.container.user && self.env.keys().all(is_name);
        let mut shell = attachment.filter(|_| fits)?.take_shell()?;
        // Skip an empty HOME, which the engine has already filled in.
        let given = self.env.iter().filter(|(name, value)| *name != "HOME" || !value.is_empty());
        let export =
            |(name, value): (_, &String)| format!("command export {name}={}\n", quote(value));
        // If this fails, the shell's output says why.
        let _ = shell.stdin.write_all(String::from_iter(given.map(export)).as_bytes()).await;
        Some(shell)
    }
}

#[async_trait]
impl Transport for Exec {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        if argv == ["sh"]
            && let Some(shell) = self.first_shell().await
        {
            return Ok(shell);
        }
        self.start(argv, &self.user, false).await
    }

    fn delivery(&self) -> Delivery {
        self.container.guest.clone().map_or(Delivery::Sent, Delivery::Placed)
    }

    fn has_pty(&self) -> bool {
        true
    }

    async fn spawn_on_pty(&self, argv: &[String], size: PtySize) -> Result<Channel> {
        let (rows, cols) = (size.rows.to_string(), size.cols.to_string());
        let sized = ["/bin/sh", "-c", SIZED, "sh", &rows, &cols].map(String::from);
        self.start(&[&sized[..], argv].concat(), &self.user, true).await
    }

    fn as_user(&self, user: &str) -> Option<Arc<dyn Transport>> {
        let mut other = Self { user: user.into(), ..self.clone() };
        other.env.insert("HOME".into(), String::new());
        Some(Arc::new(other))
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        Some(self.watch.clone()?)
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.container.spec.name);
        facts.notices.extend_from_slice(&self.container.notices);
        facts.neighbours = self.services.clone().unwrap_or_default();
        if self.options.read_only_root {
            facts.read_only_hint = Some(READ_ONLY_HINT.into());
        }
        if self.watch.is_some() {
            errand_autorun::explain_covers(facts, PROTECTED);
        }
        let host = &self.container.host;
        facts.limits.memory = host.memory.filter(|limit| *limit > 0).map(|_| MEMORY.name);
        facts.limits.processes = host.pids_limit.filter(|limit| *limit > 0).map(|_| PIDS.name);
        facts.limits.disk = Some(match (self.options.mode, self.container.spec.persistent) {
            (Mode::Image, _) => DISK_IS_FULL,
            (Mode::Hardened, true) => PERSISTENT_IS_FULL,
            (Mode::Hardened, false) => THROWAWAY_IS_FULL,
        });
        if host.network_mode.as_deref() == Some("none") && self.options.egress.is_none() {
            facts.limits.network =
                Some("The sandbox has no network. The user can list hosts in egress.allow.");
        }
        // The ids that own the host's files mean nothing in the container.
        if self.options.host_mounts().next().is_some() {
            trust_repositories(facts, "*");
        }
        if self.options.workspace.is_some() {
            facts.cwd = WORKSPACE.into();
        }
    }

    async fn can_reconnect(&self) -> Result<bool> {
        Ok(!self.container.spec.shared && self.container.runs().await?)
    }

    async fn close(&self) -> Result<()> {
        let Container { engine, id, spec, .. } = &*self.container;
        let removed = match &self.container.sweeper {
            Some(sweeper) => sweeper.sweep().await,
            None if spec.shared || self.services.is_some() => Ok(()),
            None => engine.remove(id, Force::EvenIfRunning).await,
        };
        if let Some(watch) = &self.watch {
            watch.finish().await;
        }
        removed
    }
}

struct Terminal {
    engine: Engine,
    exec: String,
}

#[async_trait]
impl Resize for Terminal {
    async fn resize(&self, size: PtySize) -> Result<()> {
        let size = ResizeExecOptions { height: size.rows, width: size.cols };
        let answer = self.engine.api.resize_exec(&self.exec, size).await;
        answer.map_err(|error| self.engine.failure("resize the terminal", &error))
    }
}
