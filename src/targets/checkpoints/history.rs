//! The checkpoints of one site, and the calls that are under way there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use errand_core::{Result, random_hex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::store::{self, Hash, Lock, Store, at, damaged, paths_in};
use super::summary::{Changes, Checkpoint};

/// A checkpoint, as it is stored.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub id: String,
    /// Its place in its history.
    pub number: u64,
    /// Milliseconds since 1970.
    pub time: u64,
    pub label: String,
    /// Whether somebody asked for it.
    pub is_named: bool,
    pub driver: String,
    pub paths: Vec<String>,
    #[serde(with = "hex")]
    pub tree: Hash,
    #[serde(with = "hex")]
    pub shell: Hash,
    pub left_out: Vec<String>,
    /// Set if it was taken after a call.
    pub call: Option<Call>,
    pub changes: Changes,
    /// Whether that call was a restore that did not get to its end, or was not seen to its end.
    pub is_cut: bool,
}

/// A call that may change files.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Call {
    pub label: String,
    /// The tree that it found.
    #[serde(with = "hex")]
    pub before: Hash,
    /// The checkpoint of that tree, and its number.
    pub previous: (String, u64),
    /// The checkpoint that it restores.
    pub restores: Option<String>,
    /// The checkpoint whose call it undoes.
    pub undoes: Option<String>,
    /// Whether it is a part of a script's call.
    pub is_inner: bool,
}

impl Record {
    pub(super) fn summary(&self) -> Checkpoint {
        let Self { id, label, changes, left_out, .. } = self.clone();
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(self.time.min(1 << 47));
        Checkpoint { id, time, label, changes, left_out }
    }
}

/// A call under way, as a locked file. Should this be dropped or errand die, the next checkpoint
/// finds the file unlocked, and records what the call may have changed.
pub(super) struct Pending {
    pub call: Call,
    pub path: PathBuf,
    _lock: Lock,
}

impl Pending {
    pub(super) fn end(self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A directory in the store.
pub(super) struct History {
    pub dir: PathBuf,
    /// Oldest first.
    pub records: Vec<Record>,
    /// The files of calls that have not ended.
    pub pending: Vec<(PathBuf, Call)>,
    /// The files of either kind that fail their checksum.
    pub damaged: Vec<PathBuf>,
}

impl History {
    /// The directories of the histories whose names start with `prefix`.
    pub(super) fn all(store: &Store, prefix: &str) -> Result<Vec<PathBuf>> {
        let mut dirs = paths_in(&store.dir.join("histories"))?;
        dirs.retain(|dir| name_of(dir).starts_with(prefix) && dir.is_dir());
        Ok(dirs)
    }

    pub(super) fn read(dir: PathBuf) -> Result<Self> {
        let (mut records, mut pending, mut damaged) = (Vec::new(), Vec::new(), Vec::new());
        for path in paths_in(&dir)? {
            let is_sound = match path.extension().and_then(|it| it.to_str()) {
                Some("checkpoint") => parse(&path)?.map(|record| records.push(record)),
                Some("call") => parse(&path)?.map(|call| pending.push((path.clone(), call))),
                _ => Some(()),
            };
            damaged.extend((is_sound.is_none() && path.exists()).then_some(path));
        }
        Ok(Self { dir, records, pending, damaged })
    }

    /// The checkpoint `id`, if the history in `dir` has it.
    pub(super) fn find(dir: &Path, id: &str) -> Result<Option<Record>> {
        let ending = format!("-{id}.checkpoint");
        let path = paths_in(dir)?.into_iter().find(|path| name_of(path).ends_with(&ending));
        path.map(|path| parse(&path)?.ok_or_else(|| damaged(&path))).transpose()
    }

    pub(super) fn path_of(&self, record: &Record) -> PathBuf {
        self.dir.join(format!("{:012}-{}.checkpoint", record.number, record.id))
    }

    pub(super) fn add(&mut self, store: &Store, record: Record) -> Result<()> {
        self.write(store, &record)?;
        self.records.push(record);
        Ok(())
    }

    /// Has a checkpoint pruned as late as one that somebody asked for.
    pub(super) fn hold(&mut self, store: &Store, id: &str) -> Result<()> {
        let Some(index) = self.records.iter().position(|it| it.id == id) else { return Ok(()) };
        self.records[index].is_named = true;
        self.write(store, &self.records[index])
    }

    pub(super) fn write(&self, store: &Store, record: &Record) -> Result<()> {
        store
            .write(&self.path_of(record), &serde_json::to_vec(record).unwrap_or_default())
            .map(drop)
    }

    /// Hold the history's lock, so that nobody sees the file before it is locked.
    pub(super) fn begin(&mut self, store: &Store, call: Call) -> Result<Pending> {
        let path = self.dir.join(format!("{:012}-{}.call", call.previous.1, random_hex(8)));
        let file = store.write(&path, &serde_json::to_vec(&call).unwrap_or_default())?;
        file.lock().map_err(at(&path))?;
        Ok(Pending { call, path, _lock: Lock(file) })
    }

    /// Takes over the calls whose errands have let go of them.
    pub(super) fn orphans(&mut self) -> Vec<Pending> {
        let mut orphans = Vec::new();
        self.pending.retain(|(path, call)| {
            let lock = Lock::wait(path, File::try_lock, || false);
            let orphan = |lock| Pending { call: call.clone(), path: path.clone(), _lock: lock };
            lock.map(|lock| orphans.push(orphan(lock))).is_err()
        });
        orphans
    }

    /// The last call that changed files and has not been undone, and whether an undo of it was cut.
    /// A script's own restores count only for that script, which `is_inner` says is asking.
    pub(super) fn last_change(&self, is_inner: bool) -> Option<(&Record, &Call, bool)> {
        let began = self.pending.iter().map(|it| it.1.previous.1).min().filter(|_| is_inner);
        let counts = |(record, call): &(&Record, &Call)| {
            !call.is_inner || began.is_some_and(|it| record.number > it)
        };
        let calls = || {
            self.records.iter().rev().filter_map(|it| Some((it, it.call.as_ref()?))).filter(counts)
        };
        let was_tried = |id: &String, is_cut| {
            calls().any(|(undo, call)| call.undoes.as_ref() == Some(id) && undo.is_cut == is_cut)
        };
        let (record, call) = calls()
            .find(|(record, call)| call.undoes.is_none() && !was_tried(&record.id, false))?;
        Some((record, call, was_tried(&record.id, true)))
    }

    /// The ids that must stay: the last, and what finishes or reverses work that has not ended.
    pub(super) fn in_use(&self) -> Vec<String> {
        let cut = self.records.iter().rev().find(|it| it.call.is_some()).filter(|it| it.is_cut);
        let calls = self.pending.iter().map(|it| &it.1).chain(cut.and_then(|it| it.call.as_ref()));
        let ids = calls.flat_map(|call| {
            [&call.previous.0].into_iter().chain(&call.restores).chain(&call.undoes)
        });
        ids.chain(self.records.last().map(|last| &last.id)).cloned().collect()
    }

    /// Drops the oldest. Automatic ones go first, until they are half of `most`.
    pub(super) fn trim(&mut self, most: usize) -> Result<()> {
        let mut in_use = self.in_use();
        let last = self.records.last().and_then(|last| last.call.clone()).unwrap_or_default();
        in_use.extend((most > 1).then_some(last.previous.0));
        // What has just been restored may well be restored again.
        let recent = self.records.iter().filter(|it| most > 2 && in_use.contains(&it.id));
        in_use.extend(Vec::from_iter(recent.filter_map(|it| it.call.as_ref()?.restores.clone())));
        while self.records.len() > most {
            let automatic = self.records.iter().filter(|it| !it.is_named).count();
            let calls = || self.records.iter().filter_map(|it| it.call.as_ref());
            let is_free = |it: &Record| !in_use.contains(&it.id);
            // In a row of undos, what has been undone goes before what may be undone next.
            let is_spent = |it: &Record| {
                let undoes = it.call.as_ref().and_then(|call| call.undoes.as_ref());
                let is_undone =
                    calls().any(|call| call.undoes.as_ref() == Some(&it.id) && !call.is_inner);
                let is_idle =
                    undoes.is_some_and(|id| self.records.iter().all(|other| other.id != *id));
                last.undoes.is_some() && !it.is_named && (is_undone || is_idle)
            };
            let is_due = |it: &Record| it.is_named == (automatic <= most / 2);
            let first = |goes: &dyn Fn(&Record) -> bool| {
                self.records.iter().position(|it| goes(it) && is_free(it))
            };
            let Some(oldest) =
                first(&is_spent).or_else(|| first(&is_due)).or_else(|| first(&|_| true))
            else {
                break;
            };
            let path = self.path_of(&self.records[oldest]);
            fs::remove_file(&path).map_err(at(&path))?;
            self.records.remove(oldest);
        }
        Ok(())
    }
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn parse<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(store::read(path)?.and_then(|json| serde_json::from_slice(&json).ok()))
}
