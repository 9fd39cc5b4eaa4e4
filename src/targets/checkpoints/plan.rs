//! Plans the file operations that turn one tree into another. They touch nothing that is not held.

use errand_core::Result;
use errand_core::disk::{Action, Step};

use super::git;
use super::hold::BYTECODE;
use super::index::Index;
use super::store::{Hash, Store};
use super::tree::{Node, mode_of_dir, why_out};
use crate::targets::paths::{inside, join};

/// The mode bits that an owner needs to change a directory's entries.
const OPEN: u32 = 0o700;

/// The operations for one top.
#[derive(Default)]
pub(super) struct Plan {
    pub root: Vec<u8>,
    pub steps: Vec<Step>,
    /// For each step, the file or the link that it makes.
    pub made: Vec<Option<Node>>,
    /// The paths that stay as they are, and why.
    pub kept: Vec<(Vec<u8>, String)>,
    /// The files whose wanted content the store has lost. They are left unchanged too.
    pub damaged: Vec<Vec<u8>>,
    /// The objects that hold what the steps destroy.
    pub replaced: Vec<Hash>,
    /// Whether the store has lost one of the objects in `replaced`.
    pub is_unsafe: bool,
}

pub(super) struct Planner<'a> {
    store: &'a Store,
    index: &'a Index,
    pub plan: Plan,
    /// Whether the steps being planned restore git's objects. Those must succeed, since refs will
    /// point to them.
    is_in_objects: bool,
}

impl<'a> Planner<'a> {
    pub(super) fn new(store: &'a Store, index: &'a Index, root: &[u8]) -> Self {
        Self {
            store,
            index,
            plan: Plan { root: root.into(), ..Plan::default() },
            is_in_objects: false,
        }
    }

    pub(super) fn step(&mut self, path: &[u8], action: Action, mode: u32, made: Option<Node>) {
        let Some(relative) = inside(path, &self.plan.root) else { return };
        let is_needed = self.is_in_objects;
        self.plan.steps.push(Step {
            path: relative.into(),
            action,
            mode,
            expected: None,
            is_needed,
            modified: None,
        });
        self.plan.made.push(made);
    }

    /// Adds a step that removes or replaces the file or link at `path`, unless it has changed since
    /// the scan.
    pub(super) fn destroy(&mut self, path: &[u8], action: Action, mode: u32, made: Option<Node>) {
        self.step(path, action, mode, made);
        if let Some(step) =
            self.plan.steps.last_mut().filter(|_| inside(path, &self.plan.root).is_some())
        {
            step.expected = self.index.item(path).map(|item| item.stamp);
        }
    }

    pub(super) fn turn(
        &mut self,
        path: &[u8],
        now: &Option<Node>,
        wanted: &Option<Node>,
    ) -> Result<()> {
        match (now, wanted) {
            _ if now == wanted => {}
            _ if why_out(now).or(why_out(wanted)).is_some() => self.keep(path, [now, wanted]),
            (_, Some(Node::File { hash, .. })) if self.store.check(hash).is_err() => {
                self.plan.damaged.push(path.into());
            }
            (Some(Node::Dir { .. }), Some(Node::Dir { .. })) => drop(self.fill(path, now, wanted)?),
            (Some(Node::File { .. } | Node::Link(_)), Some(Node::File { mode, .. })) => {
                self.check_held(now);
                self.destroy(path, Action::Write, *mode, wanted.clone());
            }
            _ if !self.remove(path, now)? => {}
            (_, Some(Node::File { mode, .. })) => {
                self.step(path, Action::Write, *mode, wanted.clone())
            }
            (_, Some(Node::Link(_))) => self.step(path, Action::Link, 0, wanted.clone()),
            (_, Some(Node::Dir { .. })) => {
                // The directory may exist already, since trees omit one that has only bytecode.
                let found = self.index.folders.get(path).filter(|_| now.is_none());
                self.step(
                    path,
                    if found.is_some() { Action::SetMode } else { Action::MakeDir },
                    OPEN,
                    None,
                );
                self.fill(path, &None, wanted)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn keep(&mut self, path: &[u8], nodes: [&Option<Node>; 2]) {
        let why = nodes.into_iter().find_map(why_out).and_then(|why| why.reason());
        self.plan.kept.extend(why.map(|why| (path.into(), format!("not held: {why}"))));
    }

    fn check_held(&mut self, node: &Option<Node>) {
        if let Some(Node::File { hash, .. }) = node {
            self.plan.is_unsafe |= self.store.check(hash).is_err();
            self.plan.replaced.push(*hash);
        }
    }

    /// Plans the removal of `path`. Returns whether nothing will be left there.
    fn remove(&mut self, path: &[u8], now: &Option<Node>) -> Result<bool> {
        match now {
            None => {}
            Some(Node::Out(_) | Node::Seen { .. }) => {
                self.keep(path, [now, now]);
                return Ok(false);
            }
            Some(Node::Dir { .. }) if !self.fill(path, now, &None)? || path == self.plan.root => {
                return Ok(false);
            }
            Some(Node::Dir { .. }) => self.step(path, Action::RemoveDir, 0, None),
            Some(_) => {
                self.check_held(now);
                self.destroy(path, Action::Remove, 0, None);
            }
        }
        Ok(true)
    }

    /// Plans the changes to a directory's entries and mode. Returns whether every entry that should
    /// be removed can be.
    fn fill(&mut self, path: &[u8], now: &Option<Node>, wanted: &Option<Node>) -> Result<bool> {
        if let Some(Node::Dir { hash, .. }) = now {
            self.plan.replaced.push(*hash);
        }
        let mut rows = self.store.rows([now, wanted])?;
        let [_, is_git] = git::git_dirs_among(&rows);
        let held_bytecode = rows.iter().find(|it| it.0 == BYTECODE).map(|it| it.1.clone());
        rows.retain(|(_, [now, wanted])| now != wanted);
        let mut mode = mode_of_dir(now);
        if let Some(closed) =
            mode.filter(|mode| mode & OPEN != OPEN && (!rows.is_empty() || wanted.is_none()))
        {
            self.step(path, Action::SetMode, closed | OPEN, None);
            mode = Some(closed | OPEN);
        }
        let is_emptied =
            wanted.is_none() || held_bytecode.as_ref().is_some_and(|it| it[1].is_none());
        if is_emptied || rows.iter().any(|it| it.0.ends_with(b".py")) {
            self.purge_bytecode(&join(path, BYTECODE), held_bytecode)?;
        }
        // Objects come before the refs that point to them. Removals come next, since a filesystem
        // may treat two spellings as the same name.
        let is_objects = |name: &[u8]| is_git && name == b"objects";
        rows.sort_by_key(|(name, [_, wanted])| (!is_objects(name), wanted.is_some()));
        let mut is_cleared = true;
        for (name, [now, wanted]) in rows {
            let (was_in_objects, damaged) = (self.is_in_objects, self.plan.damaged.len());
            self.is_in_objects |= is_objects(&name);
            match wanted {
                None => is_cleared &= self.remove(&join(path, &name), &now)?,
                Some(_) => self.turn(&join(path, &name), &now, &wanted)?,
            }
            self.is_in_objects = was_in_objects;
            if is_objects(&name) && self.plan.damaged.len() > damaged {
                break;
            }
        }
        let last_mode = mode_of_dir(wanted).or(mode_of_dir(now).filter(|_| !is_cleared));
        if let Some(last_mode) = last_mode.filter(|last_mode| Some(*last_mode) != mode) {
            self.step(path, Action::SetMode, last_mode, None);
        }
        Ok(is_cleared)
    }

    /// Removes bytecode when a source file changes. Python would treat it as fresh if the source
    /// had the same size and was written in the same second. `held` is the bytecode directory in
    /// the current tree and in the wanted one.
    fn purge_bytecode(&mut self, dir: &[u8], held: Option<[Option<Node>; 2]>) -> Result<()> {
        let Some(folder) = self.index.folders.get(dir) else { return Ok(()) };
        let stays = self.store.leaves(&held.as_ref().and_then(|it| it[0].clone()))?;
        let names = folder.items.iter().filter(|(name, item)| {
            name.ends_with(b".pyc") && !item.is_dir() && !stays.contains_key(*name)
        });
        let mut count = 0;
        for (name, _) in names {
            self.destroy(&join(dir, name), Action::Remove, 0, None);
            count += 1;
        }
        if held.is_none() && count == folder.items.len() {
            self.step(dir, Action::RemoveDir, 0, None);
        }
        Ok(())
    }
}
