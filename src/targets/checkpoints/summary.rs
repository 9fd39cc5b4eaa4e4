//! The types that describe checkpoints to callers.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::compare::{Difference, is_dir};
use super::site::Site;
use super::store::Store;
use super::tree::{OmitReason, why_out};

/// The most paths that one list names.
const MAX_NAMED: usize = 20;

/// The checkpointed paths and the shell's state, at one moment.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The id to pass to a diff, a restore or a fork.
    pub id: String,
    /// When it was taken.
    #[serde(serialize_with = "as_text", deserialize_with = "from_text")]
    pub time: SystemTime,
    /// The label that it was given, `start`, or a phrase that names the call it precedes or
    /// follows.
    pub label: String,
    /// The name of the session that took it, or else that session's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// Set if it ends a step: `call`, `exec`, `owner`, `job`, `loss` or `between calls`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// What changed in the step that it ends.
    #[serde(default, skip_serializing_if = "Changes::is_empty")]
    pub changes: Changes,
    /// Descriptions of what it does not hold, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
}

fn from_text<'a, D: Deserializer<'a>>(deserializer: D) -> Result<SystemTime, D::Error> {
    humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

pub(super) fn as_text<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}

/// The first 20 paths that changed. Directories end with a slash, and `.git/` stands for everything
/// in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Changes {
    /// What changed and is in no checkpoint, such as a file in a cache. It cannot be put back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_held: Vec<String>,
    /// What is new.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub added: Vec<String>,
    /// What has another content, mode or type.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modified: Vec<String>,
    /// What is gone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deleted: Vec<String>,
    /// How many more there are.
    #[serde(skip_serializing_if = "is_zero")]
    pub more: usize,
    /// Set if something other than the call may have made some of the changes. It says what.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncertain: Option<String>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// What a restore or an undo did.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// Whether everything was reverted. If not, [`kept`](Self::kept) lists what was not.
    pub complete: bool,
    /// Descriptions of what it could not revert, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<String>,
    /// What it changed.
    pub changes: Changes,
    /// The checkpoint of the files as they were just before.
    pub previous: String,
    /// The call that an undo reverted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undone: Option<String>,
    /// Descriptions of the later steps that it left alone, newest first, each with its id.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passed: Vec<String>,
    /// Descriptions of what it did to git's refs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<String>,
}

impl Changes {
    pub(super) fn of(differences: &[Difference], store: &Store, site: &Site) -> Self {
        let mut named = Vec::new();
        let (of_git, others): (Vec<_>, Vec<_>) = differences.iter().partition(|it| it.is_git);
        for Difference { path, nodes: [old, new], .. } in others.into_iter().chain(of_git) {
            let list = match (old, new) {
                _ if why_out(old).or(why_out(new)).is_some() => {
                    let inner = store.changed_inside(path, [old, new]);
                    named.extend(inner.iter().map(|path| (0, site.show(path))));
                    continue;
                }
                (None, _) => 1,
                (_, Some(_)) => 2,
                (_, None) => 3,
            };
            let slash = if is_dir(new.as_ref().or(old.as_ref())) { "/" } else { "" };
            named.push((list, site.show(path) + slash));
        }
        let more = named.len().saturating_sub(MAX_NAMED);
        // Take from the lists in turn, so that many new files cannot hide a deleted one.
        let mut counts = [0; 4];
        named.sort_by_cached_key(|(list, _)| {
            counts[*list] += 1;
            counts[*list]
        });
        let mut lists: [Vec<String>; 4] = Default::default();
        named.into_iter().take(MAX_NAMED).for_each(|(list, path)| lists[list].push(path));
        let [not_held, added, modified, deleted] = lists;
        Self { not_held, added, modified, deleted, more, uncertain: None }
    }

    /// Whether nothing changed.
    pub fn is_empty(&self) -> bool {
        self.lists().iter().all(|(_, paths)| paths.is_empty())
    }

    fn lists(&self) -> [(&'static str, &Vec<String>); 4] {
        [
            ("changed and not held:", &self.not_held),
            ("added", &self.added),
            ("modified", &self.modified),
            ("deleted", &self.deleted),
        ]
    }
}

/// One line, such as `added a.txt, b.txt; deleted c/`.
impl fmt::Display for Changes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = self.lists().into_iter().filter(|(_, paths)| !paths.is_empty());
        let mut parts =
            Vec::from_iter(lists.map(|(verb, paths)| format!("{verb} {}", paths.join(", "))));
        parts.extend((self.more > 0).then(|| format!("{} more", self.more)));
        parts.extend(self.is_empty().then(|| "no change".into()));
        parts.extend(self.uncertain.iter().map(|why| format!("uncertain: {why}")));
        formatter.write_str(&parts.join("; "))
    }
}

/// The first few of `items`, and the number of the rest.
pub(super) fn brief(items: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut items = items.into_iter();
    let mut first = Vec::from_iter(items.by_ref().take(MAX_NAMED));
    if let more @ 1.. = items.count() {
        first.push(format!("{more} more"));
    }
    first
}

/// Whether a user would expect a path to be left out for this reason.
pub(super) fn is_expected(why: OmitReason) -> bool {
    matches!(why, OmitReason::Cache | OmitReason::Excluded | OmitReason::Special)
}

/// Paths that are left out, each with its reason.
pub(super) fn left_out<'a>(
    paths: impl IntoIterator<Item = &'a (Vec<u8>, OmitReason)>,
    site: &Site,
) -> Vec<String> {
    let mut paths = Vec::from_iter(paths);
    paths.sort_by_key(|(_, why)| is_expected(*why));
    brief(
        paths
            .iter()
            .filter_map(|(path, why)| Some(format!("{} ({})", site.show(path), why.reason()?))),
    )
}
