//! One background job: its log, its input and its end.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use errand_core::{Control, Exit, Process, Reader, Writer, random_hex};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::log::Log;
use super::watch::{Alerts, Flood, Watch};
use crate::output::{Token, Tokenizer};
use crate::target::offload::offload;
use crate::target::reading::Chunks;
use crate::target::shell::Command;
use crate::target::{Failure, Report, Reporter};

/// How much of a command's text a job keeps, for its results.
const MAX_COMMAND: usize = 2000;

/// How long a job may leave its input unread before a write gives up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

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
    /// A notice, if the output's stream has failed.
    missing: Option<String>,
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

    /// A notice, if output is missing for another reason than a lost backend.
    pub(crate) fn missing(&self) -> Option<String> {
        self.missing
            .clone()
            .filter(|_| self.end.is_none_or(|end| end.completion_reason != Reason::Lost))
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
    /// Each request that waits holds a receiver.
    progress: watch::Sender<Progress>,
    stdin: tokio::sync::Mutex<Option<Writer>>,
    control: Mutex<Option<Arc<dyn Control>>>,
    report: Reporter,
}

impl Job {
    pub(super) fn new(
        command: &Command<'_>,
        cwd: String,
        process: &mut Process,
        alerts: Alerts,
        report: Reporter,
    ) -> Self {
        let progress = Progress {
            log: Log::new(command.pty),
            end: None,
            alerts,
            watch_hit: false,
            missing: None,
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
            report,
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

    /// Withdraws the pending report of the job's end, since a result has already shown it.
    pub(crate) fn end_was_shown(&self) {
        (self.report)(Report::EndSeen(self.id.clone()));
    }

    /// Starts to end the whole tree.
    pub(crate) fn kill(&self, source: &'static str) {
        self.progress
            .send_modify(|progress| progress.killed_by = progress.killed_by.or(Some(source)));
        self.control.lock().iter().for_each(|control| control.kill_tree());
    }

    pub(crate) async fn write(&self, data: &[u8]) -> Result<(), Failure> {
        let mut stdin = self.stdin.lock().await;
        let stdin = stdin.as_mut().ok_or(Failure::InputClosed(None))?;
        let mut written = 0;
        while written < data.len() {
            match tokio::time::timeout(WRITE_TIMEOUT, stdin.write(&data[written..])).await {
                Ok(Ok(count @ 1..)) => written += count,
                Ok(_) => return Err(Failure::InputClosed(Some(written))),
                Err(_) => return Err(Failure::InputFull(written)),
            }
        }
        // What is accepted goes out whether or not this waits for it.
        let _ = tokio::time::timeout(WRITE_TIMEOUT, stdin.flush()).await;
        Ok(())
    }

    /// Sends EOF. On a terminal that is only a key, so the job can be written to again.
    pub(crate) async fn close_input(&self) -> Result<(), Failure> {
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
        let ((), outcome) = tokio::join!(self.record(process.stdout, flood), ending);
        self.control.lock().take();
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
                let mut event = json!({
                    "type": "completion",
                    "exit_code": exit_code,
                    "completion_reason": completion_reason,
                    "termination_source": termination_source,
                    "output": progress.log.tail(2000),
                    "started_at": started_at.as_secs_f64(),
                });
                if let Some(notice) = progress.missing() {
                    event["notice"] = notice.into();
                }
                self.announce(event);
            }
        });
        self.stdin.lock().await.take();
    }

    async fn record(self: &Arc<Self>, output: Reader, flood: Arc<Mutex<Flood>>) {
        let watch = Watch::new(self.look(|progress| progress.alerts.patterns.clone()));
        let mut recorder =
            Recorder { job: self.clone(), tokenizer: Tokenizer::default(), watch, flood };
        let mut chunks = Chunks::new(output, self.terminal);
        while let Some(chunk) = chunks.next().await {
            // Each line is searched for each pattern.
            let cost = chunks.cost(&chunk) + chunk.len() * recorder.watch.pattern_count() * 4;
            let answer;
            (answer, recorder) = offload(cost, move || (recorder.feed(&chunk), recorder)).await;
            if let Some(answer) = answer {
                // Line editors wait for this before they show a prompt.
                let _ =
                    tokio::time::timeout(Duration::from_millis(100), self.write(answer.as_bytes()))
                        .await;
            }
        }
        self.progress.send_modify(|progress| {
            recorder.tokenizer.finish(|token| progress.log.feed(token));
            progress.missing = chunks.missing("the job's output");
        });
    }

    fn announce(&self, event: Value) {
        (self.report)(Report::Job { id: self.id.clone(), command: self.command.clone(), event });
    }
}

/// Puts a job's output into its log and past its watch.
struct Recorder {
    job: Arc<Job>,
    tokenizer: Tokenizer,
    watch: Watch,
    flood: Arc<Mutex<Flood>>,
}

impl Recorder {
    /// Returns what a terminal would answer to `chunk`, if anything.
    fn feed(&mut self, chunk: &[u8]) -> Option<String> {
        let Self { job, tokenizer, watch, flood } = self;
        let (mut watched, mut answer) = (String::new(), None);
        // Nobody is woken until the watch has had its say.
        job.progress.send_if_modified(|progress| {
            tokenizer.feed(chunk, |token| {
                progress.log.feed(token);
                match token {
                    Token::Text(text) if watch.is_on() => watched.push_str(text),
                    Token::Escape("\x1b[6n") => answer = progress.log.cursor_report(),
                    _ => {}
                }
            });
            false
        });
        let event = watch.feed(&watched, flood, Instant::now());
        job.progress.send_modify(|progress| {
            if let Some(event) = event {
                progress.watch_hit = true;
                progress.alerts.on_complete |= !watch.is_on();
                job.announce(event);
            }
        });
        answer
    }
}
