//! One turn at a history: taking checkpoints, and recording what calls change. It blocks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use errand_core::disk::Disk;
use errand_core::host::Commit;
use errand_core::{Error, ErrorKind, Result, random_hex};
use tokio_util::sync::CancellationToken;

use super::git;
use super::history::{Call, History, Pending, Record};
use super::options::Options;
use super::scan::{Known, Scan, Scanner};
use super::site::Site;
use super::store::{self, Hash, Store};
use super::summary::{self, Changes, Checkpoint};
use super::tree::{Node, Row};
use crate::targets::Context;

/// What a session remembers between turns.
#[derive(Default)]
pub(super) struct Memory {
    pub known: Option<Known>,
    /// The backend's scratch directory, as it is named and as it resolves. A new one means a new
    /// connection.
    pub scratch: (String, Vec<u8>),
    pub has_reconnected: bool,
    last_tree: Option<Hash>,
    /// Whether the model has been told that its shell is outside the checkpointed paths.
    pub has_warned: bool,
    /// A tree that took long to find too large is left alone for a while.
    refusal: Option<(Instant, Error)>,
}

/// Whose checkpoints an id may name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    /// A tool: those of this project.
    Agent,
    /// Also those that came from another backend.
    Owner,
}

pub(super) struct Work<'a> {
    pub store: &'a Store,
    pub history: History,
    pub site: &'a Site,
    pub options: &'a Options,
    pub disk: &'a dyn Disk,
    pub memory: &'a mut Memory,
    /// Gives the shell's state.
    pub shell: &'a dyn Fn() -> Vec<u8>,
    pub context: &'a Context,
    pub commit: &'a Commit,
    pub abandoned: &'a CancellationToken,
    /// The directories that scans keep to, once the whole has proved too large.
    pub only: Option<BTreeSet<Vec<u8>>>,
}

impl Work<'_> {
    /// Reads the files, and records the calls whose end nobody saw. `wanted` are directories to hold
    /// even if they are ignored.
    pub(super) fn scan(&mut self, wanted: &BTreeSet<Vec<u8>>) -> Result<Scan> {
        let Self { store, disk, site, options, abandoned, .. } = *self;
        let memory = self.history.dir.join("known");
        let Memory { known, scratch, .. } = &mut *self.memory;
        let known = known.get_or_insert_with(|| {
            let saved = store::read(&memory).ok().flatten();
            saved.and_then(|saved| postcard::from_bytes(&saved).ok()).unwrap_or_default()
        });
        let scanner = Scanner {
            store,
            disk,
            site,
            options,
            scratch: &scratch.1,
            wanted,
            only: self.only.as_ref(),
            abandoned,
        };
        let scan = scanner.scan(known)?;
        // This spares the next errand the same fetching. An old copy is only less use.
        if scan.fetched.0 >= 64 || scan.fetched.1 >= 1 << 20 {
            store.write(&memory, &postcard::to_stdvec(known).unwrap_or_default())?;
        }
        self.memory.last_tree = Some(scan.tree);
        if std::mem::take(&mut self.memory.has_reconnected)
            && let Some(last) = self.history.records.last().filter(|last| last.tree != scan.tree)
        {
            let id = &last.id;
            self.context.notice(format!(
                "The checkpoint {id} holds the files from before the backend was lost."
            ));
        }
        for orphan in self.history.orphans() {
            let mut changes = self.changes(orphan.call.before, scan.tree).unwrap_or_default();
            changes.uncertain =
                Some("the call's end was not seen, so these may have come later".into());
            // An undo that is meant for a restore must not reach the call before it.
            if !changes.is_empty() || orphan.call.restores.is_some() {
                self.record_call(&scan, &orphan.call, changes, true)?;
            }
            orphan.end();
        }
        Ok(scan)
    }

    /// As [`scan`](Self::scan). If a call has made the tree too large, that call must still be possible
    /// to revert, so this leaves out the directories that neither `also` nor the last checkpoint has.
    pub(super) fn scan_at_least(&mut self, also: Option<Hash>) -> Result<Scan> {
        match (self.scan(&BTreeSet::new()), self.history.records.last()) {
            (Err(why), Some(last)) if why.kind() == ErrorKind::TooLarge && self.only.is_none() => {
                let mut only = BTreeSet::new();
                for tree in [last.tree]
                    .into_iter()
                    .chain(last.call.as_ref().map(|it| it.before))
                    .chain(also)
                {
                    self.store.add_dirs(&self.site.roots, tree, &mut only)?;
                }
                self.only = Some(only);
                self.scan(&BTreeSet::new())
            }
            (scanned, _) => scanned,
        }
    }

    pub(super) fn differences(&self, from: Hash, to: Hash) -> Result<Vec<Row<2>>> {
        self.store.differences(&self.site.roots, [from, to])
    }

    pub(super) fn changes(&self, from: Hash, to: Hash) -> Result<Changes> {
        let mut differences = self.differences(from, to)?;
        differences.retain(|row| !git::is_refresh(self.store, row));
        Ok(Changes::of(&differences, self.site))
    }

    fn draft(&self, scan: &Scan, label: String) -> Result<Record> {
        Ok(Record {
            id: random_hex(12),
            number: self.history.records.last().map_or(1, |last| last.number + 1),
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            label,
            is_named: false,
            driver: self.site.driver.clone(),
            paths: self.site.paths(),
            tree: scan.tree,
            shell: self.store.put(&(self.shell)())?,
            left_out: summary::left_out(
                scan.left_out.iter().map(|(path, why)| (path, *why)),
                self.site,
            ),
            call: None,
            changes: Changes::default(),
            is_cut: false,
        })
    }

    /// Adds an automatic checkpoint, and tells what it is the first to leave out.
    fn add(&mut self, record: Record) -> Result<Record> {
        let new = match self.history.records.last() {
            _ if record.left_out.is_empty() => Vec::new(),
            None => record.left_out.clone(),
            Some(last) => {
                let differences = self.differences(last.tree, record.tree).unwrap_or_default();
                let new = differences.iter().filter_map(|(path, nodes)| match nodes {
                    [Some(Node::Out(_)), _] => None,
                    [_, Some(Node::Out(why))] => Some((path, *why)),
                    _ => None,
                });
                summary::left_out(new, self.site)
            }
        };
        if !new.is_empty() {
            self.context.notice(format!("Checkpoints leave out: {}.", new.join(", ")));
        }
        self.history.add(self.store, record.clone()).map(|()| record)
    }

    pub(super) fn record_call(
        &mut self,
        scan: &Scan,
        call: &Call,
        changes: Changes,
        is_cut: bool,
    ) -> Result<Record> {
        let draft = self.draft(scan, format!("after {}", call.label))?;
        self.add(Record { call: Some(call.clone()), changes, is_cut, ..draft })
    }

    /// Makes sure that a checkpoint holds `scan`, and notes that `call` starts from there.
    pub(super) fn open_call(&mut self, scan: &Scan, call: Call) -> Result<Pending> {
        if !self.commit.begin() {
            return Err(Error::new(ErrorKind::Other, "the call was abandoned"));
        }
        let last = match self.history.records.last() {
            Some(last) if last.tree == scan.tree => last.clone(),
            _ => self.add(self.draft(scan, format!("before {}", call.label))?)?,
        };
        let call = Call { before: scan.tree, previous: (last.id, last.number), ..call };
        let pending = self.history.begin(self.store, call)?;
        self.history.pending.push((pending.path.clone(), pending.call.clone()));
        Ok(pending)
    }

    pub(super) fn close_call(&mut self, pending: Pending) {
        self.history.pending.retain(|(path, _)| *path != pending.path);
        pending.end();
    }

    pub(super) fn create(&mut self, label: String) -> Result<Checkpoint> {
        let scan = self.scan(&BTreeSet::new())?;
        let record = Record { is_named: true, ..self.draft(&scan, label)? };
        self.history.add(self.store, record.clone()).map(|()| record.summary())
    }

    /// Also returns whether the files have changed since this session last looked.
    pub(super) fn before_call(&mut self, label: String) -> Result<(Pending, bool)> {
        let (began, last_tree) = (Instant::now(), self.memory.last_tree);
        if let Some((_, why)) = self.memory.refusal.as_ref().filter(|(until, _)| began < *until) {
            return Err(why.clone());
        }
        let scan = self.scan(&BTreeSet::new()).inspect_err(|why| {
            let took = began.elapsed();
            if why.kind() == ErrorKind::TooLarge && took > Duration::from_millis(200) {
                self.memory.refusal =
                    Some((began + (took * 30).min(Duration::from_secs(60)), why.clone()));
            }
        })?;
        let has_moved = last_tree
            .is_some_and(|last| self.changes(last, scan.tree).is_ok_and(|it| !it.is_empty()));
        Ok((self.open_call(&scan, Call { label, ..Call::default() })?, has_moved))
    }

    /// `doubt` is what else may have changed files, as far as the caller knows.
    pub(super) fn after_call(
        &mut self,
        pending: Pending,
        doubt: Option<&str>,
    ) -> Result<Option<(Record, Scan)>> {
        let scan = self.scan_at_least(Some(pending.call.before))?;
        let mut changes = self.changes(pending.call.before, scan.tree)?;
        let is_other = |record: &Record| {
            record.number > pending.call.previous.1
                && record.call.as_ref().is_some_and(|call| !call.is_inner)
        };
        let has_company = self.history.pending.iter().any(|(path, _)| *path != pending.path)
            || self.history.records.iter().any(is_other);
        let doubt = has_company.then_some("another call ran meanwhile").or(doubt);
        changes.uncertain = doubt.map(|doubt| format!("{doubt}, so some may not be this call's"));
        let record =
            (!changes.is_empty()).then(|| self.record_call(&scan, &pending.call, changes, false));
        let record = record.transpose()?;
        self.close_call(pending);
        Ok(record.map(|record| (record, scan)))
    }

    /// Newest first. The owner also sees those of the project's throwaway sandboxes and forks.
    pub(super) fn list(&self, asker: Asker) -> Result<Vec<Checkpoint>> {
        let mut records = self.history.records.clone();
        if asker == Asker::Owner {
            for dir in History::all(self.store, &self.site.family)? {
                if dir != self.history.dir {
                    records.append(&mut History::read(dir)?.records);
                }
            }
            records.sort_by_key(|record| record.time);
        }
        Ok(records.iter().rev().map(Record::summary).collect())
    }

    pub(super) fn find(&self, id: &str, asker: Asker) -> Result<Record> {
        let search = |prefix| {
            let dirs = History::all(self.store, prefix)?;
            dirs.iter().find_map(|dir| History::find(dir, id).transpose()).transpose()
        };
        let refuse = |kind, why: String| Err(Error::new(kind, why));
        let record = match search(&self.site.family)? {
            Some(record) => record,
            None => match if asker == Asker::Owner { search("")? } else { None } {
                Some(it) if it.paths == self.site.paths() && self.site.shared_by.is_none() => it,
                Some(Record { paths, driver, .. }) => {
                    let why = format!(
                        "the checkpoint {id} is of {} on the {driver} backend, with other settings or \
                         in another directory: use those that it was taken with",
                        paths.join(", ")
                    );
                    return refuse(ErrorKind::Invalid, why);
                }
                None => {
                    let why = format!(
                        "there is no checkpoint `{id:.64}`, or it has been pruned: list them"
                    );
                    return refuse(ErrorKind::NotFound, why);
                }
            },
        };
        if record.paths.len() != self.site.roots.len() {
            let why = format!(
                "the checkpoint {id} has {} paths: give as many in checkpoints.paths",
                record.paths.len()
            );
            return refuse(ErrorKind::Invalid, why);
        }
        Ok(record)
    }
}
