//! Makes this process's changes to one path take turns.
//!
//! A conditional write already keeps a change from being lost. Taking turns keeps many parallel
//! patches from each having to start again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use errand_core::Backend;
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

use crate::session::locked;

/// By sandbox and path.
type Turns = BTreeMap<(String, String), Weak<Turn<()>>>;

static TURNS: Mutex<Turns> = Mutex::new(BTreeMap::new());

/// Waits for the turn of each path, in order, so that two callers cannot wait for each other.
pub(super) async fn take(backend: &dyn Backend, paths: BTreeSet<&str>) -> Vec<OwnedMutexGuard<()>> {
    let turns: Vec<Arc<Turn<()>>> = {
        let mut turns = locked(&TURNS);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let share = |path: &str| {
            let slot = turns.entry((backend.facts().id.clone(), path.to_owned())).or_default();
            let turn = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&turn);
            turn
        };
        paths.into_iter().map(share).collect()
    };
    let mut held = Vec::new();
    for turn in turns {
        held.push(turn.lock_owned().await);
    }
    held
}
