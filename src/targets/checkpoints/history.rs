//! The checkpoints of one site, kept in an append-only journal.
//!
//! Each line is a checksum followed by JSON. The JSON is either a checkpoint, which replaces any
//! earlier one with its id, or a bare id, which removes that checkpoint. A session reads each line
//! once.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use errand_core::Result;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::record::{Keep, Record};
use super::store::{Store, at, paths_in, private};

/// One history's directory in the store, and the checkpoints that have been read from it.
#[derive(Default)]
pub(super) struct History {
    pub dir: PathBuf,
    /// Oldest first.
    pub records: Vec<Record>,
    /// How many lines fail their checksum.
    pub damaged: usize,
    /// The journal, which is held open so that no other file can get its inode, and how far it has
    /// been read.
    read: Option<(File, u64)>,
    /// Whether the journal ends with a partial line, as it may after errand is killed.
    is_torn: bool,
}

impl History {
    /// The directories of the histories whose names start with `prefix`.
    pub(super) fn all(store: &Store, prefix: &str) -> Result<Vec<PathBuf>> {
        let mut dirs = paths_in(&store.dir.join("histories"))?;
        dirs.retain(|dir| name_of(dir).starts_with(prefix) && dir.is_dir());
        Ok(dirs)
    }

    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir, ..Self::default() }
    }

    pub(super) fn read(dir: PathBuf) -> Result<Self> {
        let mut history = Self::new(dir);
        history.refresh().map(|()| history)
    }

    pub(super) fn journal(&self) -> PathBuf {
        self.dir.join("journal")
    }

    /// Reads what has been added since the last time.
    pub(super) fn refresh(&mut self) -> Result<()> {
        let path = self.journal();
        self.read_new_records(&path).map_err(at(&path))
    }

    fn read_new_records(&mut self, path: &Path) -> io::Result<()> {
        let about = match path.metadata() {
            Err(why) if why.kind() == io::ErrorKind::NotFound => {
                *self = Self::new(self.dir.clone());
                return Ok(());
            }
            about => about?,
        };
        let (mut file, mut offset) = match self.read.take() {
            Some((file, offset))
                if file.metadata()?.ino() == about.ino() && offset <= about.len() =>
            {
                (file, offset)
            }
            _ => {
                *self = Self::new(self.dir.clone());
                (File::open(path)?, 0)
            }
        };
        let mut text = Vec::new();
        if offset < about.len() {
            file.seek(io::SeekFrom::Start(offset))?;
            file.read_to_end(&mut text)?;
        }
        self.is_torn = text.last().is_some_and(|byte| *byte != b'\n');
        for line in text.split_inclusive(|byte| *byte == b'\n').filter(|it| it.ends_with(b"\n")) {
            offset += line.len() as u64;
            self.damaged += usize::from(self.apply(line.trim_ascii_end()).is_none());
        }
        self.read = Some((file, offset));
        Ok(())
    }

    fn apply(&mut self, line: &[u8]) -> Option<()> {
        let (sum, json) = line.split_at_checked(17)?;
        (sum == checksum(json).as_bytes()).then_some(())?;
        if json.starts_with(b"\"") {
            let id: String = serde_json::from_slice(json).ok()?;
            self.retain(|it| it.id != id);
            return Some(());
        }
        let record: Record = serde_json::from_slice(json).ok()?;
        match self.records.binary_search_by_key(&record.number, |it| it.number) {
            Ok(index) => self.records[index] = record,
            Err(index) => self.records.insert(index, record),
        }
        Some(())
    }

    /// Drops checkpoints from the copy in memory.
    pub(super) fn retain(&mut self, stays: impl FnMut(&Record) -> bool) {
        let steps = self.records.last().map_or(0, |it| it.steps + u64::from(it.precedes_a_gap));
        self.records.retain(stays);
        self.records
            .last_mut()
            .into_iter()
            .for_each(|last| last.precedes_a_gap = last.steps < steps);
    }

    /// The `start` of the session with this id, if it has one.
    pub(super) fn start_of(&self, run: &str) -> Option<&Record> {
        self.records.iter().rfind(|it| it.keep == Keep::Run && it.by.run == run)
    }

    pub(super) fn find(&self, id: &str) -> Option<&Record> {
        self.records.iter().rev().find(|it| it.id == id)
    }

    /// Adds a checkpoint, or replaces it. The caller must hold the history's lock.
    pub(super) fn write(&mut self, store: &Store, record: &Record) -> Result<()> {
        self.append(store, line(record))
    }

    pub(super) fn remove<'a>(
        &mut self,
        store: &Store,
        ids: impl Iterator<Item = &'a String>,
    ) -> Result<()> {
        self.append(store, ids.map(line).collect())?;
        // This tells a sweep that there may be something to remove.
        let mark = store.dir.join("pruned");
        private().write(true).open(&mark).map(drop).map_err(at(&mark))
    }

    fn append(&mut self, store: &Store, lines: String) -> Result<()> {
        let (path, text) =
            (self.journal(), if self.is_torn { format!("\n{lines}") } else { lines });
        let file = private().append(true).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(at(&path))?;
        store.count(text.len() as u64);
        self.refresh()
    }

    /// Rewrites the journal with only the current checkpoints.
    pub(super) fn compact(&mut self, store: &Store) -> Result<()> {
        let text = String::from_iter(self.records.iter().map(line));
        store.replace(&self.journal(), text.as_bytes())?;
        self.refresh()
    }

    /// Drops the oldest steps until `most` remain, but keeps all from the checkpoint `first_in_use`
    /// on. Undos do not count, so that a series of them does not push out the next step to undo.
    pub(super) fn trim(&mut self, store: &Store, most: usize, first_in_use: u64) -> Result<()> {
        if self.records.len() <= most {
            return Ok(());
        }
        let automatic = || self.records.iter().filter(|it| it.keep == Keep::Step);
        let counts = |it: &&Record| it.step.as_ref().is_none_or(|step| step.call.undoes.is_empty());
        let Some(oldest) = automatic().rev().filter(counts).nth(most - 1) else { return Ok(()) };
        let last = self.records.last().and_then(|it| it.step.as_ref()).map(|it| &it.call);
        // Keep the checkpoint from before the last step, and the one that the step restored.
        let is_needed = |id: &String| {
            last.is_some_and(|it| it.previous == *id || it.restores.as_ref() == Some(id))
        };
        let old = automatic()
            .filter(|it| it.number < oldest.number.min(first_in_use) && !is_needed(&it.id));
        let ids = Vec::from_iter(old.map(|it| it.id.clone()));
        if ids.is_empty() { Ok(()) } else { self.remove(store, ids.iter()) }
    }
}

pub(super) fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn checksum(json: &[u8]) -> String {
    hex::encode(&Sha256::digest(json)[..8]) + " "
}

fn line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).unwrap_or_default();
    checksum(json.as_bytes()) + &json + "\n"
}
