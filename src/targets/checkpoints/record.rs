//! A checkpoint, and the step that it ends, as they are stored.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::git::outer::Outer;
use super::store::Hash;
use super::summary::{Changes, Checkpoint};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub id: String,
    /// Its place in its history.
    pub number: u64,
    /// How many steps the history has had, up to here. This tells where some have been pruned.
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
    /// Whether the steps after it have all been pruned, so that the next follows a gap.
    #[serde(default, skip_serializing_if = "is_false")]
    pub precedes_a_gap: bool,
}

/// How long a checkpoint is kept.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Keep {
    /// It was taken by itself, and is pruned by age, size and count.
    Step,
    /// Somebody asked for it. It is pruned by age and size, after the steps.
    Asked,
    /// It is a session's `start`.
    Run,
    /// It stays until its owner removes it.
    Always,
}

/// A session, as a history knows it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId {
    /// Its id. Empty for what format 1 recorded, which is anybody's.
    pub run: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whether it is one command of a person's or a script's row of commands.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_brief: bool,
}

/// What changed between two trees, and who is known to have been at work.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Step {
    pub call: Call,
    #[serde(with = "hex")]
    pub before: Hash,
    pub changes: Changes,
    /// The other calls that ran meanwhile, and may have made some of the changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rivals: Vec<Call>,
    /// Whether the call did not get to its end, or was not seen to its end.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_cut: bool,
    /// Whether the next step has changes to git that this call may have made, or another project's.
    #[serde(default, skip_serializing_if = "is_false")]
    pub shares_git: bool,
}

/// Something that may change files.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Call {
    /// All the steps of one call share this.
    pub id: String,
    /// What its own session calls it.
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
    /// Whether it is a restore or an undo that a script asked for. It has that script's id.
    #[serde(skip_serializing_if = "is_false")]
    pub is_inner: bool,
    /// Whether it names each file that it writes, and so is to blame for no other.
    #[serde(skip_serializing_if = "is_false")]
    pub is_exact: bool,
    /// Whether the files had changed since the call before, with nothing of errand's running.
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
    /// Nothing but a background job ran.
    Job,
    /// Nothing of errand's ran.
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
    /// A step that is still to get its changes.
    pub(super) fn of(call: Call) -> Self {
        let (before, changes, rivals) = Default::default();
        Self { call, before, changes, rivals, is_cut: false, shares_git: false }
    }

    /// Its own call, and the rivals.
    pub(super) fn calls(&self) -> impl Iterator<Item = &Call> {
        [&self.call].into_iter().chain(&self.rivals)
    }

    /// A call by another session than `party` that may have made some of the changes. An `exec` is
    /// none unless the step is its own, since one such as a dev server runs beside everything.
    pub(super) fn stranger(&self, party: &SessionId) -> Option<&Call> {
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

    /// Its id, its call and what that changed, for a person.
    pub(super) fn describe(&self) -> String {
        let Some(Step { call, changes, .. }) = &self.step else { return self.id.clone() };
        let session = self.by.shown().filter(|_| call.cause.is_the_sessions());
        let session = session.map(|it| format!(", session {it}")).unwrap_or_default();
        let changes = Changes { uncertain: None, ..changes.clone() };
        format!("{} ({}{session}): {:.200}", self.id, call.label, changes.to_string())
    }
}
