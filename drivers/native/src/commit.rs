//! The point after which a change to files is finished rather than stopped.

use std::pin::pin;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

/// Settles the race between one piece of work's commit and an order to stop it.
#[derive(Clone, Default)]
pub struct Commit(Arc<OnceLock<bool>>);

impl Commit {
    /// Called by the work before it changes anything. It may go on only if this returns true.
    pub fn begin(&self) -> bool {
        *self.0.get_or_init(|| true)
    }

    /// Runs `work` until it ends or `stop` is cancelled. Work that has begun its commit always runs
    /// to its end. `None` means that it was stopped before the commit, and changes nothing.
    pub async fn unless_stopped<F: Future>(
        &self,
        stop: &CancellationToken,
        work: F,
    ) -> Option<F::Output> {
        let mut work = pin!(work);
        match stop.run_until_cancelled(&mut work).await {
            None if *self.0.get_or_init(|| false) => Some(work.await),
            done => done,
        }
    }
}

/// Each commit on the host holds this for reading.
static COMMITS: RwLock<()> = RwLock::new(());

/// Runs a change to the host's files that [`finish_commits`] waits for.
pub fn committing<T>(change: impl FnOnce() -> T) -> T {
    let _held = COMMITS.read();
    change()
}

/// Blocks until no commit is under way on the host, and prevents new ones for good. Call it just
/// before the process exits.
pub fn finish_commits() {
    std::mem::forget(COMMITS.write());
}
