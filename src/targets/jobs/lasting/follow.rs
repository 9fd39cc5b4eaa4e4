//! Reads a lasting job's log from the target. After a lost connection it resumes at the same byte.

use std::sync::Arc;
use std::time::Duration;

use errand_core::{Reader, Result};
use errand_native::helper::jobs::{self as helper, MAX_PIECE, Message};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::seconds;
use crate::targets::jobs::handle::{JobVisibility, Lasting, program};
use crate::targets::jobs::recorder::Recorder;
use crate::targets::jobs::{End, Job, Reason};
use crate::targets::reading::TERMINAL_CHUNK;
use crate::targets::{Report, Target};

const MAX_LINE: u64 = 1024;
/// The time between attempts to reattach, unless a caller asks for one sooner.
const PAUSE: Duration = Duration::from_secs(1);

const UNKEPT: &str = "The job's keeper was killed, so its exit code will not be known. Nothing reads its output now, so it will die of SIGPIPE if it prints.";
const VANISHED: &str = "The job's keeper is gone, as after a restart of the target, so its exit code is not known. It may have been cut short: a job that prints does not outlive its keeper.";

struct Follower {
    target: Arc<Target>,
    lasting: Arc<Lasting>,
    job: Arc<Job>,
    recorder: Option<Recorder>,
    offset: u64,
    skipped: u64,
    /// Whether old output is being replayed. Terminal queries in old output must not be answered.
    is_replaying: bool,
    was_lost: bool,
}

pub(super) async fn run(
    target: Arc<Target>,
    lasting: Arc<Lasting>,
    job: Arc<Job>,
    is_adopted: bool,
) {
    let recorder = Some(Recorder::new(job.clone(), target.jobs.flood.clone()));
    let mut follower = Follower {
        target,
        lasting,
        job: job.clone(),
        recorder,
        offset: 0,
        skipped: 0,
        is_replaying: is_adopted,
        was_lost: false,
    };
    tokio::select! {
        () = follower.until_the_end() => {}
        () = job.send_heartbeats() => {}
    }
}

impl Follower {
    async fn until_the_end(&mut self) {
        let lasting = self.lasting.clone();
        let end = loop {
            let why = match self.attach().await {
                Ok(end) => break end,
                Err(why) => why,
            };
            self.is_replaying = true;
            self.was_lost |= self.target.connection.open_backend().is_none_or(|it| it.is_lost());
            lasting.contact.send_replace(JobVisibility::Failed(why.to_string()));
            // Do not reopen the backend until a caller wants the job, because the owner may have
            // removed the sandbox.
            while tokio::time::timeout(PAUSE, lasting.wanted.notified()).await.is_err()
                && !self.job.is_awaited()
                && self.target.connection.open_backend().is_none_or(|it| it.is_lost())
            {}
        };
        self.recorder.take().into_iter().for_each(Recorder::finish);
        self.job.finish(end);
        lasting.contact.send_replace(JobVisibility::Current);
    }

    async fn attach(&mut self) -> Result<End> {
        let (backend, Lasting { root, name, .. }) =
            (self.target.connection.backend().await?, &*self.lasting);
        let request =
            program::request(&*backend, &["follow", root, name, &self.offset.to_string()]).await?;
        let mut process = backend.exec(request).await?;
        match self.read(&mut process.stdout).await {
            Some(end) => Ok(end),
            None => Err(program::failure(process).await),
        }
    }

    async fn read(&mut self, stream: &mut Reader) -> Option<End> {
        let mut stream = BufReader::with_capacity(2 * MAX_PIECE, stream);
        loop {
            let mut line = Vec::new();
            (&mut stream).take(MAX_LINE).read_until(b'\n', &mut line).await.ok()?;
            match serde_json::from_slice(&line).ok()? {
                Message::Output(at, size) => {
                    let mut data = vec![0; Some(size).filter(|size| *size <= MAX_PIECE)?];
                    stream.read_exact(&mut data).await.ok()?;
                    self.take(at, data.into()).await?;
                }
                Message::Current => {
                    if std::mem::take(&mut self.was_lost) {
                        let text = format!(
                            "The job {} has `persist_on_release`, and runs on.",
                            self.job.id
                        );
                        (self.target.report)(Report::Notice(text));
                    }
                    self.is_replaying = false;
                    self.lasting.contact.send_replace(JobVisibility::Current);
                }
                Message::Unkept => self.job.set_missing(UNKEPT.into()),
                Message::End(helper::End { code, killed, seconds: ran, printed }) => {
                    self.skip_to(printed);
                    let end = match (code, killed) {
                        (code, true) => End::new(
                            code.filter(|it| *it < 0).unwrap_or(-15),
                            Reason::Killed,
                            "process.kill",
                        ),
                        (Some(code), _) => End::new(code, Reason::Exited, ""),
                        (None, _) => {
                            self.job.set_missing(VANISHED.into());
                            End::new(-1, Reason::Lost, "keeper_lost")
                        }
                    };
                    return Some(End { ran: Some(seconds(ran)), ..end });
                }
            }
        }
    }

    /// Records a gap in the output, if `at` is past the bytes that have been read.
    fn skip_to(&mut self, at: u64) {
        if at > self.offset {
            self.skipped = self.skipped.saturating_add(at - self.offset);
            self.job.set_missing(format!(
                "{} bytes of the output are missing: the target's disk was full, or they had left \
                 the target's log before they were read.",
                self.skipped
            ));
        }
    }

    async fn take(&mut self, at: u64, mut data: bytes::Bytes) -> Option<()> {
        self.skip_to(at);
        self.offset = at.saturating_add(data.len() as u64);
        while !data.is_empty() {
            let piece = data.split_to(if self.job.terminal {
                TERMINAL_CHUNK.min(data.len())
            } else {
                data.len()
            });
            let (recorder, answer) = self.recorder.take()?.record(piece).await;
            self.recorder = Some(recorder);
            if let Some(answer) = answer.filter(|_| !self.is_replaying) {
                let _ = self.lasting.write(answer.as_bytes()).await;
            }
        }
        tokio::task::yield_now().await;
        Some(())
    }
}
