//! Reverts a change to a git directory, as a history: no object goes, only the refs and the index that
//! the change moved go back, and another worktree's state stays.

use std::collections::{BTreeMap, BTreeSet};

use errand_core::Result;

use super::super::git::refs::{self, PACKED, Refs, STASH, Value};
use super::super::git::{self, is_alike};
use super::super::tree::{Dir, Edit, Node, mode_of_dir, why_out};
use super::reflogs::Reflogs;
use super::{Manner, Revert};
use crate::targets::paths::{inside, join, tidied};

/// While one of these exists, git may be at work.
const LOCKS: [&[u8]; 4] = [b"index.lock", b"HEAD.lock", b"packed-refs.lock", b"config.lock"];

/// The part of a git directory that is one worktree's.
struct Worktree {
    /// What its files' paths start with: nothing for the main one, or else `worktrees/NAME/`.
    prefix: Vec<u8>,
    /// Whether its files are the project's.
    is_own: bool,
    /// Its directory before the change, after it, and now.
    nodes: [Option<Node>; 3],
}

/// The work on one git directory that was there before the change, and still is.
struct Merge<'m, 'a> {
    revert: &'m mut Revert<'a>,
    path: &'m [u8],
    nodes: &'m [Option<Node>; 3],
    /// What turns the directory as it is into the one that is wanted.
    edits: Vec<Edit>,
    /// Whether a ref or an index goes back, and so needs the objects of that time.
    has_moved: bool,
    /// Objects that are gone, and that no checkpoint holds.
    lost: Vec<Vec<u8>>,
}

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
            return self.bring_back(path, before, now);
        } else if was_one {
            let (edits, lost) = Default::default();
            return Merge { revert: self, path, nodes: &nodes, edits, has_moved: false, lost }
                .run();
        } else if self.is_spare(&nodes)? {
            return Ok(before.clone());
        }
        self.has_left_a_repository = true;
        self.keep(path, "a new repository: errand deletes none of git's objects");
        Ok(now.clone())
    }

    /// A repository that is gone comes back whole, or not at all.
    fn bring_back(
        &mut self,
        path: &[u8],
        before: &Option<Node>,
        now: &Option<Node>,
    ) -> Result<Option<Node>> {
        let mut locks = Vec::new();
        for (name, node) in self.store.leaves(before)? {
            let node = Some(node);
            if name.ends_with(b".lock") || why_out(&node).is_some() && git::is_scrap(&name) {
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

    /// Whether a new git directory has nothing of its own: it is empty, or is one that was moved.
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

impl Merge<'_, '_> {
    fn run(mut self) -> Result<Option<Node>> {
        let (store, now) = (self.revert.store, &self.nodes[2]);
        let worktrees = self.worktrees()?;
        let has_foreign = worktrees.iter().any(|it| !it.is_own && it.nodes[2].is_some());
        for worktree in &worktrees {
            self.files_of(worktree, has_foreign)?;
        }
        if store.at(now, b"reftable")?.is_none() {
            self.refs(&worktrees, has_foreign)?;
        }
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

    fn refuse(&mut self, why: String) {
        self.revert.findings.refusals.push(why);
    }

    fn conflict(&mut self, name: &[u8]) {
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

    /// Reverts all of a worktree's part but its refs and reflogs.
    fn files_of(&mut self, worktree: &Worktree, has_foreign: bool) -> Result<()> {
        let (store, manner) = (self.revert.store, self.revert.manner);
        let Worktree { prefix, is_own, nodes: [before, after, now] } = worktree;
        let (dir, is_main) = (tidied(self.path, prefix), prefix.is_empty());
        if !is_main && (!is_own || before.is_none() || now.is_none()) {
            if is_alike(store, [before, after])? || is_alike(store, [before, now])? {
                return Ok(());
            } else if !is_own {
                if manner != Manner::Restore {
                    self.revert.keep(&dir, "the state of a worktree outside the project");
                }
            } else if manner == Manner::Resumed || is_alike(store, [after, now])? {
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
                (b"objects" | b"lfs", _) => self.objects(&relative, [&row[0], &row[2]])?,
                (b"refs" | b"HEAD" | b"logs" | b"worktrees" | PACKED, [before, _, now]) => {
                    // git takes a directory for its own only if it has `refs`.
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
                (_, [before, after, now]) if git::is_scrap(&name) => {
                    let is_lock = name.ends_with(b".lock");
                    let is_the_changes =
                        before != after && after == now && why_out(before).is_none();
                    match is_the_changes && *is_own && !(is_lock && manner == Manner::Restore) {
                        true => before.clone().filter(|_| !is_lock),
                        false if now.is_some() && *is_own && LOCKS.contains(&&name[..]) => {
                            let shown = self.revert.site.show(&path);
                            self.refuse(format!(
                                "git holds {shown}: wait for it, or remove that file if no git runs"
                            ));
                            continue;
                        }
                        false => continue,
                    }
                }
                (_, [before, after, now]) if before == after || before == now => continue,
                (b"index", [before, after, _]) if git::stages_the_same(store, [before, after]) => {
                    continue;
                }
                _ if manner == Manner::Restore && (!is_own || has_foreign && name == b"config") => {
                    continue;
                }
                _ if !is_own && !is_shared => {
                    self.revert.keep(&path, "the state of a worktree outside the project");
                    continue;
                }
                (b"reftable" | b"shallow", [_, _, Some(_)]) => {
                    self.revert
                        .keep(&path, "errand cannot take that back and keep the repository whole");
                    continue;
                }
                (b"info", [before, after, now]) => {
                    // Each `git gc` writes this list anew.
                    let list = [(b"refs".to_vec(), store.at(now, b"refs")?)];
                    let nodes =
                        [store.edit(before, &list)?, store.edit(after, &list)?, now.clone()];
                    self.revert.node(&path, nodes)?
                }
                (b"index", _) => self.index(&dir, row.clone()),
                _ => self.revert.node(&path, row.clone())?,
            };
            if wanted != row[2] {
                self.edits.push((relative, wanted));
            }
        }
        Ok(())
    }

    /// All the objects that there are now, and all that there were.
    fn objects(&mut self, path: &[u8], [before, now]: [&Option<Node>; 2]) -> Result<Option<Node>> {
        let store = self.revert.store;
        let Some(mode) =
            mode_of_dir(now).or(mode_of_dir(before)).filter(|_| before != now && before.is_some())
        else {
            if why_out(before).is_some() && now.is_none() {
                self.lost.push(path.into());
                return Ok(None);
            }
            // An object's name is its hash, so if two differ, the older is the sound one.
            let is_held = before.is_some() && why_out(before).or(why_out(now)).is_none();
            return Ok(if is_held { before } else { now }.clone());
        };
        let (mut dir, lost) = (BTreeMap::new(), self.lost.len());
        let mut returned = Vec::new();
        for (name, [before, now]) in store.rows([before, now])? {
            // These describe the objects as a whole, or are a git's work in progress.
            let is_derived = git::is_scrap(&name)
                || ["commit-graph", "multi-pack-index", "packs", "tmp", ".tmp"]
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
        // The files that go with a pack are of no use without it.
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

    fn refs(&mut self, worktrees: &[Worktree], has_foreign: bool) -> Result<()> {
        let (store, manner) = (self.revert.store, self.revert.manner);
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
        let (own_branches, foreign_branches) = (branches(&before, true), branches(&now, false));
        let mut wanted = now.clone();
        for name in BTreeSet::from_iter(before.0.keys().chain(after.0.keys())) {
            let [old, new, current] = [&before, &after, &now].map(|it| it.0.get(name));
            let owner = worktrees.iter().rfind(|it| name.starts_with(&it.prefix));
            let is_private = !name.starts_with(b"refs/") && name != PACKED;
            // A worktree that comes or goes whole brings its refs along.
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
            } else if manner == Manner::Restore
                && current.is_some()
                && (is_foreign
                    || name.starts_with(b"refs/")
                        && may_be_anothers
                        && !own_branches.contains(name))
            {
                self.revert.findings.refs.push(format!("{} stays as it is", self.show(name)));
            } else if is_foreign && current.is_some() {
                self.revert.keep(&join(self.path, name), "a worktree outside the project uses it");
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
        logs.revert_stash(manner, &mut wanted)?;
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
                logs.follow(&head, [&now, &wanted])?;
            }
        }
        self.move_refs([&now, &wanted], &mut logs)?;
        let is_own = |log: &[u8]| log != b"logs/HEAD" || worktrees[0].is_own;
        let own = worktrees
            .iter()
            .filter(|it| it.prefix.is_empty() || it.is_own && it.nodes[2].is_some());
        for worktree in own.filter(|it| it.nodes[0].is_some()) {
            self.has_moved |= logs.bring_back_lines(&worktree.prefix, &wanted, is_own)?;
        }
        let head = [home.map_or(&[][..], |it| &it.prefix), b"HEAD"].concat();
        self.edits.extend(logs.finish(&head, &wanted)?);
        Ok(())
    }

    /// Edits the files that hold the refs which differ.
    fn move_refs(&mut self, [now, wanted]: [&Refs; 2], logs: &mut Reflogs) -> Result<()> {
        let store = self.revert.store;
        let gone =
            BTreeSet::from_iter(now.0.keys().filter(|it| !wanted.0.contains_key(*it)).cloned());
        for name in &gone {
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
            // No ref may be named as the directory of another.
            let mut others = wanted.0.keys().filter(|other| *other != name);
            if others.any(|other| inside(other, name).or(inside(name, other)).is_some()) {
                self.conflict(name);
            }
            let node = match value {
                Value::Broken(node) => node.clone(),
                _ => logs.file(&value.text().unwrap_or_default())?,
            };
            self.edits.push((name.clone(), Some(node)));
            if name != STASH && matches!(value, Value::Object(_)) && !name.ends_with(b"HEAD") {
                logs.follow(name, [now, wanted])?;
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
