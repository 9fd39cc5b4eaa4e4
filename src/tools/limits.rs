//! Explains which resource limit or sandbox restriction a call ran into, and names the setting that
//! changes it.

use std::sync::Arc;

use errand_core::Backend;
use futures::FutureExt;
use serde_json::Value;

use crate::tool::Object;
use crate::{Call, Tool};

/// How much of the end of a failed command's output is searched.
const LAST_BYTES: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
enum Limit {
    Processes,
    Descriptors,
    Memory,
    Disk,
}

/// The messages that the C library, shells, Python and errand itself print at each limit.
const SIGNS: &[(&str, Limit)] = &[
    ("fork: Resource temporarily unavailable", Limit::Processes),
    ("fork: retry: ", Limit::Processes),
    ("can't fork", Limit::Processes),
    ("Cannot fork", Limit::Processes),
    ("can't start new thread", Limit::Processes),
    ("allows no more threads", Limit::Processes),
    ("could not start a process", Limit::Processes),
    ("BlockingIOError: [Errno 11] Resource temporarily unavailable", Limit::Processes),
    ("Too many open files", Limit::Descriptors),
    ("No file descriptors available", Limit::Descriptors),
    ("No space left on device", Limit::Disk),
    ("Disk quota exceeded", Limit::Disk),
];

/// What resolvers and the kernel say where there is no network.
const OFFLINE: &[&str] = &[
    "Could not resolve host",
    "Couldn't resolve host",
    "failure in name resolution",
    "Temporary failure resolving",
    "Name or service not known",
    "EAI_AGAIN",
    "ENETUNREACH",
    "etwork is unreachable",
];

/// How git's complaints begin when it cannot change a file.
const GIT_GOES_ON: &[&str] = &[
    "error: unable to unlink",
    "warning: unable to unlink",
    "warning: unable to rmdir",
    "error: unable to create",
    "error: could not write config",
    "error: failed to delete",
];

/// Wraps a tool that works on the target, so that its failures name the limit that caused them.
pub(super) fn explaining(mut tool: Tool) -> Tool {
    let (handler, runs) = (tool.handler.clone(), tool.behaviour.runs_code);
    tool.handler = Arc::new(move |arguments, call: Call| {
        let outcome = handler(arguments, call.clone());
        async move {
            match outcome.await {
                Ok(mut result) => {
                    explain(&call, &mut result).await;
                    Ok(result)
                }
                Err(error) => {
                    let Some(backend) = call.target.connection.open_backend() else {
                        return Err(error);
                    };
                    let message = error.to_string();
                    let Some(limit) = in_error(error.kind(), &message) else {
                        return Err(
                            match refusal(&call, &*backend, &message)
                                .filter(|it| !message.contains(it))
                            {
                                Some(hint) => error.followed_by(&hint),
                                None => error,
                            },
                        );
                    };
                    let ran = if runs && !error.may_have_started() { "Nothing ran. " } else { "" };
                    Err(error.followed_by(&format!("{ran}{}", limit.advice(&*backend))))
                }
            }
        }
        .boxed()
    });
    tool
}

/// If `text` shows that the sandbox refused something, names the setting responsible.
fn refusal(call: &Call, backend: &dyn Backend, text: &str) -> Option<String> {
    let limits = &backend.facts().limits;
    let is_offline = OFFLINE.iter().any(|sign| text.contains(sign));
    let of_the_network = match &call.target.connection.gate {
        Some(gate) => gate.explain(text, is_offline),
        None => limits.network.filter(|_| is_offline).map(String::from),
    };
    of_the_network.or_else(|| limits.refusal.as_ref().filter(|_| !is_offline)?.0(text))
}

fn in_error(kind: &str, message: &str) -> Option<Limit> {
    match kind {
        "no_space" => Some(Limit::Disk),
        "failed" if message.ends_with("Resource temporarily unavailable") => Some(Limit::Processes),
        "failed" if message.ends_with("Cannot allocate memory") => Some(Limit::Memory),
        "failed" | "backend_unavailable" => in_text(message),
        _ => None,
    }
}

fn in_text(text: &str) -> Option<Limit> {
    // Python raises the same error for a descriptor that would block.
    let is_cause = |sign: &str| {
        !sign.starts_with("BlockingIOError") || text.contains("fork") || text.contains("subprocess")
    };
    SIGNS.iter().find(|(sign, _)| text.contains(sign) && is_cause(sign)).map(|(_, limit)| *limit)
}

/// Adds advice to the result of a command, job or script that ran into a limit. A process that did
/// not end by itself gets none.
async fn explain(call: &Call, result: &mut Object) {
    let code = result.get("exit_code").and_then(Value::as_i64).unwrap_or(0);
    let text = |key| result.get(key).and_then(Value::as_str);
    if text("completion_reason").is_some_and(|reason| reason != "exited") {
        return;
    }
    let Some(backend) = call.target.connection.open_backend() else { return };
    let output = text("output").unwrap_or_default();
    let output = &output[output.floor_char_boundary(output.len().saturating_sub(LAST_BYTES))..];
    if code == 0 {
        // git carries on after a failed write, and exits with 0.
        let complaints =
            output.lines().filter(|line| GIT_GOES_ON.iter().any(|it| line.starts_with(it)));
        let refusal = backend.facts().limits.refusal.as_ref();
        if let Some(advice) = complaints.into_iter().find_map(|line| refusal?.0(line)) {
            call.notice(format!("git left a part of that undone. {advice}"));
        }
        return;
    }
    let advice = if matches!(code, -9 | 137)
        || output.contains("Killed")
        || output.contains("SIGKILL")
    {
        let risen = call.context.unless_cancelled(call.target.oom_kills.have_risen(&*backend));
        match risen.await {
            Ok(Some(true)) => Some("It ran until the kernel killed a process for lack of memory."),
            Ok(None) if backend.facts().limits.memory.is_some() => {
                Some("It ran until a process was killed, perhaps for lack of memory.")
            }
            _ => None,
        }
        .map(|cause| format!("{cause} {}", Limit::Memory.advice(&*backend)))
    } else {
        None
    };
    let advice = advice.or_else(|| Some(in_text(output)?.advice(&*backend)));
    let advice =
        advice.or_else(|| refusal(call, &*backend, output).filter(|it| text("hint") != Some(it)));
    let Some(advice) = advice else { return };
    match result.get_mut("error") {
        Some(Value::String(error)) => *error = format!("{}\n{advice}", error.trim_end()),
        _ => call.notice(advice),
    }
}

impl Limit {
    fn advice(self, backend: &dyn Backend) -> String {
        let limits = &backend.facts().limits;
        match self {
            Self::Processes => format!(
                "The limit on processes and threads is reached: end some, or raise {}.",
                limits.processes.unwrap_or("`ulimit -u` or the cgroup's `pids.max`")
            ),
            Self::Descriptors => {
                "The limit on open files is reached: run less at once, or raise `ulimit -n`.".into()
            }
            Self::Memory => format!(
                "Use less memory, or raise {}.",
                limits.memory.unwrap_or("the machine's or its cgroup's limit")
            ),
            Self::Disk => limits.disk.unwrap_or("The disk is full: remove some files.").into(),
        }
    }
}
