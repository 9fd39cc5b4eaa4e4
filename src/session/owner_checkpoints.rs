//! Takes checkpoints before and after an owner's direct operation: a program, a copy or a write.

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::{Control, Exit, Outcome, PtySize, Result, Signal};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::audit::Entry;
use super::targets::Configured;
use crate::Changes;
use crate::targets::checkpoints::{Cause, Subject, Watched};
use crate::targets::{Context, Failure, Secrets};

/// An owner's operation in progress, between its first and its last checkpoint.
pub(super) struct OwnerStep {
    shared: Arc<Shared>,
    on: Arc<Configured>,
    pub watched: Watched,
}

impl OwnerStep {
    /// Takes the first checkpoint. Returns `None` if checkpoints are off or this one fails, in
    /// which case the operation still goes ahead.
    pub(super) async fn begin(
        (shared, on): (&Arc<Shared>, &Arc<Configured>),
        stop: &CancellationToken,
        (cause, is_exact): (Cause, bool),
        (verb, subject): (&str, &str),
    ) -> Option<Self> {
        let (checkpoints, context) =
            (on.target.checkpoints().ok()?, Context::new(stop.child_token(), Secrets::Shown));
        let subject =
            Subject { cause, label: shared.label(verb, subject), id: String::new(), is_exact };
        let watched = checkpoints.watch(&context, subject).await;
        if let Err(Failure::Backend(why)) = &watched
            && on.target.connection.open_backend().is_some()
        {
            context.notice(format!("This {verb} has no checkpoint: {why}."));
        }
        shared.events.announce(&context);
        Some(Self { shared: shared.clone(), on: on.clone(), watched: watched.ok()? })
    }

    /// Takes the last checkpoint, and returns what changed.
    pub(super) async fn end(self) -> Option<Changes> {
        let context = Context::new(self.shared.closing.child_token(), Secrets::Shown);
        let settled =
            self.on.target.checkpoints().ok()?.settle(&context, self.watched, false).await;
        if let Err(Failure::Backend(why)) = &settled {
            context.notice(format!(
                "What changed is not known yet: {why}. The next checkpoint finds it."
            ));
        }
        self.shared.events.announce(&context);
        Some(settled.ok()?.changed?.0)
    }

    /// Ends the step when the process exits. `wait` on the returned handle also waits for the last
    /// checkpoint.
    pub(super) fn until_the_end_of(
        self,
        process: Arc<dyn Control>,
        entry: Option<Entry>,
    ) -> Arc<dyn Control> {
        let (shared, recorded) = (self.shared.clone(), CancellationToken::new());
        let followed =
            Arc::new(CheckpointedProcess { process: process.clone(), recorded: recorded.clone() });
        shared.clone().tasks.spawn(async move {
            let _recorded = recorded.drop_guard();
            let context = Context::new(shared.closing.child_token(), Secrets::Shown);
            if let Ok(checkpoints) = self.on.target.checkpoints() {
                tokio::select! {
                    _ = process.wait() => {}
                    () = shared.closing.cancelled() => process.kill_tree(),
                    () = checkpoints.record_when_settled(&context) => {}
                }
            }
            let outcome = process.wait().await;
            shared.events.announce(&context);
            let mut end = json!({"timed_out": outcome.timed_out, "changes": self.end().await});
            match outcome.exit {
                Exit::Code(code) => end["exit_code"] = code.into(),
                Exit::Signal(number) => end["exit_code"] = number.saturating_neg().into(),
                Exit::Lost => end["error_kind"] = "lost".into(),
            }
            shared.log_outcome(entry, Ok(end));
        });
        followed
    }
}

/// A process handle whose `wait` also waits for the last checkpoint.
struct CheckpointedProcess {
    process: Arc<dyn Control>,
    recorded: CancellationToken,
}

#[async_trait]
impl Control for CheckpointedProcess {
    async fn signal(&self, signal: Signal) -> Result<()> {
        self.process.signal(signal).await
    }

    fn kill_tree(&self) {
        self.process.kill_tree();
    }

    async fn resize(&self, size: PtySize) -> Result<()> {
        self.process.resize(size).await
    }

    async fn wait(&self) -> Outcome {
        let outcome = self.process.wait().await;
        self.recorded.cancelled().await;
        outcome
    }
}

impl Drop for CheckpointedProcess {
    /// Kills the process explicitly. A background task also holds a reference to the process, so
    /// dropping this reference would not kill it.
    fn drop(&mut self) {
        self.process.kill_tree();
    }
}
