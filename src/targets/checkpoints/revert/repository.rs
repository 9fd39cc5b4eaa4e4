//! Reverts a change that removed, made or moved a repository, or that changed one.

use errand_core::Result;

use super::super::git::{self, is_alike};
use super::super::tree::{Node, mode_of_dir, why_out};
use super::Revert;
use super::merge::Merge;

impl Revert<'_> {
    /// `was_one` says whether it was a git directory before the change.
    pub(super) fn repository(
        &mut self,
        path: &[u8],
        nodes: [Option<Node>; 3],
        was_one: bool,
    ) -> Result<Option<Node>> {
        let [before, _, now] = &nodes;
        if mode_of_dir(now).is_none() {
            return self.restore_repository(path, before, now);
        } else if was_one {
            return Merge::new(self, path, &nodes).run();
        } else if self.is_spare(&nodes)? {
            return Ok(before.clone());
        }
        self.has_left_a_repository = true;
        self.keep(path, "a new repository: errand deletes none of git's objects");
        Ok(now.clone())
    }

    /// Restores a deleted repository, either whole or not at all.
    fn restore_repository(
        &mut self,
        path: &[u8],
        before: &Option<Node>,
        now: &Option<Node>,
    ) -> Result<Option<Node>> {
        let mut locks = Vec::new();
        for (name, node) in self.store.leaves(before)? {
            let node = Some(node);
            if name.ends_with(b".lock")
                || why_out(&node).is_some() && git::is_incidental_file(&name)
            {
                locks.push((name, None));
            } else if let Some(why) = why_out(&node).and_then(|why| why.reason()) {
                self.findings.has_lost = true;
                let name = String::from_utf8_lossy(&name);
                self.keep(
                    path,
                    format!("it would be broken, since no checkpoint holds its {name}: {why}"),
                );
                return Ok(now.clone());
            }
        }
        self.returned.extend(before.clone());
        self.store.edit(before, &locks)
    }

    /// Whether a new git directory is safe to delete: it is empty, or it was moved here from a
    /// place where it is being restored.
    fn is_spare(&self, [_, after, now]: &[Option<Node>; 3]) -> Result<bool> {
        for returned in &self.returned {
            if is_alike(self.store, [&Some(returned.clone()), now])? {
                return Ok(true);
            }
        }
        let has_objects = self
            .store
            .leaves(now)?
            .keys()
            .any(|name| name.starts_with(b"objects/") || name.starts_with(b"modules/"));
        Ok(!has_objects && is_alike(self.store, [after, now])?)
    }
}
