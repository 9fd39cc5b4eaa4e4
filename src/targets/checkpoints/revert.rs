//! Takes one change out of a tree that has changed again since.

use errand_core::Result;

use super::git;
use super::store::{Hash, Store};
use super::tree::{Dir, Node, Out, mode_of_dir};
use crate::targets::paths::join;

pub(super) struct Revert<'a> {
    pub store: &'a Store,
    /// Whether an earlier try was cut short. That may have left a name free, or a directory open.
    pub is_resumed: bool,
    /// The paths that both the change and something later have changed.
    pub conflicts: Vec<Vec<u8>>,
}

impl Revert<'_> {
    /// `trees` are those before the change, after it, and now.
    pub(super) fn tree(&mut self, roots: &[Vec<u8>], trees: [Hash; 3]) -> Result<Hash> {
        let mut top = Dir::new();
        for (index, (root, nodes)) in (0..).zip(self.store.roots(roots, trees)?) {
            top.extend(self.node(&root, nodes)?.map(|node| (vec![index], node)));
        }
        self.store.put_dir(&top)
    }

    /// A repository is reverted whole or not at all, since its files depend on each other.
    fn repository(
        &mut self,
        path: &[u8],
        [before, after, now]: [Option<Node>; 3],
    ) -> Result<Option<Node>> {
        let is_same = |old: &Option<Node>, new: &Option<Node>| {
            let differences =
                self.store.differences_under(vec![(path.into(), [old.clone(), new.clone()])]);
            differences.map(|all| all.iter().all(|row| git::is_refresh(self.store, row)))
        };
        if is_same(&before, &after)? || is_same(&before, &now)? {
            return Ok(now);
        } else if !self.is_resumed && !is_same(&after, &now)? {
            self.conflicts.push(path.into());
        }
        Ok(before)
    }

    fn node(&mut self, path: &[u8], nodes: [Option<Node>; 3]) -> Result<Option<Node>> {
        let [before, after, now] = &nodes;
        let is_dir = |node: &Option<Node>| mode_of_dir(node).is_some();
        let is_dir_or_none = |node: &Option<Node>| node.is_none() || is_dir(node);
        // What became of a directory that the change took out of view is not known.
        let is_unknown =
            matches!(after, Some(Node::Out(Out::Ignored | Out::Own))) && is_dir_or_none(before);
        if before == after || before == now || is_unknown {
            return Ok(now.clone());
        } else if after == now || matches!(before, Some(Node::Out(Out::Ignored | Out::Own))) {
            return Ok(before.clone());
        } else if path.ends_with(b"/.git") {
            return self.repository(path, nodes);
        } else if self.is_resumed
            && (now.is_none() || is_dir(now) && is_dir(after) && !is_dir_or_none(before))
        {
            return Ok(before.clone());
        }
        let is_half_made = self.is_resumed && is_dir(before);
        let Some(mode) = mode_of_dir(now)
            .filter(|_| is_dir_or_none(before) && (is_dir_or_none(after) || is_half_made))
        else {
            self.conflicts.push(path.into());
            return Ok(now.clone());
        };
        let mode = match [before, after].map(mode_of_dir) {
            [Some(old), _] if self.is_resumed => old,
            [Some(old), Some(new)] if mode == new => old,
            [Some(old), Some(new)] if old != new && mode != old => {
                self.conflicts.push(path.into());
                mode
            }
            _ => mode,
        };
        let mut dir = Dir::new();
        for (name, row) in self.store.rows(nodes.each_ref())? {
            dir.extend(self.node(&join(path, &name), row)?.map(|node| (name, node)));
        }
        if dir.is_empty() && before.is_none() {
            return Ok(None);
        }
        Ok(Some(Node::Dir { mode, hash: self.store.put_dir(&dir)? }))
    }
}
