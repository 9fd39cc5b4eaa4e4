//! `terminal`.

use std::time::Duration;

use errand_core::{Error, ErrorKind, Result, Settings};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exit_codes::meaning;
use super::process;
use crate::output::Form;
use crate::targets::Ending;
use crate::targets::jobs::{Alerts, Lifetime};
use crate::targets::shell::Command;
use crate::tool::{Behaviour, Seconds, coerce};
use crate::{Call, Tool, ToolError};

errand_core::define_keys! { KEYS:
    TIMEOUT = "terminal.timeout", Number, "180",
        "The seconds that a command gets unless the call says otherwise, and the longest `wait` for a job.";
    MAX_TIMEOUT = "terminal.max_foreground_timeout", Number, "600",
        "The longest `timeout` that a call may give a command in the foreground.";
    MAX_OUTPUT = "tool_output.max_bytes", Integer, "50000",
        "The most characters of a command's output in a result. The head and the tail are kept.";
}

const MAX_PATTERNS: usize = 64;

const LEAST_HEARTBEAT: Duration = Duration::from_secs(60);

const DESCRIPTION: &str = "Run a shell command. The working directory, variables, functions, aliases and umask \
carry over to the next call, so `cd` and an activated venv last. stderr is merged into `output`, and stdin is empty. \
Long output is cut; the file `full_output_path` has more. For a server or anything long or \
interactive, set `background` and follow it with `process`; by default jobs end with the session. Git opens an editor only in a job with `pty`. \
To read, search or edit files, prefer the file tools.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// Run by bash, or by sh if there is none.
    command: String,
    /// Seconds until it and all that it started are killed.
    timeout: Option<Seconds>,
    /// A directory for this call alone.
    workdir: Option<String>,
    /// Start a job and return its `session_id` at once.
    #[serde(default)]
    #[schemars(extend("x-direct" = true))]
    background: bool,
    /// Run on a terminal, as a REPL needs.
    #[serde(default)]
    #[schemars(extend("x-direct" = true))]
    pty: bool,
    /// For a job: report its end in a later result's `notifications`.
    #[serde(default)]
    #[schemars(extend("x-direct" = true))]
    notify_on_complete: bool,
    /// For a job: report lines that hold one of these texts, at most once in 15 s.
    #[schemars(extend("x-direct" = true))]
    watch_patterns: Option<Vec<String>>,
    /// Give the exact output, with its outer line ends and escape sequences.
    #[serde(default)]
    raw: bool,
    /// For a job: report new output every this many seconds (60 or more), and its end.
    #[schemars(extend("x-direct" = true))]
    heartbeat: Option<Seconds>,
    /// For a job: it outlives the session, and a later one's `process` finds it.
    #[serde(default)]
    #[schemars(extend("x-direct" = true))]
    persist_on_release: bool,
    /// Another name: `true` is `notify_on_complete`, and a list is `watch_patterns`.
    #[serde(default)]
    #[schemars(extend("x-direct" = true, "x-hidden" = true))]
    notify: Value,
}

impl Arguments {
    fn alerts(&mut self, call: &Call) -> Result<Alerts, ToolError> {
        let mut patterns = self.watch_patterns.take().unwrap_or_default();
        let mut on_complete = self.notify_on_complete;
        let notify = self.notify.take();
        if !notify.is_null() {
            match coerce(notify.clone(), &json!({"type": "boolean"})) {
                Ok(flag) => on_complete |= flag == true,
                Err(_) => {
                    let list =
                        coerce(notify, &json!({"type": "array", "items": {"type": "string"}}));
                    let list = list.map_err(|_| {
                        ToolError::invalid("`notify` must be true, false or a list of texts.")
                    })?;
                    patterns
                        .extend(serde_json::from_value::<Vec<String>>(list).into_iter().flatten());
                }
            }
        }
        patterns.retain(|pattern| !pattern.is_empty());
        if patterns.len() > MAX_PATTERNS {
            return Err(ToolError::new(
                ErrorKind::TooLarge.as_str(),
                format!("Give {MAX_PATTERNS} `watch_patterns` at most."),
            ));
        }
        let heartbeat = self.heartbeat.and_then(Seconds::duration);
        match heartbeat {
            Some(_) if !self.background => {
                call.notice("`heartbeat` applies only with `background`.")
            }
            Some(period) if period < LEAST_HEARTBEAT => {
                call.notice("`heartbeat` is 60 s, the least that is allowed.")
            }
            _ => {}
        }
        if !self.background && (on_complete || !patterns.is_empty()) {
            call.notice("`notify_on_complete` and `watch_patterns` apply only with `background`.");
        }
        let heartbeat = heartbeat.map(|period| period.max(LEAST_HEARTBEAT));
        Ok(Alerts { on_complete: on_complete || heartbeat.is_some(), patterns, heartbeat })
    }
}

#[derive(Default, Serialize)]
struct Reply {
    output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    session_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    exit_code: i32,
    error: (),
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    timed_out: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    output_incomplete: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    full_output_path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code_meaning: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    notify_on_complete: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    persist_on_release: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    watch_patterns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    watch_patterns_ignored: Option<&'static str>,
}

#[derive(Clone, Copy)]
struct Terminal {
    timeout: Duration,
    max_timeout: Duration,
    max_output: usize,
}

pub(super) fn tools(settings: &Settings, place: &str) -> Result<Vec<Tool>> {
    let max_output: usize = settings.get(&MAX_OUTPUT)?;
    if !(200..=64 << 20).contains(&max_output) {
        return Err(settings.invalid(&MAX_OUTPUT, "give a number from 200 to 67108864"));
    }
    let terminal = Terminal {
        timeout: settings.seconds(&TIMEOUT)?,
        max_timeout: settings.seconds(&MAX_TIMEOUT)?,
        max_output,
    };
    let process = process::tool(terminal.timeout, max_output);
    let description = format!(
        "{DESCRIPTION} `timeout` is {} s by default, and {} s at most. {place}",
        terminal.timeout.as_secs_f64(),
        terminal.max_timeout.as_secs_f64()
    );
    let mut tool =
        Tool::new("terminal", description, move |arguments, call| terminal.run(arguments, call));
    tool.behaviour = Behaviour {
        command: Some("command"),
        workdir: Some("workdir"),
        needs_backend: true,
        runs_code: true,
        advice: Some(
            "The shell keeps its directory and variables from call to call. By default, background jobs end with the session.",
        ),
    };
    tool.script_description =
        Some("Run a shell command in the session. Returns `output` and `exit_code`.".into());
    let failure = |error: &ToolError| json!({"output": "", "exit_code": -1, "status": if error.kind() == "denied" { "blocked" } else { "error" }});
    Ok(vec![tool.toolset("terminal").stops_itself().failure_keys(failure), process])
}

impl Terminal {
    async fn run(self, mut arguments: Arguments, call: Call) -> Result<Reply, ToolError> {
        let alerts = arguments.alerts(&call)?;
        let Arguments {
            command, timeout, workdir, background, pty, raw, persist_on_release, ..
        } = arguments;
        if persist_on_release && !background {
            call.notice("`persist_on_release` applies only with `background`.");
        }
        if command.contains('\0') {
            return Err(ToolError::invalid(
                r"The command holds a NUL, which no shell can take. Write it as printf '\0'.",
            ));
        }
        let timeout = timeout.and_then(Seconds::duration);
        if !background && timeout.is_some_and(|timeout| timeout > self.max_timeout) {
            let most = self.max_timeout.as_secs_f64();
            return Err(ToolError::invalid(format!(
                "`timeout` may be {most} s at most. For longer work, set `background`."
            )));
        }
        let workdir = match workdir.filter(|workdir| !workdir.is_empty()) {
            Some(workdir) => Some(call.resolve(&workdir).await?),
            None => None,
        };
        let command = Command { text: &command, workdir, pty };
        if background {
            if timeout.is_some() {
                call.notice(
                    "`timeout` does not apply to a job: it runs until it ends or is killed.",
                );
            }
            if raw {
                call.notice("`raw` does not apply to a job.");
            }
            let lifetime = if persist_on_release { Lifetime::Lasting } else { Lifetime::Session };
            return Self::in_background(&call, &command, alerts, lifetime).await;
        }
        let form = match (raw, pty) {
            (true, _) => Form::Raw,
            (_, true) => Form::Terminal,
            _ => Form::Plain,
        };
        self.in_foreground(&call, &command, timeout.unwrap_or(self.timeout), form).await
    }

    async fn in_foreground(
        &self,
        call: &Call,
        command: &Command<'_>,
        timeout: Duration,
        form: Form,
    ) -> Result<Reply, ToolError> {
        let finished =
            call.target.run_command(&call.context, command, timeout, form, self.max_output).await?;
        let (exit_code, last_line) = match finished.ending {
            Ending::Code(code) => (code, String::new()),
            Ending::TimedOut => {
                (124, format!("[Command timed out after {}s]", timeout.as_secs_f64()))
            }
            Ending::Interrupted => (130, "[Command interrupted]".into()),
            Ending::Lost => {
                let lost =
                    Error::new(ErrorKind::Lost, "The backend was lost while the command ran");
                return Err(ToolError::from(lost.after_start()).with("output", finished.output));
            }
        };
        let mut hint = None;
        if exit_code > 0 && finished.output.contains("Read-only file system") {
            hint = call
                .backend()
                .await
                .ok()
                .and_then(|backend| backend.facts().read_only_hint.clone());
        }
        let exit_code_meaning = meaning(command.text, exit_code, &finished.output);
        let mut output = finished.output;
        if !(last_line.is_empty() || output.is_empty() || output.ends_with('\n')) {
            output.push('\n');
        }
        Ok(Reply {
            output: output + &last_line,
            output_incomplete: finished.is_incomplete,
            exit_code,
            timed_out: finished.ending == Ending::TimedOut,
            full_output_path: finished.full_output_path,
            exit_code_meaning,
            hint,
            ..Reply::default()
        })
    }

    async fn in_background(
        call: &Call,
        command: &Command<'_>,
        mut alerts: Alerts,
        lifetime: Lifetime,
    ) -> Result<Reply, ToolError> {
        let overruled = alerts.on_complete && !std::mem::take(&mut alerts.patterns).is_empty();
        let job = call.target.start_job(&call.context, command, alerts.clone(), lifetime).await?;
        Ok(Reply {
            output: "Background process started".into(),
            session_id: Some(job.id.clone()),
            pid: Some(job.pid),
            notify_on_complete: alerts.on_complete,
            persist_on_release: job.persists(),
            watch_patterns: alerts.patterns,
            watch_patterns_ignored: overruled
                .then_some("`notify_on_complete` is set; ask for one or the other."),
            ..Reply::default()
        })
    }
}
