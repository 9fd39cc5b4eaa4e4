//! Moves back the refs that a change moved: branches, tags, each `HEAD` and the stash.

use std::collections::BTreeSet;

use errand_core::Result;

use super::super::git::refs::{self, PACKED, Refs, STASH, Value};
use super::RevertMode;
use super::merge::{Merge, Worktree};
use super::reflogs::Reflogs;
use crate::targets::paths::{join, overlap};

impl Merge<'_, '_> {
    pub(super) fn refs(&mut self, worktrees: &[Worktree], has_foreign: bool) -> Result<()> {
        let (store, mode) = (self.revert.store, self.revert.mode);
        let prefixes = Vec::from_iter(worktrees.iter().map(|it| &it.prefix[..]));
        let [before, after, now] = self.nodes.each_ref().map(|it| Refs::read(store, it, &prefixes));
        let (before, after, now) = (before?, after?, now?);
        let branches = |refs: &Refs, is_own| {
            // A bare repository has a `HEAD`, and has nothing checked out.
            let has_files =
                |it: &&Worktree| store.at(&it.nodes[2], b"index").is_ok_and(|it| it.is_some());
            let chosen =
                worktrees.iter().filter(|it| it.is_own == is_own && (is_own || has_files(it)));
            BTreeSet::from_iter(chosen.filter_map(|it| refs.branch(&it.prefix).map(Vec::from)))
        };
        let (own_branches, mut foreign_branches) = (branches(&before, true), branches(&now, false));
        for worktree in worktrees {
            foreign_branches.extend(self.branches_in_use(worktree)?);
        }
        let mut wanted = now.clone();
        for name in BTreeSet::from_iter(before.0.keys().chain(after.0.keys())) {
            let [old, new, current] = [&before, &after, &now].map(|it| it.0.get(name));
            let owner = worktrees.iter().rfind(|it| name.starts_with(&it.prefix));
            let is_private = !name.starts_with(b"refs/") && name != PACKED;
            // A worktree that is restored or removed whole takes its refs with it.
            let is_settled = owner.is_some_and(|it| {
                !it.prefix.is_empty()
                    && (!it.is_own || it.nodes[0].is_none() || it.nodes[2].is_none())
            });
            let is_foreign =
                foreign_branches.contains(name) || is_private && owner.is_some_and(|it| !it.is_own);
            let may_be_anothers =
                old.is_none() || has_foreign || name.starts_with(b"refs/remotes/");
            if old == new || old == current || name == STASH || is_settled {
                continue;
            } else if mode == RevertMode::Restore
                && current.is_some()
                && (is_foreign
                    || name.starts_with(b"refs/")
                        && may_be_anothers
                        && !own_branches.contains(name))
            {
                if is_foreign || old.is_none() || name.starts_with(b"refs/remotes/") {
                    self.revert.findings.refs.push(format!("{} stays as it is", self.show(name)));
                } else {
                    self.revert.keep(
                        &join(self.path, name),
                        "another worktree may have moved it: undo the step that did",
                    );
                }
            } else if is_foreign && current.is_some() {
                self.revert.keep(
                    &join(self.path, name),
                    "another worktree, or a later rebase or bisect, uses it",
                );
            } else if new != current {
                self.conflict(name);
            } else if let Some(old) = old {
                wanted.0.insert(name.clone(), old.clone());
            } else {
                wanted.0.remove(name);
            }
        }
        let home = worktrees.iter().find(|it| it.is_own && it.nodes[0].is_some());
        let mut logs = Reflogs::new(store, self.nodes, self.revert.label);
        // A stash made in a subdirectory also holds the changes to files outside it.
        let site = self.revert.site;
        let is_a_part = site
            .outer
            .iter()
            .any(|it| it.common == self.path && !site.roots.contains(&it.worktree));
        if logs.revert_stash(mode != RevertMode::Restore && !is_a_part, &mut wanted)? {
            match mode {
                RevertMode::Restore => self
                    .revert
                    .findings
                    .refs
                    .push(format!("the newer entries of {} stay", self.show(STASH))),
                _ => self.revert.keep(
                    &join(self.path, STASH),
                    "it may hold changes to files outside the project",
                ),
            }
        }
        for worktree in worktrees.iter().filter(|it| it.nodes[2].is_some()) {
            let head = [&worktree.prefix[..], b"HEAD"].concat();
            if worktree.nodes[0].is_none() && self.edits.iter().any(|it| it.0 == worktree.prefix) {
                logs.abandon(&head, &now)?;
                continue;
            }
            let was_unborn =
                before.resolve(&head).is_none() && before.0.get(&head) == wanted.0.get(&head);
            if now.resolve(&head).is_some() && wanted.resolve(&head).is_none() && !was_unborn {
                self.refuse(format!(
                    "{} would name a branch that is gone: check out another first",
                    self.show(&head)
                ));
            }
            if worktree.is_own {
                logs.record_move(&head, [&now, &wanted])?;
            }
        }
        self.move_refs([&now, &wanted], &mut logs)?;
        let is_own = |log: &[u8]| log != b"logs/HEAD" || worktrees[0].is_own;
        let own = worktrees
            .iter()
            .filter(|it| it.prefix.is_empty() || it.is_own && it.nodes[2].is_some());
        for worktree in own.filter(|it| it.nodes[0].is_some()) {
            self.has_moved |= logs.restore_lines(&worktree.prefix, &wanted, is_own)?;
        }
        let head = [home.map_or(&[][..], |it| &it.prefix), b"HEAD"].concat();
        self.edits.extend(logs.finish(&head, &wanted)?);
        Ok(())
    }

    /// The branches that a rebase or a bisect will return to, unless the change being reverted
    /// started it.
    fn branches_in_use(&self, Worktree { is_own, nodes, .. }: &Worktree) -> Result<Vec<Vec<u8>>> {
        let mut found = Vec::new();
        for (file, prefix) in [
            ("rebase-merge/head-name", ""),
            ("rebase-apply/head-name", ""),
            ("BISECT_START", "refs/heads/"),
        ] {
            let [after, now] =
                [1, 2].map(|side| self.revert.store.content(&nodes[side], file.as_bytes()));
            let (after, now) = (after?, now?);
            let name = now.as_ref().filter(|_| !is_own || after != now);
            found.extend(name.map(|it| [prefix.as_bytes(), it.trim_ascii()].concat()));
        }
        Ok(found)
    }

    /// Refuses if git is about to write this ref. A lock that the change itself left is removed.
    fn check_lock(&mut self, name: &[u8]) -> Result<()> {
        let lock = [name, b".lock"].concat();
        let [before, after, now] = self.nodes.each_ref().map(|it| self.revert.store.at(it, &lock));
        let (before, after, now) = (before?, after?, now?);
        if now.is_some()
            && before != after
            && after == now
            && self.revert.mode != RevertMode::Restore
        {
            self.edits.push((lock, None));
        } else if now.is_some() {
            self.refuse_for_lock(&join(self.path, &lock));
        }
        Ok(())
    }

    /// Edits the files that hold the refs which differ.
    fn move_refs(&mut self, [now, wanted]: [&Refs; 2], logs: &mut Reflogs) -> Result<()> {
        let store = self.revert.store;
        let gone =
            BTreeSet::from_iter(now.0.keys().filter(|it| !wanted.0.contains_key(*it)).cloned());
        for name in &gone {
            self.check_lock(name)?;
            logs.abandon(name, now)?;
            self.edits.push((name.clone(), None));
            self.revert.findings.refs.push(format!(
                "{} is deleted; it was {}",
                self.show(name),
                brief(&now.0[name])
            ));
        }
        let packed = store.content(&self.nodes[2], PACKED)?;
        if let Some(packed) = packed.and_then(|file| refs::packed_without(&file, &gone)) {
            self.edits.push((PACKED.into(), Some(logs.file(&packed)?)));
        }
        for (name, value) in wanted.0.iter().filter(|(name, value)| now.0.get(*name) != Some(value))
        {
            self.check_lock(name)?;
            // A ref's name cannot also be a directory in another ref's name.
            let mut others = wanted.0.keys().filter(|other| *other != name);
            if others.any(|other| overlap(other, name)) {
                self.conflict(name);
            }
            let node = match value {
                Value::Broken(node) => node.clone(),
                _ => logs.file(&value.text().unwrap_or_default())?,
            };
            self.edits.push((name.clone(), Some(node)));
            if name != STASH && matches!(value, Value::Object(_)) && !name.ends_with(b"HEAD") {
                logs.record_move(name, [now, wanted])?;
            }
            let was =
                now.0.get(name).map(|it| format!("; it was {}", brief(it))).unwrap_or_default();
            self.revert.findings.refs.push(format!(
                "{} is back at {}{was}",
                self.show(name),
                brief(value)
            ));
            self.has_moved = true;
        }
        Ok(())
    }

    fn show(&self, name: &[u8]) -> String {
        self.revert.site.show(&join(self.path, name))
    }
}

fn brief(value: &Value) -> String {
    match value {
        Value::Object(id) => id.to_hex_with_len(12).to_string(),
        Value::Symbolic(name) => String::from_utf8_lossy(name).into(),
        Value::Broken(_) => "something that git cannot read".into(),
    }
}
