//! A checkpoint, and the step that it ends, as they are stored.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::git::outer::Outer;
use super::store::Hash;
use super::summary::{Changes, Checkpoint};

/// One checkpoint, as it is stored in a history's journal.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub id: String,
    /// Its place in its history.
    pub number: u64,
    /// The number of steps in the history up to here. A jump shows that some have been pruned.
    pub steps: u64,
    /// Milliseconds since 1970.
    pub time: u64,
    pub label: String,
    pub keep: Keep,
    /// The session that took it, or whose step it ends.
    pub by: SessionId,
    /// Set if that session's calls made every change since the checkpoint of this number.
    pub alone_since: Option<(SessionId, u64)>,
    pub driver: String,
    pub paths: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outer: Vec<Outer>,
    #[serde(with = "hex")]
    pub tree: Hash,
    #[serde(with = "hex")]
    pub shell: Hash,
    pub left_out: Vec<String>,
    pub step: Option<Step>,
    /// Whether all later steps have been pruned, so that the next checkpoint will follow a gap.
    #[serde(default, skip_serializing_if = "is_false")]
    pub precedes_a_gap: bool,
}

/// How long a checkpoint is kept.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Keep {
    /// The checkpoint was taken automatically, and is pruned by age, size and count.
    Step,
    /// The checkpoint was requested. It is pruned by age and size, after the automatic ones.
    Asked,
    /// The checkpoint is a session's `start`.
    Run,
    /// The checkpoint stays until its owner removes it.
    Always,
}

/// Identifies a session in a history.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId {
    /// The session's id. It is empty in records from format 1, which count as every session's.
    pub run: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whether the session lasts for just one command, in a series that a person or a script runs.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_brief: bool,
}

/// What changed between two trees, and which calls were running at the time.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Step {
    pub call: Call,
    #[serde(with = "hex")]
    pub before: Hash,
    pub changes: Changes,
    /// The other calls that ran meanwhile, and may have made some of the changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rivals: Vec<Call>,
    /// Whether the call was interrupted, or errand did not see it end.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_cut: bool,
    /// Whether the next step has changes to git that either this call or another project's made.
    #[serde(default, skip_serializing_if = "is_false")]
    pub shares_git: bool,
}

/// Something that may change files.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Call {
    /// All the steps of one call share this.
    pub id: String,
    /// The key by which the call's own session identifies it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    pub label: String,
    pub cause: Cause,
    pub by: SessionId,
    /// The checkpoint that it began from.
    pub previous: String,
    /// The [`Record::steps`] of that checkpoint.
    pub steps_before: u64,
    /// The checkpoint that it restores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restores: Option<String>,
    /// The checkpoints whose steps it undoes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub undoes: Vec<String>,
    /// Whether it is a restore or an undo that a script requested. If so, it has the script's id.
    #[serde(skip_serializing_if = "is_false")]
    pub is_inner: bool,
    /// Whether it declares each file that it writes, so that no other change is attributed to it.
    #[serde(skip_serializing_if = "is_false")]
    pub is_exact: bool,
    /// Whether the files changed after the previous call, while errand was running nothing.
    #[serde(skip_serializing_if = "is_false")]
    pub follows_changes: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// A tool's call, a restore or an undo.
    #[default]
    Call,
    Exec,
    /// A copy or a write by the program that holds the session.
    Owner,
    /// Only a background job was running.
    Job,
    /// errand was running nothing.
    Between,
    /// A throwaway sandbox was lost, with its files.
    Loss,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl SessionId {
    /// Whether the two count as one session.
    pub(super) fn is(&self, other: &Self) -> bool {
        self.run == other.run
            || self.name.is_some() && self.name == other.name
            || self.is_brief && other.is_brief
    }

    pub(super) fn shown(&self) -> Option<String> {
        self.name.clone().or(Some(self.run.clone()).filter(|run| !run.is_empty()))
    }
}

impl Cause {
    fn word(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Exec => "exec",
            Self::Owner => "owner",
            Self::Job => "job",
            Self::Between => "between calls",
            Self::Loss => "loss",
        }
    }

    /// Whether the session itself is known to have made the changes.
    pub(super) fn is_the_sessions(self) -> bool {
        matches!(self, Self::Call | Self::Exec | Self::Loss)
    }
}

impl Call {
    /// Whether it is a restore, an undo or a rollback.
    pub(super) fn is_a_revert(&self) -> bool {
        self.restores.is_some() || !self.undoes.is_empty()
    }
}

impl Step {
    /// A step for `call` whose changes are not filled in yet.
    pub(super) fn of(call: Call) -> Self {
        let (before, changes, rivals) = Default::default();
        Self { call, before, changes, rivals, is_cut: false, shares_git: false }
    }

    /// The step's own call, followed by the calls that ran at the same time.
    pub(super) fn calls(&self) -> impl Iterator<Item = &Call> {
        [&self.call].into_iter().chain(&self.rivals)
    }

    /// A call by a session other than `party` that may have made some of the changes. An `exec`
    /// counts only if the step is its own, since one such as a dev server overlaps with every call.
    pub(super) fn other_session_call(&self, party: &SessionId) -> Option<&Call> {
        let rivals = self.rivals.iter().filter(|it| it.cause == Cause::Call);
        [&self.call].into_iter().chain(rivals).find(|it| !it.by.is(party))
    }
}

impl Record {
    pub(super) fn summary(&self) -> Checkpoint {
        Checkpoint {
            id: self.id.clone(),
            time: SystemTime::UNIX_EPOCH + Duration::from_millis(self.time.min(1 << 47)),
            label: self.label.clone(),
            session: self.by.shown(),
            cause: self.step.as_ref().map(|step| step.call.cause.word().into()),
            changes: self.step.as_ref().map(|step| step.changes.clone()).unwrap_or_default(),
            left_out: self.left_out.clone(),
        }
    }

    /// Whether no step has been pruned between `earlier` and this.
    pub(super) fn follows(&self, earlier: &Self) -> bool {
        earlier.steps + u64::from(self.step.is_some()) >= self.steps
    }

    /// A readable line with the checkpoint's id, its call, and what the call changed.
    pub(super) fn describe(&self) -> String {
        let Some(Step { call, changes, .. }) = &self.step else { return self.id.clone() };
        let session = self.by.shown().filter(|_| call.cause.is_the_sessions());
        let session = session.map(|it| format!(", session {it}")).unwrap_or_default();
        let changes = Changes { uncertain: None, ..changes.clone() };
        format!("{} ({}{session}): {:.200}", self.id, call.label, changes.to_string())
    }
}
