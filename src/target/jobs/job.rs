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

use super::input::{self, LastInput};
use super::log::{Log, Mark};
use super::watch::{Alerts, Flood, Watch};
use crate::output::{Token, Tokenizer, last_chars};
use crate::target::offload::offload;
use crate::target::reading::Chunks;
use crate::target::shell::Command;
use crate::target::{Context, Failure, Report, Reporter};

/// How much of a command's text a job keeps, for its results.
const MAX_COMMAND: usize = 2000;

/// How long a job may leave its input unread before a write gives up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Until a job on a terminal is this old, its input waits for its first output. Typed sooner, it
/// would come before the first prompt, which would then look like its answer.
const START: Duration = Duration::from_secs(1);

/// Which of a job's output is looked at.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    All,
    SinceInput,
}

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
    input: LastInput,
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

    pub(crate) fn text(&self, scope: Scope) -> String {
        match scope {
            Scope::All => self.log.text(),
            Scope::SinceInput => self.input.answer(&self.log),
        }
    }

    fn shows(&self, pattern: &str, scope: Scope) -> bool {
        let on_screen = self.log.full_screen().is_some_and(|screen| match scope {
            Scope::All => screen.contains(pattern),
            Scope::SinceInput => self.input.changed_rows(&screen).contains(pattern),
        });
        on_screen || self.text(scope).contains(pattern)
    }

    pub(crate) fn full_screen(&self) -> Option<String> {
        self.log.full_screen()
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
    os: String,
    /// Fires at the first text, or at the end of the output.
    has_begun: CancellationToken,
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
        os: &str,
        process: &mut Process,
        alerts: Alerts,
        report: Reporter,
    ) -> Self {
        let progress = Progress {
            log: Log::new(command.pty),
            input: LastInput::default(),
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
            os: os.into(),
            has_begun: CancellationToken::new(),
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
    pub(crate) async fn wait(&self, pattern: Option<&str>, scope: Scope) -> bool {
        let mut matched = false;
        let over = |progress: &Progress| {
            matched = pattern.is_some_and(|pattern| progress.shows(pattern, scope));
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

    /// `line` as it is typed and entered: on a terminal the Enter key sends a carriage return.
    pub(crate) fn entered(&self, line: &str) -> String {
        if !self.terminal {
            return format!("{line}\n");
        }
        let typed = line.replace("\r\n", "\r").replace('\n', "\r");
        // A REPL may indent what is typed, but leaves what is pasted as it is.
        let is_indented = typed.contains("\r ") || typed.contains("\r\t");
        if is_indented && self.look(|progress| progress.log.takes_pastes()) {
            return format!("{}{typed}{}\r", input::PASTE[0], input::PASTE[1]);
        }
        typed + "\r"
    }

    /// Sends input. What the job prints from now on is its answer.
    pub(crate) async fn send(&self, context: &Context, data: &str) -> Result<(), Failure> {
        if self.terminal {
            drop(
                tokio::time::timeout_at((self.started + START).into(), self.has_begun.cancelled())
                    .await,
            );
        }
        let mut longest = 0;
        self.progress.send_modify(|Progress { log, input, .. }| {
            longest = input.note(log, if self.terminal { data } else { "" });
        });
        input::too_long(longest, &self.os).into_iter().for_each(|notice| context.notice(notice));
        let paste =
            data.strip_suffix('\r').filter(|it| self.terminal && it.ends_with(input::PASTE[1]));
        let Some(paste) = paste else { return self.write(data.as_bytes()).await };
        // Python's REPL takes an Enter that comes with a paste for a part of it, so wait for the echo.
        let (mark, began) = (self.look(|progress| progress.log.mark()), Instant::now());
        self.write(paste.as_bytes()).await?;
        while self.look(|progress| progress.log.since(&mark).is_empty()) && began.elapsed() < START
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.write(b"\r").await
    }

    async fn write(&self, data: &[u8]) -> Result<(), Failure> {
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
    pub(crate) async fn close_input(&self, context: &Context) -> Result<(), Failure> {
        if self.terminal {
            return self.send(context, "\x04").await;
        }
        self.progress.send_modify(|Progress { log, input, .. }| _ = input.note(log, ""));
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
            tokio::select! {
                biased;
                _ = control.wait() => {}
                () = closing.cancelled() => self.kill("session.close"),
                () = self.beat() => {}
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

    /// Reports the new output at each heartbeat, for ever.
    async fn beat(&self) {
        let period = self.look(|progress| progress.alerts.heartbeat).unwrap_or(Duration::MAX);
        let mut mark = Mark::default();
        loop {
            tokio::time::sleep(period).await;
            let output;
            (output, mark) = self.look(|it| (it.log.lines_since(&mark), it.log.mark()));
            let shown = last_chars(&output, 2000);
            let uptime = self.started.elapsed().as_secs();
            let mut event = json!({"type": "heartbeat", "uptime_seconds": uptime, "output": shown});
            if shown.len() < output.len() {
                event["notice"] = "This is only the end of the new output; `log` has more.".into();
            }
            self.announce(event);
        }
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
            if !self.has_begun.is_cancelled() && self.look(|it| !it.tail(1).is_empty()) {
                self.has_begun.cancel();
            }
            if let Some(answer) = answer {
                // Line editors wait for this before they show a prompt.
                let _ =
                    tokio::time::timeout(Duration::from_millis(100), self.write(answer.as_bytes()))
                        .await;
            }
        }
        self.has_begun.cancel();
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
