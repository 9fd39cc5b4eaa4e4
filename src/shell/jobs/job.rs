//! One background job: its log, its input and its end.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use errand_core::{Control, Exit, Process, Writer, random_hex};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::log::Log;
use super::watch::{Alerts, Flood, Watch};
use crate::output::{CHUNK, Token, Tokenizer};
use crate::session::{Events, locked};
use crate::shell::Command;
use crate::{Event, ToolError};

/// How much of a command's text a job keeps, for its results.
const MAX_COMMAND: usize = 2000;

/// How long a job may leave its input unread before a write gives up.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reason {
    Exited,
    Killed,
    Lost,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct End {
    pub exit_code: i32,
    pub completion_reason: Reason,
    pub termination_source: &'static str,
    #[serde(skip)]
    pub at: Instant,
}

/// What changes while a job runs.
pub(crate) struct Progress {
    log: Log,
    pub end: Option<End>,
    pub alerts: Alerts,
    pub watch_hit: bool,
    killed_by: Option<&'static str>,
}

impl Progress {
    pub(crate) fn tail(&self, chars: usize) -> String {
        self.log.tail(chars)
    }

    /// The log, and how many lines have fallen off its front.
    pub(crate) fn log(&self) -> (String, usize) {
        (self.log.text(), self.log.dropped_lines())
    }

    pub(crate) fn screen(&self) -> Option<String> {
        self.log.screen()
    }
}

pub(crate) struct Job {
    pub id: String,
    pub command: String,
    pub cwd: String,
    pub pid: u32,
    pub started_at: SystemTime,
    pub started: Instant,
    terminal: bool,
    /// Each call that waits holds a receiver.
    progress: watch::Sender<Progress>,
    stdin: tokio::sync::Mutex<Option<Writer>>,
    control: Mutex<Option<Arc<dyn Control>>>,
    events: Events,
}

impl Job {
    pub(super) fn new(
        command: &Command<'_>,
        cwd: String,
        process: &mut Process,
        alerts: Alerts,
        events: Events,
    ) -> Self {
        let progress = Progress {
            log: Log::new(command.pty),
            end: None,
            alerts,
            watch_hit: false,
            killed_by: None,
        };
        let (shown, rest) = command.text.split_at(command.text.floor_char_boundary(MAX_COMMAND));
        Self {
            id: format!("proc_{}", random_hex(12)),
            command: if rest.is_empty() {
                shown.into()
            } else {
                format!("{shown}... [{} more bytes]", rest.len())
            },
            cwd,
            pid: process.pid,
            started_at: SystemTime::now(),
            started: Instant::now(),
            terminal: command.pty,
            progress: watch::Sender::new(progress),
            stdin: tokio::sync::Mutex::new(process.stdin.take()),
            control: Mutex::new(Some(process.control.clone())),
            events,
        }
    }

    pub(crate) fn look<T>(&self, at: impl FnOnce(&Progress) -> T) -> T {
        at(&self.progress.borrow())
    }

    pub(crate) fn end(&self) -> Option<End> {
        self.look(|progress| progress.end)
    }

    /// The output since the last poll, and how many characters before it were dropped unread.
    pub(crate) fn take_unread(&self) -> (String, usize) {
        let mut unread = Default::default();
        self.progress.send_modify(|progress| unread = progress.log.take_unread());
        unread
    }

    /// Returns at the end, or once the log holds `pattern`; says whether it does.
    pub(crate) async fn wait(&self, pattern: Option<&str>) -> bool {
        let mut matched = false;
        let over = |progress: &Progress| {
            matched = pattern.is_some_and(|pattern| progress.log.text().contains(pattern));
            matched || progress.end.is_some()
        };
        // The sender is this job's own, so it cannot go away.
        drop(self.progress.subscribe().wait_for(over).await);
        matched
    }

    /// A result has shown the end, so the model needs no notification of it.
    pub(crate) fn end_was_shown(&self) {
        self.events
            .withdraw(|event| event["type"] == "completion" && event["session_id"] == *self.id);
    }

    /// Starts to end the whole tree.
    pub(crate) fn kill(&self, source: &'static str) {
        self.progress
            .send_modify(|progress| progress.killed_by = progress.killed_by.or(Some(source)));
        locked(&self.control).iter().for_each(|control| control.kill_tree());
    }

    pub(crate) async fn write(&self, data: &[u8]) -> Result<(), ToolError> {
        let mut stdin = self.stdin.lock().await;
        let closed = || {
            ToolError::new(
                "stdin_closed",
                "The job's input is closed. Start the job again to send it more.",
            )
        };
        let stdin = stdin.as_mut().ok_or_else(closed)?;
        let mut written = 0;
        while written < data.len() {
            match tokio::time::timeout(WRITE_PATIENCE, stdin.write(&data[written..])).await {
                Ok(Ok(count @ 1..)) => written += count,
                Ok(_) => return Err(closed().with("bytes_written", written)),
                Err(_) => {
                    let message = "The job is not reading its input. Poll it, then send the rest.";
                    return Err(
                        ToolError::new("stdin_full", message).with("bytes_written", written)
                    );
                }
            }
        }
        // What is accepted goes out whether or not this waits for it.
        let _ = tokio::time::timeout(WRITE_PATIENCE, stdin.flush()).await;
        Ok(())
    }

    /// Sends EOF. On a terminal that is only a key, so the job can be written to again.
    pub(crate) async fn close_input(&self) -> Result<(), ToolError> {
        if self.terminal {
            return self.write(b"\x04").await;
        }
        self.stdin.lock().await.take();
        Ok(())
    }

    /// Records the job's output as it comes, and then its end.
    pub(super) async fn follow(
        self: Arc<Self>,
        process: Process,
        flood: Arc<Mutex<Flood>>,
        closing: CancellationToken,
    ) {
        let control = process.control.clone();
        let ending = async {
            if closing.run_until_cancelled(control.wait()).await.is_none() {
                self.kill("session.close");
            }
            control.wait().await
        };
        let ((), outcome) = tokio::join!(self.record(process, &flood), ending);
        locked(&self.control).take();
        self.progress.send_modify(|progress| {
            let (exit_code, completion_reason, termination_source) =
                match (outcome.exit, progress.killed_by) {
                    (Exit::Lost, _) => (-1, Reason::Lost, "backend_lost"),
                    (Exit::Signal(signal), Some(source)) => {
                        (signal.saturating_neg(), Reason::Killed, source)
                    }
                    (Exit::Code(_), Some(source)) => (-15, Reason::Killed, source),
                    (Exit::Signal(signal), None) => (signal.saturating_neg(), Reason::Exited, ""),
                    (Exit::Code(code), None) => (code, Reason::Exited, ""),
                };
            let end = End { exit_code, completion_reason, termination_source, at: Instant::now() };
            progress.end = Some(end);
            let unwatched = self.progress.receiver_count() == 0 && progress.killed_by.is_none();
            if progress.alerts.on_complete && unwatched {
                let started_at =
                    self.started_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                self.announce(json!({
                    "type": "completion",
                    "exit_code": exit_code,
                    "completion_reason": completion_reason,
                    "termination_source": termination_source,
                    "output": progress.log.tail(2000),
                    "started_at": started_at.as_secs_f64(),
                }));
            }
        });
        self.stdin.lock().await.take();
    }

    async fn record(&self, mut process: Process, flood: &Mutex<Flood>) {
        let mut watch = Watch::new(self.look(|progress| progress.alerts.patterns.clone()));
        let mut tokenizer = Tokenizer::default();
        let mut chunk = Vec::with_capacity(CHUNK);
        while let Ok(1..) = process.stdout.read_buf(&mut chunk).await {
            let mut answer = None;
            self.progress.send_modify(|progress| {
                let mut watched = String::new();
                tokenizer.feed(&chunk, |token| {
                    progress.log.feed(token);
                    match token {
                        Token::Text(text) if watch.is_on() => watched.push_str(text),
                        Token::Escape("\x1b[6n") => answer = progress.log.cursor_report(),
                        _ => {}
                    }
                });
                if let Some(event) = watch.feed(&watched, &mut locked(flood), Instant::now()) {
                    progress.watch_hit = true;
                    progress.alerts.on_complete |= !watch.is_on();
                    self.announce(event);
                }
            });
            if let Some(answer) = answer {
                // Line editors wait for this before they show a prompt.
                let _ =
                    tokio::time::timeout(Duration::from_millis(100), self.write(answer.as_bytes()))
                        .await;
            }
            chunk.clear();
        }
        self.progress.send_modify(|progress| tokenizer.finish(|token| progress.log.feed(token)));
    }

    fn announce(&self, mut event: Value) {
        event["session_id"] = self.id.as_str().into();
        event["command"] = self.command.as_str().into();
        self.events.send(Event::Job(event));
    }
}
