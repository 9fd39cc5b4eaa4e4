//! Restores, undos and rollbacks: computes the wanted tree, applies it, and reports the result.

use errand_core::{Error, ErrorKind, Result};

use super::apply::RevertedTree;
use super::choice::{CallSteps, Choice};
use super::listing::Requester;
use super::record::{Call, Cause, Record};
use super::refresh::Depth;
use super::revert::{Revert, RevertMode};
use super::running;
use super::scan::Scan;
use super::summary::{Restored, brief};
use super::work::Work;

impl Work<'_> {
    /// Lists everything without relying on watches, since a restore would destroy any change that
    /// they missed.
    fn full_scan(&mut self) -> Result<Scan> {
        self.catch_up(Depth::Everything, None)
    }

    fn reverting(&self, label: String, script: Option<Call>) -> Call {
        let call = self.call(Cause::Call, label);
        match script {
            Some(script) => Call { id: script.id, is_inner: true, ..call },
            None => call,
        }
    }

    /// Gives a new fork its files. This is not recorded as the fork's own call, so the fork cannot
    /// undo it.
    pub(super) fn fill(&mut self, record: &Record) -> Result<()> {
        let scan = self.full_scan()?;
        let choice = Choice { spans: vec![[record.tree, scan.tree]], ..Choice::default() };
        let call = self.call(Cause::Owner, format!("the fork of {}", record.id));
        self.revert(scan, (choice, RevertMode::Undo), call, ("", "")).map(drop)
    }

    /// Restores `paths` from `record`, or everything if `paths` is empty.
    pub(super) fn restore(
        &mut self,
        record: &Record,
        paths: &[String],
        requester: &Requester,
    ) -> Result<Restored> {
        let (paths, scan) = (self.site.locate(paths)?, self.full_scan()?);
        let call =
            self.reverting(format!("restore {}", record.id), self.listing().script(requester)?);
        let call = Call { restores: Some(record.id.clone()), ..call };
        for path in &paths {
            let is_in =
                |tree| self.store.lookup(&self.site.tops(), tree, path).map(|it| it.is_some());
            if self.site.has_in_a_root(path) && !is_in(record.tree)? && !is_in(scan.tree)? {
                let why = format!(
                    "nothing was restored, since there is no {}, now or in that checkpoint",
                    self.site.show(path)
                );
                return Err(Error::new(ErrorKind::NotFound, why));
            }
        }
        let is_here = self.memory.history.find(&record.id).is_some();
        let (mut choice, mode) = match is_here {
            _ if *requester == Requester::Owner || !is_here && self.site.shared_by.is_none() => {
                // Leave alone any outer git directory that the checkpoint did not cover.
                let unknown = self.site.outer.iter().filter(|it| !record.outer.contains(it));
                let unknown = Vec::from_iter(unknown.map(|it| it.common.clone()));
                let before =
                    self.store.graft(&self.site.tops(), [record.tree, scan.tree], &unknown)?;
                // If there have been only reverts since, errand itself moved every ref that
                // differs, so all of them can go back.
                let takes_back = is_here && self.listing().has_only_reverts_since(record);
                let mode = if takes_back { RevertMode::Undo } else { RevertMode::Restore };
                (Choice { spans: vec![[before, scan.tree]], ..Choice::default() }, mode)
            }
            true => (self.listing().own_steps_since(record), RevertMode::Undo),
            false => {
                let why = format!(
                    "the checkpoint {} is of another sandbox: only the owner can restore it here",
                    record.id
                );
                return Err(Error::new(ErrorKind::Invalid, why));
            }
        };
        for [before, after] in choice.spans.iter_mut().filter(|_| !paths.is_empty()) {
            *before = self.store.graft(&self.site.tops(), [*after, *before], &paths)?;
        }
        let remedy = "Mend that by hand, or restore only other paths";
        self.revert(scan, (choice, mode), call, ("this session", remedy))
    }

    /// Reverts the step that `id` ends, or else the requester's newest call.
    pub(super) fn undo(&mut self, id: Option<&str>, requester: &Requester) -> Result<Restored> {
        let (scan, listing) = (self.full_scan()?, self.listing());
        let script = listing.script(requester)?;
        let picked = match id {
            Some(id) => Some(listing.named_step(id, requester)?),
            None => listing.newest_call(requester, script.as_ref())?,
        };
        for running in running::calls(&listing.history.dir)?.iter().map(|it| &it.call) {
            let is_picked = picked.as_ref().is_some_and(|it| it.call.id == running.id);
            let is_newer = running.cause == Cause::Call
                && (listing.is_project_wide(requester) || running.by.is(listing.me));
            let is_in_the_way = if id.is_some() {
                is_picked && running.cause == Cause::Call
            } else {
                is_picked || is_newer
            };
            if is_in_the_way && script.as_ref().is_none_or(|it| it.id != running.id) {
                let why = format!(
                    "nothing was undone, since `{}` is still running: wait for it, or give a step's id",
                    running.label
                );
                return Err(Error::new(ErrorKind::Changed, why));
            }
        }
        let Some(picked) = picked else {
            let whose = if listing.is_project_wide(requester) { "" } else { " of this session" };
            let why = format!(
                "there is nothing to undo in {}: no call{whose} that changed files is left. Check the directory, and list its checkpoints",
                self.site.paths().join(", ")
            );
            return Err(Error::new(ErrorKind::NotFound, why));
        };
        if id.is_none() {
            listing.check_alone(&picked)?;
        }
        let (choice, call) = self.undoing(&picked, id.is_none(), "undo", script);
        let undone = picked.call.label.clone();
        let uncertain =
            picked.records.iter().find_map(|it| it.step.as_ref()?.changes.uncertain.clone());
        let previous =
            listing.history.find(&picked.call.previous).filter(|_| *requester == Requester::Owner);
        let remedy = previous.map(|it| format!(", or restore {}, which reverts all since", it.id));
        let remedy = format!(
            "Mend that by hand, or undo the later step first{}",
            remedy.unwrap_or_default()
        );
        let mode = if choice.is_resumed { RevertMode::Resumed } else { RevertMode::Undo };
        let mut restored =
            self.revert(scan, (choice, mode), call, (&format!("`{undone}`"), &remedy))?;
        restored.changes.uncertain = uncertain;
        Ok(Restored { undone: Some(undone), ..restored })
    }

    fn undoing(
        &self,
        picked: &CallSteps,
        is_whole: bool,
        verb: &str,
        script: Option<Call>,
    ) -> (Choice, Call) {
        let call = self.reverting(format!("{verb} of {}", picked.call.label), script);
        let undoes = picked.records.iter().map(|it| it.id.clone()).collect();
        (self.listing().choose(picked, is_whole), Call { undoes, ..call })
    }

    /// Reverts a script that has just ended.
    pub(super) fn roll_back(&mut self, scan: Scan, script: &Call) -> Result<Restored> {
        let picked = CallSteps { call: script, records: self.listing().steps_of(script) };
        self.listing().check_alone(&picked)?;
        let (choice, call) = self.undoing(&picked, true, "rollback", None);
        self.revert(scan, (choice, RevertMode::Undo), call, ("the script", "Mend that by hand"))
    }

    /// `whose` and `remedy` go into the error message if there is a conflict.
    fn revert(
        &mut self,
        scan: Scan,
        (choice, mode): (Choice, RevertMode),
        call: Call,
        (whose, remedy): (&str, &str),
    ) -> Result<Restored> {
        let mut revert = Revert::new(self.store, self.site, mode, &call.label);
        let mut tree = scan.tree;
        for [before, after] in choice.spans.iter().rev() {
            tree = revert.tree([*before, *after, tree])?;
        }
        let mut findings = revert.findings;
        findings.conflicts.sort();
        findings.conflicts.dedup();
        let verb = if call.restores.is_some() { "restored" } else { "undone" };
        if !findings.conflicts.is_empty() {
            let paths =
                brief(findings.conflicts.iter().map(|path| self.site.show(path))).join(", ");
            let later = Some(choice.passed).filter(|it| !it.is_empty());
            let later = later
                .map(|it| format!(". The later steps are {}", brief(it).join("; ")))
                .unwrap_or_default();
            let why = format!(
                "nothing was {verb}, since what {whose} changed has changed again: {paths}. {remedy}{later}"
            );
            return Err(Error::new(ErrorKind::Changed, why));
        } else if let Some(why) = findings.refusals.first() {
            return Err(Error::new(ErrorKind::Changed, format!("nothing was {verb}, since {why}")));
        }
        let mut restored = self.apply(scan, RevertedTree { tree, findings, call })?;
        restored.kept.splice(..0, brief(choice.kept));
        Ok(Restored {
            complete: restored.kept.is_empty(),
            passed: brief(choice.passed),
            ..restored
        })
    }
}
