//! `process`.

use std::sync::Arc;
use std::time::Duration;

use errand_core::ErrorKind;
use futures::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::output::{TextExcerpt, last_chars};
use crate::targets::Target;
use crate::targets::jobs::{End, Job, Progress, Reason, Scope};
use crate::tool::{Behaviour, Object, Routing, Seconds};
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "Follow and drive `terminal`'s background jobs. `list` shows them. \
`poll` gives the status and `new_output`, and for a job with `pty` the `screen`. `log` pages through the output. \
`wait` blocks until the job ends or its output holds `pattern`. `write` sends `data` to its input (\\u0003 is Ctrl-C \
on a pty), `submit` also presses Enter, and `close` sends EOF. `kill` ends the job and all that it started. To drive a \
REPL or an editor, `submit`, then `wait` for its prompt with `since_input`. By default jobs end with the session.";

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Action {
    List,
    Poll,
    Log,
    Wait,
    Kill,
    Write,
    Submit,
    Close,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// What to do.
    action: Action,
    /// The job, for every action but `list`.
    session_id: Option<String>,
    /// For `write` and `submit`: the text to send.
    data: Option<String>,
    /// For `wait`: the most seconds to wait.
    timeout: Option<Seconds>,
    /// For `wait`: return once the output holds this exact text, even if it came earlier.
    pattern: Option<String>,
    /// For `wait`: match and give only what was printed after the last input, and add the `screen`.
    #[serde(default)]
    since_input: bool,
    /// For `log`: how many lines to skip. 0 gives the last lines; -1 starts at the first.
    #[serde(default)]
    offset: i64,
    /// For `log`: the most lines to give.
    #[serde(default = "default_limit")]
    limit: usize,
}

fn default_limit() -> usize {
    200
}

/// The keys of all actions' results; each action fills its own.
#[derive(Default, Serialize)]
struct Reply {
    #[serde(skip_serializing_if = "Option::is_none")]
    processes: Option<Vec<Reply>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    status: &'static str,
    #[serde(flatten)]
    job: Option<Identity>,
    #[serde(flatten)]
    end: Option<End>,
    #[serde(flatten)]
    detail: Option<Detail>,
    #[serde(skip_serializing_if = "Option::is_none")]
    screen: Option<String>,
}

#[derive(Serialize)]
struct Identity {
    session_id: String,
    command: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Detail {
    Listed {
        cwd: String,
        pid: u32,
        started_at: String,
        uptime_seconds: u64,
        output_preview: String,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        notify_on_complete: bool,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        persist_on_release: bool,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        watch_patterns: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        watch_hit: Option<bool>,
    },
    Polled {
        pid: u32,
        uptime_seconds: u64,
        output_preview: String,
        new_output: String,
    },
    Log {
        output: String,
        total_lines: usize,
        showing: String,
    },
    Output {
        output: String,
    },
    Waited {
        output: String,
        timeout_note: String,
    },
    Interrupted {
        output: String,
        note: &'static str,
    },
    Written {
        bytes_written: usize,
    },
    Closed {
        message: &'static str,
    },
}

#[derive(Clone, Copy)]
struct Processes {
    max_wait: Duration,
    max_chars: usize,
}

pub(super) fn tool(max_wait: Duration, max_chars: usize) -> Tool {
    let processes = Processes { max_wait, max_chars };
    let failure = |error: &ToolError| match error.kind() {
        status @ ("not_found" | "already_exited") => json!({"status": status}),
        _ => json!({"status": "error"}),
    };
    let tool =
        Tool::new("process", DESCRIPTION, move |arguments, call| processes.run(arguments, call));
    let is_watched = |arguments: &Object| {
        matches!(
            arguments.get("action").and_then(|it| it.as_str()),
            Some("write" | "submit" | "close" | "wait")
        )
    };
    // A job may be a shell, so its input counts as a command.
    let behaviour = Behaviour { command: Some("data"), ..Behaviour::default() };
    Tool { alias: Some("process_manage"), routing: Routing::Jobs, behaviour, is_watched, ..tool }
        .toolset("terminal")
        .direct_only()
        .stops_itself()
        .failure_keys(failure)
}

impl Processes {
    async fn run(self, arguments: Arguments, call: Call) -> Result<Reply, ToolError> {
        let action = arguments.action;
        if arguments.pattern.is_some() && action != Action::Wait {
            call.notice("`pattern` applies only to `wait`.");
        }
        if arguments.since_input && action != Action::Wait {
            call.notice("`since_input` applies only to `wait`.");
        }
        if arguments.data.as_ref().is_some_and(|data| !data.is_empty())
            && !matches!(action, Action::Write | Action::Submit)
        {
            call.notice("`data` applies only to `write` and `submit`.");
        }
        if action == Action::List {
            return list(&call).await;
        }
        let job = Self::find(&call, arguments.session_id.as_deref()).await?;
        call.context.unless_cancelled(job.catch_up()).await?;
        let data = arguments.data.as_deref().unwrap_or_default();
        let reply = match action {
            Action::List | Action::Poll => Ok(self.poll(&job, &call)),
            Action::Log => Ok(self.log(&job, arguments.offset, arguments.limit, &call)),
            Action::Wait => Ok(self.wait(&job, &arguments, &call).await),
            Action::Kill => kill(&job).await,
            Action::Write => send(&job, Some(data), &call).await,
            Action::Submit => send(&job, Some(&job.entered(data)), &call).await,
            Action::Close => send(&job, None, &call).await,
        };
        if matches!(action, Action::Poll | Action::Log | Action::Wait | Action::Kill) {
            job.with_progress(Progress::missing)
                .into_iter()
                .chain(job.stale_notice())
                .for_each(|it| call.notice(it));
        }
        reply
    }

    async fn find(call: &Call, id: Option<&str>) -> Result<Arc<Job>, ToolError> {
        let id = id.ok_or_else(|| {
            ToolError::invalid("This action needs a `session_id`. The action `list` shows them.")
        })?;
        if call.target.jobs.find(id).is_none() {
            call.target.find_lasting_jobs(&call.context).await?;
        }
        call.target.jobs.find(id).ok_or_else(|| {
            let message = format!(
                "There is no job `{id:.64}`. The action `list` shows the jobs of this session."
            );
            ToolError::new(ErrorKind::NotFound.as_str(), message)
        })
    }

    fn poll(&self, job: &Job, call: &Call) -> Reply {
        // The status is read first, so that `exited` always comes with the last of the output.
        let mut reply = job.with_progress(|now| reply(job, now, None));
        let (unread, dropped) = job.take_unread();
        let new_output = last_chars(&unread, self.max_chars);
        let skipped = dropped + unread[..unread.len() - new_output.len()].chars().count();
        if skipped > 0 {
            call.notice(format!("`new_output` leaves out {skipped} earlier characters; `log` has the more recent of them."));
        }
        reply.detail = Some(job.with_progress(|now| Detail::Polled {
            pid: job.pid,
            uptime_seconds: job.uptime(now).as_secs(),
            output_preview: now.tail(1000),
            new_output: new_output.to_owned(),
        }));
        reply.screen = job.with_progress(Progress::screen);
        reply
    }

    fn log(&self, job: &Job, offset: i64, limit: usize, call: &Call) -> Reply {
        let ((text, dropped), mut reply) =
            job.with_progress(|now| (now.log(), reply(job, now, None)));
        let limit = if limit == 0 { default_limit() } else { limit };
        let lines: Vec<&str> = text.split_terminator('\n').collect();
        let total_lines = dropped + lines.len();
        let wanted = if offset == 0 {
            total_lines.saturating_sub(limit)
        } else {
            usize::try_from(offset).unwrap_or(0)
        };
        if wanted < dropped {
            call.notice(format!(
                "The log no longer has its first {dropped} lines, so this starts after them."
            ));
        }
        let page: Vec<&str> =
            lines.into_iter().skip(wanted.saturating_sub(dropped)).take(limit).collect();
        reply.detail = Some(Detail::Log {
            output: self.excerpt(&page.join("\n")),
            total_lines,
            showing: format!("{} lines", page.len()),
        });
        shown(job, reply)
    }

    fn excerpt(&self, text: &str) -> String {
        let mut excerpt = TextExcerpt::new(self.max_chars, 0);
        excerpt.push(text);
        excerpt.text()
    }

    async fn wait(&self, job: &Job, arguments: &Arguments, call: &Call) -> Reply {
        let asked = arguments.timeout.and_then(Seconds::duration).unwrap_or(self.max_wait);
        let limit = asked.min(self.max_wait);
        let pattern = arguments.pattern.as_deref().filter(|pattern| !pattern.is_empty());
        let scope = if arguments.since_input { Scope::SinceInput } else { Scope::All };
        let waited = call
            .cancellation()
            .run_until_cancelled(tokio::time::timeout(limit, job.wait(pattern, scope)))
            .await;
        let seconds = limit.as_secs_f64();
        let clamped = format!(
            "`timeout` was lowered to {seconds} s, the most that `terminal.timeout` allows."
        );
        let reply = job.with_progress(|now| {
            let shown = |chars| match scope {
                Scope::All => now.tail(chars),
                Scope::SinceInput => self.excerpt(&now.text(scope)),
            };
            let output = shown(2000);
            let (status, detail) = match waited {
                Some(Ok(true)) if asked > limit => {
                    ("matched", Detail::Waited { output, timeout_note: clamped })
                }
                Some(Ok(true)) => ("matched", Detail::Output { output }),
                _ if now.end.is_some() && asked > limit => {
                    ("exited", Detail::Waited { output, timeout_note: clamped })
                }
                _ if now.end.is_some() => ("exited", Detail::Output { output }),
                None => (
                    "interrupted",
                    Detail::Interrupted {
                        output,
                        note: "The wait was interrupted; the job runs on.",
                    },
                ),
                Some(_) => {
                    let why = if asked > limit { clamped + " " } else { String::new() };
                    let timeout_note = format!("{why}The job still runs after {seconds} s.");
                    ("timeout", Detail::Waited { output: shown(1000), timeout_note })
                }
            };
            let screen = if arguments.since_input { now.screen() } else { now.full_screen() };
            Reply { status, screen, ..reply(job, now, Some(detail)) }
        });
        shown(job, reply)
    }
}

/// How long `list` waits for a target other than the one that the call names.
const OTHER_TARGETS: Duration = Duration::from_secs(3);

async fn list(call: &Call) -> Result<Reply, ToolError> {
    let of_target = async |target: &Arc<Target>| {
        let update = async {
            let found = target.find_lasting_jobs(&call.context).await;
            join_all(target.jobs.list().iter().map(|job| job.catch_up())).await;
            found.map_err(|why| ToolError::from(why).to_string())
        };
        let limit = if Arc::ptr_eq(target, &call.target) { Duration::MAX } else { OTHER_TARGETS };
        let silent =
            |_| Err("it does not answer. Its jobs are shown as they were last seen.".into());
        if let Err(why) = tokio::time::timeout(limit, update).await.unwrap_or_else(silent) {
            let name = &target.name;
            call.notice(format!("Jobs of earlier sessions on `{name}` may be missing: {why}"));
        }
        target.jobs.list()
    };
    let targets = [&call.target].into_iter().chain(&call.others);
    let jobs = call.context.unless_cancelled(join_all(targets.map(of_target))).await?.concat();
    jobs.iter().filter_map(|job| job.stale_notice()).for_each(|it| call.context.notice_once(it));
    let processes = jobs.iter().map(|job| job.with_progress(|now| listed(job, now))).collect();
    Ok(Reply { processes: Some(processes), ..Reply::default() })
}

async fn kill(job: &Job) -> Result<Reply, ToolError> {
    let was_running = job.end().is_none();
    if !job.kill().await? {
        let why = "The backend did not confirm the job's end, so it may still run. Look for it with `ps`.";
        return Err(ToolError::new(errand_core::ErrorKind::Lost.as_str(), why));
    }
    let reply = job.with_progress(|now| {
        let killed =
            was_running && now.end.is_some_and(|end| end.completion_reason == Reason::Killed);
        let detail = Detail::Output { output: now.tail(2000) };
        Reply {
            status: if killed { "killed" } else { "already_exited" },
            ..reply(job, now, Some(detail))
        }
    });
    Ok(shown(job, reply))
}

/// Sends `data`, or EOF if there is none.
async fn send(job: &Job, data: Option<&str>, call: &Call) -> Result<Reply, ToolError> {
    if job.end().is_some() {
        return Err(ToolError::new(
            "already_exited",
            "The job has ended. The action `log` shows its output.",
        ));
    }
    let sending = async {
        match data {
            Some(data) => job
                .send(&call.context, data)
                .await
                .map(|()| Detail::Written { bytes_written: data.len() }),
            None => job
                .close_input(&call.context)
                .await
                .map(|()| Detail::Closed { message: "EOF was sent." }),
        }
    };
    let detail = call.context.unless_cancelled(sending).await??;
    Ok(Reply { status: "ok", detail: Some(detail), ..Reply::default() })
}

fn reply(job: &Job, now: &Progress, detail: Option<Detail>) -> Reply {
    Reply {
        processes: None,
        status: if now.end.is_some() { "exited" } else { "running" },
        job: Some(Identity { session_id: job.id.clone(), command: job.command.clone() }),
        end: now.end,
        detail,
        screen: None,
    }
}

fn shown(job: &Job, reply: Reply) -> Reply {
    if reply.end.is_some() {
        job.end_was_shown();
    }
    reply
}

fn listed(job: &Job, now: &Progress) -> Reply {
    let detail = Detail::Listed {
        cwd: job.cwd.clone(),
        pid: job.pid,
        started_at: humantime::format_rfc3339_seconds(job.started_at).to_string(),
        uptime_seconds: job.uptime(now).as_secs(),
        output_preview: now.tail(200),
        notify_on_complete: now.alerts.on_complete,
        persist_on_release: job.persists(),
        watch_patterns: now.alerts.patterns.clone(),
        watch_hit: (!now.alerts.patterns.is_empty()).then_some(now.watch_hit),
    };
    reply(job, now, Some(detail))
}
