//! The reflogs of a repository that is being reverted. They only grow, so every commit that was
//! reachable before the revert is still reachable after it. The stash is a reflog too.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use errand_core::Result;
use gix_hash::ObjectId;

use super::super::git::refs::{self, Refs, STASH, Value, lines, log_of, moved_to};
use super::super::store::Store;
use super::super::tree::{Edit, Node, mode_of_dir};

pub(super) struct Reflogs<'a> {
    store: &'a Store,
    /// The git directory before the change, after it, and now.
    nodes: &'a [Option<Node>; 3],
    label: &'a str,
    /// The reflogs that are rewritten, by path. `None` removes one.
    written: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// The refs that move, and where to.
    moves: Vec<(Vec<u8>, Option<ObjectId>, ObjectId)>,
    /// Objects that may become unreachable, each with the ref that pointed to it.
    abandoned: Vec<(ObjectId, Vec<u8>)>,
}

impl<'a> Reflogs<'a> {
    pub(super) fn new(store: &'a Store, nodes: &'a [Option<Node>; 3], label: &'a str) -> Self {
        let (written, moves, abandoned) = Default::default();
        Self { store, nodes, label, written, moves, abandoned }
    }

    /// Stores a file for the git directory, with the permissions that the repository gives its
    /// files.
    pub(super) fn file(&self, content: &[u8]) -> Result<Node> {
        let mode = mode_of_dir(&self.nodes[2]).unwrap_or(0o755) & 0o666;
        Ok(Node::File { mode, size: content.len() as u64, hash: self.store.put(content)? })
    }

    fn versions(&self, log: &[u8]) -> Result<[Vec<u8>; 3]> {
        let [before, after, now] = self.nodes.each_ref().map(|it| self.store.content(it, log));
        Ok([before?, after?, now?].map(Option::unwrap_or_default))
    }

    fn current(&self, log: &[u8]) -> Result<Option<Vec<u8>>> {
        self.written
            .get(log)
            .map_or_else(|| self.store.content(&self.nodes[2], log), |it| Ok(it.clone()))
    }

    /// Records that a ref is deleted, along with its reflog.
    pub(super) fn abandon(&mut self, name: &[u8], now: &Refs) -> Result<()> {
        if name != STASH {
            let log = self.current(&log_of(name))?.unwrap_or_default();
            let ids = lines(&log).filter_map(moved_to).chain(now.resolve(name));
            self.abandoned.extend(ids.map(|id| (id, name.into())));
            self.written.insert(log_of(name), None);
        }
        Ok(())
    }

    /// Notes where a ref moves, if it does.
    pub(super) fn record_move(&mut self, name: &[u8], [now, wanted]: [&Refs; 2]) -> Result<()> {
        let (from, to) = (now.resolve(name), wanted.resolve(name));
        if from != to {
            self.abandoned.extend(from.map(|id| (id, name.into())));
            self.moves.extend(to.map(|to| (name.into(), from, to)));
        }
        Ok(())
    }

    /// Restores the stash entries that the change dropped, and removes those that it added if
    /// `drops` is set. Returns whether any added entry remains. Entries are identified by their
    /// commits, since git rewrites the rest of a line.
    pub(super) fn revert_stash(&mut self, drops: bool, wanted: &mut Refs) -> Result<bool> {
        let texts = self.versions(&log_of(STASH))?;
        let [before, after, now] = texts
            .each_ref()
            .map(|it| Vec::from_iter(lines(it).filter_map(|line| Some((moved_to(line)?, line)))));
        let has = |entries: &[(ObjectId, &[u8])], id| entries.iter().any(|it| it.0 == id);
        let older = before.iter().filter(|(id, _)| has(&now, *id) || !has(&after, *id));
        let (added, newer): (Vec<_>, Vec<_>) = now
            .iter()
            .filter(|(id, _)| !has(&before, *id))
            .partition(|(id, _)| drops && has(&after, *id));
        let has_left = newer.iter().any(|it: &&(ObjectId, &[u8])| has(&after, it.0));
        let entries = Vec::from_iter(older.chain(newer).copied());
        if entries.iter().map(|it| it.0).eq(now.iter().map(|it| it.0)) {
            return Ok(has_left);
        }
        self.abandoned.extend(added.iter().map(|(id, _)| (*id, STASH.into())));
        let text = entries.iter().flat_map(|it| it.1).copied().collect();
        self.written.insert(log_of(STASH), (!entries.is_empty()).then_some(text));
        match entries.last() {
            Some((id, _)) => wanted.0.insert(STASH.into(), Value::Object(*id)),
            None => wanted.0.remove(STASH),
        };
        Ok(has_left)
    }

    /// Restores the lines that the change removed from a worktree's reflogs, as `git reflog expire`
    /// or deleting a branch does. Returns whether there were any.
    pub(super) fn restore_lines(
        &mut self,
        prefix: &[u8],
        wanted: &Refs,
        is_own: impl Fn(&[u8]) -> bool,
    ) -> Result<bool> {
        let dir = [prefix, b"logs/"].concat();
        let [old, new] =
            [0, 1].map(|side| self.store.leaves(&self.store.at(&self.nodes[side], &dir)?));
        let (old, new, mut is_any) = (old?, new?, false);
        for (name, _) in old.iter().filter(|(name, node)| new.get(*name) != Some(node)) {
            let (log, name) = ([&dir[..], name].concat(), [prefix, name].concat());
            if name == STASH || !wanted.0.contains_key(&name) || !is_own(&log) {
                continue;
            }
            let [before, after, now] = self.versions(&log)?;
            let [had, left, has] =
                [&before, &after, &now].map(|it| HashSet::<&[u8]>::from_iter(lines(it)));
            if had.iter().any(|line| !left.contains(line) && !has.contains(line)) {
                let older =
                    lines(&before).filter(|line| has.contains(line) || !left.contains(line));
                let all = older.chain(lines(&now).filter(|line| !had.contains(line)));
                self.written.insert(log, Some(all.flatten().copied().collect()));
                is_any = true;
            }
        }
        Ok(is_any)
    }

    /// Returns the edits to the reflogs. Objects that may become unreachable are added to the
    /// reflog of `head`.
    pub(super) fn finish(mut self, head: &[u8], wanted: &Refs) -> Result<Vec<Edit>> {
        let mut text = self.current(&log_of(head))?.unwrap_or_default();
        let mut named = BTreeSet::from_iter(lines(&text).filter_map(moved_to));
        let (first, mut last) = (lines(&text).last().and_then(moved_to), None);
        for (id, name) in self.abandoned.iter().filter(|(id, _)| named.insert(*id)) {
            let message =
                format!("what {} held before {}", String::from_utf8_lossy(name), self.label);
            text.extend(refs::line(last.replace(*id).or(first), *id, &message));
        }
        if last.is_some() {
            // The reflog's last line must name the commit that `HEAD` points to.
            self.moves.retain(|it| it.0 != head);
            self.moves.extend(wanted.resolve(head).map(|to| (head.into(), last, to)));
            self.written.insert(log_of(head), Some(text));
        }
        for (name, from, to) in std::mem::take(&mut self.moves) {
            if let Some(mut text) = self.current(&log_of(&name))? {
                text.extend(refs::line(from, to, self.label));
                self.written.insert(log_of(&name), Some(text));
            }
        }
        let edit = |(path, text): (&Vec<u8>, &Option<Vec<u8>>)| {
            Ok((path.clone(), text.as_deref().map(|it| self.file(it)).transpose()?))
        };
        // Removals come first, since a reflog may replace a directory of other reflogs.
        let (gone, others): (Vec<_>, Vec<_>) = self.written.iter().partition(|it| it.1.is_none());
        gone.into_iter().chain(others).map(edit).collect()
    }
}
