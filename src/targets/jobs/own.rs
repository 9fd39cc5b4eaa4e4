//! Follows a job whose process belongs to this session, and so ends when the session does.

use std::time::Duration;

use errand_core::{Exit, Process, Reader};
use tokio_util::sync::CancellationToken;

use super::handle::Own;
use super::recorder::Recorder;
use super::{End, Job, Reason};
use crate::targets::reading::Chunks;

/// Records the job's output as it comes, and then its end.
pub(super) async fn record_until_exit(
    own: &Own,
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
                own.kill();
            }
            () = job.send_heartbeats() => {}
        }
        control.wait().await
    };
    let ((), outcome) = tokio::join!(record(own, job, process.stdout, recorder), ending);
    own.forget_process();
    job.finish(match (outcome.exit, job.with_progress(|progress| progress.killed_by)) {
        (Exit::Lost, _) => End::new(-1, Reason::Lost, "backend_lost"),
        (Exit::Signal(signal), Some(source)) => {
            End::new(signal.saturating_neg(), Reason::Killed, source)
        }
        (Exit::Code(_), Some(source)) => End::new(-15, Reason::Killed, source),
        (Exit::Signal(signal), None) => End::new(signal.saturating_neg(), Reason::Exited, ""),
        (Exit::Code(code), None) => End::new(code, Reason::Exited, ""),
    });
    own.close_input().await;
}

async fn record(own: &Own, job: &Job, output: Reader, mut recorder: Recorder) {
    let mut chunks = Chunks::new(output, job.terminal);
    while let Some(chunk) = chunks.next().await {
        let answer;
        (recorder, answer) = recorder.record(chunk).await;
        if let Some(answer) = answer {
            let _ = tokio::time::timeout(Duration::from_millis(100), own.write(answer.as_bytes()))
                .await;
        }
    }
    recorder.finish();
    chunks.missing("the job's output").into_iter().for_each(|notice| job.set_missing(notice));
}
