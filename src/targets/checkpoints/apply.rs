//! Changes the files to match a tree, after first saving a checkpoint that can reverse the change.

use errand_core::disk::{Action, Data, Failures};
use errand_core::{Error, ErrorKind, Result};

use super::index::Paths;
use super::plan::{Plan, Planner};
use super::record::{Call, Keep, Record, Step};
use super::refresh::Depth;
use super::revert::{Findings, Revert, RevertMode};
use super::scan::Scan;
use super::store::Hash;
use super::summary::{Restored, brief};
use super::tree::{Node, OmitReason, why_out};
use super::work::Work;
use crate::targets::paths::{inside, join};

/// The most rounds of reading the files again. Each may reveal what the previous one could not see.
const MAX_LOOKS: usize = 16;
/// A new cache of up to this size is checkpointed and then removed. A larger one is left in place.
const MAX_NEW_CACHE: u64 = 512 << 20;

/// The tree that a revert has computed, and what it found on the way.
pub(super) struct RevertedTree {
    pub tree: Hash,
    pub findings: Findings,
    /// The restore or the undo.
    pub call: Call,
}

impl Work<'_> {
    pub(super) fn apply(&mut self, scan: Scan, mut wanted: RevertedTree) -> Result<Restored> {
        self.check_roots()?;
        let (scan, forced) = self.uncover(scan, &mut wanted)?;
        let RevertedTree { tree, findings, call } = wanted;
        let plans = self.plan(&scan, tree, &forced)?;
        let previous = self.secure(&scan, &call, &plans, findings.has_lost)?;
        let steps_before = self.last().map_or(0, |it| it.steps);
        let running = self.open(Call { previous: previous.clone(), steps_before, ..call })?;
        let again = match &running.call {
            call if call.undoes.is_empty() => format!("{} again", call.label),
            _ => "undo".into(),
        };
        let advice = format!("To finish, {again}. To go back, restore {previous}");
        let cut = |why: Error| {
            Error::new(why.kind(), format!("the restore was cut short: {why}. {advice}"))
                .after_start()
        };
        let show = |path: &[u8], why: &str| format!("{} ({why})", self.site.show(path));
        let (mut failures, mut failed, mut touched) = (Vec::new(), 0_usize, Vec::new());
        for plan in &plans {
            let (count, first) = self.carry_out(plan).map_err(cut)?;
            let paths = Vec::from_iter(plan.steps.iter().map(|it| {
                if it.path.is_empty() { plan.root.clone() } else { join(&plan.root, &it.path) }
            }));
            failures.extend(
                first.iter().map(|(index, why)| show(&paths[*index], &format!("{why:.200}"))),
            );
            failures
                .extend(plan.damaged.iter().map(|path| show(path, "its stored copy is damaged")));
            failed = failed.saturating_add(count).saturating_add(plan.damaged.len());
            touched.extend(paths);
        }
        let hidden = scan.left_out.iter().filter(|it| it.1.hides_changes());
        let hidden = hidden.map(|(path, why)| {
            (
                path.clone(),
                format!("changes there cannot be seen: {}", why.reason().unwrap_or_default()),
            )
        });
        let mut left =
            [findings.kept, plans.into_iter().flat_map(|it| it.kept).collect(), hidden.collect()]
                .concat();
        let mut named = Paths::new();
        left.retain(|(path, _)| named.insert(path.clone()));
        let mut kept = brief(left.iter().map(|(path, why)| show(path, why)));
        if self
            .memory
            .history
            .find(&previous)
            .is_some_and(|it| findings.has_lost && it.keep == Keep::Always)
        {
            kept.push(format!(
                "if what is gone was moved or converted, the checkpoint {previous} has the result"
            ));
        }

        let after = self.refresh(Depth::Changed).and_then(|_| self.build(&forced)).map_err(cut)?;
        let step = Step { is_cut: failed > 0, ..Step::of(running.call.clone()) };
        let changes = self.record_paths(&after, &touched, step)?.unwrap_or_default();
        running.end();
        self.account(&after, None)?;
        if !forced.is_empty() {
            let usual = self.build(&Paths::new())?;
            if usual.tree != after.tree {
                self.mark(&usual, format!("after {}", running.call.label), Keep::Step)?;
            }
        }
        if failed > 0 {
            let why = format!(
                "not all was restored, since {failed} steps failed: {}. {advice}",
                brief(failures).join(", ")
            );
            return Err(Error::new(ErrorKind::Other, why).after_start());
        }
        let (complete, refs) = (kept.is_empty(), brief(findings.refs));
        Ok(Restored { complete, kept, changes, previous, undone: None, passed: Vec::new(), refs })
    }

    fn check_roots(&self) -> Result<()> {
        for top in self.site.tops() {
            let path = String::from_utf8_lossy(&top.path);
            if path.as_bytes() == top.path && self.disk.real_path(&path)? != top.path {
                let why = format!(
                    "nothing was restored, since {path} now leads through a link: remove the link"
                );
                return Err(Error::new(ErrorKind::Changed, why));
            }
        }
        Ok(())
    }

    /// Opens the unreadable directories and stores the left-out files that have to change, since a
    /// checkpoint must hold them first. Returns the new scan, and the paths that it holds although
    /// the rules would leave them out.
    fn uncover(&mut self, mut scan: Scan, wanted: &mut RevertedTree) -> Result<(Scan, Paths)> {
        let (tops, mut forced, mut opened) = (self.site.tops(), Paths::new(), Paths::new());
        for _ in 0..MAX_LOOKS {
            let (count, mut closed) = (forced.len(), Vec::new());
            for it in self.store.differences(&tops, [scan.tree, wanted.tree])? {
                match &it.nodes {
                    [_, new] if why_out(new).is_some() => {}
                    [Some(Node::Out(OmitReason::Unreadable)), _]
                        if opened.insert(it.path.clone()) =>
                    {
                        closed.push(it.path)
                    }
                    [Some(Node::Seen { .. }), Some(_)] => drop(forced.insert(it.path)),
                    [Some(Node::Seen { why: OmitReason::Cache, .. }), None]
                        if self.size_of(&it.path) <= MAX_NEW_CACHE =>
                    {
                        forced.insert(it.path);
                    }
                    _ => {}
                }
            }
            if self.make_accessible(&closed)? {
                self.refresh(Depth::Everything)?;
            } else if forced.len() == count {
                // The newly visible paths may contain repositories, or files that the store has no
                // room for, so work out again what to do with them.
                let mut revert =
                    Revert::new(self.store, self.site, RevertMode::Undo, &wanted.call.label);
                for path in forced.iter().chain(&opened) {
                    wanted.tree = self.store.map_tops(
                        &tops,
                        [wanted.tree, scan.tree],
                        |top, [old, now]| {
                            let Some(inner) = inside(path, top) else { return Ok(old) };
                            let now = self.store.at(&now, inner)?;
                            let node = revert
                                .node(path, [self.store.at(&old, inner)?, now.clone(), now])?;
                            self.store.edit(&old, &[(inner.into(), node)])
                        },
                    )?;
                }
                wanted.findings.kept.extend(revert.findings.kept);
                return Ok((scan, forced));
            }
            scan = self.build(&forced)?;
        }
        Err(Error::new(ErrorKind::Changed, "nothing was restored, since the files keep changing"))
    }

    fn size_of(&self, dir: &[u8]) -> u64 {
        let items =
            self.memory.files.index.below(dir).flat_map(|(_, folder)| folder.items.values());
        items.fold(0, |sum, item| item.stamp.size.saturating_add(sum))
    }

    /// Makes unreadable directories accessible, and returns whether that worked for any. Those that
    /// belong to another user stay unreadable.
    fn make_accessible(&self, closed: &[Vec<u8>]) -> Result<bool> {
        let mut is_any = false;
        for top in self.site.tops().iter().filter(|_| !closed.is_empty() && self.commit.begin()) {
            let mut planner = Planner::new(self.store, &self.memory.files.index, &top.path);
            closed.iter().for_each(|path| planner.step(path, Action::SetMode, 0o700, None));
            is_any |= self.carry_out(&planner.plan)?.0 < planner.plan.steps.len();
        }
        Ok(is_any)
    }

    fn plan(&mut self, scan: &Scan, wanted: Hash, forced: &Paths) -> Result<Vec<Plan>> {
        let mut plans = Vec::new();
        for (root, [now, wanted]) in self.store.tops(&self.site.tops(), [scan.tree, wanted])? {
            let mut planner = Planner::new(self.store, &self.memory.files.index, &root);
            scan.drafts.iter().for_each(|draft| planner.destroy(draft, Action::Remove, 0, None));
            planner.turn(&root, &now, &wanted)?;
            plans.push(planner.plan);
        }
        // Planning has discarded the damaged objects, so this build stores those files again.
        if plans.iter().any(|plan| plan.is_unsafe) && self.build(forced)?.tree != scan.tree {
            let why =
                "nothing was restored, since the store was damaged and is now mended: try again";
            return Err(Error::new(ErrorKind::Changed, why));
        }
        // A git directory outside the roots is the last of the tops. Restore it first, since the
        // worktree depends on it.
        plans.reverse();
        Ok(plans)
    }

    /// Makes sure that a checkpoint holds `scan` and would survive a power cut. Returns its id.
    fn secure(
        &mut self,
        scan: &Scan,
        call: &Call,
        plans: &[Plan],
        has_lost: bool,
    ) -> Result<String> {
        let mut steps = plans.iter().flat_map(|plan| &plan.steps);
        // The files about to be removed may be all that remains of data that no checkpoint holds.
        let keep = if has_lost && steps.any(|it| it.expected.is_some()) {
            Keep::Always
        } else {
            Keep::Step
        };
        let id = match self.last().filter(|last| last.tree == scan.tree).cloned() {
            Some(last) if last.keep >= keep => last.id,
            Some(last) if last.keep != Keep::Run => {
                self.memory.history.write(self.store, &Record { keep, ..last.clone() })?;
                last.id
            }
            _ => self.mark(scan, format!("before {}", call.label), keep)?.id,
        };
        if plans.iter().any(|plan| !plan.steps.is_empty()) {
            let objects = plans.iter().flat_map(|plan| &plan.replaced).chain([&scan.tree]);
            let files =
                objects.map(|hash| self.store.path_of(hash)).chain([self.memory.history.journal()]);
            self.store.sync(&Vec::from_iter(files))?;
        }
        Ok(id)
    }

    pub(super) fn carry_out(&self, plan: &Plan) -> Result<Failures> {
        if plan.steps.is_empty() {
            return Ok(Failures::default());
        }
        self.disk.change(&plan.root, &plan.steps, &mut |index, take| match &plan.made[index] {
            Some(Node::File { hash, .. }) => take(self.store.data(hash)?),
            Some(Node::Link(target)) => take(Data::Stream(&mut &target[..])),
            _ => take(Data::Stream(&mut std::io::empty())),
        })
    }
}
