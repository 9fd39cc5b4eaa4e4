//! Brings the files to a tree: for a restore, an undo or a rollback.

use std::collections::BTreeSet;

use errand_core::disk::{Action, Failures};
use errand_core::{Error, ErrorKind, Result};

use super::history::{Call, Record};
use super::plan::Plan;
use super::revert::Revert;
use super::scan::{Known, Scan};
use super::store::Hash;
use super::summary::{Restored, brief};
use super::tree::{Node, Out};
use super::work::Work;
use crate::targets::paths::inside;

/// How often the files are read again, each time to see what the last look could not.
const MAX_LOOKS: usize = 16;

impl Work<'_> {
    pub(super) fn restore(&mut self, record: &Record, is_inner: bool) -> Result<Restored> {
        let scan = self.scan_at_least(Some(record.tree))?;
        let (label, restores) = (format!("restore {}", record.id), Some(record.id.clone()));
        self.bring(scan, record.tree, Call { label, restores, is_inner, ..Call::default() })
    }

    pub(super) fn undo(&mut self, is_inner: bool) -> Result<Restored> {
        let scan = self.scan_at_least(None)?;
        if let Some((_, call)) = self.history.pending.get(usize::from(is_inner)) {
            let why =
                format!("nothing was undone, since `{}` is still running: wait for it", call.label);
            return Err(Error::new(ErrorKind::Changed, why));
        }
        let Some((record, call, is_resumed)) = self.history.last_change(is_inner) else {
            let why = "there is nothing to undo: no checkpoint that is kept follows a call that changed files";
            return Err(Error::new(ErrorKind::NotFound, why));
        };
        let mut revert = Revert { store: self.store, is_resumed, conflicts: Vec::new() };
        let wanted = revert.tree(&self.site.roots, [call.before, record.tree, scan.tree])?;
        let (record, undone) = (record.clone(), call.label.clone());
        if !revert.conflicts.is_empty() {
            let previous = self.history.records.iter().find(|it| it.id == call.previous.0);
            let remedy =
                previous.map(|it| format!(", or restore {}, which reverts all since", it.id));
            let why = format!(
                "nothing was undone, since what `{undone}` changed has changed again: {}. Mend that by hand{}",
                brief(revert.conflicts.iter().map(|path| self.site.show(path))).join(", "),
                remedy.unwrap_or_default()
            );
            return Err(Error::new(ErrorKind::Changed, why));
        }
        let (label, undoes) = (format!("undo of {undone}"), Some(record.id));
        let mut restored =
            self.bring(scan, wanted, Call { label, undoes, is_inner, ..Call::default() })?;
        restored.changes.uncertain = record.changes.uncertain;
        Ok(Restored { undone: Some(undone), ..restored })
    }

    /// Returns the files to what the call of `record` found.
    pub(super) fn roll_back(
        &mut self,
        scan: Scan,
        record: &Record,
        call: &Call,
    ) -> Result<Restored> {
        let (label, undoes) = (format!("rollback of {}", call.label), Some(record.id.clone()));
        self.bring(scan, call.before, Call { label, undoes, ..Call::default() })
    }

    fn bring(&mut self, scan: Scan, wanted: Hash, call: Call) -> Result<Restored> {
        self.check_roots()?;
        let (mut scan, uncovered) = self.look_closer(scan, wanted)?;
        let (known, store) = (self.memory.known.take().unwrap_or_default(), self.store);
        let mut plans = Vec::new();
        for (root, [now, wanted]) in store.roots(&self.site.roots, [scan.tree, wanted])? {
            let mut plan = Plan::empty(store, &known, &root);
            scan.drafts.iter().for_each(|draft| plan.destroy(draft, Action::Remove, 0, None));
            plan.turn(&root, &now, &wanted)?;
            plans.push(plan);
        }
        if plans.iter().any(|plan| plan.is_unsafe) {
            // The damaged copies are gone now, so this scan stores those files again.
            scan = self.scan(&uncovered).and_then(|again| {
                let why = "nothing was restored, since the store was damaged and is now mended: try again";
                if again.tree == scan.tree { Ok(again) } else { Err(Error::new(ErrorKind::Changed, why)) }
            })?;
        }
        let pending = self.open_call(&scan, call)?;
        let (previous, again) = (pending.call.previous.0.clone(), retry(&pending.call));
        let removes = |plan: &Plan| plan.steps.iter().any(|step| step.action == Action::Remove);
        let mut kept = Vec::new();
        if plans.iter().any(|plan| plan.has_lost) && plans.iter().any(removes) {
            self.history.hold(store, &previous)?;
            kept.push(format!(
                "if what is gone was moved or converted, the checkpoint {previous} has the result"
            ));
        }
        let advice = format!("To finish, {again}. To go back, restore {previous}");
        let cut = |why: Error| {
            Error::new(why.kind(), format!("the restore was cut short: {why}. {advice}"))
                .after_start()
        };
        let (mut failures, mut failed, mut left) = (Vec::new(), 0, Vec::new());
        for plan in &plans {
            let (count, first) = self.carry_out(plan).map_err(cut)?;
            let show = |path: &[u8], why: &str| format!("{} ({why})", self.site.show(path));
            let path_of = |index: usize| [&plan.root[..], b"/", &plan.steps[index].path].concat();
            failures.extend(
                first.iter().map(|(index, why)| show(&path_of(*index), &format!("{why:.200}"))),
            );
            failures
                .extend(plan.damaged.iter().map(|path| show(path, "its stored copy is damaged")));
            left.extend(plan.kept.iter().map(|(path, why)| show(path, why)));
            failed = count.saturating_add(failed).saturating_add(plan.damaged.len());
        }
        let is_short = plans.iter().any(|plan| plan.is_short);
        kept.splice(..0, brief(left));
        drop(plans);
        self.memory.known = Some(known);
        let after = self.scan(&uncovered).map_err(cut)?;
        let changes = self.changes(scan.tree, after.tree)?;
        if !changes.is_empty() || pending.call.undoes.is_some() {
            self.record_call(&after, &pending.call, changes.clone(), failed > 0)?;
        }
        self.close_call(pending);
        if failed > 0 {
            let why = format!(
                "all was restored but for {failed} steps: {}. {advice}",
                brief(failures).join(", ")
            );
            return Err(Error::new(ErrorKind::Other, why).after_start());
        }
        Ok(Restored { changes, previous, kept, undone: None, is_short })
    }

    fn check_roots(&self) -> Result<()> {
        for root in &self.site.roots {
            let path = String::from_utf8_lossy(root);
            if path.as_bytes() == root && self.disk.real_path(&path)? != *root {
                let why = format!(
                    "nothing was restored, since {path} now leads through a link: remove the link"
                );
                return Err(Error::new(ErrorKind::Changed, why));
            }
        }
        Ok(())
    }

    /// Scans until nothing more comes into view. Also returns the ignored directories that it now holds.
    fn look_closer(&mut self, mut scan: Scan, wanted: Hash) -> Result<(Scan, BTreeSet<Vec<u8>>)> {
        let (mut uncovered, mut opened, mut looks) =
            (BTreeSet::new(), BTreeSet::new(), 0..MAX_LOOKS);
        while self.uncover(&scan, wanted, &mut uncovered, &mut opened)? {
            if looks.next().is_none() {
                return Err(Error::new(
                    ErrorKind::Changed,
                    "nothing was restored, since the files keep changing",
                ));
            }
            scan = self.scan(&uncovered)?;
        }
        Ok((scan, uncovered))
    }

    /// Brings into view what is ignored or closed now, and has to change. A checkpoint must hold it
    /// first. Returns whether there was any.
    fn uncover(
        &mut self,
        scan: &Scan,
        wanted: Hash,
        ignored: &mut BTreeSet<Vec<u8>>,
        opened: &mut BTreeSet<Vec<u8>>,
    ) -> Result<bool> {
        let (mut is_any, mut closed) = (false, Vec::new());
        for (path, nodes) in self.differences(scan.tree, wanted)? {
            match nodes {
                [Some(Node::Out(Out::Ignored)), Some(Node::Dir { .. })] => {
                    is_any |= ignored.insert(path)
                }
                [_, Some(Node::Out(_))] => {}
                [Some(Node::Out(Out::Unreadable)), _] if opened.insert(path.clone()) => {
                    closed.push(path)
                }
                _ => {}
            }
        }
        let nothing = Known::default();
        if !closed.is_empty() && !self.commit.begin() {
            return Ok(false);
        }
        for root in
            self.site.roots.iter().filter(|root| closed.iter().any(|it| inside(it, root).is_some()))
        {
            let mut plan = Plan::empty(self.store, &nothing, root);
            closed.iter().for_each(|path| plan.step(path, Action::SetMode, 0o700, None));
            // What belongs to another user stays closed, and so left out.
            is_any |= self.carry_out(&plan)?.0 < plan.steps.len();
        }
        Ok(is_any)
    }

    fn carry_out(&self, plan: &Plan) -> Result<Failures> {
        if plan.steps.is_empty() {
            return Ok(Failures::default());
        }
        self.disk.change(&plan.root, &plan.steps, &mut |index| match &plan.made[index] {
            Some(Node::File { hash, .. }) => self.store.get(hash),
            Some(Node::Link(target)) => Ok(target.clone()),
            _ => Ok(Vec::new()),
        })
    }
}

fn retry(call: &Call) -> String {
    call.restores.as_ref().map_or("undo".into(), |id| format!("restore {id} again"))
}
