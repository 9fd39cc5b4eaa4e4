//! Reverts a change to a git directory without losing history. No object is deleted, only the refs
//! and the index that the change moved are put back, and other worktrees' state is left alone.

use std::collections::BTreeMap;

use errand_core::Result;

use super::super::git::refs::PACKED;
use super::super::git::{self, is_alike};
use super::super::tree::{Dir, Edit, Node, mode_of_dir, why_out};
use super::{Revert, RevertMode};
use crate::targets::paths::{inside, join, tidied};

/// While one of these exists, git may be at work.
const LOCKS: [&[u8]; 4] = [b"index.lock", b"HEAD.lock", b"packed-refs.lock", b"config.lock"];

const ALTERNATES: &[u8] = b"objects/info/alternates";

/// The part of a git directory that belongs to one worktree.
pub(super) struct Worktree {
    /// What its files' paths start with: nothing for the main one, or else `worktrees/NAME/`.
    pub prefix: Vec<u8>,
    /// Whether its files are the project's.
    pub is_own: bool,
    /// Its directory before the change, after it, and now.
    pub nodes: [Option<Node>; 3],
}

/// The revert of one git directory that existed before the change and still exists.
pub(super) struct Merge<'m, 'a> {
    pub revert: &'m mut Revert<'a>,
    pub path: &'m [u8],
    pub nodes: &'m [Option<Node>; 3],
    /// The edits that turn the current directory into the wanted one.
    pub edits: Vec<Edit>,
    /// Whether a ref or an index is put back, in which case the objects from that time are needed.
    pub has_moved: bool,
    /// Objects that are gone, and that no checkpoint holds.
    lost: Vec<Vec<u8>>,
}

impl<'m, 'a> Merge<'m, 'a> {
    pub(super) fn new(
        revert: &'m mut Revert<'a>,
        path: &'m [u8],
        nodes: &'m [Option<Node>; 3],
    ) -> Self {
        Self { revert, path, nodes, edits: Vec::new(), has_moved: false, lost: Vec::new() }
    }

    pub(super) fn run(mut self) -> Result<Option<Node>> {
        let (store, now) = (self.revert.store, &self.nodes[2]);
        let worktrees = self.worktrees()?;
        let has_foreign = worktrees.iter().any(|it| !it.is_own && it.nodes[2].is_some());
        for worktree in &worktrees {
            self.files_of(worktree, has_foreign)?;
        }
        if store.at(now, b"reftable")?.is_none() {
            self.refs(&worktrees, has_foreign)?;
        }
        self.restore_objects()?;
        for name in std::mem::take(&mut self.lost) {
            let path = join(self.path, &name);
            if self.has_moved {
                let shown = self.revert.site.show(&path);
                self.refuse(format!("{shown} is gone and no checkpoint holds it, so the repository could be left broken"));
            }
            self.revert.keep(&path, "gone, and no checkpoint holds it");
        }
        store.edit(now, &self.edits)
    }

    pub(super) fn refuse(&mut self, why: String) {
        self.revert.findings.refusals.push(why);
    }

    pub(super) fn refuse_for_lock(&mut self, path: &[u8]) {
        let shown = self.revert.site.show(path);
        self.refuse(format!("git holds {shown}: wait for it, or remove that file if no git runs"));
    }

    pub(super) fn conflict(&mut self, name: &[u8]) {
        self.revert.findings.conflicts.push(join(self.path, name));
    }

    fn worktrees(&self) -> Result<Vec<Worktree>> {
        let Revert { store, site, .. } = *self.revert;
        let is_ours = |dir: &[u8]| site.outer.iter().any(|it| it.dir == dir);
        let is_own = site.has_in_a_root(self.path) || is_ours(self.path);
        let mut all = vec![Worktree { prefix: Vec::new(), is_own, nodes: self.nodes.clone() }];
        let [before, after, now] = self.nodes.each_ref().map(|it| store.at(it, b"worktrees"));
        for (name, nodes) in store.rows([&before?, &after?, &now?])? {
            let prefix = [b"worktrees/", &name[..], b"/"].concat();
            let dir = tidied(self.path, &prefix);
            let mut is_own = is_ours(&dir);
            for node in &nodes {
                let file = store.content(node, b"gitdir")?;
                is_own |= file.is_some_and(|it| site.has_in_a_root(&tidied(&dir, it.trim_ascii())));
            }
            all.push(Worktree { prefix, is_own, nodes });
        }
        Ok(all)
    }

    /// Reverts a worktree's part of the git directory, except for its refs and reflogs.
    fn files_of(&mut self, worktree: &Worktree, has_foreign: bool) -> Result<()> {
        let (store, mode) = (self.revert.store, self.revert.mode);
        let Worktree { prefix, is_own, nodes: [before, after, now] } = worktree;
        let (dir, is_main) = (tidied(self.path, prefix), prefix.is_empty());
        if !is_main && (!is_own || before.is_none() || now.is_none()) {
            if is_alike(store, [before, after])? || is_alike(store, [before, now])? {
                return Ok(());
            } else if !is_own {
                if mode != RevertMode::Restore {
                    self.revert.keep(&dir, "the state of a worktree outside the project");
                }
            } else if mode == RevertMode::Resumed || is_alike(store, [after, now])? {
                self.has_moved = true;
                self.edits.push((prefix.clone(), before.clone()));
            } else {
                self.revert.findings.conflicts.push(dir);
            }
            return Ok(());
        }
        for (name, row) in store.rows([before, after, now])? {
            let (relative, path) = ([&prefix[..], &name].concat(), join(&dir, &name));
            let is_shared = ["config", "hooks", "info", "modules", "description", "rr-cache"]
                .iter()
                .any(|it| it.as_bytes() == name);
            let wanted = match (&name[..], &row) {
                (b"objects" | b"lfs", _) => continue,
                (b"refs" | b"HEAD" | b"logs" | b"worktrees" | PACKED, [before, _, now]) => {
                    // git recognizes a git directory only if it has `refs`.
                    let is_needed = name == b"refs" && before.is_some() && now.is_none();
                    if !is_needed {
                        continue;
                    }
                    Some(Node::Dir {
                        mode: mode_of_dir(before).unwrap_or(0o755),
                        hash: store.put_dir(&Dir::new())?,
                    })
                }
                (_, [before, _, now]) if name.starts_with(b"sharedindex.") => {
                    now.clone().or(before.clone())
                }
                (_, [before, after, now]) if git::is_incidental_file(&name) => {
                    let is_lock = name.ends_with(b".lock");
                    let is_the_changes =
                        before != after && after == now && why_out(before).is_none();
                    match is_the_changes && *is_own && !(is_lock && mode == RevertMode::Restore) {
                        true => before.clone().filter(|_| !is_lock),
                        false if now.is_some() && *is_own && LOCKS.contains(&&name[..]) => {
                            self.refuse_for_lock(&path);
                            continue;
                        }
                        false => continue,
                    }
                }
                (_, [before, after, now]) if before == after || before == now => continue,
                (b"index", [before, after, _]) if git::stages_the_same(store, [before, after]) => {
                    continue;
                }
                (b"config", _) if mode == RevertMode::Restore && has_foreign => {
                    self.revert.keep(
                        &path,
                        "a worktree outside the project uses it too: undo the step that changed it",
                    );
                    continue;
                }
                _ if mode == RevertMode::Restore && !is_own && !is_shared => continue,
                _ if !is_own && !is_shared => {
                    self.revert.keep(&path, "the state of a worktree outside the project");
                    continue;
                }
                (b"reftable" | b"shallow", [_, _, now])
                    if now.is_some() || self.has_new_objects()? =>
                {
                    self.revert
                        .keep(&path, "errand cannot take that back and keep the repository whole");
                    continue;
                }
                (b"info", [before, after, now]) => {
                    // Ignore `info/refs`, which each `git gc` rewrites.
                    let list = [(b"refs".to_vec(), store.at(now, b"refs")?)];
                    let nodes =
                        [store.edit(before, &list)?, store.edit(after, &list)?, now.clone()];
                    self.revert.node(&path, nodes)?
                }
                (b"index", _) => self.index(&dir, row.clone()),
                _ => self.revert.node(&path, row.clone())?,
            };
            if wanted != row[2] {
                // The restored state of an unfinished merge or rebase also refers to commits.
                self.has_moved |= !is_shared && wanted.is_some() && !git::is_incidental_file(&name);
                self.edits.push((relative, wanted));
            }
        }
        Ok(())
    }

    fn has_new_objects(&self) -> Result<bool> {
        let store = self.revert.store;
        let [old, new] = [0, 1].map(|side| store.leaves(&store.at(&self.nodes[side], b"objects")?));
        let old = old?;
        Ok(new?.keys().any(|name| !old.contains_key(name)))
    }

    /// Restores git's objects. Those that somebody else has removed since, perhaps to purge a
    /// secret, are restored only if the change removed objects too or a restored ref or index may
    /// need them.
    fn restore_objects(&mut self) -> Result<()> {
        let store = self.revert.store;
        for name in [&b"objects"[..], b"lfs"] {
            let [before, after, now] = self.nodes.each_ref().map(|it| store.at(it, name));
            let (before, after, now) = (before?, after?, now?);
            let (had, left) = (store.leaves(&before)?, store.leaves(&after)?);
            let has_removed = had
                .iter()
                .any(|(name, node)| !name.starts_with(b"info/") && left.get(name) != Some(node));
            if self.has_moved || has_removed || now.is_none() {
                let all = self.objects(name, [&before, &now])?;
                self.edits.extend((all != now).then(|| (name.into(), all)));
            }
        }
        // The alternates file points to other repositories' objects. Revert it like a setting.
        let [before, after, now] = self.nodes.each_ref().map(|it| store.at(it, ALTERNATES));
        let nodes = [before?, after?, now?];
        let wanted = self.revert.node(&join(self.path, ALTERNATES), nodes.clone())?;
        self.edits.extend((wanted != nodes[2]).then(|| (ALTERNATES.into(), wanted)));
        Ok(())
    }

    /// The union of the current objects and those from before the change.
    fn objects(&mut self, path: &[u8], [before, now]: [&Option<Node>; 2]) -> Result<Option<Node>> {
        let store = self.revert.store;
        let Some(mode) =
            mode_of_dir(now).or(mode_of_dir(before)).filter(|_| before != now && before.is_some())
        else {
            if why_out(before).is_some() && now.is_none() {
                self.lost.push(path.into());
                return Ok(None);
            }
            // An object is named by its hash, so if two versions differ, the older is the intact
            // one.
            let is_held = before.is_some() && why_out(before).or(why_out(now)).is_none();
            return Ok(if is_held { before } else { now }.clone());
        };
        let (mut dir, lost) = (BTreeMap::new(), self.lost.len());
        let mut returned = Vec::new();
        for (name, [before, now]) in store.rows([before, now])? {
            // These files describe the object store as a whole, or are git's temporary files.
            let is_derived = git::is_incidental_file(&name)
                || ["alternates", "commit-graph", "multi-pack-index", "packs", "tmp", ".tmp"]
                    .iter()
                    .any(|it| name.starts_with(it.as_bytes()));
            let node = if is_derived {
                now.clone()
            } else {
                self.objects(&join(path, &name), [&before, &now])?
            };
            returned.extend(now.is_none().then(|| name.clone()));
            dir.extend(node.map(|node| (name, node)));
        }
        // If a pack is lost, do not restore its companion files, which are useless without it.
        for pack in
            self.lost[lost..].iter().filter_map(|it| inside(it, path)?.strip_suffix(b"pack"))
        {
            dir.retain(|name, _| !name.starts_with(pack) || !returned.contains(name));
        }
        Ok(Some(Node::Dir { mode, hash: store.put_dir(&Vec::from_iter(dir))? }))
    }

    fn index(&mut self, dir: &[u8], [before, after, now]: [Option<Node>; 3]) -> Option<Node> {
        let Revert { store, site, .. } = *self.revert;
        let path = join(dir, b"index");
        if git::stages_the_same(store, [&before, &now]) {
            return now;
        } else if !git::stages_the_same(store, [&after, &now]) || why_out(&before).is_some() {
            self.revert.findings.conflicts.push(path);
            return now;
        }
        if let Some(outer) = site.outer.iter().find(|it| it.dir == dir) {
            let dirs =
                Vec::from_iter(site.roots.iter().filter_map(|root| inside(root, &outer.worktree)));
            let staged = git::staged(store, &before).zip(git::staged(store, &now));
            if !dirs.contains(&&b""[..])
                && staged.is_some_and(|(old, new)| !old.agrees_outside(&new, &dirs))
            {
                self.revert.keep(&outer.worktree, "git's index also changed for files outside the project, which stay as they are");
            }
        }
        self.has_moved = true;
        before
    }
}
