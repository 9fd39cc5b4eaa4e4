//! A process that is started before it is asked for.
//!
//! Starting a shell is half the time of a short command. So when a process that
//! [may start early](ExecRequest::may_start_early) has ended, another like it is started, and waits
//! for its stdin to end. The next such request only fills the side channel and closes that stdin.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use errand_contract::{ExecRequest, Process, Result, Stdin};
use rustix::fs::Access;
use tokio::sync::Mutex;

use super::{Started, Starter};
use crate::supervisor::Order;

/// How long to wait after a process ends before starting the spare, so that the result is sent
/// first.
const PAUSE: Duration = Duration::from_millis(1);

/// Holds at most one process that was started early.
#[derive(Default)]
pub(super) struct Spare {
    /// The process that waits, and the request that started it.
    waiting: Mutex<Option<(ExecRequest, Started)>>,
    /// How many processes have been asked for.
    requests: AtomicU64,
}

impl Spare {
    /// Serves `request` with the waiting process if that fits, and with a new one if not.
    pub(super) async fn start(
        self: &Arc<Self>,
        starter: &Starter,
        request: &ExecRequest,
    ) -> Result<Process> {
        let number = self.requests.fetch_add(1, Ordering::Relaxed) + 1;
        let Some(early) = spare_request(request) else {
            return Ok(starter.start(request).await?.process);
        };
        let Started { process, handle, .. } = match self.release(&early, request).await {
            Some(released) => released,
            None => starter.start(request).await?,
        };
        let (spare, starter_of_next) = (self.clone(), starter.clone());
        let mut outcome = handle.outcome.clone();
        let start_next = async move {
            let _ = outcome.wait_for(Option::is_some).await;
            tokio::time::sleep(PAUSE).await;
            let mut waiting = spare.waiting.lock().await;
            // Start a spare only if no newer request has come. A command that runs alone then never
            // sees a spare, and cannot kill one.
            if spare.requests.load(Ordering::Relaxed) == number {
                *waiting = starter_of_next.start(&early).await.ok().map(|next| (early, next));
            }
        };
        starter.tasks.spawn(starter.closing.clone().run_until_cancelled_owned(start_next));
        Ok(process)
    }

    /// Uses the waiting process for `request`. A process that does not match the request is
    /// dropped, and so ends.
    async fn release(&self, early: &ExecRequest, request: &ExecRequest) -> Option<Started> {
        let (made, mut started) = self.waiting.lock().await.take()?;
        let is_alike = (&made.argv, &made.env, made.clear_env, made.stderr, made.leftovers)
            == (&early.argv, &early.env, early.clear_env, early.stderr, early.leftovers);
        // If the directory is unusable, fall back to an ordinary start, which reports why. The
        // check runs on a blocking thread, since it may hang on a dead mount.
        let inside = format!("{}/.", request.cwd.as_ref().filter(|_| is_alike)?);
        tokio::task::spawn_blocking(|| rustix::fs::access(inside, Access::EXEC_OK))
            .await
            .ok()?
            .ok()?;
        if started.handle.outcome.borrow().is_some() {
            return None;
        }
        started.given.take()?.write_all_at(request.side.as_deref()?, 0).ok()?;
        if let Some(timeout) = request.timeout {
            started.handle.orders.send(Order::EndAfter(timeout)).ok()?;
        }
        started.process.stdin = None;
        Some(started)
    }
}

/// Returns the request that starts a spare process for `request`, or `None` if `request` cannot use
/// one. The spare waits in `/`, so that it keeps no directory in use.
fn spare_request(request: &ExecRequest) -> Option<ExecRequest> {
    let is_plain =
        request.stdin == Stdin::Null && request.pty.is_none() && request.run_dir.is_none();
    (request.may_start_early && is_plain).then(|| {
        let mut early = request.clone();
        (early.cwd, early.side) = (Some("/".into()), Some(Bytes::new()));
        (early.stdin, early.timeout) = (Stdin::Piped, None);
        early
    })
}
