//! The shell that remembers. Each command is a fresh shell; the host holds the state between
//! them, so it survives a lost sandbox and is never on a disk.

mod dump;
pub(crate) mod environment;
pub(crate) mod foreground;
pub(crate) mod jobs;
mod launch;
mod login;
mod state;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use errand_core::{
    Backend, ErrorKind, ExecRequest, Key, KeyKind, Process, Result, Settings, Stdin, keys,
};
use tokio::io::AsyncReadExt;
use tokio::sync::OnceCell;

use self::launch::Purpose;
use self::login::Login;
use self::state::{State, Variable, is_remembered};
use crate::output::TERMINAL;
use crate::session::locked;
use crate::{Call, Origin, ToolError};

const PASSTHROUGH: Key = Key::new(
    "terminal.env_passthrough",
    KeyKind::List,
    "",
    "Variables of errand's environment that commands and scripts get on every backend, secret or not.",
);

pub(crate) const KEYS: &[&Key] =
    &[&PASSTHROUGH, &login::INIT_FILES, &login::AUTO_SOURCE, &login::HOME_MODE];

pub(crate) struct Shell {
    start: String,
    login: Login,
    logged_in: OnceCell<()>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// Its `cwd` is empty until the login.
    state: State,
    /// The host's secret-named variables, kept in case one is admitted later.
    withheld: BTreeMap<String, Variable>,
    admitted: BTreeSet<String>,
    /// Admitted names whose values the state does not have yet.
    newly_admitted: Vec<String>,
    /// What the session's own commands have set.
    assigned: BTreeSet<String>,
}

/// A command to start.
pub(crate) struct Command<'a> {
    pub text: &'a str,
    /// An absolute directory, for this command alone.
    pub workdir: Option<String>,
    pub pty: bool,
}

/// What a script inherits from the session.
#[derive(Clone)]
pub(crate) struct Inheritance {
    pub cwd: String,
    pub env: BTreeMap<String, String>,
    pub umask: Option<u32>,
}

impl Shell {
    pub(crate) fn new(settings: &Settings, config_file: Option<&Path>) -> Result<Self> {
        let start: String = settings.get(&keys::CWD)?;
        let shell = Self {
            start: if matches!(start.as_str(), "auto" | "cwd") { ".".into() } else { start },
            login: Login::new(settings, config_file)?,
            logged_in: OnceCell::new(),
            memory: Mutex::default(),
        };
        shell.admit(settings.get(&PASSTHROUGH)?);
        Ok(shell)
    }

    pub(crate) fn admit(&self, names: Vec<String>) {
        let mut memory = locked(&self.memory);
        for name in names.into_iter().filter(|name| is_remembered(name)) {
            if memory.admitted.insert(name.clone()) {
                memory.newly_admitted.push(name);
            }
        }
    }

    /// Whether commands and scripts are kept from the host's variable `name`.
    pub(crate) fn withholds(&self, name: &str) -> bool {
        environment::is_secret(name) && !locked(&self.memory).admitted.contains(name)
    }

    pub(crate) fn resolve(&self, backend: &dyn Backend, path: &str) -> String {
        let home = self.login.home(backend);
        let cwd = match String::from_utf8_lossy(&locked(&self.memory).state.cwd) {
            cwd if cwd.is_empty() => {
                absolute(&self.start, &backend.facts().cwd, &backend.facts().home)
            }
            cwd => cwd.into_owned(),
        };
        absolute(path, &cwd, &home)
    }

    /// The allow-listed part of the target's environment, and what the session exported.
    pub(crate) async fn inheritance(
        &self,
        call: &Call,
        backend: &dyn Backend,
    ) -> Result<Inheritance, ToolError> {
        let state = self.snapshot(call, backend, Origin::Script).await?;
        let memory = locked(&self.memory);
        let passes = |name: &str| {
            environment::is_basic(name)
                || memory.assigned.contains(name)
                || memory.admitted.contains(name)
        };
        let variables = state.variables.iter().filter(|(name, _)| passes(name));
        Ok(Inheritance {
            env: variables
                .filter_map(|(name, variable)| Some((name.clone(), variable.in_environment()?)))
                .collect(),
            cwd: String::from_utf8_lossy(&state.cwd).into_owned(),
            umask: state.umask,
        })
    }

    pub(crate) async fn exec(
        &self,
        call: &Call,
        mut request: ExecRequest,
    ) -> Result<Process, ToolError> {
        let backend = call.backend().await?;
        let mut state = self.snapshot(call, &*backend, Origin::Direct).await?;
        if request.pty.is_some() {
            // A person is there to answer.
            state
                .variables
                .retain(|name, _| !environment::UNATTENDED.iter().any(|(quiet, _)| quiet == name));
        }
        let variables = state.variables.into_iter();
        let mut env: BTreeMap<_, _> = variables
            .filter_map(|(name, variable)| Some((name, variable.in_environment()?)))
            .collect();
        env.extend(request.env);
        request.env = env.into_iter().collect();
        request.clear_env = true;
        request.cwd.get_or_insert_with(|| String::from_utf8_lossy(&state.cwd).into_owned());
        Ok(backend.exec(request).await?)
    }

    /// The state now, as a caller of that origin may see it.
    async fn snapshot(
        &self,
        call: &Call,
        backend: &dyn Backend,
        origin: Origin,
    ) -> Result<State, ToolError> {
        let logging_in = self.logged_in.get_or_try_init(|| self.log_in(call, backend));
        call.cancel.run_until_cancelled(logging_in).await.ok_or_else(ToolError::interrupted)??;
        let memory = &mut *locked(&self.memory);
        for name in memory.newly_admitted.drain(..) {
            let of_host = || Some(Variable::exported(&std::env::var(&name).ok()?));
            if let Some(variable) = memory.withheld.remove(&name).or_else(of_host) {
                memory.state.variables.entry(name).or_insert(variable);
            }
        }
        let mut state = memory.state.clone();
        if origin == Origin::Script {
            state
                .variables
                .retain(|name, _| memory.admitted.contains(name) || !environment::is_secret(name));
        }
        Ok(state)
    }

    async fn log_in(&self, call: &Call, backend: &dyn Backend) -> Result<()> {
        let (mut state, notice) = self.login.first_state(backend).await?;
        notice.into_iter().for_each(|notice| call.session.events.notice(notice));
        state.cwd = self.resolve(backend, ".").into();
        let mut memory = locked(&self.memory);
        if backend.capabilities().host {
            let secret = |name: &String, variable: &mut Variable| {
                variable.flags.contains('x') && environment::is_secret(name)
            };
            memory.withheld = state.variables.extract_if(.., secret).collect();
        }
        memory.state = state;
        Ok(())
    }

    /// Starts a command: a job if it has no timeout. Returns the state that it starts from.
    async fn start(
        &self,
        call: &Call,
        backend: &dyn Backend,
        command: &Command<'_>,
        timeout: Option<Duration>,
    ) -> Result<(Process, State), ToolError> {
        let mut state = self.snapshot(call, backend, call.origin).await?;
        if let Some(workdir) = &command.workdir {
            state.cwd = workdir.clone().into();
        }
        if command.pty && state.exported("TERM").is_none_or(|term| term == "dumb") {
            state.export("TERM", "xterm-256color");
        }
        let purpose = if timeout.is_some() { Purpose::Command } else { Purpose::Job };
        if purpose == Purpose::Job && !state.variables.contains_key("PYTHONUNBUFFERED") {
            state.export("PYTHONUNBUFFERED", "1");
        }
        let mut request = launch::request(backend.facts(), &state, command.text, purpose);
        request.timeout = timeout;
        request.pty = command.pty.then_some(TERMINAL);
        request.stdin = if purpose == Purpose::Job { Stdin::Piped } else { Stdin::Null };
        let started = call.cancel.run_until_cancelled(backend.exec(request)).await;
        match (started.ok_or_else(ToolError::interrupted)?, &command.workdir) {
            (Ok(process), _) => Ok((process, state)),
            (Err(error), _)
                if !matches!(error.kind(), ErrorKind::NotDirectory | ErrorKind::Permission) =>
            {
                Err(error.into())
            }
            (Err(_), Some(workdir)) => {
                let message = format!(
                    "Nothing ran: the workdir {workdir} is missing or cannot be entered. Make it, or name another."
                );
                Err(ToolError::new(ErrorKind::NotFound.as_str(), message).with("exit_code", 126))
            }
            (Err(error), None) => Err(self.leave_lost_directory(backend, error).await),
        }
    }

    /// Moves the session to the nearest parent of a working directory that is gone, and returns
    /// the error for the call that found it so.
    pub(crate) async fn leave_lost_directory(
        &self,
        backend: &dyn Backend,
        cause: errand_core::Error,
    ) -> ToolError {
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
        let message = format!(
            "Nothing ran: the working directory {lost} is gone or cannot be entered. The session is now in {nearest}; run it again if that is the right place."
        );
        locked(&self.memory).state.cwd = nearest.into();
        ToolError::new("cwd_lost", message).with("exit_code", 126)
    }

    /// Takes in what a command changed. Returns false if it left no usable dump.
    fn absorb(&self, command: &Command<'_>, before: &State, dump: &[u8]) -> bool {
        let Some(mut after) = dump::parse(dump) else { return false };
        if command.workdir.is_some() || !after.cwd.starts_with(b"/") {
            after.cwd.clone_from(&before.cwd);
            after.variables.remove("OLDPWD");
            after.variables.extend(
                before.variables.get_key_value("OLDPWD").map(|(k, v)| (k.clone(), v.clone())),
            );
        }
        let mut memory = locked(&self.memory);
        let changed = after
            .variables
            .iter()
            .filter(|(name, variable)| before.variables.get(*name) != Some(variable));
        memory.assigned.extend(changed.map(|(name, _)| name.clone()));
        memory.state.merge(before, after);
        let Memory { assigned, state, .. } = &mut *memory;
        assigned.retain(|name| state.variables.contains_key(name));
        true
    }
}

/// `path` made absolute, without empty and `.` parts. Only the target can follow `..` rightly.
fn absolute(path: &str, cwd: &str, home: &str) -> String {
    let (base, rest) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (home, rest),
        _ if path.starts_with('/') => ("", path),
        _ => (cwd, path),
    };
    let parts = base.split('/').chain(rest.split('/')).filter(|part| !matches!(*part, "" | "."));
    format!("/{}", parts.collect::<Vec<_>>().join("/"))
}
