//! A job whose process is this session's, and ends with it.

use std::sync::Arc;
use std::time::Duration;

use errand_core::{Control, Exit, Process, Reader, Writer};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use super::recorder::Recorder;
use super::{End, Job, Reason};
use crate::target::Failure;
use crate::target::reading::Chunks;

/// How long a job may leave its input unread before a write gives up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Own {
    stdin: tokio::sync::Mutex<Option<Writer>>,
    control: Mutex<Option<Arc<dyn Control>>>,
}

impl Own {
    pub(super) fn new(process: &mut Process) -> Self {
        Self {
            stdin: process.stdin.take().into(),
            control: Mutex::new(Some(process.control.clone())),
        }
    }

    /// Starts to end the whole tree.
    pub(super) fn kill(&self) {
        self.control.lock().iter().for_each(|control| control.kill_tree());
    }

    pub(super) async fn close_input(&self) {
        self.stdin.lock().await.take();
    }

    pub(super) async fn write(&self, data: &[u8]) -> Result<(), Failure> {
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

    /// Records the job's output as it comes, and then its end.
    pub(super) async fn follow(
        &self,
        job: &Job,
        process: Process,
        recorder: Recorder,
        closing: CancellationToken,
    ) {
        let control = process.control.clone();
        let ending = async {
            tokio::select! {
                biased;
                _ = control.wait() => {}
                () = closing.cancelled() => {
                    job.note_killer("session.close");
                    self.kill();
                }
                () = job.beat() => {}
            }
            control.wait().await
        };
        let ((), outcome) = tokio::join!(self.record(job, process.stdout, recorder), ending);
        self.control.lock().take();
        job.finish(match (outcome.exit, job.look(|progress| progress.killed_by)) {
            (Exit::Lost, _) => End::new(-1, Reason::Lost, "backend_lost"),
            (Exit::Signal(signal), Some(source)) => {
                End::new(signal.saturating_neg(), Reason::Killed, source)
            }
            (Exit::Code(_), Some(source)) => End::new(-15, Reason::Killed, source),
            (Exit::Signal(signal), None) => End::new(signal.saturating_neg(), Reason::Exited, ""),
            (Exit::Code(code), None) => End::new(code, Reason::Exited, ""),
        });
        self.close_input().await;
    }

    async fn record(&self, job: &Job, output: Reader, mut recorder: Recorder) {
        let mut chunks = Chunks::new(output, job.terminal);
        while let Some(chunk) = chunks.next().await {
            let answer;
            (recorder, answer) = recorder.record(chunk).await;
            if let Some(answer) = answer {
                let _ =
                    tokio::time::timeout(Duration::from_millis(100), self.write(answer.as_bytes()))
                        .await;
            }
        }
        recorder.finish();
        chunks.missing("the job's output").into_iter().for_each(|notice| job.set_missing(notice));
    }
}
