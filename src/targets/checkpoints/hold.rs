//! Decides how a checkpoint records each file. A "held" file has its content stored. For a "seen"
//! file, the checkpoint can only detect a change.

use std::collections::BTreeMap;

use errand_core::FileKind;

use super::git::outer;
use super::git::staged::Staged;
use super::index::{Content, Folder, Index, Item, Paths, Policy, kind};
use super::options::Options;
use super::site::Site;
use super::store::{Hash, Store};
use super::tree::OmitReason;
use crate::targets::paths::{ancestors, inside, join, split_last};

/// When not everything fits, a file of up to this size has the same priority as a tracked one.
const SMALL: u64 = 1 << 20;
pub(super) const BYTECODE: &[u8] = b"__pycache__";

/// The inputs that decide whether a file is held.
pub(super) struct Rules<'a> {
    pub site: &'a Site,
    pub options: &'a Options,
    /// The files in caches that git tracks.
    pub tracked: &'a Paths,
    /// Paths that this scan holds regardless of the rules, since a restore is about to replace
    /// them.
    pub forced: &'a Paths,
}

/// How a tree records a regular file.
pub(super) enum Verdict {
    Held,
    Seen(OmitReason),
    /// Python bytecode does not count as a change. It is derived from its source, and a restore
    /// removes it when it is stale.
    Omitted,
}

/// A file that the rules would hold.
pub(super) struct Candidate {
    pub path: Vec<u8>,
    pub size: u64,
    pub is_fetched: bool,
}

pub(super) fn is_excluded(site: &Site, options: &Options, path: &[u8], is_dir: bool) -> bool {
    use std::os::unix::ffi::OsStrExt;
    let relative =
        || site.roots.iter().filter_map(|root| inside(path, root)).min_by_key(|it| it.len());
    let matches =
        |path| options.exclude.matched(std::ffi::OsStr::from_bytes(path), is_dir).is_ignore();
    !options.exclude.is_empty() && relative().is_some_and(|path| !path.is_empty() && matches(path))
}

impl Rules<'_> {
    /// The policy of the folder at `path`, given its parent's. For a top, `above` is `Usual`.
    pub(super) fn policy(
        &self,
        index: &Index,
        above: Policy,
        path: &[u8],
        folder: &Folder,
    ) -> Policy {
        let has_tracked =
            || self.tracked.range(join(path, b"")..[path, b"0"].concat()).next().is_some();
        match above {
            _ if self.forced.contains(path) => Policy::All,
            Policy::All | Policy::Nothing(_) => above,
            _ if is_excluded(self.site, self.options, path, true) => {
                Policy::Nothing(OmitReason::Excluded)
            }
            Policy::Usual if folder.is_git() || split_last(path).1 == b".git" => Policy::All,
            Policy::Usual if !index.caches.contains(path) || split_last(path).1 == BYTECODE => {
                above
            }
            _ if has_tracked() => Policy::Tracked,
            _ => Policy::Nothing(OmitReason::Cache),
        }
    }

    pub(super) fn verdict(&self, policy: Policy, dir: &[u8], name: &[u8], item: &Item) -> Verdict {
        let is_in = |paths: &Paths| !paths.is_empty() && paths.contains(&join(dir, name));
        let is_excluded = || {
            !self.options.exclude.is_empty()
                && is_excluded(self.site, self.options, &join(dir, name), false)
        };
        match policy {
            _ if name.ends_with(b".pyc")
                && split_last(dir).1 == BYTECODE
                && !is_in(self.tracked) =>
            {
                Verdict::Omitted
            }
            Policy::Nothing(why) => Verdict::Seen(why),
            _ if item.content == Content::NoRoom => Verdict::Seen(OmitReason::NoRoom),
            _ if policy == Policy::All || is_in(self.forced) => Verdict::Held,
            _ if is_excluded() => Verdict::Seen(OmitReason::Excluded),
            Policy::Tracked if !is_in(self.tracked) => Verdict::Seen(OmitReason::Cache),
            _ if item.stamp.size > self.options.max_file => Verdict::Seen(OmitReason::OverFileSize),
            _ => Verdict::Held,
        }
    }

    /// Lists the files to hold below `path`. If `skipped` is `Some`, folders that are already built
    /// are skipped, and their sizes are added to it.
    pub(super) fn gather(
        &self,
        index: &Index,
        (above, path): (Policy, &[u8]),
        found: &mut Vec<Candidate>,
        skipped: &mut Option<u64>,
    ) {
        let Some(folder) = index.folders.get(path) else { return };
        let policy = self.policy(index, above, path, folder);
        if matches!(policy, Policy::Nothing(_)) {
            return;
        }
        for (name, item) in folder.items.iter().filter(|(_, item)| !item.is_own) {
            if let (Some(built), Some(skipped)) = (item.built_under(policy), &mut *skipped) {
                *skipped = skipped.saturating_add(built.bytes);
            } else if item.is_dir() {
                self.gather(index, (policy, &join(path, name)), found, skipped);
            } else if kind(item.mode) == FileKind::File
                && matches!(self.verdict(policy, path, name, item), Verdict::Held)
            {
                let is_fetched = item.content != Content::Unknown;
                found.push(Candidate { path: join(path, name), size: item.stamp.size, is_fetched });
            }
        }
    }

    /// The files for which there is no room, if `most` bytes may be held and `most_new` fetched.
    /// Tracked and small files come first, then git's objects, and then the rest from the smallest.
    pub(super) fn without_room(
        &self,
        (store, index): (&Store, &Index),
        mut files: Vec<Candidate>,
        [mut most, mut most_new]: [u64; 2],
    ) -> Vec<Vec<u8>> {
        let mut repositories = Repositories::new(store, index, self.site);
        files.sort_by_cached_key(|Candidate { path, size, is_fetched }| {
            let is_of_git =
                || ancestors(path).any(|dir| index.folders.get(dir).is_some_and(Folder::is_git));
            let class = match *size {
                _ if ancestors(path).any(|it| self.forced.contains(it)) => 3,
                ..=SMALL => 0,
                _ if repositories.tracked_in(path, b"").contains(path) => 0,
                _ if is_of_git() => 1,
                _ => 2,
            };
            (class, !is_fetched, *size)
        });
        files.retain(|file| {
            let new = if file.is_fetched { 0 } else { file.size };
            let fits = file.size <= most && new <= most_new;
            if fits {
                (most, most_new) = (most - file.size, most_new - new);
            }
            !fits
        });
        files.into_iter().map(|file| file.path).collect()
    }
}

/// Finds which files git tracks, by reading the git indexes that have been fetched.
pub(super) struct Repositories<'a> {
    store: &'a Store,
    index: &'a Index,
    site: &'a Site,
    read: BTreeMap<Hash, Option<Staged>>,
}

impl<'a> Repositories<'a> {
    pub(super) fn new(store: &'a Store, index: &'a Index, site: &'a Site) -> Self {
        Self { store, index, site, read: BTreeMap::new() }
    }

    /// The tracked files whose paths start with `path` and `suffix`.
    pub(super) fn tracked_in(&mut self, path: &[u8], suffix: &[u8]) -> Vec<Vec<u8>> {
        let Some((worktree, hash)) = self.index_for(path) else { return Vec::new() };
        let read = || Staged::read(&self.store.get(&hash).ok()?);
        let prefix = [inside(path, worktree).unwrap_or_default(), suffix].concat();
        let staged = self.read.entry(hash).or_insert_with(read).iter();
        staged.flat_map(|it| it.paths(&prefix)).map(|it| join(worktree, it)).collect()
    }

    /// The worktree that contains `path`, and the hash of its git index.
    fn index_for<'p>(&self, path: &'p [u8]) -> Option<(&'p [u8], Hash)> {
        let hash_of = |path: &[u8]| match self.index.item(path)?.content {
            Content::Held(hash, ..=0x4000_0000) => Some(hash),
            _ => None,
        };
        let (worktree, dir) = ancestors(path).skip(1).find_map(|worktree| {
            let (own, outer) = (join(worktree, b".git"), self.site.outer.iter());
            let dir = match self.index.item(&own) {
                None => outer.into_iter().find(|it| it.worktree == worktree)?.dir.clone(),
                Some(item) if item.is_dir() => own,
                Some(_) => outer::target_of(worktree, &self.store.get(&hash_of(&own)?).ok()?)?,
            };
            Some((worktree, dir))
        })?;
        Some((worktree, hash_of(&join(&dir, b"index"))?))
    }
}
