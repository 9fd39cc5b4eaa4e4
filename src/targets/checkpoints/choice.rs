//! Decides which steps an undo, a rollback or a model's restore reverts.

use std::collections::HashSet;

use errand_core::{Error, ErrorKind, Result};

use super::listing::{CheckpointList, Requester, spans};
use super::record::{Call, Cause, Record, Step};
use super::running;
use super::store::Hash;

/// What to revert.
#[derive(Default)]
pub(super) struct Choice {
    /// The trees before and after each change, oldest first.
    pub spans: Vec<[Hash; 2]>,
    /// Descriptions of the later steps that are not reverted, newest first.
    pub passed: Vec<String>,
    /// Descriptions of what should also be reverted but cannot be.
    pub kept: Vec<String>,
    /// Whether an undo of these steps was cut short.
    pub is_resumed: bool,
}

/// The steps of one call, oldest first.
pub(super) struct CallSteps<'a> {
    pub call: &'a Call,
    pub records: Vec<&'a Record>,
}

impl<'a> CheckpointList<'a> {
    /// The steps that no undo has reverted, newest first, and the ids of those whose undo was
    /// interrupted.
    fn unreverted_steps(&self) -> (Vec<(&'a Record, &'a Step)>, HashSet<&'a String>) {
        let (mut standing, mut undone, mut tried) = (Vec::new(), HashSet::new(), HashSet::new());
        for record in self.history.records.iter().rev() {
            let Some(step) = record.step.as_ref().filter(|_| !undone.contains(&record.id)) else {
                continue;
            };
            if step.is_cut { &mut tried } else { &mut undone }.extend(&step.call.undoes);
            standing.push((record, step));
        }
        (standing, tried)
    }

    /// The running call of the requester, if the requester is a script.
    pub(super) fn script(&self, requester: &Requester) -> Result<Option<Call>> {
        let Requester::Script(key) = requester else { return Ok(None) };
        Ok(running::calls(&self.history.dir)?
            .into_iter()
            .map(|it| it.call)
            .find(|it| it.key == *key))
    }

    /// The steps that `call` made or may have contributed to, oldest first.
    pub(super) fn steps_of(&self, call: &Call) -> Vec<&'a Record> {
        let records = &self.history.records;
        let since = &records[records.partition_point(|it| it.steps <= call.steps_before)..];
        let is_its = |step: &Step| step.calls().any(|it| it.id == call.id);
        since.iter().filter(|it| it.step.as_ref().is_some_and(is_its)).collect()
    }

    /// The requester's newest call or `exec` that changed files and has not been undone. `script`
    /// is the requesting script's call. It is still running, so its own writes do not count.
    pub(super) fn newest_call(
        &self,
        requester: &Requester,
        script: Option<&Call>,
    ) -> Result<Option<CallSteps<'a>>> {
        let ((standing, _), is_for_the_project) =
            (self.unreverted_steps(), self.is_project_wide(requester));
        let (mut expected, mut idle) =
            (standing.first().map_or(0, |it| it.0.steps), HashSet::new());
        let present = HashSet::<u64>::from_iter(
            self.history.records.iter().filter(|it| it.step.is_some()).map(|it| it.steps),
        );
        for (record, step) in &standing {
            // Stop at a pruned step, since that may be the one that the requester means.
            if (record.steps..expected).any(|it| !present.contains(&it)) {
                break;
            }
            expected = record.steps;
            let is_candidate = |call: &&Call| {
                let is_the_scripts = script.is_some_and(|it| it.id == call.id);
                matches!(call.cause, Cause::Call | Cause::Exec)
                    && (call.undoes.is_empty() || call.is_inner && !is_the_scripts)
                    && (call.is_inner || !is_the_scripts)
                    && !idle.contains(&call.id)
                    && (is_for_the_project || self.is_mine(&call.by, record))
            };
            let Some(call) = step.calls().find(is_candidate) else { continue };
            let records = match script.is_some_and(|it| it.id == call.id) {
                true => vec![*record],
                false => standing
                    .iter()
                    .rev()
                    .filter(|it| it.1.calls().any(|it| it.id == call.id))
                    .map(|it| it.0)
                    .collect(),
            };
            if records.len() == 1 || !self.differences_of(&records)?.is_empty() {
                let call = records[0]
                    .step
                    .iter()
                    .flat_map(Step::calls)
                    .find(|it| it.id == call.id)
                    .unwrap_or(call);
                return Ok(Some(CallSteps { call, records }));
            }
            idle.insert(&call.id);
        }
        Ok(None)
    }

    /// The step that the checkpoint `id` ends. For a tool call, all steps of the call are picked.
    pub(super) fn named_step(&self, id: &str, requester: &Requester) -> Result<CallSteps<'a>> {
        let (found, (standing, _)) = (self.find(id, requester)?, self.unreverted_steps());
        let refuse =
            |why: &str| Err(Error::new(ErrorKind::Invalid, format!("the checkpoint {id} {why}")));
        let Some((record, step)) = standing.iter().find(|it| it.0.id == found.id) else {
            return refuse(match (&found.step, self.history.find(&found.id)) {
                (None, _) => {
                    "ends no step: give the id of one that lists changes, or restore this one"
                }
                (_, None) => "is of another sandbox: restore it, or one before it",
                _ => "ends a step that has been undone already",
            });
        };
        let is_mine = |call: &Call| call.cause.is_the_sessions() && self.is_mine(&call.by, record);
        if *requester != Requester::Owner && !step.calls().any(is_mine) {
            return refuse("ends a step that is not this session's: only the owner can undo it");
        }
        let is_of_the_call = |it: &&(&Record, &Step)| {
            it.0.id == record.id || step.call.cause == Cause::Call && it.1.call.id == step.call.id
        };
        let records = Vec::from_iter(standing.iter().rev().filter(is_of_the_call).map(|it| it.0));
        Ok(CallSteps { call: records[0].step.as_ref().map_or(&step.call, |it| &it.call), records })
    }

    /// Fails if another session's call may have made some of the changes.
    pub(super) fn check_alone(&self, CallSteps { call, records }: &CallSteps) -> Result<()> {
        let mixed = records
            .iter()
            .find_map(|it| Some((it, it.step.as_ref()?.other_session_call(&call.by)?)));
        let Some((record, other)) = mixed else { return Ok(()) };
        let why = format!(
            "nothing was reverted, since `{}` and the call `{}` of the session {} ran at once, and \
             either may have made these changes: {}. To revert them all, undo {}",
            call.label,
            other.label,
            other.by.shown().unwrap_or_default(),
            record.describe(),
            record.id
        );
        Err(Error::new(ErrorKind::Changed, why))
    }

    /// Works out what to revert for the picked steps. `is_whole` is set if the requester means the
    /// whole call.
    pub(super) fn choose(&self, CallSteps { call, records }: &CallSteps, is_whole: bool) -> Choice {
        let (standing, tried) = self.unreverted_steps();
        let first = records.first().map_or(u64::MAX, |it| it.number);
        let is_passed = |(record, step): &&(&Record, &Step)| {
            record.number > first
                && step.call.undoes.is_empty()
                && records.iter().all(|it| it.id != record.id)
        };
        let earlier =
            self.history.records.iter().filter(|it| {
                it.step.is_some() && it.steps > call.steps_before && it.number <= first
            });
        let has_gap = is_whole
            && call.cause == Cause::Exec
            && records
                .first()
                .is_some_and(|it| it.steps > call.steps_before + earlier.count() as u64);
        let mut kept = Vec::from_iter(has_gap.then(|| {
            format!("its first steps, which have been pruned: restore {}", call.previous)
        }));
        for record in records.iter().filter(|it| it.step.as_ref().is_some_and(|it| it.shares_git)) {
            let next = standing.iter().find(|it| it.0.steps == record.steps + 1).map(|it| &it.0.id);
            kept.extend(next.map(|id| format!("changes to git that this call or another project's made: if they are its own, undo {id}")));
        }
        Choice {
            spans: spans(records),
            passed: standing.iter().filter(is_passed).map(|it| it.0.describe()).collect(),
            kept,
            is_resumed: records.iter().any(|it| tried.contains(&it.id)),
        }
    }

    /// Whether only restores and undos have changed the files after `since`, which must be a
    /// checkpoint of this history.
    pub(super) fn has_only_reverts_since(&self, since: &Record) -> bool {
        let later = self.history.records.iter().filter(|it| it.number > since.number);
        let is_a_revert = |it: &&Step| !it.is_cut && it.call.is_a_revert();
        let reverts = later.filter_map(|it| it.step.as_ref()).filter(is_a_revert).count() as u64;
        self.history.records.last().is_some_and(|last| since.steps + reverts == last.steps)
    }

    /// This session's own steps since a checkpoint of this history.
    pub(super) fn own_steps_since(&self, since: &Record) -> Choice {
        let (all, mut choice) = (&self.history.records, Choice::default());
        let mut records = &all[all.partition_point(|it| it.number < since.number)..];
        while let [earlier @ .., record] = records
            && let Some(last) = earlier.last()
        {
            let own = record.alone_since.as_ref().filter(|(party, _)| self.is_mine(party, record));
            let base =
                own.and_then(|(_, number)| earlier.iter().position(|it| it.number >= *number));
            let span = match (base, &record.step) {
                (Some(base), _) => Some([earlier[base].tree, record.tree]),
                (_, Some(step))
                    if step.call.cause.is_the_sessions()
                        && self.is_mine(&step.call.by, record)
                        && step.other_session_call(&step.call.by).is_none() =>
                {
                    Some([step.before, record.tree])
                }
                (_, Some(step))
                    if step
                        .calls()
                        .any(|it| it.cause.is_the_sessions() && self.is_mine(&it.by, record)) =>
                {
                    choice
                        .kept
                        .push(format!("what two sessions changed at once: {}", record.describe()));
                    None
                }
                (_, Some(_)) => {
                    choice.passed.push(record.describe());
                    None
                }
                (_, None) => None,
            };
            if base.is_none() && !record.follows(last) {
                choice.kept.push(
                    "steps that have been pruned: only the owner can restore past those".into(),
                );
            }
            match (span, choice.spans.first_mut()) {
                (Some([before, after]), Some(later)) if later[0] == after => later[0] = before,
                (Some(span), _) => choice.spans.insert(0, span),
                _ => {}
            }
            records = &records[..base.map_or(earlier.len(), |base| base + 1)];
        }
        choice
    }
}
