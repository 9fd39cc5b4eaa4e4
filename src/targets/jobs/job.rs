//! One background job: its log, its input and its end.

use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::handle::{Handle, Lasting};
use super::input::{self, LastInput};
use super::log::{Log, Mark};
use super::watch::Alerts;
use crate::output::last_chars;
use crate::targets::shell::Command;
use crate::targets::{Context, Failure, Report, Reporter};

/// How much of a command's text a job keeps, for its results.
const MAX_COMMAND: usize = 2000;

/// How long the end of a lasting job may take to arrive after its kill.
const CONFIRMATION: Duration = Duration::from_secs(15);

/// Until a job on a terminal is this old, input to it waits for its first output. Input sent sooner
/// would arrive before the first prompt, and the prompt would then look like the answer to it.
const START: Duration = Duration::from_secs(1);

/// Which part of a job's output to read or search.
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
    /// How long it ran, if the target has measured that.
    #[serde(skip)]
    pub(super) ran: Option<Duration>,
}

impl End {
    pub(super) fn new(
        exit_code: i32,
        completion_reason: Reason,
        termination_source: &'static str,
    ) -> Self {
        Self { exit_code, completion_reason, termination_source, at: Instant::now(), ran: None }
    }
}

/// What changes while a job runs.
pub(crate) struct Progress {
    pub(super) log: Log,
    input: LastInput,
    pub end: Option<End>,
    pub alerts: Alerts,
    pub watch_hit: bool,
    /// A notice, if a part of the output is lost.
    missing: Option<String>,
    pub(super) killed_by: Option<&'static str>,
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
            .filter(|_| self.end.is_none_or(|end| end.termination_source != "backend_lost"))
    }

    pub(crate) fn screen(&self) -> Option<String> {
        self.log.screen()
    }
}

/// The facts about a job that do not change.
pub(super) struct JobDetails {
    pub id: String,
    pub command: String,
    pub cwd: String,
    pub pid: u32,
    pub terminal: bool,
    pub started_at: SystemTime,
    /// How long it had run before this session knew of it.
    pub age: Duration,
}

impl JobDetails {
    pub(super) fn of(id: String, command: &Command<'_>, cwd: String, pid: u32) -> Self {
        let (shown, rest) = command.text.split_at(command.text.floor_char_boundary(MAX_COMMAND));
        let more = if rest.is_empty() {
            String::new()
        } else {
            format!("... [{} more bytes]", rest.len())
        };
        Self {
            id,
            command: shown.to_owned() + &more,
            cwd,
            pid,
            terminal: command.pty,
            started_at: SystemTime::now(),
            age: Duration::ZERO,
        }
    }
}

pub(crate) struct Job {
    pub id: String,
    pub command: String,
    pub cwd: String,
    pub pid: u32,
    pub started_at: SystemTime,
    /// When this session first knew of it, and how old it was then.
    started: Instant,
    age: Duration,
    pub(super) terminal: bool,
    os: String,
    /// Fires when the job first prints text, or when its output ends.
    pub(super) has_begun: CancellationToken,
    /// Each waiting request holds a receiver, so the receiver count shows whether anyone is
    /// waiting.
    pub(super) progress: watch::Sender<Progress>,
    handle: Handle,
    report: Reporter,
}

impl Job {
    pub(super) fn new(
        about: JobDetails,
        os: &str,
        handle: Handle,
        alerts: Alerts,
        report: Reporter,
    ) -> Self {
        let JobDetails { id, command, cwd, pid, terminal, started_at, age } = about;
        let progress = Progress {
            log: Log::new(terminal),
            input: LastInput::default(),
            end: None,
            alerts,
            watch_hit: false,
            missing: None,
            killed_by: None,
        };
        Self {
            id,
            command,
            cwd,
            pid,
            started_at,
            started: Instant::now(),
            age,
            terminal,
            os: os.into(),
            has_begun: CancellationToken::new(),
            progress: watch::Sender::new(progress),
            handle,
            report,
        }
    }

    pub(crate) fn with_progress<T>(&self, at: impl FnOnce(&Progress) -> T) -> T {
        at(&self.progress.borrow())
    }

    pub(crate) fn end(&self) -> Option<End> {
        self.with_progress(|progress| progress.end)
    }

    /// The output since the last poll, and how many characters before it were dropped unread.
    pub(crate) fn take_unread(&self) -> (String, usize) {
        let mut unread = Default::default();
        self.progress.send_modify(|progress| unread = progress.log.take_unread());
        unread
    }

    /// Waits until the job ends or its output contains `pattern`. Returns whether the pattern
    /// matched.
    pub(crate) async fn wait(&self, pattern: Option<&str>, scope: Scope) -> bool {
        let mut matched = false;
        let over = |progress: &Progress| {
            matched = pattern.is_some_and(|pattern| progress.shows(pattern, scope));
            matched || progress.end.is_some()
        };
        // The job owns the sender, so the channel cannot close.
        drop(self.progress.subscribe().wait_for(over).await);
        matched
    }

    /// Withdraws the pending report of the job's end, since a result has already shown it.
    pub(crate) fn end_was_shown(&self) {
        (self.report)(Report::EndSeen(self.id.clone()));
        self.lasting().into_iter().for_each(Lasting::note_as_seen);
    }

    /// Ends the whole tree, and waits for that. Returns whether the target has confirmed it.
    pub(crate) async fn kill(&self) -> Result<bool, Failure> {
        match &self.handle {
            _ if self.end().is_some() => return Ok(true),
            Handle::Own(own) => {
                self.note_killer("process.kill");
                own.kill();
                self.wait(None, Scope::All).await;
            }
            Handle::Lasting(lasting) => {
                // Holding a receiver marks the job as awaited, so its end sends no notification.
                let _waiting = self.progress.subscribe();
                lasting.kill().await?;
                drop(tokio::time::timeout(CONFIRMATION, self.wait(None, Scope::All)).await);
            }
        }
        Ok(self.end().is_some_and(|end| end.completion_reason != Reason::Lost))
    }

    pub(super) fn note_killer(&self, source: &'static str) {
        self.progress
            .send_modify(|progress| progress.killed_by = progress.killed_by.or(Some(source)));
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.progress.receiver_count() > 0
    }

    fn lasting(&self) -> Option<&Lasting> {
        match &self.handle {
            Handle::Own(_) => None,
            Handle::Lasting(lasting) => Some(lasting),
        }
    }

    /// Whether it outlives errand.
    pub(crate) fn persists(&self) -> bool {
        self.lasting().is_some()
    }

    /// For a job that outlives errand: connects if need be, and reads what the target has of it.
    pub(crate) async fn catch_up(&self) {
        if let Some(lasting) = self.lasting() {
            lasting.catch_up().await;
        }
    }

    /// A notice, if the job cannot be reached and its state may be out of date.
    pub(crate) fn stale_notice(&self) -> Option<String> {
        let (id, why) = (&self.id, self.lasting()?.stale_reason()?);
        Some(format!("The job {id} cannot be reached ({why}), so it is shown as it was last seen."))
    }

    pub(crate) fn uptime(&self, now: &Progress) -> Duration {
        let until = now.end.map_or_else(Instant::now, |end| end.at);
        now.end.and_then(|end| end.ran).unwrap_or(self.age + (until - self.started))
    }

    /// The input that types `line` and presses Enter. On a terminal, Enter sends a carriage return.
    pub(crate) fn entered(&self, line: &str) -> String {
        if !self.terminal {
            return format!("{line}\n");
        }
        let typed = line.replace("\r\n", "\r").replace('\n', "\r");
        // A REPL may indent what is typed, but leaves what is pasted as it is.
        let is_indented = typed.contains("\r ") || typed.contains("\r\t");
        if is_indented && self.with_progress(|progress| progress.log.takes_pastes()) {
            return format!("{}{typed}{}\r", input::PASTE[0], input::PASTE[1]);
        }
        typed + "\r"
    }

    /// Sends input. Whatever the job prints from now on counts as the answer to it.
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
        // Python's REPL treats an Enter that arrives with a paste as part of the paste, so wait for
        // the echo before sending it.
        let (mark, began) = (self.with_progress(|progress| progress.log.mark()), Instant::now());
        self.write(paste.as_bytes()).await?;
        while self.with_progress(|progress| progress.log.since(&mark).is_empty())
            && began.elapsed() < START
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.write(b"\r").await
    }

    async fn write(&self, data: &[u8]) -> Result<(), Failure> {
        match &self.handle {
            Handle::Own(own) => own.write(data).await,
            Handle::Lasting(lasting) => lasting.write(data).await,
        }
    }

    /// Sends EOF. On a terminal that is only a key, so the job can be written to again.
    pub(crate) async fn close_input(&self, context: &Context) -> Result<(), Failure> {
        if self.terminal {
            return self.send(context, "\x04").await;
        }
        self.progress.send_modify(|Progress { log, input, .. }| _ = input.note(log, ""));
        match &self.handle {
            Handle::Own(own) => own.close_input().await,
            Handle::Lasting(lasting) => lasting.close_input().await?,
        }
        Ok(())
    }

    pub(super) fn set_missing(&self, notice: String) {
        self.progress.send_modify(|progress| progress.missing = Some(notice));
    }

    pub(super) fn finish(&self, end: End) {
        let End { exit_code, completion_reason, termination_source, .. } = end;
        self.progress.send_modify(|progress| {
            progress.end = Some(end);
            let unwatched = !self.is_awaited() && progress.killed_by.is_none();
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
    }

    /// Reports the new output at each heartbeat, for ever.
    pub(super) async fn send_heartbeats(&self) {
        let period =
            self.with_progress(|progress| progress.alerts.heartbeat).unwrap_or(Duration::MAX);
        let mut mark = Mark::default();
        loop {
            tokio::time::sleep(period).await;
            let output;
            (output, mark) = self.with_progress(|it| (it.log.lines_since(&mark), it.log.mark()));
            let shown = last_chars(&output, 2000);
            let uptime = self.started.elapsed().as_secs();
            let mut event = json!({"type": "heartbeat", "uptime_seconds": uptime, "output": shown});
            if shown.len() < output.len() {
                event["notice"] = "This is only the end of the new output; `log` has more.".into();
            }
            self.announce(event);
        }
    }

    pub(super) fn announce(&self, event: Value) {
        (self.report)(Report::Job { id: self.id.clone(), command: self.command.clone(), event });
    }
}
