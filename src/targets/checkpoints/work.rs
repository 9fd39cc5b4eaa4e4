//! One blocking operation on a locked history: it takes checkpoints, and attributes each change to
//! a step.
//!
//! The checkpoints form a chain. Each step starts from the files of the checkpoint before it, so
//! every change is in exactly one step.

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use errand_core::disk::Disk;
use errand_core::host::Commit;
use errand_core::{Error, ErrorKind, Result, random_hex};
use tokio_util::sync::CancellationToken;

use super::fetch::Fetcher;
use super::history::History;
use super::index::Paths;
use super::listing::{CheckpointList, START};
use super::neighbours;
use super::options::Options;
use super::record::{self, Call, Cause, Keep, Record, SessionId, Step};
use super::refresh::Depth;
use super::running::{self, Run, Running, UnfinishedCall};
use super::scan::{Files, Scan, Scanner};
use super::site::Site;
use super::store::{Hash, Store};
use super::summary::{self, Changes, Checkpoint};
use super::sweep::DAY;
use super::tree::why_out;
use crate::targets::paths::tidied;
use crate::targets::{Context, Reporter};

/// What a session remembers between turns.
#[derive(Default)]
pub(super) struct SessionCache {
    pub me: SessionId,
    /// Set once the session has its `start`.
    run: Option<Run>,
    pub history: History,
    pub files: Files,
    /// The backend's scratch directory, as it is named and as it resolves. A new one means a new
    /// connection.
    pub scratch: (String, Vec<u8>),
    pub has_reconnected: bool,
    /// When changes were last recorded as steps.
    pub last_refresh: Option<Instant>,
    /// Two trees that are known to have no significant difference, so they need not be compared
    /// again.
    alike: [Hash; 2],
    /// Whether the model has been told that its shell is outside the checkpointed paths.
    pub has_warned: bool,
}

/// Everything that one operation on a locked history uses.
pub(super) struct Work<'a> {
    pub store: &'a Store,
    pub site: &'a Site,
    pub options: &'a Options,
    pub disk: &'a dyn Disk,
    pub memory: &'a mut SessionCache,
    /// Gives the shell's state.
    pub shell: &'a dyn Fn() -> Vec<u8>,
    /// Whether a background job has run since the last refresh.
    pub has_job: bool,
    /// Whether the prefetched change report may be older than what another process has recorded.
    pub has_stale_news: bool,
    pub context: &'a Context,
    pub report: &'a Reporter,
    pub commit: &'a Commit,
    pub abandoned: &'a CancellationToken,
    /// The checkpoints that this turn has added.
    pub added: Vec<Checkpoint>,
}

impl SessionCache {
    pub(super) fn new(me: SessionId) -> Self {
        Self { me, ..Self::default() }
    }

    /// Notes that the session has ended.
    pub(super) fn close(&mut self) {
        self.run = None;
    }
}

impl Work<'_> {
    pub(super) fn listing(&self) -> CheckpointList<'_> {
        CheckpointList {
            store: self.store,
            site: self.site,
            history: &self.memory.history,
            me: &self.memory.me,
        }
    }

    fn with_scanner<T>(&mut self, work: impl FnOnce(&Scanner, &mut Files) -> T) -> T {
        let Self { store, disk, site, options, report, abandoned, .. } = *self;
        let SessionCache { files, scratch, history, .. } = &mut *self.memory;
        let fetcher = Fetcher { store, disk, report, abandoned };
        work(&Scanner { fetcher, site, options, scratch: &scratch.1, dir: &history.dir }, files)
    }

    /// Returns whether anything has changed since the last refresh.
    pub(super) fn refresh(&mut self, depth: Depth) -> Result<bool> {
        let is_stale = std::mem::take(&mut self.has_stale_news);
        self.with_scanner(|scanner, files| {
            let has_changed = is_stale && scanner.refresh(files, Depth::Changed)?;
            Ok(scanner.refresh(files, depth)? || has_changed)
        })
    }

    /// The files as the last refresh found them.
    pub(super) fn build(&mut self, forced: &Paths) -> Result<Scan> {
        self.with_scanner(|scanner, files| scanner.build(files, forced))
    }

    /// Reads the files, and records the changes as steps. `ender` is a call that has just ended.
    pub(super) fn catch_up(&mut self, depth: Depth, ender: Option<&Running>) -> Result<Scan> {
        self.refresh(depth)?;
        let scan = self.build(&Paths::new())?;
        self.account(&scan, ender).map(|()| scan)
    }

    pub(super) fn last(&self) -> Option<&Record> {
        self.memory.history.records.last()
    }

    pub(super) fn account(&mut self, scan: &Scan, ender: Option<&Running>) -> Result<()> {
        let running = running::calls(&self.memory.history.dir)?;
        let is_loss = std::mem::take(&mut self.memory.has_reconnected);
        let mut unrecorded =
            Vec::from_iter(running.iter().filter(|it| it.is_orphan && it.call.restores.is_some()));
        if let Some(last) = self
            .last()
            .filter(|it| it.tree != scan.tree && self.memory.alike != [it.tree, scan.tree])
        {
            if is_loss {
                let id = &last.id;
                self.context.notice(format!(
                    "The checkpoint {id} holds the files from before the backend was lost."
                ));
            }
            for found in running.iter().filter(|it| !it.claims.is_empty()) {
                let paths = self.claimed(&found.claims)?;
                self.record_paths(scan, &paths, Step::of(found.call.clone()))?;
            }
            let mut step = self.blame(&running, ender, is_loss);
            unrecorded.retain(|it| it.call.id != step.call.id);
            if let Some(tree) = self.own_part(scan, &step)? {
                self.record(scan, tree, Step { shares_git: true, ..step }, false)?;
                step = Step::of(
                    self.call(Cause::Between, "git, while another project's call ran".into()),
                );
            }
            let is_needed = step.is_cut && step.call.restores.is_some();
            if self.record(scan, scan.tree, step, is_needed)?.is_none() {
                self.memory.alike = [self.last().map_or(scan.tree, |it| it.tree), scan.tree];
            }
        }
        // Record an interrupted restore even if it changed nothing. Otherwise an undo of that
        // restore would revert the previous call instead.
        for found in unrecorded {
            self.record(
                scan,
                scan.tree,
                Step { is_cut: true, ..Step::of(found.call.clone()) },
                true,
            )?;
        }
        running
            .iter()
            .filter(|it| it.is_orphan)
            .for_each(|it| drop(std::fs::remove_file(&it.path)));
        self.memory.last_refresh = Some(Instant::now());
        Ok(())
    }

    /// If a call in another project on the same repository may have made some of the changes,
    /// returns the tree with only the changes of `step`.
    fn own_part(&self, scan: &Scan, step: &Step) -> Result<Option<Hash>> {
        let is_a_calls = step.call.cause.is_the_sessions() && step.call.restores.is_none();
        let (Some(last), Some(refreshed)) =
            (self.last().filter(|_| is_a_calls), self.memory.last_refresh)
        else {
            return Ok(None);
        };
        let (place, since) = (
            (self.store, self.site, &*self.memory.history.dir),
            SystemTime::now() - refreshed.elapsed(),
        );
        let tree = neighbours::own_part(place, [last.tree, scan.tree], since)?;
        Ok((!self.store.differences(&self.site.tops(), [tree, scan.tree])?.is_empty())
            .then_some(tree))
    }

    /// The step for the changes that no call has claimed.
    fn blame(&self, running: &[UnfinishedCall], ender: Option<&Running>, is_loss: bool) -> Step {
        let mut suspects = Vec::from_iter(running.iter().filter(|it| !it.call.is_exact));
        // Sort the likeliest cause last. That is a call that was not seen to end, or else the one
        // that is ending now, or else a tool call rather than an `exec`.
        suspects.sort_by_key(|it| {
            (
                it.is_orphan,
                ender.is_some_and(|ender| ender.path == it.path),
                it.call.cause != Cause::Exec,
            )
        });
        let Some(found) = suspects.pop() else {
            let (cause, label) = match () {
                () if is_loss && self.site.shared_by.is_none() => {
                    (Cause::Loss, "the loss of the sandbox")
                }
                () if self.has_job => (Cause::Job, "a background job"),
                () => (Cause::Between, "changes between calls"),
            };
            return Step::of(self.call(cause, label.into()));
        };
        let mut step = Step::of(found.call.clone());
        step.rivals =
            suspects.iter().map(|it| it.call.clone()).filter(|it| it.id != found.call.id).collect();
        step.is_cut = found.is_orphan;
        let doubt = |why| Some(format!("{why}, so some may not be this call's"));
        step.changes.uncertain = match () {
            () if found.is_orphan => {
                Some("the call's end was not seen, so these may have come later".into())
            }
            () if !step.rivals.is_empty() => doubt("another call ran meanwhile"),
            () if self.has_job => doubt("a background job ran meanwhile"),
            () if found.call.follows_changes => doubt("files also changed between calls"),
            () => None,
        };
        step
    }

    /// The real paths of the files that a call has named, and of their other hard links.
    fn claimed(&self, claims: &[String]) -> Result<Vec<Vec<u8>>> {
        let (index, mut paths, mut shared) =
            (&self.memory.files.index, Vec::new(), BTreeSet::new());
        for claim in claims {
            let mut path = tidied(b"", claim.as_bytes());
            if claim.contains("/../") || index.item(&path).is_none_or(|it| !it.link.is_empty()) {
                // Include the link's own path, since the call may have removed the link itself.
                let (dir, name) = claim.rsplit_once('/').unwrap_or_default();
                paths.push(tidied(&self.disk.real_path(&format!("{dir}/"))?, name.as_bytes()));
                path = self.disk.real_path(claim)?;
            }
            shared.extend(index.item(&path).filter(|it| it.is_shared).map(|it| it.stamp.inode));
            paths.push(path);
        }
        if !shared.is_empty() {
            paths.extend(index.paths_with_inodes(&shared));
        }
        Ok(paths)
    }

    /// Adds a step with what has changed at `paths`, if anything has.
    pub(super) fn record_paths(
        &mut self,
        scan: &Scan,
        paths: &[Vec<u8>],
        step: Step,
    ) -> Result<Option<Changes>> {
        let Some(last) = self.last() else { return Ok(None) };
        let tree = self.store.graft(&self.site.tops(), [last.tree, scan.tree], paths)?;
        let is_needed = !step.call.undoes.is_empty();
        self.record(scan, tree, step, is_needed)
    }

    /// Adds a step that leads to `tree`, if that is a change or if the step `is_needed` anyway.
    fn record(
        &mut self,
        scan: &Scan,
        tree: Hash,
        mut step: Step,
        is_needed: bool,
    ) -> Result<Option<Changes>> {
        let Some(before) = self.last().map(|last| last.tree) else { return Ok(None) };
        let differences = self.store.differences(&self.site.tops(), [before, tree])?;
        if differences.is_empty() && !is_needed {
            return Ok(None);
        }
        let new = differences.iter().filter(|it| why_out(&it.nodes[0]).is_none());
        let new =
            Vec::from_iter(new.filter_map(|it| Some((it.path.clone(), why_out(&it.nodes[1])?))));
        self.report_left_out(summary::left_out(&new, self.site));
        let changes = Changes {
            uncertain: step.changes.uncertain.take(),
            ..Changes::of(&differences, self.store, self.site)
        };
        let draft = self.draft(scan, format!("after {}", step.call.label), Keep::Step)?;
        let (by, is_alone) = (
            step.call.by.clone(),
            step.call.cause.is_the_sessions() && step.other_session_call(&step.call.by).is_none(),
        );
        let since = draft.alone_since.clone().filter(|(party, _)| party.is(&by));
        let alone_since = is_alone.then(|| since.unwrap_or((by.clone(), draft.number - 1)));
        let step = Some(Step { before, changes: changes.clone(), ..step });
        self.add(Record { tree, by, alone_since, step, steps: draft.steps + 1, ..draft })?;
        Ok(Some(changes))
    }

    fn report_left_out(&self, left_out: Vec<String>) {
        if !left_out.is_empty() {
            self.context.notice(format!("Checkpoints leave out: {}.", left_out.join(", ")));
        }
    }

    fn draft(&self, scan: &Scan, label: String, keep: Keep) -> Result<Record> {
        Ok(Record {
            id: random_hex(12),
            number: self.last().map_or(1, |last| last.number + 1),
            steps: self.last().map_or(0, |last| last.steps + u64::from(last.precedes_a_gap)),
            time: record::now(),
            label,
            keep,
            by: self.memory.me.clone(),
            alone_since: self
                .last()
                .filter(|last| !last.precedes_a_gap)
                .and_then(|last| last.alone_since.clone()),
            driver: self.site.driver.clone(),
            paths: self.site.paths(),
            outer: self.site.outer.clone(),
            tree: scan.tree,
            shell: self.store.put(&(self.shell)())?,
            left_out: summary::left_out(&scan.left_out, self.site),
            step: None,
            precedes_a_gap: false,
        })
    }

    fn add(&mut self, record: Record) -> Result<Checkpoint> {
        self.memory.history.write(self.store, &record)?;
        self.added.push(record.summary());
        Ok(record.summary())
    }

    /// Adds a checkpoint that ends no step. Any changes must already have been recorded as steps.
    pub(super) fn mark(&mut self, scan: &Scan, label: String, keep: Keep) -> Result<Checkpoint> {
        self.add(self.draft(scan, label, keep)?)
    }

    /// Describes a call of this session that begins now.
    pub(super) fn call(&self, cause: Cause, label: String) -> Call {
        let (previous, steps_before) =
            self.last().map(|it| (it.id.clone(), it.steps)).unwrap_or_default();
        let by = self.memory.me.clone();
        Call { id: random_hex(12), label, cause, by, previous, steps_before, ..Call::default() }
    }

    /// Like [`catch_up`](Self::catch_up), but also takes the session's `start` if it has none.
    pub(super) fn begin(&mut self) -> Result<Scan> {
        let SessionCache { me, run, history, .. } = &mut *self.memory;
        let mut needs_start = run.is_none();
        if needs_start && me.is_brief {
            // A series of one-command sessions shares one `start`, until it is idle for a day or
            // another session makes a change.
            let is_recent =
                |it: &&Record| record::now().saturating_sub(it.time) < DAY.as_millis() as u64;
            let newest = history.records.iter().rfind(|it| {
                it.keep == Keep::Run
                    || it
                        .step
                        .as_ref()
                        .is_some_and(|it| it.call.cause == Cause::Call && !it.call.is_a_revert())
            });
            let row = newest.filter(|it| it.by.is_brief).filter(is_recent).map(|it| &it.by.run);
            if let Some(row) = row.filter(|row| history.start_of(row).is_some()) {
                (me.run, needs_start) = (row.clone(), false);
            }
        }
        let is_first = history.records.is_empty();
        let scan = self.catch_up(Depth::Changed, None)?;
        if needs_start || self.last().is_none() {
            let told =
                scan.left_out.iter().filter(|(_, why)| is_first || !summary::is_expected(*why));
            self.report_left_out(summary::left_out(told, self.site));
            self.mark(&scan, START.into(), Keep::Run)?;
        }
        if self.memory.run.is_none() {
            self.memory.run = Some(Run::begin(&self.memory.history.dir, &self.memory.me.run)?);
        }
        Ok(scan)
    }

    /// Records that `call` is running. Fails if its caller has cancelled.
    pub(super) fn open(&mut self, call: Call) -> Result<Running> {
        if !self.commit.begin() {
            return Err(Error::new(ErrorKind::Other, "the call was abandoned"));
        }
        Running::begin(&self.memory.history.dir, call)
    }

    /// Drops the steps that are over `checkpoints.max_snapshots`.
    pub(super) fn trim(&mut self) -> Result<()> {
        let history = &mut self.memory.history;
        if history.records.len() <= self.options.max_steps {
            return Ok(());
        }
        let running =
            running::calls(&history.dir)?.into_iter().filter(|it| it.call.cause == Cause::Call);
        let in_use = running.filter_map(|it| Some(history.find(&it.call.previous)?.number)).min();
        history.trim(self.store, self.options.max_steps, in_use.unwrap_or(u64::MAX))
    }
}
