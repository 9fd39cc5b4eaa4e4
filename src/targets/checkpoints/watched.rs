//! The checkpoints before and after anything that may change files: a tool call, an `exec` or a
//! copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use errand_core::{Error, ErrorKind, Result};
use tokio_util::sync::CancellationToken;

use super::index::Paths;
use super::record::{Call, Cause};
use super::refresh::Depth;
use super::running::Running;
use super::summary::{Changes, Restored};
use super::turn::Checkpoints;
use crate::targets::{Context, Failure};

/// How long the checkpoint after an interrupted call may hold up its result.
const GRACE: Duration = Duration::from_secs(2);
/// The files of an `exec` have settled when they have not changed for this long.
const REST: Duration = Duration::from_secs(1);
/// Files that never settle get a step this often.
const MAX_UNSETTLED: Duration = Duration::from_secs(60);

/// What is about to run.
pub(crate) struct Subject {
    pub cause: Cause,
    pub label: String,
    /// The id of a tool's call.
    pub id: String,
    /// Whether it will [`claim`](Watched::claim) each file that it writes.
    pub is_exact: bool,
}

/// A call between its two checkpoints.
#[derive(Clone)]
pub(crate) struct Watched {
    running: Arc<Running>,
}

/// What a call did to the files, and the result of its rollback if it had one.
#[derive(Default)]
pub(crate) struct CallOutcome {
    /// The changes, and the ids of the checkpoints before and after them.
    pub changed: Option<(Changes, String, String)>,
    pub rollback: Option<Result<Restored>>,
}

impl Watched {
    /// Says that the call is about to change the file at this absolute path.
    pub(crate) fn claim(&self, path: &str) -> Result<()> {
        self.running.claim(path)
    }
}

impl Checkpoints<'_> {
    /// The key that identifies a script's call in the history.
    pub(crate) fn key_of(&self, call_id: &str) -> String {
        format!("{}:{call_id:.200}", self.state.instance)
    }

    /// Takes the checkpoint before a call.
    pub(crate) async fn watch(
        &self,
        context: &Context,
        subject: Subject,
    ) -> Result<Watched, Failure> {
        let Subject { cause, label, id, is_exact } = subject;
        let backend = context.unless_cancelled(self.connection.backend()).await??;
        let (cwd, key) = (self.shell.resolve(&*backend, "."), self.key_of(&id));
        let has_left = cause == Cause::Call && cwd != self.shell.resolve_from_start(&*backend, ".");
        self.turn(context, move |work| {
            if has_left && !work.memory.has_warned && !work.site.holds(&cwd) {
                work.memory.has_warned = true;
                let paths = work.site.paths().join(", ");
                work.context.notice(format!("Checkpoints cover only {paths}, and not {cwd}."));
            }
            let has_refreshed = work.memory.last_refresh.is_some();
            work.begin()?;
            let is_unexplained = work
                .last()
                .and_then(|it| it.step.as_ref())
                .is_some_and(|it| it.call.cause == Cause::Between);
            let follows_changes = has_refreshed && is_unexplained && !work.added.is_empty();
            let running =
                work.open(Call { key, is_exact, follows_changes, ..work.call(cause, label) })?;
            Ok(Watched { running: Arc::new(running) })
        })
        .await
    }

    /// Takes the checkpoint after a call, even an interrupted one. Cancellation never stops a
    /// rollback.
    pub(crate) async fn settle(
        &self,
        context: &Context,
        Watched { running }: Watched,
        rolls_back: bool,
    ) -> Result<CallOutcome, Failure> {
        if !rolls_back && !self.is_connected() {
            return Err(Error::new(ErrorKind::Lost, "the backend was lost").into());
        }
        let own = Context { cancel: CancellationToken::new(), ..context.clone() };
        let settling = self.turn(&own, move |work| {
            if rolls_back {
                work.commit.begin();
            }
            let depth = if rolls_back { Depth::Everything } else { Depth::Changed };
            let (scan, call) = (work.catch_up(depth, Some(&running))?, &running.call);
            running.end();
            let (listing, mut settled) = (work.listing(), CallOutcome::default());
            let records = listing.steps_of(call);
            let steps = Vec::from_iter(records.iter().filter_map(|it| it.step.as_ref()));
            let mut changes = match steps[..] {
                [only] => only.changes.clone(),
                _ => Changes::of(&listing.differences_of(&records)?, work.store, work.site),
            };
            changes.uncertain = steps.iter().find_map(|it| it.changes.uncertain.clone());
            if let Some(last) = records.last().filter(|_| !changes.is_empty()) {
                settled.changed = Some((changes, call.previous.clone(), last.id.clone()));
            }
            if rolls_back
                && (settled.changed.is_some()
                    || scan.left_out.iter().any(|it| it.1.hides_changes()))
            {
                settled.rollback = Some(work.roll_back(scan, call));
            }
            Ok(settled)
        });
        let impatient = async {
            context.cancel.cancelled().await;
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            settled = settling => settled,
            () = impatient, if !rolls_back => Err(Failure::Interrupted),
        }
    }

    /// Lists all files, and records any changes as steps.
    pub(crate) async fn catch_up(&self, context: &Context) -> Result<(), Failure> {
        self.turn(context, |work| work.catch_up(Depth::Everything, None).map(drop)).await
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.connection.open_backend().is_some_and(|backend| !backend.is_lost())
    }

    /// Adds a step each time the files settle, for as long as it is awaited.
    pub(crate) async fn record_when_settled(&self, context: &Context) {
        let (mut rest, mut unsettled_since) = (REST, None::<Instant>);
        loop {
            tokio::time::sleep(rest).await;
            if !self.is_connected() {
                continue;
            }
            let refreshing = self.turn(context, move |work| {
                let began = Instant::now();
                let (has_changed, took) = (work.refresh(Depth::Changed)?, began.elapsed());
                let is_due =
                    unsettled_since.is_some_and(|it| !has_changed || it.elapsed() > MAX_UNSETTLED);
                if is_due {
                    let scan = work.build(&Paths::new())?;
                    work.account(&scan, None)?;
                }
                Ok((unsettled_since.or(Some(began)).filter(|_| has_changed && !is_due), took))
            });
            // Ignore a failure: the final checkpoint tries again and reports the error.
            if let Ok((since, took)) = refreshing.await {
                // Wait longer after a slow refresh. Without watches, each refresh lists everything.
                (unsettled_since, rest) = (since, REST.max(took * 10));
            }
        }
    }

    /// Records the last changes of background jobs as a step, and marks the session as ended.
    pub(crate) async fn close(&self, context: &Context) {
        // A sandbox that ends with the session may hold the only version of a copy's last changes.
        if self.state.copy.as_ref().is_some_and(|it| it.disk.is_none()) && self.is_connected() {
            let _ = self.catch_up(context).await;
        }
        let closing = async {
            let last_refresh = self.state.memory.lock().await.last_refresh;
            if last_refresh.is_some_and(|moment| self.jobs.ran_since(moment)) && self.is_connected()
            {
                // If this fails, the next session finds the changes.
                let _ =
                    self.turn(context, |work| work.catch_up(Depth::Changed, None).map(drop)).await;
            }
        };
        let _ = tokio::time::timeout(GRACE, closing).await;
        if let Ok(mut memory) = tokio::time::timeout(GRACE, self.state.memory.lock()).await {
            memory.close();
        }
    }
}
