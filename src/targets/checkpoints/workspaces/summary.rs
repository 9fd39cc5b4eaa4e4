//! The types that describe workspaces to callers, and the options that callers pass.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::super::summary::{Changes, as_text};

/// A private copy of a project, and the work that is in it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Workspace {
    /// The `terminal.sandbox` of its sessions.
    pub name: String,
    /// An id that identifies it from any directory.
    pub id: String,
    /// The top of the project.
    pub project: String,
    /// The backend that it was last used on.
    pub backend: String,
    /// When it was made.
    #[serde(serialize_with = "as_text")]
    pub created: SystemTime,
    /// Whether a session has it open.
    pub in_use: bool,
    /// Whether the other fields describe its current files. If not, they describe its last
    /// checkpoint.
    pub is_current: bool,
    /// What an apply would change, including the [`protected`](Self::protected) files.
    pub changes: Changes,
    /// Its branches that have new commits.
    pub branches: Vec<String>,
    /// The changes that are applied only if they are named or confirmed.
    pub protected: Vec<Withheld>,
    /// The work that can never be applied.
    pub left: Vec<Withheld>,
}

impl Workspace {
    /// Whether discarding it would lose anything other than caches.
    pub fn has_work(&self) -> bool {
        !self.changes.is_empty() || !self.branches.is_empty() || !self.left.is_empty()
    }
}

/// A change that stays in the copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Withheld {
    /// The path, relative to the top of the project.
    pub path: String,
    /// The reason, worded for a person.
    pub why: String,
}

impl fmt::Display for Withheld {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.path, self.why)
    }
}

/// What to apply of a workspace. By default that is all but the protected files.
#[derive(Clone, Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// Apply only these files and directories, and no commits. Naming a protected file confirms it.
    pub paths: Vec<String>,
    /// The protected files to apply too, as [`Workspace::protected`] names them.
    pub confirmed: Vec<String>,
    /// Whether a conflict is written between markers, as git does. If not, it fails the apply.
    pub markers: bool,
}

/// What an apply did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Applied {
    /// Whether everything that was requested was applied, with no conflict.
    pub complete: bool,
    /// What it changed in the project's files.
    pub changes: Changes,
    /// The branches that it created or moved, worded for a person.
    pub branches: Vec<String>,
    /// The files that now have conflict markers.
    pub conflicts: Vec<String>,
    /// The protected changes that were not applied, since they were neither named nor confirmed.
    pub protected: Vec<Withheld>,
    /// The other work that was not applied.
    pub left: Vec<Withheld>,
    /// What to look at before you check out or merge one of the branches.
    pub warnings: Vec<String>,
    /// The id of the checkpoint that ends the apply, to pass to an undo. `None` if nothing changed.
    pub step: Option<String>,
    /// Why the copy is still there. `None` if it has been removed.
    pub kept: Option<String>,
}
