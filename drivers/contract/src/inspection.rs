//! What errand's helper reports of a sandbox's files and of its load.

use serde::{Deserialize, Serialize};

use crate::Stat;

/// One entry of a directory, as `ls -l` would show it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FileInfo {
    /// Its absolute path.
    pub path: String,
    /// For a link, this describes what it leads to, unless that is missing.
    pub stat: Stat,
    /// When it last changed.
    pub modified: std::time::SystemTime,
    /// The name of its user, or the id if that has none.
    pub user: String,
    /// The name of its group, or the id if that has none.
    pub group: String,
    /// The text of the link, if it is one.
    pub link_target: Option<String>,
}

/// A change in a directory that is watched.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct FileEvent {
    /// The path from that directory.
    pub name: String,
    /// What has happened to it.
    pub change: FileChange,
}

/// What has happened to a file or a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum FileChange {
    /// It was made, or moved here.
    Create,
    /// Its content has changed.
    Write,
    /// It was removed.
    Remove,
    /// It was moved away.
    Rename,
    /// Its mode, its owner or its times have changed.
    Attributes,
}

/// What a sandbox's processes use now.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Usage {
    /// How many cores they kept busy during a tenth of a second.
    pub cores: f64,
    /// The sum of their resident bytes.
    pub memory: u64,
    /// The used bytes of the filesystem that holds the sandbox's root, as `df` shows them.
    pub disk_used: u64,
    /// The size of that filesystem.
    pub disk_total: u64,
}
