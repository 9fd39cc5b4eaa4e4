//! Applies a workspace as one step of the project's own history, so that an undo can revert it.
//! This code blocks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use errand_core::{Error, ErrorKind, Result};
use errand_native::disk::ThisDisk;

use super::super::apply::RevertedTree;
use super::super::copy_record::{Apply, WorkspaceRecord};
use super::super::listing::Requester;
use super::super::record::{Call, Cause};
use super::super::refresh::Depth;
use super::super::revert::{Findings, Revert, RevertMode};
use super::super::store::Hash;
use super::super::summary::{Restored, brief};
use super::super::work::Work;
use super::change_filter::ApplyRequest;
use super::commits::Destination;
use super::project::Turn;
use super::review::{CopyAccess, Review, WorkspaceState};
use super::summary::{Applied, ApplyOptions};
use crate::targets::paths::{ancestors, join, moved, overlap};

/// Applies are recorded in the history that a local session at the project's top would use.
const LOCAL: &str = errand_local::DRIVER.name;

impl WorkspaceState<'_> {
    pub(super) fn apply(mut self, options: &ApplyOptions) -> Result<Applied> {
        let (turn, disk, mut memory) = (self.turn, ThisDisk::default(), self.turn.memory());
        let site = turn.on_the_host(LOCAL, &disk, &mut memory)?;
        let (mut applied, base) =
            turn.at((&site, &disk), &mut memory, |work| self.merge(work, options))?;
        if let Some(step) = applied.step.clone() {
            self.about.applies.push(Apply {
                step,
                by: turn.project.party.run.clone(),
                before: self.about.base,
                after: base,
            });
        }
        self.about.base = base;
        self.about.write(turn.store)?;
        applied.kept = match &self.reach {
            _ if self.is_in_use => Some("a session is using it".into()),
            CopyAccess::MaybeStale(why) => Some(why.clone()),
            _ if !applied.left.is_empty() || self.summary()?.has_work() => {
                Some("not all of its work has come".into())
            }
            reach => Self::finish(turn, self.about.clone(), reach).err().map(|why| why.to_string()),
        };
        Ok(applied)
    }

    /// Merges the copy's work into the project. Returns the result and the copy's next base.
    fn merge(&self, work: &mut Work, options: &ApplyOptions) -> Result<(Applied, Hash)> {
        let (store, base, only) = (work.store, self.about.base, self.site.locate(&options.paths)?);
        let mut scan = work.begin()?;
        let confirms = |path: &[u8]| options.confirmed.contains(&self.site.show(path));
        let mut review =
            self.review([base, scan.tree], &ApplyRequest { only: &only, confirms: &confirms })?;
        let offered = store.tree_of(&review.sifted.root)?;
        self.check_paths(&only, offered, &review)?;
        let call = work.call(Cause::Call, format!("apply {}", self.about.name));
        let merge = |work: &Work, ours| {
            let mut revert = Revert::new(
                store,
                work.site,
                RevertMode::Apply { marks: options.markers },
                &call.label,
            );
            revert.tree([offered, base, ours]).map(|tree| (tree, revert.findings))
        };
        let (mut tree, mut findings) = merge(work, scan.tree)?;
        self.check_conflicts(&findings, options)?;
        let (mut branches, mut warnings) = (Vec::new(), Vec::new());
        if review.repositories.iter().any(|it| !it.tips.is_empty()) {
            let running = work.open(call.clone())?;
            let fetched = self.fetch(work, &mut review, [&mut branches, &mut warnings]);
            scan = work.catch_up(Depth::Changed, Some(&running))?;
            running.end();
            fetched.map_err(|why| {
                let remedy = "To bring only the files, name `.` as the path";
                Error::new(why.kind(), format!("no file was applied, since the copy's commits cannot be fetched: {why}. {remedy}"))
            })?;
            (tree, findings) = merge(work, scan.tree)?;
            self.check_conflicts(&findings, options)?;
        }
        let (conflicts, marked) = (findings.conflicts.clone(), findings.marked.clone());
        let unmerged = conflicts.iter().map(|path| {
            (path.clone(), "it has changed in the project too, and no markers can show that".into())
        });
        review.sifted.left.extend(unmerged.chain(findings.kept));
        let (id, reworded) = (call.id.clone(), |why: Error| {
            Error::new(why.kind(), why.to_string().replacen(" restored", " applied", 1))
        });
        let changes = match tree == scan.tree {
            true => Default::default(),
            false => {
                work.apply(scan, RevertedTree { tree, findings: Findings::default(), call })
                    .map_err(reworded)?
                    .changes
            }
        };
        let is_its = |call: &Call| call.id == id;
        let step = work
            .memory
            .history
            .records
            .iter()
            .rfind(|it| it.step.as_ref().is_some_and(|it| is_its(&it.call)));
        let doubtful = review.sifted.doubtful.iter().filter(|it| !it.2);
        let protected = self.withheld(doubtful.map(|it| (&it.0, it.1)));
        let left = self.withheld(review.sifted.left.iter().map(|it| (&it.0, &it.1)));
        let applied = Applied {
            complete: protected.is_empty() && left.is_empty() && marked.is_empty(),
            conflicts: marked.iter().map(|it| self.site.show(it)).collect(),
            step: step.map(|it| it.id.clone()),
            kept: None,
            changes,
            branches,
            protected,
            left,
            warnings,
        };
        let root =
            store.first_root(store.graft(&self.site.tops(), [offered, base], &conflicts)?)?;
        let root = if only.is_empty() { self.with_repositories(&review, root)? } else { root };
        Ok((applied, store.tree_of(&root)?))
    }

    /// Fails if the copy has no work at one of the requested paths, since that is most likely a
    /// typo.
    fn check_paths(
        &self,
        only: &[Vec<u8>],
        offered: Hash,
        Review { sifted, .. }: &Review,
    ) -> Result<()> {
        let changed = self.turn.store.differences(&self.site.tops(), [self.about.base, offered])?;
        let all = || {
            changed
                .iter()
                .map(|it| &it.path)
                .chain(sifted.doubtful.iter().map(|it| &it.0))
                .chain(sifted.left.iter().map(|it| &it.0))
        };
        let Some(path) = only.iter().find(|path| all().all(|it| !overlap(it, path))) else {
            return Ok(());
        };
        let why = format!(
            "nothing was applied, since the copy has no change to bring at {}: give paths from the top of the project, as its diff does",
            self.site.show(path)
        );
        Err(Error::new(ErrorKind::NotFound, why))
    }

    fn check_conflicts(&self, findings: &Findings, options: &ApplyOptions) -> Result<()> {
        if findings.conflicts.is_empty() || options.markers {
            return Ok(());
        }
        let why = format!(
            "nothing was applied, since the project and the copy have both changed: {}. Apply it with markers \
             (`--markers`) and mend those, or name only other paths",
            brief(findings.conflicts.iter().map(|it| self.site.show(it))).join(", ")
        );
        Err(Error::new(ErrorKind::Changed, why))
    }

    fn fetch(
        &self,
        work: &Work,
        review: &mut Review,
        [branches, warnings]: [&mut Vec<String>; 2],
    ) -> Result<()> {
        let (top, caches) = (self.about.project.as_bytes(), &work.memory.files.index.caches);
        let main = join(top, b".git");
        for repository in review.repositories.iter().filter(|it| !it.tips.is_empty()) {
            let outer =
                work.site.outer.first().and_then(|it| moved(&repository.path, &main, &it.dir));
            let to = Destination { turn: self.turn, dir: outer.unwrap_or(repository.path.clone()) };
            if !Path::new(OsStr::from_bytes(&to.dir)).exists() {
                if !repository.is_new {
                    review.sifted.left.push((
                        repository.path.clone(),
                        "its commits, since the project no longer has that repository".into(),
                    ));
                    continue;
                }
                to.create(repository)?;
            }
            for branch in to.fetch(repository, &self.about.name)? {
                let paths = if repository.path == main { to.paths_on(&branch) } else { Vec::new() };
                let is_notable = |path: &Vec<u8>| {
                    self.guard.protects(path, false)
                        || ancestors(path).any(|it| caches.contains(it))
                };
                let notable = paths.iter().map(|it| join(top, it)).filter(is_notable);
                let notable = brief(notable.map(|it| self.site.show(&it)));
                if !notable.is_empty() {
                    warnings.push(format!("The branch {branch} changes protected files or caches, so read it before you check it out: {}.", notable.join(", ")));
                }
                branches.push(self.name_branch(repository, &branch));
            }
        }
        Ok(())
    }
}

/// Selects the apply to undo.
pub(super) enum Undo {
    Step(String),
    /// The project's newest call, if that is an apply no older than `after`. If `by` is set, the
    /// session with that id must have made it.
    Newest {
        after: u64,
        by: Option<String>,
    },
}

/// Reverts an apply in the project, and makes its work pending in the workspace again.
pub(super) fn undo(turn: &Turn, which: Undo) -> Result<Option<Restored>> {
    let (store, top) = (turn.store, &turn.project.top);
    let mut all = WorkspaceRecord::all(store)?;
    all.retain(|it| it.project == *top);
    let is_meant = |it: &Apply| match &which {
        Undo::Step(id) => it.step == *id,
        Undo::Newest { by, .. } => by.as_ref().is_none_or(|by| it.by == *by),
    };
    if !all.iter().flat_map(|it| &it.applies).any(is_meant) {
        return Ok(None);
    }
    let (disk, mut memory) = (ThisDisk::default(), turn.memory());
    memory.me.name = None;
    let site = turn.on_the_host(LOCAL, &disk, &mut memory)?;
    let undone = turn.at((&site, &disk), &mut memory, |work| {
        let id = match &which {
            Undo::Step(id) => Some(id.clone()),
            Undo::Newest { after, .. } => {
                let newest = work.listing().newest_call(&Requester::Owner, None)?;
                newest.and_then(|it| {
                    it.records.last().filter(|it| it.time >= *after).map(|it| it.id.clone())
                })
            }
        };
        let is_it = |it: &Apply| Some(&it.step) == id.as_ref() && is_meant(it);
        let Some(about) = all.iter().find(|it| it.applies.iter().any(is_it)) else {
            return Ok(None);
        };
        Ok(Some((about, id.clone(), work.undo(id.as_deref(), &Requester::Owner)?)))
    })?;
    let Some((about, id, restored)) = undone else { return Ok(None) };
    let _lock = turn.lock(&about.id(store))?;
    if let Some(mut about) = WorkspaceRecord::read(&about.history)? {
        let index = about.applies.iter().position(|it| Some(&it.step) == id.as_ref());
        if let Some(Apply { before, after, .. }) = index.map(|index| about.applies.remove(index)) {
            // The base may have been updated from the project since, so revert only the paths that
            // the apply changed.
            let tops = turn.project.names().tops();
            let paths = Vec::from_iter(
                store.differences(&tops, [before, after])?.into_iter().map(|it| it.path),
            );
            about.base = if about.base == after {
                before
            } else {
                store.graft(&tops, [about.base, before], &paths)?
            };
        }
        if about.finished.take().is_some() {
            let others = WorkspaceRecord::all(store)?;
            let is_free = |name: &String| {
                !others
                    .iter()
                    .any(|it| it.finished.is_none() && it.project == *top && it.name == *name)
            };
            let names = [about.name.clone()]
                .into_iter()
                .chain((2..).map(|number| format!("{:.35}-{number}", about.name)));
            let name = names.into_iter().find(is_free).unwrap_or_default();
            if name != about.name {
                turn.context.notice(format!(
                    "Another workspace has the name `{}`, so this one is now `{name}`.",
                    about.name
                ));
            }
            about.name = name;
        }
        about.write(store)?;
    }
    Ok(Some(restored))
}
