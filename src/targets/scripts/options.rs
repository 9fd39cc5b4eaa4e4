//! How scripts are run.

use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Project,
    /// Strict, with confinement turned off.
    Strict,
    Confined,
}

impl Mode {
    /// The mode's name in `_errand_run.py`.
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
    /// Whether the persistent interpreter prints a last expression.
    pub echo: bool,
    pub timeout: Duration,
    pub max_calls: usize,
    /// The error that a request past `max_calls` gets.
    pub over_budget: String,
    pub max_stdout: usize,
    pub max_stderr: usize,
}
