//! Finds the work that a copy has in its git directories. It reads only refs and file names.

use std::collections::{BTreeMap, HashSet};

use errand_core::Result;
use gix_hash::ObjectId;

use super::super::git::refs::{Refs, STASH, Value};
use super::super::git::{git_dirs_among, is_incidental_file};
use super::super::store::Store;
use super::super::tree::{Node, OmitReason, Row, why_out};
use crate::targets::paths::{inside, join, split_last, tidied};

/// This is more than an agent makes, and few enough to fetch one by one.
const MAX_BRANCHES: usize = 100;
/// The files that git keeps while an operation is paused. They may hold changes that exist nowhere
/// else.
const UNFINISHED: [&str; 6] = [
    "rebase-merge",
    "rebase-apply",
    "MERGE_HEAD",
    "MERGE_AUTOSTASH",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
];

/// A repository in the copy that has new work.
pub(super) struct Repository {
    /// Its git directory, by the path that it would have in the project.
    pub path: Vec<u8>,
    pub node: Option<Node>,
    pub is_new: bool,
    /// The branch that is checked out comes first, if it has new commits.
    pub tips: Vec<BranchTip>,
    /// Descriptions of other new work, which stays in the copy.
    pub left: Vec<String>,
}

pub(super) struct BranchTip {
    /// The branch's name, or the name of a detached `HEAD` in this or another worktree.
    pub name: String,
    pub id: ObjectId,
    pub is_checked_out: bool,
}

/// Collects the copy's repositories that have new work.
pub(super) struct Finder<'a> {
    pub store: &'a Store,
    /// The copy's path as commands see it.
    pub root: &'a [u8],
    pub found: Vec<Repository>,
}

impl Finder<'_> {
    /// Adds the repository at `path` and its submodules, if they have new work.
    pub(super) fn add(&mut self, path: &[u8], [base, theirs]: [&Option<Node>; 2]) -> Result<()> {
        let rows = self.store.rows([base, theirs])?;
        let [was_one, is_one] = git_dirs_among(&rows);
        let changed = Vec::from_iter(rows.into_iter().filter(|it| it.1[0] != it.1[1]));
        for (name, [base, theirs]) in changed.iter().filter(|it| !is_one || it.0 == b"modules") {
            self.add(&join(path, name), [base, theirs])?;
        }
        if !is_one {
            return Ok(());
        }
        let mut repository = Repository {
            path: path.into(),
            node: theirs.clone(),
            is_new: !was_one,
            tips: Vec::new(),
            left: Vec::new(),
        };
        let work_trees = self.store.rows([&self.store.at(theirs, b"worktrees")?])?;
        let has_new_objects = changed.iter().any(|it| it.0 == b"objects");
        self.refs(&mut repository, base, &work_trees, has_new_objects)?;
        repository.left.extend(self.the_rest(&changed, &work_trees)?);
        repository.left.truncate(MAX_BRANCHES);
        self.found.extend(
            (!repository.tips.is_empty() || !repository.left.is_empty()).then_some(repository),
        );
        Ok(())
    }

    fn refs(
        &self,
        repository: &mut Repository,
        base: &Option<Node>,
        work_trees: &[Row<1>],
        has_new_objects: bool,
    ) -> Result<()> {
        let prefixes =
            Vec::from_iter(work_trees.iter().map(|it| [b"worktrees/", &it.0[..], b"/"].concat()));
        let prefixes =
            Vec::from_iter([&b""[..]].into_iter().chain(prefixes.iter().map(Vec::as_slice)));
        let (old, new) = (
            Refs::read(self.store, base, &prefixes)?,
            Refs::read(self.store, &repository.node, &prefixes)?,
        );
        let mut known = HashSet::<_>::from_iter(old.0.keys().filter_map(|name| old.resolve(name)));
        let is_checked_out = |name: &[u8]| name == b"HEAD" || new.branch(b"") == Some(name);
        let mut moved =
            Vec::from_iter(new.0.iter().filter(|(name, value)| old.0.get(*name) != Some(value)));
        moved.sort_by_key(|(name, _)| (!is_checked_out(name), !name.starts_with(b"refs/heads/")));
        for (name, value) in moved {
            let (Value::Object(id), text) = (value, String::from_utf8_lossy(name)) else {
                continue;
            };
            let is_a_head = !text.starts_with("refs/") && split_last(name).1 == b"HEAD";
            let branch = text.strip_prefix("refs/heads/").or(is_a_head.then_some(&text));
            // Checking out an old commit, fetching and bisecting do not count as work.
            if is_a_head && !has_new_objects
                || ["refs/remotes/", "refs/bisect/"].iter().any(|it| text.contains(it))
            {
                continue;
            }
            match branch {
                Some(_) if !known.insert(*id) => {}
                Some(branch) if repository.tips.len() < MAX_BRANCHES => {
                    repository.tips.push(BranchTip {
                        name: format!("{branch:.100}"),
                        id: *id,
                        is_checked_out: is_checked_out(name),
                    })
                }
                _ if name == STASH => repository
                    .left
                    .push("a stash, which `git stash pop` in the copy makes files of".into()),
                _ => repository.left.push(format!("{text:.100}, since only branches come")),
            }
        }
        Ok(())
    }

    fn the_rest(&self, changed: &[Row<2>], work_trees: &[Row<1>]) -> Result<Vec<String>> {
        let (store, mut left) = (self.store, Vec::new());
        let is_there =
            |name: &str| changed.iter().any(|it| it.0 == name.as_bytes() && it.1[1].is_some());
        left.extend(
            UNFINISHED.into_iter().any(is_there).then(|| "an unfinished rebase or merge".into()),
        );
        left.extend(
            is_there("reftable").then(|| {
                "its commits, since errand cannot read refs in the reftable format".into()
            }),
        );
        for (_, [record]) in work_trees {
            let file = store.content(record, b"gitdir")?.unwrap_or_default();
            let file =
                Some(file.trim_ascii()).filter(|it| it.starts_with(b"/")).map(|it| tidied(b"", it));
            let outside = file.filter(|it| inside(it, self.root).is_none());
            left.extend(outside.map(|it| {
                format!(
                    "what is not committed in the work tree {:.200}, which is outside the copy",
                    String::from_utf8_lossy(split_last(&it).0)
                )
            }));
        }
        for (name, [_, node]) in
            changed.iter().filter(|it| !is_incidental_file(&it.0) && it.0 != b"modules")
        {
            let mut all: BTreeMap<_, _> = store.leaves(node)?;
            all.extend(node.clone().map(|it| (Vec::new(), it)));
            let unheld = all
                .into_values()
                .filter_map(|it| why_out(&Some(it)))
                .find(|it| *it != OmitReason::Special);
            left.extend(unheld.and_then(OmitReason::reason).map(|why| {
                format!("a part of {:.100}, which is {why}", String::from_utf8_lossy(name))
            }));
        }
        Ok(left)
    }
}
