//! The settings of `execute_code`.

use errand_core::{Result, Settings};

use crate::targets::scripts::{Mode, Options};

errand_core::define_keys! { KEYS:
    MODE = "code_execution.mode", Choice(&["project", "strict"]), "project",
        "`project` runs scripts in the session's directory and Python environment. `strict` runs them in a temp dir, from which they reach the project through tools alone.";
    CONFINE = "code_execution.confine", Flag, "true",
        "Whether Landlock keeps a strict script from files outside its temp dir, where the target's kernel has it.";
    PYTHON = "code_execution.python", Text, "",
        "The target's Python for scripts, in place of `python3`. In project mode an active venv or conda environment comes first.";
    PERSISTENT = "code_execution.persistent", Flag, "false",
        "Whether variables and imports survive from one script to the next.";
    ECHO = "code_execution.echo", Flag, "false",
        "Whether the persistent interpreter shows the value of a script's last expression, and the figures that it leaves open, as a notebook does.";
    TIMEOUT = "code_execution.timeout", Number, "300",
        "The seconds that a script gets.";
    MAX_CALLS = "code_execution.max_tool_calls", Integer, "50",
        "The most tool calls of one script.";
    MAX_STDOUT = "code_execution.max_stdout_bytes", Integer, "50000",
        "The most bytes of a script's output in its result. The head and the tail are kept.";
    MAX_STDERR = "code_execution.max_stderr_bytes", Integer, "10000",
        "The most bytes of a script's stderr in its result.";
}

pub(super) fn options(settings: &Settings) -> Result<Options> {
    let mode = match (settings.get::<String>(&MODE)?.as_str(), settings.get(&CONFINE)?) {
        ("project", _) => Mode::Project,
        (_, true) => Mode::Confined,
        (_, false) => Mode::Strict,
    };
    let max_calls = settings.get(&MAX_CALLS)?;
    Ok(Options {
        mode,
        python: settings.get(&PYTHON)?,
        persistent: settings.get(&PERSISTENT)?,
        echo: settings.get(&ECHO)?,
        timeout: settings.seconds(&TIMEOUT)?,
        max_calls,
        over_budget: format!(
            "This script has reached its limit of {max_calls} tool calls (code_execution.max_tool_calls). Do the rest in another script."
        ),
        max_stdout: settings.get(&MAX_STDOUT)?,
        max_stderr: settings.get(&MAX_STDERR)?,
    })
}
