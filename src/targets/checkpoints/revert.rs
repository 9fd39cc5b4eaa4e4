//! Reverts one change in a tree that may have changed again since, as a three-way merge. For a
//! restore, the change is everything that has happened since a checkpoint. To apply a copy's work,
//! errand reverts the opposite change, which leads from the copy back to its base.

mod branches;
mod merge;
mod reflogs;
mod repository;
mod text;

use errand_core::Result;

use super::git;
use super::site::Site;
use super::store::{Hash, Store};
use super::tree::{Dir, Node, OmitReason, Row, mode_of_dir, why_out};
use crate::targets::paths::join;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RevertMode {
    /// The change is known to come from one session.
    Undo,
    /// Like `Undo`, after an interrupted attempt. That may have left a path missing, or a directory
    /// with a more permissive mode.
    Resumed,
    /// Anybody may have made the change, so git's newer refs are kept.
    Restore,
    /// The change is a copy's work, in reverse. Two edits of one text file are merged line by line.
    /// With `marks`, lines that both have changed are written between conflict markers.
    Apply { marks: bool },
}

pub(super) struct Revert<'a> {
    store: &'a Store,
    site: &'a Site,
    mode: RevertMode,
    /// The message for the entries that are added to git's reflogs.
    label: &'a str,
    pub findings: Findings,
    /// The repositories that are restored whole. The next field says whether a new repository has
    /// been left in place.
    returned: Vec<Node>,
    has_left_a_repository: bool,
    /// For each deleted directory that was not held, the names that it contained.
    lost: Vec<Vec<Vec<u8>>>,
}

/// What a revert has to report, besides the tree that it computes.
#[derive(Clone, Default)]
pub(super) struct Findings {
    /// The paths that both the change and something later have changed.
    pub conflicts: Vec<Vec<u8>>,
    /// The files that were given conflict markers.
    pub marked: Vec<Vec<u8>>,
    /// The reasons to refuse the revert, each worded as a clause of an error message.
    pub refusals: Vec<String>,
    /// The paths that cannot be reverted, and why.
    pub kept: Vec<(Vec<u8>, String)>,
    /// Descriptions of what the revert does to git's refs.
    pub refs: Vec<String>,
    /// Whether something was deleted that no checkpoint holds and no tool rebuilds. If it was moved
    /// or converted, the revert may remove the result.
    pub has_lost: bool,
}

impl<'a> Revert<'a> {
    pub(super) fn new(store: &'a Store, site: &'a Site, mode: RevertMode, label: &'a str) -> Self {
        let (findings, returned, lost) = Default::default();
        Self { store, site, mode, label, findings, returned, has_left_a_repository: false, lost }
    }

    /// Returns the reverted tree. `trees` are those before the change, after it, and now.
    pub(super) fn tree(&mut self, trees: [Hash; 3]) -> Result<Hash> {
        let (store, tops, findings) = (self.store, self.site.tops(), self.findings.clone());
        let tree = store.map_tops(&tops, trees, |path, nodes| self.node(path, nodes))?;
        let may_have_moved =
            std::mem::take(&mut self.has_left_a_repository) && !self.returned.is_empty();
        if !may_have_moved && self.lost.is_empty() {
            return Ok(tree);
        }
        // A repository or directory that seemed new may only have been moved. That is known only
        // after a pass over the whole tree, so make a second pass.
        self.findings = findings;
        store.map_tops(&tops, trees, |path, nodes| self.node(path, nodes))
    }

    fn keep(&mut self, path: &[u8], why: impl Into<String>) {
        self.findings.kept.push((path.into(), why.into()));
    }

    pub(super) fn node(&mut self, path: &[u8], nodes: [Option<Node>; 3]) -> Result<Option<Node>> {
        let [before, after, now] = &nodes;
        let whys = nodes.each_ref().map(why_out);
        if before == after || before == now || whys.contains(&Some(OmitReason::Own)) {
            return Ok(now.clone());
        }
        let is_untouched = after == now || self.mode == RevertMode::Resumed && now.is_none();
        if before.is_none() && !self.lost.is_empty() && self.lost.contains(&self.names_in(now)) {
            self.keep(
                path,
                "it may be all that is left of a directory that is gone and was not held",
            );
            return Ok(now.clone());
        } else if whys != [None; 3] {
            return Ok(self.not_held(path, nodes, is_untouched));
        }
        let rows = self.store.rows(nodes.each_ref())?;
        let applies = matches!(self.mode, RevertMode::Apply { .. });
        // The only git directories that an apply changes are those that the project keeps as files.
        let is_git = git::git_dirs_among(&rows).map(|it| it && !applies);
        let is_dir_or_none = |node: &Option<Node>| node.is_none() || mode_of_dir(node).is_some();
        let is_mergeable = (mode_of_dir(now).is_some() || applies && now.is_none())
            && (self.mode == RevertMode::Resumed
                || is_dir_or_none(before) && is_dir_or_none(after));
        if is_git.contains(&true) && git::is_alike(self.store, [before, after])? {
            Ok(now.clone())
        } else if !is_untouched && !is_mergeable {
            let merged = if applies { self.merge_text(path, &nodes)? } else { None };
            self.findings.conflicts.extend(merged.is_none().then(|| path.into()));
            Ok(merged.or(now.clone()))
        } else if is_git[0] || is_git[1] && is_git[2] {
            self.repository(path, nodes, is_git[0])
        } else {
            self.directory(path, nodes, rows)
        }
    }

    fn names_in(&self, node: &Option<Node>) -> Vec<Vec<u8>> {
        let (Some(Node::Dir { hash, .. }) | Some(Node::Seen { mark: hash, is_dir: true, .. })) =
            node
        else {
            return Vec::new();
        };
        self.store.dir(hash).unwrap_or_default().into_iter().map(|it| it.0).collect()
    }

    /// Reverts a path that is not held in at least one of the three trees.
    fn not_held(
        &mut self,
        path: &[u8],
        nodes: [Option<Node>; 3],
        is_untouched: bool,
    ) -> Option<Node> {
        let [before, after, now] = nodes;
        let reason = |why: OmitReason| why.reason().unwrap_or_default();
        match (why_out(&before), why_out(&after)) {
            (Some(why), _) if now.is_none() => {
                self.lost.extend(Some(self.names_in(&before)).filter(|it| !it.is_empty()));
                self.findings.has_lost |= !matches!(why, OmitReason::Cache | OmitReason::Special);
                self.keep(path, format!("gone, and no checkpoint holds it: {}", reason(why)));
            }
            (Some(why), _)
            | (_, Some(why @ (OmitReason::Ignored | OmitReason::TooLarge { .. }))) => {
                for inner in self.store.changed_inside(path, [&before, &after]) {
                    self.keep(&inner, format!("no checkpoint holds what it was: {}", reason(why)));
                }
            }
            // The restore first tries to store it. If that fails, the plan leaves it alone.
            _ if is_untouched => return before,
            (_, Some(why)) if before.is_none() => {
                self.keep(path, format!("new, and not held: {}", reason(why)))
            }
            _ => self.findings.conflicts.push(path.into()),
        }
        now
    }

    /// Reverts a file or link that has not changed again, or a path that is a directory in at least
    /// one of the three trees.
    fn directory(
        &mut self,
        path: &[u8],
        nodes: [Option<Node>; 3],
        rows: Vec<Row<3>>,
    ) -> Result<Option<Node>> {
        let (modes, conflicts) = (nodes.each_ref().map(mode_of_dir), self.findings.conflicts.len());
        let mut dir = Dir::new();
        for (name, row) in rows {
            dir.extend(self.node(&join(path, &name), row)?.map(|node| (name, node)));
        }
        let [before, after, now] = nodes;
        let mode = match modes {
            [None, ..] if dir.is_empty() => return Ok(before),
            [_, Some(_), None]
                if dir.is_empty() && now.is_none() && self.mode != RevertMode::Resumed =>
            {
                return Ok(None);
            }
            [Some(old), Some(new), Some(mode)]
                if self.mode != RevertMode::Resumed && mode != new =>
            {
                if old != new && mode != old {
                    self.findings.conflicts.push(path.into());
                }
                mode
            }
            [Some(old), None, Some(mode)] if self.mode != RevertMode::Resumed && old != mode => {
                mode
            }
            [old, _, mode] => old.or(mode).unwrap_or(0o755),
        };
        if before.is_some() && modes[0].is_none() && self.findings.conflicts.len() == conflicts {
            match after == now {
                true => self.keep(path, "a directory that has to stay is in its place"),
                false => self.findings.conflicts.push(path.into()),
            }
        }
        Ok(Some(Node::Dir { mode, hash: self.store.put_dir(&dir)? }))
    }
}
