//! The steps that turn one tree into another, and touch nothing that either leaves out.

use errand_core::Result;
use errand_core::disk::{Action, Step};

use super::scan::Known;
use super::store::Store;
use super::tree::{Node, Out, mode_of_dir};
use crate::targets::paths::{inside, join};

/// What an owner needs to change a directory's entries.
const OPEN: u32 = 0o700;

/// For one root.
pub(super) struct Plan<'a> {
    store: &'a Store,
    known: &'a Known,
    pub root: Vec<u8>,
    pub steps: Vec<Step>,
    /// For each step, the file or the link that it makes.
    pub made: Vec<Option<Node>>,
    /// The paths that stay as they are, and why.
    pub kept: Vec<(Vec<u8>, String)>,
    /// Whether one of them is in the way of something that is wanted.
    pub is_short: bool,
    /// Whether something that was left out has gone. A step may then remove what became of it.
    pub has_lost: bool,
    /// The files whose wanted content the store has lost. They stay too.
    pub damaged: Vec<Vec<u8>>,
    /// Whether the store has lost something that a step would destroy.
    pub is_unsafe: bool,
}

impl<'a> Plan<'a> {
    pub(super) fn empty(store: &'a Store, known: &'a Known, root: &[u8]) -> Self {
        let (steps, made, kept, damaged, [is_short, has_lost, is_unsafe]) = Default::default();
        Self {
            store,
            known,
            root: root.into(),
            steps,
            made,
            kept,
            is_short,
            has_lost,
            damaged,
            is_unsafe,
        }
    }

    pub(super) fn step(&mut self, path: &[u8], action: Action, mode: u32, made: Option<Node>) {
        let Some(relative) = inside(path, &self.root) else { return };
        self.steps.push(Step { path: relative.into(), action, mode, expected: None });
        self.made.push(made);
    }

    /// A step that does away with the file or the link at `path`.
    pub(super) fn destroy(&mut self, path: &[u8], action: Action, mode: u32, made: Option<Node>) {
        self.step(path, action, mode, made);
        if let Some(step) = self.steps.last_mut().filter(|_| inside(path, &self.root).is_some()) {
            step.expected = self.known.stamp(path);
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
            (Some(Node::Out(Out::Own)), _) | (_, Some(Node::Out(Out::Own))) => {}
            (None, Some(Node::Out(why))) => {
                self.has_lost = true;
                let lost =
                    why.reason().map(|why| format!("gone, and no checkpoint holds it: {why}"));
                self.kept.extend(lost.map(|why| (path.into(), why)));
            }
            (_, Some(Node::Out(why))) | (Some(Node::Out(why)), None) => self.keep(path, *why),
            (Some(Node::Out(why)), _) => {
                self.is_short = true;
                self.keep(path, *why);
            }
            (_, Some(Node::File { hash, .. })) if self.store.get(hash).is_err() => {
                self.damaged.push(path.into())
            }
            (Some(Node::Dir { .. }), Some(Node::Dir { .. })) => drop(self.fill(path, now, wanted)?),
            (Some(Node::File { .. } | Node::Link(_)), Some(Node::File { mode, .. })) => {
                self.check_held(now);
                self.destroy(path, Action::Write, *mode, wanted.clone());
            }
            _ if !self.remove(path, now)? => self.is_short |= wanted.is_some(),
            (_, None) => {}
            (_, Some(Node::File { mode, .. })) => {
                self.step(path, Action::Write, *mode, wanted.clone())
            }
            (_, Some(Node::Link(_))) => self.step(path, Action::Link, 0, wanted.clone()),
            (_, Some(Node::Dir { .. })) => {
                self.step(path, Action::MakeDir, OPEN, None);
                self.fill(path, &None, wanted)?;
            }
        }
        Ok(())
    }

    fn keep(&mut self, path: &[u8], why: Out) {
        self.kept.extend(why.reason().map(|why| (path.into(), why.into())));
    }

    fn check_held(&mut self, node: &Option<Node>) {
        self.is_unsafe |=
            matches!(node, Some(Node::File { hash, .. }) if self.store.get(hash).is_err());
    }

    /// Returns whether the name will be free.
    fn remove(&mut self, path: &[u8], now: &Option<Node>) -> Result<bool> {
        match now {
            None => {}
            Some(Node::Out(why)) => {
                self.keep(path, *why);
                return Ok(false);
            }
            Some(Node::Dir { .. }) if !self.fill(path, now, &None)? || path == self.root => {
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

    /// Turns a directory's entries and its mode into those wanted. Returns whether all that is to
    /// go will go.
    fn fill(&mut self, path: &[u8], now: &Option<Node>, wanted: &Option<Node>) -> Result<bool> {
        let mut rows = self.store.rows([now, wanted])?;
        let is_large = |node: &Option<Node>| matches!(node, Some(Node::Out(Out::TooLarge { .. })));
        // After `git gc`, these may be the index of a pack that stays, or the only copy of an object.
        let keeps_packs = path.ends_with(b"/.git/objects/pack")
            && rows.iter().flat_map(|row| &row.1).any(is_large);
        rows.retain(|(_, [now, wanted])| now != wanted);
        let mut mode = mode_of_dir(now);
        if let Some(closed) = mode.filter(|mode| mode & OPEN != OPEN && !rows.is_empty()) {
            self.step(path, Action::SetMode, closed | OPEN, None);
            mode = Some(closed | OPEN);
        }
        // Removals come first, since a filesystem may take two spellings for one name.
        let (gone, others): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.1[1].is_none());
        let mut is_cleared = true;
        for (name, [now, _]) in gone {
            if keeps_packs && !is_large(&now) {
                self.kept.push((join(path, &name), "beside a pack that is left out".into()));
                is_cleared = false;
            } else {
                is_cleared &= self.remove(&join(path, &name), &now)?;
            }
        }
        for (name, [now, wanted]) in others {
            self.turn(&join(path, &name), &now, &wanted)?;
        }
        let last_mode = mode_of_dir(wanted).or(mode_of_dir(now).filter(|_| !is_cleared));
        if let Some(last_mode) = last_mode.filter(|last_mode| Some(*last_mode) != mode) {
            self.step(path, Action::SetMode, last_mode, None);
        }
        Ok(is_cleared)
    }
}
