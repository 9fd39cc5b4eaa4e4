//! The settings of code execution.

use std::time::Duration;

use errand_core::KeyKind::{Choice, Flag, Integer, Number, Text};
use errand_core::{Key, Result, Settings};

const MODE: Key = Key::new(
    "code_execution.mode",
    Choice(&["project", "strict"]),
    "project",
    "`project` runs scripts in the session's directory and Python environment. `strict` runs them in a temp dir, from which they reach the project through tools alone.",
);
const CONFINE: Key = Key::new(
    "code_execution.confine",
    Flag,
    "true",
    "Whether Landlock keeps a strict script from files outside its temp dir, where the target's kernel has it.",
);
const PYTHON: Key = Key::new(
    "code_execution.python",
    Text,
    "",
    "The target's Python for scripts, in place of `python3`. In project mode an active venv or conda environment comes first.",
);
const PERSISTENT: Key = Key::new(
    "code_execution.persistent",
    Flag,
    "false",
    "Whether variables and imports survive from one script to the next.",
);
const TIMEOUT: Key =
    Key::new("code_execution.timeout", Number, "300", "The seconds that a script gets.");
const MAX_CALLS: Key =
    Key::new("code_execution.max_tool_calls", Integer, "50", "The most tool calls of one script.");
const MAX_STDOUT: Key = Key::new(
    "code_execution.max_stdout_bytes",
    Integer,
    "50000",
    "The most bytes of a script's output in its result. The head and the tail are kept.",
);
const MAX_STDERR: Key = Key::new(
    "code_execution.max_stderr_bytes",
    Integer,
    "10000",
    "The most bytes of a script's stderr in its result.",
);

pub(crate) const KEYS: &[&Key] =
    &[&MODE, &CONFINE, &PYTHON, &PERSISTENT, &TIMEOUT, &MAX_CALLS, &MAX_STDOUT, &MAX_STDERR];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Project,
    /// Strict, with confinement turned off.
    Strict,
    Confined,
}

impl Mode {
    /// As `_errand_run.py` knows it.
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Project => "project",
            Self::Strict => "strict",
            Self::Confined => "confined",
        }
    }
}

pub(crate) struct Options {
    pub mode: Mode,
    pub python: Option<String>,
    pub persistent: bool,
    pub timeout: Duration,
    pub max_calls: usize,
    pub max_stdout: usize,
    pub max_stderr: usize,
}

impl Options {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let mode = match (settings.get::<String>(&MODE)?.as_str(), settings.get(&CONFINE)?) {
            ("project", _) => Mode::Project,
            (_, true) => Mode::Confined,
            (_, false) => Mode::Strict,
        };
        Ok(Self {
            mode,
            python: settings.get(&PYTHON)?,
            persistent: settings.get(&PERSISTENT)?,
            timeout: settings.seconds(&TIMEOUT)?,
            max_calls: settings.get(&MAX_CALLS)?,
            max_stdout: settings.get(&MAX_STDOUT)?,
            max_stderr: settings.get(&MAX_STDERR)?,
        })
    }
}
