//! The stored checkpoints of a project, as one session sees them. Nothing here needs the backend.

use std::collections::BTreeMap;

use errand_core::{Error, ErrorKind, Result};

use super::compare::Difference;
use super::history::History;
use super::record::{Keep, Record, SessionId, Step};
use super::running::{Run, SessionState};
use super::site::Site;
use super::store::{Hash, Store};
use super::summary::Checkpoint;

/// What a session's first checkpoint is called.
pub(super) const START: &str = "start";

/// Who makes a request. This decides whose checkpoints and steps it can refer to.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Requester {
    /// A model, directly.
    Agent,
    /// A model's script, whose call has this id.
    Script(String),
    /// A person, or the program that holds the session.
    Owner,
}

/// One session's view of the stored checkpoints.
#[derive(Clone, Copy)]
pub(super) struct CheckpointList<'a> {
    pub store: &'a Store,
    pub site: &'a Site,
    pub history: &'a History,
    pub me: &'a SessionId,
}

impl CheckpointList<'_> {
    /// Lists the checkpoints, newest first. The owner also sees those of the project's throwaway
    /// sandboxes and forks.
    pub(super) fn list(&self, requester: &Requester) -> Result<Vec<Checkpoint>> {
        let mut all = Vec::from_iter(self.history.records.iter().map(Record::summary));
        if *requester == Requester::Owner {
            let others = self.others(&self.site.family)?;
            all.extend(others.iter().flat_map(|it| &it.records).map(Record::summary));
            if !others.is_empty() {
                all.sort_by_key(|it| it.time);
            }
        }
        all.reverse();
        Ok(all)
    }

    /// The other histories whose names start with `prefix`.
    pub(super) fn others(&self, prefix: &str) -> Result<Vec<History>> {
        let dirs = History::all(self.store, prefix)?.into_iter();
        dirs.filter(|dir| *dir != self.history.dir).map(History::read).collect()
    }

    pub(super) fn find(&self, id: &str, requester: &Requester) -> Result<Record> {
        let refuse = |kind, why: String| Err(Error::new(kind, why));
        if id == START {
            return self.start(requester);
        } else if let Some(record) = self.history.find(id) {
            return Ok(record.clone());
        }
        let search = |prefix| {
            Ok::<_, Error>(self.others(prefix)?.iter().find_map(|it| it.find(id).cloned()))
        };
        let record = match search(&self.site.family)? {
            Some(record) => record,
            None => match if *requester == Requester::Owner { search("")? } else { None } {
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

    /// This session's `start`. If the request applies to the whole project, it is the `start` of
    /// the newest session that changed files.
    fn start(&self, requester: &Requester) -> Result<Record> {
        let is_for_the_project = self.is_project_wide(requester);
        let others = if is_for_the_project { self.others(&self.site.family)? } else { Vec::new() };
        let starts = [self.history].into_iter().chain(&others).flat_map(|history| {
            let starts = history.records.iter().filter(|it| it.keep == Keep::Run);
            starts.filter(|it| is_for_the_project || it.by.is(self.me)).map(|start| {
                let is_its_work = |step: &Step| {
                    step.call.by.run == start.by.run
                        && step.call.cause.is_the_sessions()
                        && !step.call.is_a_revert()
                };
                let has_worked =
                    history.records.iter().any(|it| it.step.as_ref().is_some_and(is_its_work));
                ((is_for_the_project && has_worked, start.time), start)
            })
        });
        let none = || {
            Error::new(
                ErrorKind::NotFound,
                "there is no `start`: a session takes it before its first call, and it is kept for 7 days after",
            )
        };
        starts.max_by_key(|it| it.0).map(|it| it.1.clone()).ok_or_else(none)
    }

    /// Whether `undo` and `start` refer to the whole project rather than to this session. They do
    /// for the owner of an unnamed session that lasts for one command or has done nothing yet.
    pub(super) fn is_project_wide(&self, requester: &Requester) -> bool {
        let has_begun = || self.history.start_of(&self.me.run).is_some();
        *requester == Requester::Owner
            && self.me.name.is_none()
            && (self.me.is_brief || !has_begun())
    }

    /// Whether what `party` did in the step of `record` counts as this session's work. That
    /// includes the work of an unnamed session that died before this unnamed one began, since an
    /// agent's host restarts errand when it dies.
    pub(super) fn is_mine(&self, party: &SessionId, record: &Record) -> bool {
        let is_before_me = || {
            let start = self.history.start_of(&self.me.run);
            start.is_none_or(|start| record.number <= start.number)
        };
        party.run.is_empty()
            || party.is(self.me)
            || party.name.is_none()
                && self.me.name.is_none()
                && is_before_me()
                && Run::session_state(&self.history.dir, &party.run) == SessionState::Died
    }

    /// The combined changes of these steps, which must be given oldest first.
    pub(super) fn differences_of(&self, records: &[&Record]) -> Result<Vec<Difference>> {
        let (tops, spans) = (self.site.tops(), spans(records));
        if let [span] = spans[..] {
            return self.store.differences(&tops, span);
        }
        let mut all = BTreeMap::<_, Difference>::new();
        for span in spans {
            for it in self.store.differences(&tops, span)? {
                all.entry(it.path.clone()).or_insert(it.clone()).nodes[1] = it.nodes[1].clone();
            }
        }
        Ok(all.into_values().filter(|it| it.nodes[0] != it.nodes[1]).collect())
    }
}

/// The trees before and after each run of consecutive steps, oldest first.
pub(super) fn spans(records: &[&Record]) -> Vec<[Hash; 2]> {
    let mut spans: Vec<[_; 2]> = Vec::new();
    for (record, step) in records.iter().filter_map(|it| Some((it, it.step.as_ref()?))) {
        match spans.last_mut().filter(|last| last[1] == step.before) {
            Some(last) => last[1] = record.tree,
            None => spans.push([step.before, record.tree]),
        }
    }
    spans
}
