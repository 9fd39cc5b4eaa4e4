//! The shell's first state: the target's environment, the user's login files, and
//! the profile's HOME.

use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_core::{Backend, Error, ErrorKind, ExecRequest, Exit, Result, Settings, quote};

use super::aliases::LoginAliases;
use super::launch::{self, Purpose};
use super::state::{State, is_remembered};
use super::{absolute, dump, environment};
use crate::targets::offload::offload;

errand_core::define_keys! { KEYS:
    INIT_FILES = "terminal.shell_init_files", List, "",
        "Files on the target to source once, before the first command, in place of the usual login files.";
    AUTO_SOURCE = "terminal.auto_source_bashrc", Flag, "true",
        "Whether to source `/etc/profile`, the user's profile and `~/.bashrc`, and to read a zsh user's exported variables, when `shell_init_files` is empty.";
    TIMEOUT = "terminal.login_timeout", Number, "20",
        "The seconds that the login files get. If they take longer, the command runs without them, and the next one tries them once more.";
    HOME_MODE = "terminal.home_mode", Choice(&["auto", "real", "profile"]), "auto",
        "The HOME of commands and scripts: the account's (`real`), or `home/` beside the config file (`profile`). `auto` is `real`, unless errand runs in a container and that directory exists.";
}

/// Variables that matter only at an interactive prompt.
const INTERACTIVE: &[&str] =
    &["PS0", "PS1", "PS2", "PROMPT_COMMAND", "COLUMNS", "LINES", "MAILCHECK", "HISTSIZE", "TMOUT"];

pub(super) struct Login {
    files: Vec<String>,
    auto_source: bool,
    timeout: Duration,
    home_mode: String,
    profile: PathBuf,
}

/// Login files that time out are tried twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt {
    First,
    Last,
}

pub(super) struct FirstState {
    pub state: State,
    pub notices: Vec<String>,
    /// Whether the login files timed out, and the next command should try them again.
    pub will_retry: bool,
}

/// What `exec` in a login file does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exec {
    Runs,
    /// `exec` is ignored. That also loses its redirections, so this is used only for files that
    /// have already failed once.
    IsSkipped,
}

/// Why the login files gave no state.
enum LoginFailure {
    TimedOut,
    ShellGone,
}

impl Login {
    pub(super) fn new(settings: &Settings, config_file: Option<&Path>) -> Result<Self> {
        let home_mode: String = settings.get(&HOME_MODE)?;
        let profile = match config_file.and_then(|file| std::path::absolute(file).ok()) {
            Some(file) => file.with_file_name(""),
            None if home_mode == "profile" => settings.state_dir()?,
            None => PathBuf::new(),
        };
        let in_container =
            || ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists());
        let has_home = profile.is_absolute() && profile.join("home").is_dir();
        let home_mode = if home_mode == "auto" && !(has_home && in_container()) {
            "real".into()
        } else {
            home_mode
        };
        Ok(Self {
            files: settings.get(&INIT_FILES)?,
            auto_source: settings.get(&AUTO_SOURCE)?,
            timeout: settings.seconds(&TIMEOUT)?,
            home_mode,
            profile,
        })
    }

    /// The HOME of commands. Another machine cannot see the profile's directory, so there it is a
    /// directory of that name under the account's home.
    pub(super) fn home(&self, backend: &dyn Backend) -> String {
        let real = &backend.facts().home;
        match (self.home_mode.as_str(), backend.capabilities().has_all_host_files()) {
            ("profile" | "auto", true) => self.profile.join("home").to_string_lossy().into_owned(),
            ("profile", false) => {
                let name = self.profile.file_name().unwrap_or("default".as_ref()).to_string_lossy();
                absolute(&format!("~/.errand/profiles/{name}/home"), "/", real)
            }
            _ => real.clone(),
        }
    }

    pub(super) async fn first_state(
        &self,
        backend: &dyn Backend,
        attempt: Attempt,
    ) -> Result<FirstState> {
        let facts = backend.facts();
        let mut state = State { cwd: facts.cwd.clone().into(), ..State::default() };
        for (name, value) in facts.env.iter().filter(|(name, _)| is_remembered(name)) {
            state.export(name, value);
        }
        state.export("HOME", &facts.home);
        let (mut notices, mut will_retry) = (Vec::new(), false);
        let exports_functions = facts.env.keys().any(|name| name.starts_with("BASH_FUNC_"));
        if !self.files.is_empty() || self.auto_source || exports_functions {
            match self.read_files(backend, &state, attempt).await? {
                Ok(sourced) => {
                    state = sourced;
                    notices = self.remarks(&std::mem::take(&mut state.note));
                    if attempt == Attempt::Last {
                        notices.push("The login files have now been read.".into());
                    }
                }
                Err(why) => {
                    will_retry =
                        matches!((&why, attempt), (LoginFailure::TimedOut, Attempt::First));
                    notices.push(self.explain(&why, will_retry));
                }
            }
        }
        state.variables.retain(|name, _| !INTERACTIVE.contains(&name.as_str()));
        environment::UNATTENDED.iter().for_each(|(name, value)| state.export(name, value));
        let home = self.home(backend);
        if home != facts.home {
            make_home(backend, &home).await?;
        }
        state.export("HOME", &home);
        state.export("HERMES_REAL_HOME", &facts.home);
        Ok(FirstState { state, notices, will_retry })
    }

    async fn read_files(
        &self,
        backend: &dyn Backend,
        state: &State,
        attempt: Attempt,
    ) -> Result<Result<State, LoginFailure>> {
        if attempt == Attempt::First {
            match self.source(backend, state, Exec::Runs).await? {
                Err(LoginFailure::ShellGone) => {}
                outcome => return Ok(outcome),
            }
        }
        self.source(backend, state, Exec::IsSkipped).await
    }

    async fn source(
        &self,
        backend: &dyn Backend,
        state: &State,
        exec: Exec,
    ) -> Result<Result<State, LoginFailure>> {
        let (facts, aliases) = (backend.facts(), LoginAliases::default());
        let script = self.script(&facts.home, exec);
        let mut request = launch::request(facts, state, &aliases, &script, Purpose::Login);
        request.cwd = Some("/".into());
        request.timeout = Some(self.timeout);
        let control = backend.exec(request).await.map_err(before_the_command)?.control;
        let outcome = control.wait().await;
        if outcome.exit == Exit::Lost {
            return Err(Error::new(
                ErrorKind::Lost,
                "the backend was lost while the login files were read",
            ));
        }
        if outcome.timed_out {
            return Ok(Err(LoginFailure::TimedOut));
        }
        let sourced = offload(outcome.side.len(), move || dump::parse(&outcome.side)).await;
        Ok(sourced.ok_or(LoginFailure::ShellGone))
    }

    /// Builds the login script. In `__errand_note` it records the index of each init file that it
    /// cannot read, `zsh` if reading zsh's variables failed, and `end` if it runs to its end.
    fn script(&self, home: &str, exec: Exec) -> String {
        let mut script = String::from(include_str!("scripts/login.sh"));
        if exec == Exec::IsSkipped {
            script += "__errand_skip_exec\n";
        }
        for (index, file) in self.files.iter().enumerate() {
            let file = quote(&absolute(file, home, home));
            script += &format!("if __errand_is_readable {file} {index}; then \\. {file}; fi\n");
        }
        if self.files.is_empty() && self.auto_source {
            script += "__errand_system_profile\n__errand_find_user_files\n\\. \"$__errand_profile\"\n\\. \"$__errand_rc\"\n__errand_read_zsh\n";
        }
        script + "__errand_note=\"$__errand_note end\"\n__errand_finish\n"
    }

    /// The notices for what the script noted.
    fn remarks(&self, note: &[u8]) -> Vec<String> {
        let noted = |word: &str| note.split(|byte| *byte == b' ').any(|it| it == word.as_bytes());
        let files = self.files.iter().enumerate().filter(|(index, _)| noted(&index.to_string()));
        let missing: Vec<&str> = files.map(|(_, file)| file.as_str()).collect();
        let mut notices = Vec::new();
        if !missing.is_empty() {
            notices.push(format!(
                "Skipped these files of terminal.shell_init_files, which are missing or cannot be read: {}.",
                missing.join(", ")
            ));
        }
        if noted("zsh") {
            notices.push(
                "A login file of zsh ended or replaced the shell, so its variables are missing."
                    .into(),
            );
        }
        if !noted("end") {
            notices.push(
                "A login file ended the shell, so what follows that point was not read.".into(),
            );
        }
        notices
    }

    fn explain(&self, why: &LoginFailure, will_retry: bool) -> String {
        let slow = format!("took over {} s (terminal.login_timeout)", self.timeout.as_secs_f64());
        if will_retry {
            return format!(
                "The login files {slow}, so this ran without them. The next command tries them once more."
            );
        }
        let what = match why {
            LoginFailure::TimedOut => &slow,
            LoginFailure::ShellGone => "replaced or killed the shell",
        };
        let remedy = if self.files.is_empty() {
            "set terminal.auto_source_bashrc to false"
        } else {
            "take them out of terminal.shell_init_files"
        };
        format!("The login files {what}, so commands run without them. Mend them, or {remedy}.")
    }
}

async fn make_home(backend: &dyn Backend, home: &str) -> Result<()> {
    let request = ExecRequest::new(["mkdir", "-p", "-m", "700", home]);
    let control = backend.exec(request).await.map_err(before_the_command)?.control;
    if control.wait().await.exit == Exit::Code(0) {
        return Ok(());
    }
    let why = format!(
        "cannot make the profile's home, {home}: make it, or set terminal.home_mode to real"
    );
    Err(Error::new(ErrorKind::Config, why))
}

/// Clears `may_have_started`: even if this step ran, the caller's own command did not.
fn before_the_command(error: Error) -> Error {
    Error::new(error.kind(), error.to_string())
}
