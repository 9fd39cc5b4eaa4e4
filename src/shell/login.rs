//! The state that a session starts with: the target's environment, the user's login files, and
//! the profile's HOME.

use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Exit, Key, KeyKind, Result, Settings, quote,
};

use super::launch::{self, Purpose};
use super::state::{State, is_remembered};
use super::{absolute, dump, environment};

pub(super) const INIT_FILES: Key = Key::new(
    "terminal.shell_init_files",
    KeyKind::List,
    "",
    "Files on the target to source once, at a session's first command, in place of the usual login files.",
);
pub(super) const AUTO_SOURCE: Key = Key::new(
    "terminal.auto_source_bashrc",
    KeyKind::Flag,
    "true",
    "Whether to source `/etc/profile`, the user's profile and `~/.bashrc` when `shell_init_files` is empty.",
);
pub(super) const HOME_MODE: Key = Key::new(
    "terminal.home_mode",
    KeyKind::Choice(&["auto", "real", "profile"]),
    "auto",
    "The HOME of commands and scripts: the account's (`real`), or `home/` beside the config file (`profile`). `auto` is `real`, unless errand runs in a container and that directory exists.",
);

/// Login files that take longer are given up on.
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// What only a person at a prompt has a use for.
const INTERACTIVE: &[&str] =
    &["PS0", "PS1", "PS2", "PROMPT_COMMAND", "COLUMNS", "LINES", "MAILCHECK", "HISTSIZE"];

pub(super) struct Login {
    files: Vec<String>,
    auto_source: bool,
    home_mode: String,
    profile: PathBuf,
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
            home_mode,
            profile,
        })
    }

    /// The session's HOME. Another machine cannot see the profile's directory, so there it is a
    /// directory of that name under the account's home.
    pub(super) fn home(&self, backend: &dyn Backend) -> String {
        let real = &backend.facts().home;
        match (self.home_mode.as_str(), backend.capabilities().host) {
            ("profile" | "auto", true) => self.profile.join("home").to_string_lossy().into_owned(),
            ("profile", false) => {
                let name = self.profile.file_name().unwrap_or("default".as_ref()).to_string_lossy();
                absolute(&format!("~/.errand/profiles/{name}/home"), "/", real)
            }
            _ => real.clone(),
        }
    }

    /// The first state, and a notice if the login files could not be read.
    pub(super) async fn first_state(
        &self,
        backend: &dyn Backend,
    ) -> Result<(State, Option<String>)> {
        let facts = backend.facts();
        let mut state = State { cwd: facts.cwd.clone().into(), ..State::default() };
        for (name, value) in facts.env.iter().filter(|(name, _)| is_remembered(name)) {
            state.export(name, value);
        }
        state.export("HOME", &facts.home);
        let mut notice = None;
        if let Some(script) = self.script(backend) {
            match source(backend, &state, &script).await? {
                Ok(sourced) => state = sourced,
                Err(why) => {
                    notice = Some(format!(
                        "The login files {why}, so commands run without them. Mend them, or set terminal.auto_source_bashrc to false."
                    ));
                }
            }
        }
        state.variables.retain(|name, _| !INTERACTIVE.contains(&name.as_str()));
        // With no one to answer, `cp -i` would silently copy nothing.
        state.aliases.retain(|name, _| !matches!(&name[..], b"rm" | b"cp" | b"mv" | b"ln"));
        environment::UNATTENDED.iter().for_each(|(name, value)| state.export(name, value));
        let home = self.home(backend);
        if home != facts.home {
            make_home(backend, &home).await?;
        }
        state.export("HOME", &home);
        state.export("HERMES_REAL_HOME", &facts.home);
        Ok((state, notice))
    }

    fn script(&self, backend: &dyn Backend) -> Option<String> {
        let facts = backend.facts();
        let mut script = String::from(include_str!("scripts/login.sh"));
        if !self.files.is_empty() {
            for file in &self.files {
                let file = quote(&absolute(file, &facts.home, &facts.home));
                script += &format!("[ ! -r {file} ] || . {file}\n");
            }
        } else if self.auto_source {
            script += "__errand_system_profile\n__errand_find_user_files\n. \"$__errand_profile\"\n. \"$__errand_rc\"\n";
        } else if !facts.env.keys().any(|name| name.starts_with("BASH_FUNC_")) {
            return None;
        }
        Some(script + "__errand_extend_path \"$__errand_path\"\n__errand_drop_completion\n")
    }
}

async fn source(
    backend: &dyn Backend,
    state: &State,
    script: &str,
) -> Result<Result<State, String>> {
    let mut request = launch::request(backend.facts(), state, script, Purpose::Login);
    request.cwd = Some("/".into());
    request.timeout = Some(TIME_LIMIT);
    let control = backend.exec(request).await.map_err(before_the_command)?.control;
    let outcome = control.wait().await;
    if outcome.exit == Exit::Lost {
        return Err(Error::new(
            ErrorKind::Lost,
            "the backend was lost while the login files were read",
        ));
    }
    if outcome.timed_out {
        return Ok(Err(format!("took over {} s", TIME_LIMIT.as_secs())));
    }
    Ok(dump::parse(&outcome.side).ok_or_else(|| "replaced or ended the shell".into()))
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

/// Whatever became of this step, the caller's own command has not started.
fn before_the_command(error: Error) -> Error {
    Error::new(error.kind(), error.to_string())
}
