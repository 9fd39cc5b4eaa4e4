//! Keeps the store within its size, and removes the objects that no checkpoint holds.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use errand_core::Result;

use super::history::{History, Record};
use super::store::{Store, at, paths_in};
use super::tree::Reached;

/// How long a store that is over its limit is waited for.
const PATIENCE: Duration = Duration::from_secs(2);

/// A sweep reads the whole store, so it waits until that has grown by a quarter, or is too large.
pub(super) fn if_due(dir: &Path, current: &Path, most: u64) -> Result<()> {
    let sum = |name| {
        let text = fs::read_to_string(dir.join(name)).unwrap_or_default();
        text.lines().filter_map(|line| line.parse::<u64>().ok()).fold(0, u64::saturating_add)
    };
    let (size, added) = (sum("size"), sum("added"));
    let is_over = added > 0 && size.saturating_add(added) > most;
    if !is_over && added < size / 4 + (1 << 20) {
        return Ok(());
    }
    let began = Instant::now();
    // If others keep using it, the last of them sweeps.
    let store = Store::alone(dir, || is_over && began.elapsed() < PATIENCE);
    store.map_or(Ok(()), |store| sweep(&store, current, most))
}

fn sweep(store: &Store, current: &Path, most: u64) -> Result<()> {
    let histories = History::all(store, "")?.into_iter().map(History::read);
    let histories = histories.collect::<Result<Vec<_>>>()?;
    let (mut held, mut candidates) = (Reached::default(), Vec::new());
    for history in &histories {
        let in_use = if history.dir == current { history.in_use() } else { Vec::new() };
        for record in &history.records {
            if in_use.contains(&record.id) {
                held.absorb(weigh(store, history, record, &held));
            } else {
                candidates.push((history, record));
            }
        }
        for (_, call) in &history.pending {
            let mut found = Reached::default();
            store.reach(call.before, &held, &mut found);
            held.absorb(found);
        }
    }
    // Some room is left, or every next checkpoint would need a sweep.
    let budget = held.bytes + most.saturating_sub(held.bytes) / 10 * 9;
    candidates.sort_by_key(|(_, record)| Reverse((record.time, record.number)));
    let mut ended = HashSet::new();
    for (history, record) in candidates {
        let found = weigh(store, history, record, &held);
        // With a call missing, `undo` would skip to an older one.
        let is_stranded = record.call.is_some() && ended.contains(&history.dir);
        if held.bytes + found.bytes <= budget && !is_stranded {
            held.absorb(found);
            continue;
        }
        ended.insert(&history.dir);
        // Its own files may all be held anyway, as those that the next call found.
        let alone = Record { call: None, ..record.clone() };
        if history.dir == current && held.objects.contains(&record.tree) {
            held.absorb(weigh(store, history, &alone, &held));
            history.write(store, &alone)?;
        } else {
            let path = history.path_of(record);
            fs::remove_file(&path).map_err(at(&path))?;
        }
    }
    for history in &histories {
        let is_left = |record| history.path_of(record).exists();
        if history.pending.is_empty() && !history.records.iter().any(is_left) {
            fs::remove_dir_all(&history.dir).map_err(at(&history.dir))?;
        }
    }
    let wanted: HashSet<_> = held.objects.iter().map(|hash| store.path_of(hash)).collect();
    let mut unwanted = paths_in(&store.dir.join("drafts"))?;
    for dir in paths_in(&store.dir.join("objects"))?.iter().filter(|dir| dir.is_dir()) {
        unwanted.extend(paths_in(dir)?.into_iter().filter(|path| !wanted.contains(path)));
    }
    if !unwanted.is_empty() {
        store.begin_era()?;
    }
    unwanted.iter().try_for_each(|path| fs::remove_file(path).map_err(at(path)))?;
    store.note_size(held.bytes)
}

/// What keeping `record` adds to `held`. The newest of a history also pays for that history's files.
fn weigh(store: &Store, history: &History, record: &Record, held: &Reached) -> Reached {
    let (mut found, size) =
        (Reached::default(), |path: &Path| path.metadata().map_or(0, |it| it.len()));
    for tree in [record.tree].into_iter().chain(record.call.as_ref().map(|call| call.before)) {
        store.reach(tree, held, &mut found);
    }
    found.add(record.shell, size(&store.path_of(&record.shell)), held);
    found.bytes += size(&history.path_of(record));
    if history.records.last().is_some_and(|last| last.id == record.id) {
        found.bytes += size(&history.dir) + size(&history.dir.join("known"));
    }
    found
}
