//! What callers are told of checkpoints.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize, Serializer};

use super::git;
use super::site::Site;
use super::tree::{Node, Out, Row};

/// The most paths that one list names.
const MAX_NAMED: usize = 20;

/// The checkpointed paths and the shell's state, at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// What names it in a diff, a restore or a fork.
    pub id: String,
    /// When it was taken.
    #[serde(serialize_with = "as_text")]
    pub time: SystemTime,
    /// The label that it was given, or the call that it came before or after.
    pub label: String,
    /// What changed during the call that it came after.
    #[serde(skip_serializing_if = "Changes::is_empty")]
    pub changes: Changes,
    /// What it does not hold, and why, for a person.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
}

fn as_text<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}

/// The first 20 paths that changed. A directory's ends with a slash, and `.git/` stands for all in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Changes {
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
    /// Set if errand knows of something besides the call that may have made some of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncertain: Option<String>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// What a restore or an undo did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// What it changed.
    pub changes: Changes,
    /// The checkpoint of the files as they were just before.
    pub previous: String,
    /// What it could not return to the wanted state, since a checkpoint leaves that out, for a person.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<String>,
    /// The call that an undo reverted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undone: Option<String>,
    /// Whether something that was held could not be put back, since what is left out is in its way.
    #[serde(skip)]
    pub(crate) is_short: bool,
}

impl Changes {
    pub(super) fn of(differences: &[Row<2>], site: &Site) -> Self {
        let (mut named, mut of_git) = (Vec::new(), BTreeMap::new());
        for (path, [old, new]) in differences {
            let list = match (old, new) {
                (Some(Node::Out(Out::Own)), _) | (_, Some(Node::Out(Out::Own))) => continue,
                // It has only come into view, or gone out of it.
                (None | Some(Node::Dir { .. }), Some(Node::Out(Out::Ignored))) => continue,
                (Some(Node::Out(Out::Ignored)), Some(Node::Dir { .. })) => continue,
                (None, _) => 0,
                (_, Some(_)) => 1,
                (_, None) => 2,
            };
            match git::dir_of(path).filter(|dir| dir.len() < path.len()) {
                Some(dir) if path[dir.len()..] == *b"/HEAD" => drop(of_git.insert(dir, list)),
                Some(dir) => drop(of_git.entry(dir).or_insert(1)),
                None => {
                    let node = new.as_ref().or(old.as_ref());
                    let is_dir = matches!(
                        node,
                        Some(Node::Dir { .. } | Node::Out(Out::Ignored | Out::Excess))
                    );
                    named.push((&path[..], list, is_dir));
                }
            }
        }
        named.extend(of_git.into_iter().map(|(dir, list)| (dir, list, true)));
        let more = named.len().saturating_sub(MAX_NAMED);
        // Each list gets its turn, so that many new files cannot hide one that is gone.
        let mut counts = [0; 3];
        named.sort_by_cached_key(|(_, list, _)| {
            counts[*list] += 1;
            counts[*list]
        });
        let mut lists: [Vec<String>; 3] = Default::default();
        for (path, list, is_dir) in named.into_iter().take(MAX_NAMED) {
            lists[list].push(site.show(path) + if is_dir { "/" } else { "" });
        }
        let [added, modified, deleted] = lists;
        Self { added, modified, deleted, more, uncertain: None }
    }

    /// Whether nothing changed.
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.modified.is_empty() && self.deleted.is_empty()
    }
}

/// One line, such as `added a.txt, b.txt; deleted c/`.
impl fmt::Display for Changes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists =
            [("added", &self.added), ("modified", &self.modified), ("deleted", &self.deleted)];
        let lists = lists.iter().filter(|(_, paths)| !paths.is_empty());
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

/// Paths that are left out, each with its reason.
pub(super) fn left_out<'a>(
    paths: impl Iterator<Item = (&'a Vec<u8>, Out)>,
    site: &Site,
) -> Vec<String> {
    let mut paths = Vec::from_iter(paths);
    // An ignored directory is the least surprise.
    paths.sort_by_key(|(_, why)| *why == Out::Ignored);
    brief(
        paths
            .iter()
            .filter_map(|(path, why)| Some(format!("{} ({})", site.show(path), why.reason()?))),
    )
}
