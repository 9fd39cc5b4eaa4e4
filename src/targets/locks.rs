//! A lock for each path that this process is changing, shared by the targets of one sandbox.
//!
//! Conditional writes already prevent lost updates. The locks only save parallel edits of one file
//! from having to retry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use errand_core::Backend;
use parking_lot::Mutex;
use tokio::sync::{Mutex as Lock, OwnedMutexGuard};

/// By sandbox and path.
type Locks = BTreeMap<(String, String), Weak<Lock<()>>>;

static LOCKS: Mutex<Locks> = Mutex::new(BTreeMap::new());

/// Locks the paths in sorted order, so that two callers cannot deadlock.
pub(crate) async fn take(backend: &dyn Backend, paths: BTreeSet<&str>) -> Vec<OwnedMutexGuard<()>> {
    let locks: Vec<Arc<Lock<()>>> = {
        let mut locks = LOCKS.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let share = |path: &str| {
            let slot = locks.entry((backend.facts().id.clone(), path.to_owned())).or_default();
            let lock = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&lock);
            lock
        };
        paths.into_iter().map(share).collect()
    };
    let mut held = Vec::new();
    for lock in locks {
        held.push(lock.lock_owned().await);
    }
    held
}
