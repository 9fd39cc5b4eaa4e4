//! When a search must end: at its time limit, or once nobody waits for it.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use tokio_util::sync::CancellationToken;

use errand_contract::{Error, ErrorKind, Result};

/// A search's deadline and cancellation, and whether either has cut its work short.
pub(super) struct Stop {
    deadline: Option<Instant>,
    cancel: CancellationToken,
    has_cut: AtomicBool,
}

impl Stop {
    pub fn new(limit: Duration, cancel: CancellationToken) -> Self {
        let deadline = Instant::now().checked_add(limit);
        Self { deadline, cancel, has_cut: AtomicBool::new(false) }
    }

    /// Returns a copy whose deadline is at least `least` from now.
    pub fn extended(&self, least: Duration) -> Self {
        let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
        Self::new(left.unwrap_or(Duration::MAX).max(least), self.cancel.clone())
    }

    /// Whether to stop. Call it only if work remains, since returning true marks the result as
    /// partial.
    pub fn is_due(&self) -> bool {
        if self.deadline.is_some_and(|end| Instant::now() >= end) || self.cancel.is_cancelled() {
            self.has_cut.store(true, Ordering::Relaxed);
        }
        self.has_cut()
    }

    /// Whether any work was left undone.
    pub fn has_cut(&self) -> bool {
        self.has_cut.load(Ordering::Relaxed)
    }

    /// Returns an error if [`is_due`](Self::is_due) is true.
    pub fn check(&self) -> Result<()> {
        if self.is_due() { Err(stopped()) } else { Ok(()) }
    }

    /// Blocks this thread on `work`. It has no timer: the token's owner cancels at the limit.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.check()?;
        match futures::executor::block_on(select(pin!(self.cancel.cancelled()), pin!(work))) {
            Either::Left(_) => self.check().and(Err(stopped())),
            Either::Right((outcome, _)) => Ok(outcome),
        }
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::Other, "the search was stopped")
}
