//! Prunes steps by age and size, and removes the objects that no checkpoint holds.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use errand_core::Result;

use super::copy_record::WorkspaceRecord;
use super::history::{History, name_of};
use super::options::Options;
use super::record::{self, Keep, Record};
use super::running::{self, Run, SessionState};
use super::store::{Store, at, paths_in};
use super::tree::ObjectSet;

/// How long to wait for the exclusive lock when the store is over its size limit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
pub(super) const DAY: Duration = Duration::from_secs(86_400);
/// How long a session's `start` outlasts the session.
const WEEK: Duration = DAY.saturating_mul(7);

/// Sweeps the store if that is due. A sweep reads the whole store, so it runs only when the store
/// is too large, when checkpoints have been dropped and the store has grown by a quarter, and
/// otherwise once a day.
pub(super) fn if_due(options: &Options, current: &Path) -> Result<()> {
    let dir = &options.store;
    let sum = |name| {
        let text = fs::read_to_string(dir.join(name)).unwrap_or_default();
        text.lines().filter_map(|line| line.parse::<u64>().ok()).fold(0, u64::saturating_add)
    };
    let (size, added, most) = (sum("size"), sum("added"), options.max_total);
    // Pinned checkpoints alone can exceed the limit. Sweeping again at once would not help then.
    let is_over = size.saturating_add(added) > most && (size < most || added > most / 10);
    let has_waste = || added > size / 4 + (1 << 20) && dir.join("pruned").exists();
    if !is_over && !has_waste() && age_of(&dir.join("size")) < DAY {
        return Ok(());
    }
    let began = Instant::now();
    // If other processes are still using the store, the last of them will sweep it.
    let store = Store::open_exclusive(dir, || is_over && began.elapsed() < LOCK_TIMEOUT);
    store.map_or(Ok(()), |store| sweep(&store, options, current))
}

fn age_of(path: &Path) -> Duration {
    let modified = path.metadata().and_then(|it| it.modified());
    modified.map_or(Duration::MAX, |time| time.elapsed().unwrap_or_default())
}

fn sweep(store: &Store, options: &Options, current: &Path) -> Result<()> {
    let histories = History::all(store, "")?.into_iter().map(History::read);
    let mut histories = histories.collect::<Result<Vec<_>>>()?;
    let (held, dropped) = choose(store, options, &histories, current)?;
    for history in &mut histories {
        tidy(store, history, &dropped)?;
    }
    let wanted: HashSet<PathBuf> = held.objects.iter().map(|hash| store.path_of(hash)).collect();
    let mut unwanted = paths_in(&store.dir.join("drafts"))?;
    for dir in paths_in(&store.dir.join("objects"))?.iter().filter(|dir| dir.is_dir()) {
        unwanted.extend(paths_in(dir)?.into_iter().filter(|path| !wanted.contains(path)));
    }
    if !unwanted.is_empty() {
        store.begin_generation()?;
    }
    let places = paths_in(&store.dir.join("places"))?.into_iter();
    unwanted.extend(places.filter(|path| age_of(path) > WEEK * 12));
    unwanted.extend(Some(store.dir.join("pruned")).filter(|mark| mark.exists()));
    unwanted.iter().try_for_each(|path| fs::remove_file(path).map_err(at(path)))?;
    store.note_size(held.bytes)
}

/// Returns the objects to keep, and the ids of the checkpoints to drop.
fn choose(
    store: &Store,
    options: &Options,
    histories: &[History],
    current: &Path,
) -> Result<(ObjectSet, HashSet<String>)> {
    let (mut held, mut candidates) = (ObjectSet::default(), Vec::new());
    for history in histories {
        let mut in_use =
            Vec::from_iter(running::calls(&history.dir)?.into_iter().map(|it| it.call));
        let is_alive = |it: &Record| {
            it.keep == Keep::Run
                && Run::session_state(&history.dir, &it.by.run) == SessionState::Alive
        };
        let copy = WorkspaceRecord::read(&history.dir)?;
        for tree in copy.iter().flat_map(WorkspaceRecord::trees) {
            let mut found = ObjectSet::default();
            store.reach(tree, &held, &mut found);
            held.absorb(found);
        }
        let last = history.records.last().filter(|_| {
            history.dir == current || copy.is_some() || history.records.iter().any(is_alive)
        });
        in_use.extend(last.and_then(|it| it.step.as_ref()).map(|step| step.call.clone()));
        for record in &history.records {
            let is_in_use = last.is_some_and(|last| last.id == record.id)
                || in_use.iter().any(|call| {
                    call.previous == record.id
                        || call.restores.as_ref() == Some(&record.id)
                        || record.step.as_ref().is_some_and(|it| {
                            it.call.id == call.id && call.cause == record::Cause::Call
                        })
                });
            if is_in_use || is_pinned(history, record) {
                held.absorb(added_objects(store, record, &held));
            } else {
                candidates.push((history, record));
            }
        }
        held.bytes += [history.journal(), history.dir.join("index")]
            .map(|it| size_of(&it))
            .iter()
            .sum::<u64>();
    }
    // Leave some headroom, or each new checkpoint would need a sweep. Steps always get at least a
    // tenth of the limit.
    let most = options.max_total;
    let budget =
        held.bytes.saturating_add((most.saturating_sub(held.bytes) / 10 * 9).max(most / 10));
    // The age of a checkpoint from format 1 is counted from the migration.
    let store_age = age_of(&store.dir.join("format"));
    candidates.sort_by_key(|(_, it)| Reverse((it.keep == Keep::Asked, it.time, it.number)));
    let (mut dropped, mut ended) = (HashSet::new(), HashSet::new());
    for (history, record) in candidates {
        let age = Duration::from_millis(record::now().saturating_sub(record.time));
        let age = if record.by.run.is_empty() { age.min(store_age) } else { age };
        // `undo` stops at a step that is missing, so the older ones would be of little use.
        let is_wanted = age <= options.retention && !ended.contains(&history.dir);
        match is_wanted.then(|| added_objects(store, record, &held)) {
            Some(found) if held.bytes.saturating_add(found.bytes) <= budget => held.absorb(found),
            _ => {
                ended.extend(Some(&history.dir).filter(|_| record.keep == Keep::Step));
                dropped.insert(record.id.clone());
            }
        }
    }
    Ok((held, dropped))
}

fn is_pinned(history: &History, record: &Record) -> bool {
    match record.keep {
        Keep::Step | Keep::Asked => false,
        Keep::Always => true,
        Keep::Run => match Run::session_state(&history.dir, &record.by.run) {
            SessionState::Alive => true,
            SessionState::Closed(ago) => ago < WEEK,
            SessionState::Died => {
                // The time of death is unknown, so treat the session as closed once its last
                // checkpoint is a day old. Its week starts then.
                let last = history.records.iter().rfind(|it| it.by.run == record.by.run);
                if record::now().saturating_sub(last.map_or(0, |it| it.time))
                    > DAY.as_millis() as u64
                {
                    Run::close_for(&history.dir, &record.by.run);
                }
                true
            }
        },
    }
}

/// Takes the dropped checkpoints out of a history, and removes it if nothing is left.
fn tidy(store: &Store, history: &mut History, dropped: &HashSet<String>) -> Result<()> {
    let count = history.records.len();
    history.retain(|it| !dropped.contains(&it.id));
    let mut is_in_use =
        !running::calls(&history.dir)?.is_empty() || WorkspaceRecord::read(&history.dir)?.is_some();
    for path in paths_in(&history.dir.join("runs"))? {
        if Run::session_state(&history.dir, name_of(&path)) == SessionState::Alive {
            is_in_use = true;
        } else if history.records.iter().all(|it| it.by.run != name_of(&path)) {
            fs::remove_file(&path).map_err(at(&path))?;
        }
    }
    if history.records.is_empty() && !is_in_use {
        fs::remove_dir_all(&history.dir).map_err(at(&history.dir))
    } else if history.records.len() < count || store.dir.join("pruned").exists() {
        history.compact(store)
    } else {
        Ok(())
    }
}

fn size_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |it| it.len())
}

/// What keeping `record` adds to `held`.
fn added_objects(store: &Store, record: &Record, held: &ObjectSet) -> ObjectSet {
    let mut found = ObjectSet::default();
    for tree in [record.tree].into_iter().chain(record.step.as_ref().map(|step| step.before)) {
        store.reach(tree, held, &mut found);
    }
    found.add(record.shell, size_of(&store.path_of(&record.shell)), held);
    found
}
