//! The shell's state. Each command runs in a fresh shell, and the host holds the state between
//! them, so it survives a lost sandbox. Only a checkpoint or a snapshot puts some of it on a disk.

mod aliases;
mod dump;
mod environment;
mod held;
mod launch;
pub(crate) mod login;
mod saved_state;
mod state;
mod words;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Facts, Process, Result, Settings, Stdin, keys,
};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;

use self::held::ShellStore;
use self::launch::Purpose;
use self::login::{Attempt, Login};
use self::saved_state::SavedShell;
use self::state::State;
use super::egress::Gate;
use super::offload::offload;
use super::paths::{absolute, moved};
use super::{Context, Failure, Report, Reporter, Secrets};
use crate::output::TERMINAL;

/// No system takes a longer path.
pub(crate) const MAX_PATH: usize = 64 << 10;

errand_core::define_keys! { KEYS:
    PASSTHROUGH = "terminal.env_passthrough", List, "",
        "Variables of errand's environment that commands and scripts get on every backend, secret or not.";
}

pub(crate) struct Shell {
    start: String,
    login: Login,
    gate: Option<Arc<Gate>>,
    /// The variables of `egress.secrets`, which can never be admitted.
    kept_out: Vec<String>,
    /// Held while the login files are read.
    logging_in: tokio::sync::Mutex<()>,
    held: Arc<Mutex<ShellStore>>,
    report: Reporter,
}

/// A command to start.
pub(crate) struct Command<'a> {
    pub text: &'a str,
    /// An absolute directory, for this command alone.
    pub workdir: Option<String>,
    pub pty: bool,
}

/// What a script inherits from the shell.
#[derive(Clone)]
pub(crate) struct Inheritance {
    pub cwd: String,
    pub env: BTreeMap<String, String>,
    pub umask: Option<u32>,
}

/// Which of the exported variables a script gets. It never gets a secret-named one unless that has
/// been admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExportScope {
    All,
    /// Only the basic variables, those that commands set, and, on a target other than the host,
    /// those of the target's own environment.
    Narrow,
}

impl Shell {
    pub(super) fn new(
        settings: &Settings,
        gate: Option<Arc<Gate>>,
        report: Reporter,
    ) -> Result<Self> {
        let start: String = settings.get(&keys::CWD)?;
        let shell = Self {
            start: if matches!(start.as_str(), "auto" | "cwd") { ".".into() } else { start },
            login: Login::new(settings, settings.boundary.config_file.as_deref())?,
            gate,
            kept_out: settings.boundary.secrets.clone(),
            logging_in: tokio::sync::Mutex::default(),
            held: Arc::default(),
            report,
        };
        let admitted: Vec<String> = settings.get(&PASSTHROUGH)?;
        for name in &admitted {
            let value = settings.variable(name).unwrap_or_default();
            if let Some(secret) = shell.gate.as_ref().and_then(|it| it.egress.secret_in(&value)) {
                let why =
                    format!("{name} would bring in the value of the secret {secret}: take it out");
                return Err(settings.invalid(&PASSTHROUGH, why));
            }
        }
        shell.admit(admitted);
        Ok(shell)
    }

    pub(crate) fn admit(&self, mut names: Vec<String>) {
        names.retain(|name| !self.kept_out.contains(name));
        self.held.lock().admit(names);
    }

    /// Copies the working directory and the admitted variables of `leader`.
    pub(super) fn inherit_from(&self, leader: &Self, of_leader: &dyn Backend) {
        let cwd = leader.resolve(of_leader, ".");
        let admitted = leader.held.lock().admitted.iter().cloned().collect();
        let mut held = self.held.lock();
        held.admit(admitted);
        Arc::make_mut(&mut held.state).cwd = cwd.into();
    }

    /// Whether the host's variable `name` is hidden from commands and scripts.
    pub(crate) fn withholds(&self, name: &str) -> bool {
        environment::is_secret(name) && !self.held.lock().admitted.contains(name)
    }

    pub(crate) fn resolve(&self, backend: &dyn Backend, path: &str) -> String {
        let cwd = match String::from_utf8_lossy(&self.held.lock().state.cwd) {
            cwd if cwd.is_empty() => return self.resolve_from_start(backend, path),
            cwd => cwd.into_owned(),
        };
        absolute(path, &cwd, &self.login.home(backend))
    }

    /// Like [`resolve`](Self::resolve), but relative to the starting directory instead of the
    /// current one.
    pub(super) fn resolve_from_start(&self, backend: &dyn Backend, path: &str) -> String {
        let start = absolute(&self.start, &backend.facts().cwd, &backend.facts().home);
        absolute(path, &start, &self.login.home(backend))
    }

    /// The values of the secret-named variables that are single words.
    pub(crate) fn secrets(&self) -> Vec<String> {
        let state = self.held.lock().state.clone();
        let secrets = state.variables.iter().filter(|(name, _)| environment::is_secret(name));
        let values = secrets.filter_map(|(_, it)| std::str::from_utf8(it.value.as_ref()?).ok());
        values.filter(|value| !value.contains(char::is_whitespace)).map(String::from).collect()
    }

    /// The names of the variables that commands have set, and that no snapshot holds.
    pub(crate) fn unsaved_variables(&self) -> Vec<String> {
        let held = self.held.lock();
        let is_left_out = |name: &&String| {
            environment::is_secret(name) && held.state.variables.contains_key(*name)
        };
        held.assigned.iter().filter(is_left_out).cloned().collect()
    }

    /// Returns a function that serialises what commands have changed in the state, for a checkpoint
    /// or a snapshot.
    pub(super) fn carried(&self) -> impl Fn() -> Vec<u8> + Send + 'static {
        let held = self.held.clone();
        move || postcard::to_stdvec(&SavedShell::of(&held.lock())).unwrap_or_default()
    }

    /// Stores the state that a snapshot's shell [`carried`](Self::carried), to be applied after the
    /// login.
    pub(super) fn inherit(&self, carried: &[u8]) {
        let SavedShell { cwd, .. } = postcard::from_bytes(carried).unwrap_or_default();
        let mut held = self.held.lock();
        Arc::make_mut(&mut held.state).cwd = cwd;
        held.inherited = Some(carried.into());
    }

    /// Applies the state that another shell [`carried`](Self::carried). `moves` maps that shell's
    /// directories to directories here. If its working directory is outside them all, this shell
    /// keeps its own.
    pub(super) async fn take_over(
        &self,
        context: &Context,
        backend: &dyn Backend,
        carried: &[u8],
        mut moves: impl Iterator<Item = (String, String)>,
    ) -> Result<(), Failure> {
        if carried.is_empty() {
            // No shell had started when that checkpoint was taken.
            return Ok(());
        }
        let damaged = |_| Error::new(ErrorKind::Other, "the checkpoint's shell state is damaged");
        let mut carried: SavedShell = postcard::from_bytes(carried).map_err(damaged)?;
        let cwd = moves.find_map(|(from, to)| moved(&carried.cwd, from.as_bytes(), to.as_bytes()));
        let before = self.snapshot(context, backend, Secrets::Shown).await?;
        carried.cwd = cwd.unwrap_or_default();
        self.held.lock().absorb(&before, carried.lay_over(&before, backend.facts().bash.is_some()));
        Ok(())
    }

    pub(crate) async fn inheritance(
        &self,
        context: &Context,
        backend: &Arc<dyn Backend>,
        share: ExportScope,
    ) -> Result<Inheritance, Failure> {
        let mut state = self.snapshot(context, &**backend, Secrets::Hidden).await?;
        let (size, held, backend) = (state.size(), self.held.clone(), backend.clone());
        let inherit = move || {
            let (facts, on_host) = (backend.facts(), backend.capabilities().has_host_environment());
            if share == ExportScope::Narrow {
                let held = held.lock();
                state.variables.retain(|name, _| {
                    environment::is_basic(name)
                        || held.assigned.contains(name)
                        || held.admitted.contains(name)
                        || held.given.contains_key(name)
                        || (!on_host && facts.env.contains_key(name))
                });
            }
            let mut env = state.environment();
            if share == ExportScope::All || !on_host {
                env.extend(launch::unassignable(facts, Purpose::Job));
            }
            Inheritance { env, cwd: String::from_utf8_lossy(&state.cwd).into(), umask: state.umask }
        };
        Ok(offload(size, inherit).await)
    }

    pub(crate) async fn exec(
        &self,
        context: &Context,
        backend: &dyn Backend,
        mut request: ExecRequest,
    ) -> Result<Process, Failure> {
        let mut state = self.snapshot(context, backend, context.secrets).await?;
        if request.pty.is_some() {
            // This is interactive use, so drop the variables that suppress pagers and prompts.
            state
                .variables
                .retain(|name, _| !environment::UNATTENDED.iter().any(|(quiet, _)| quiet == name));
            ensure_a_locale(&mut state, backend.facts());
        }
        request.cwd = Some(self.resolve(backend, request.cwd.as_deref().unwrap_or(".")));
        let mut env = offload(state.size(), move || state.environment()).await;
        env.extend(launch::unassignable(backend.facts(), Purpose::Job).chain(request.env));
        request.env = env.into_iter().collect();
        request.clear_env = true;
        Ok(backend.exec(request).await?)
    }

    /// A copy of the current state. It reads the login files first, if that has not been done.
    async fn snapshot(
        &self,
        context: &Context,
        backend: &dyn Backend,
        secrets: Secrets,
    ) -> Result<State, Failure> {
        context.unless_cancelled(self.log_in(backend)).await??;
        let (state, admitted, given) = {
            let mut held = self.held.lock();
            if let Some(gate) = &self.gate {
                held.give(gate.variables());
            }
            (held.current(), held.admitted.clone(), held.given.clone())
        };
        let size = state.size();
        let copy = move || {
            let mut state = Arc::unwrap_or_clone(state);
            if secrets == Secrets::Hidden {
                state.variables.retain(|name, _| {
                    admitted.contains(name)
                        || given.contains_key(name)
                        || !environment::is_secret(name)
                });
            }
            state
        };
        Ok(offload(size, copy).await)
    }

    /// Reads the login files, unless that has been done. Concurrent requests share one attempt.
    pub(super) async fn log_in(&self, backend: &dyn Backend) -> Result<()> {
        let (tries, attempt) = match &*self.held.lock() {
            ShellStore { logins: 0, .. } => (0, Attempt::First),
            ShellStore { logins, provisional: Some(_), .. } => (*logins, Attempt::Last),
            _ => return Ok(()),
        };
        let _turn = self.logging_in.lock().await;
        if self.held.lock().logins > tries {
            return Ok(());
        }
        let mut first = self.login.first_state(backend, attempt).await?;
        first.notices.into_iter().map(Report::Notice).for_each(&*self.report);
        first.state.cwd = self.resolve(backend, ".").into();
        let on_host = backend.capabilities().has_host_environment();
        let mut held = self.held.lock();
        held.log_in(first.state, on_host, first.will_retry);
        if let Some(carried) = held.inherited.take() {
            let carried: SavedShell = postcard::from_bytes(&carried).unwrap_or_default();
            let before = held.current();
            held.absorb(&before, carried.lay_over(&before, backend.facts().bash.is_some()));
        }
        Ok(())
    }

    /// Starts a command, as a job if it has no timeout. Also returns the state that it starts from.
    pub(super) async fn start(
        &self,
        context: &Context,
        backend: &Arc<dyn Backend>,
        command: &Command<'_>,
        timeout: Option<Duration>,
    ) -> Result<(Process, State), Failure> {
        let (request, state) = self.prepare(context, backend, command, timeout).await?;
        Ok((self.launch(context, &**backend, command, request).await?, state))
    }

    /// The first half of [`start`](Self::start).
    pub(super) async fn prepare(
        &self,
        context: &Context,
        backend: &Arc<dyn Backend>,
        command: &Command<'_>,
        timeout: Option<Duration>,
    ) -> Result<(ExecRequest, State), Failure> {
        let mut state = self.snapshot(context, &**backend, context.secrets).await?;
        if let Some(workdir) = &command.workdir {
            state.cwd = workdir.clone().into();
        }
        let purpose = match (timeout, command.pty) {
            (None, _) => Purpose::Job,
            (Some(_), true) => Purpose::CommandOnTerminal,
            (Some(_), false) => Purpose::Command,
        };
        if command.pty {
            if state.exported("TERM").is_none_or(|term| term == "dumb") {
                state.export("TERM", "xterm-256color");
            }
            ensure_a_locale(&mut state, backend.facts());
            // A job's terminal can be typed into, so there git may open an editor.
            let (name, no_editor) = environment::NO_EDITOR;
            if purpose == Purpose::Job && state.exported(name).is_some_and(|it| it == no_editor) {
                state.variables.remove(name);
            }
        }
        if purpose == Purpose::Job && !state.variables.contains_key("PYTHONUNBUFFERED") {
            state.export("PYTHONUNBUFFERED", "1");
        }
        let (size, text) = (state.size() + command.text.len(), command.text.to_owned());
        let (owner, aliases) = (backend.clone(), self.held.lock().login_aliases.clone());
        let build =
            move || (launch::request(owner.facts(), &state, &aliases, &text, purpose), state);
        let (mut request, state) = offload(size, build).await;
        request.timeout = timeout;
        request.pty = command.pty.then_some(TERMINAL);
        request.stdin = if purpose == Purpose::Job { Stdin::Piped } else { Stdin::Null };
        Ok((request, state))
    }

    /// The second half of `start`: runs the `request` that was prepared for `command`.
    pub(super) async fn launch(
        &self,
        context: &Context,
        backend: &dyn Backend,
        command: &Command<'_>,
        request: ExecRequest,
    ) -> Result<Process, Failure> {
        match (context.unless_cancelled(backend.exec(request)).await?, &command.workdir) {
            (Ok(process), _) => Ok(process),
            (Err(error), _)
                if !matches!(error.kind(), ErrorKind::NotDirectory | ErrorKind::Permission) =>
            {
                Err(error.into())
            }
            (Err(_), Some(workdir)) => Err(Failure::NoWorkdir(workdir.clone())),
            (Err(error), None) => Err(self.leave_lost_directory(backend, error).await),
        }
    }

    /// Handles a working directory that no longer exists. It moves the shell to the nearest
    /// existing ancestor, and returns the error for the request that ran into it.
    pub(crate) async fn leave_lost_directory(
        &self,
        backend: &dyn Backend,
        cause: Error,
    ) -> Failure {
        let lost = self.resolve(backend, ".");
        let mut request = ExecRequest::new([
            "/bin/sh",
            "-c",
            include_str!("shell/scripts/nearest.sh"),
            "sh",
            &lost,
        ]);
        request.cwd = Some("/".into());
        let mut nearest = String::new();
        if let Ok(mut process) = backend.exec(request).await {
            let _ =
                (&mut process.stdout).take(lost.len() as u64).read_to_string(&mut nearest).await;
        }
        if nearest == lost || !nearest.starts_with('/') {
            return cause.into();
        }
        Arc::make_mut(&mut self.held.lock().state).cwd = nearest.clone().into();
        Failure::DirectoryLost { lost, nearest }
    }

    /// Merges a command's changes into the state. Returns false if the command left no usable dump.
    pub(super) async fn absorb(&self, command: &Command<'_>, before: State, dump: Bytes) -> bool {
        let (held, had_workdir) = (self.held.clone(), command.workdir.is_some());
        let size = before.size() + dump.len();
        let absorb = move || {
            let Some(mut after) = dump::parse(&dump) else { return false };
            if had_workdir || !after.cwd.starts_with(b"/") || after.cwd.len() > MAX_PATH {
                after.cwd.clone_from(&before.cwd);
                after.variables.remove("OLDPWD");
                after.variables.extend(
                    before.variables.get_key_value("OLDPWD").map(|(k, v)| (k.clone(), v.clone())),
                );
            }
            aliases::put_back(&before, &mut after);
            held.lock().absorb(&before, after);
            true
        };
        offload(size, absorb).await
    }
}

/// With no locale, programs on a terminal show text that is not ASCII as escapes.
fn ensure_a_locale(state: &mut State, facts: &Facts) {
    if ["LC_ALL", "LC_CTYPE", "LANG"]
        .iter()
        .all(|name| state.exported(name).is_none_or(|it| it.is_empty()))
    {
        state.export("LANG", if facts.os == "Darwin" { "en_US.UTF-8" } else { "C.UTF-8" });
    }
}
