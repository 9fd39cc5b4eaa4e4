//! The paths at which two trees differ.

use errand_core::Result;

use super::git;
use super::store::{Hash, Store};
use super::tree::{Node, OmitReason, Top, mode_of_dir, why_out};
use crate::targets::paths::join;

/// One path at which two trees differ. It is a file, a directory that is empty or has another mode,
/// something that is not held, or a whole git directory.
#[derive(Clone)]
pub(super) struct Difference {
    pub path: Vec<u8>,
    /// Before and after.
    pub nodes: [Option<Node>; 2],
    pub is_git: bool,
}

impl Store {
    /// The differences between two trees, sorted by path within each top.
    pub(super) fn differences(&self, tops: &[Top], trees: [Hash; 2]) -> Result<Vec<Difference>> {
        let mut found = Vec::new();
        if trees[0] != trees[1] {
            for (path, nodes) in self.tops(tops, trees)? {
                self.compare(path, nodes, &mut found)?;
            }
        }
        Ok(found)
    }

    fn compare(
        &self,
        path: Vec<u8>,
        nodes: [Option<Node>; 2],
        found: &mut Vec<Difference>,
    ) -> Result<()> {
        let (modes, whys) = (nodes.each_ref().map(mode_of_dir), nodes.each_ref().map(why_out));
        // Format 1 left out ignored directories. If one is ignored on just one side, only its
        // visibility has changed.
        let is_no_change = whys.contains(&Some(OmitReason::Own))
            || whys.contains(&Some(OmitReason::Ignored)) && nodes[1].is_some();
        if nodes[0] == nodes[1] || is_no_change {
            return Ok(());
        } else if modes == [None; 2] || whys != [None; 2] {
            found.push(Difference { path, nodes, is_git: false });
            return Ok(());
        }
        let rows = self.rows(nodes.each_ref())?;
        if git::git_dirs_among(&rows).contains(&true) {
            if !git::is_alike(self, nodes.each_ref())? {
                found.push(Difference { path, nodes, is_git: true });
            }
            return Ok(());
        }
        let own = match modes {
            [Some(old), Some(new)] if old == new => [None, None],
            [Some(_), Some(_)] => nodes,
            _ => nodes
                .map(|node| node.filter(|it| rows.is_empty() || !matches!(it, Node::Dir { .. }))),
        };
        if own != [None, None] {
            found.push(Difference { path: path.clone(), nodes: own, is_git: false });
        }
        let mut rows = rows.into_iter().filter(|(_, [old, new])| old != new);
        rows.try_for_each(|(name, row)| self.compare(join(&path, &name), row, found))
    }

    /// The paths that changed inside something that is not held. Directories end with a slash. If
    /// there are more than a few, their parent directory is returned instead.
    pub(super) fn changed_inside(&self, path: &[u8], nodes: [&Option<Node>; 2]) -> Vec<Vec<u8>> {
        const FEW: usize = 3;
        let opened = nodes.map(|node| match node {
            Some(Node::Seen { mark, is_dir: true, .. }) => Some(Node::Dir { mode: 0, hash: *mark }),
            _ => None,
        });
        let mut inner = Vec::new();
        if !opened.contains(&None) {
            let rows = self.rows(opened.each_ref()).unwrap_or_default().into_iter();
            for (name, row) in rows.filter(|(_, [old, new])| old != new).take(FEW + 1) {
                inner.extend(self.changed_inside(&join(path, &name), row.each_ref()));
            }
        }
        match inner.len() {
            1..=FEW => inner,
            _ if is_dir(nodes[1].as_ref().or(nodes[0].as_ref())) => vec![join(path, b"")],
            _ => vec![path.into()],
        }
    }
}

pub(super) fn is_dir(node: Option<&Node>) -> bool {
    matches!(
        node,
        Some(
            Node::Dir { .. }
                | Node::Seen { is_dir: true, .. }
                | Node::Out(OmitReason::Ignored | OmitReason::Excess)
        )
    )
}
