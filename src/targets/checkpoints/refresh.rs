//! Brings the index up to date, at a cost proportional to what has changed.

use std::collections::BTreeSet;

use errand_core::disk::{DRAFT, Disk, Entry, Listing, News, Stamp};
use errand_core::{Error, ErrorKind, FileKind, Result};

use super::index::{Content, Folder, Index, Item, Paths, kind};
use super::tree::OmitReason;
use crate::targets::paths::{ancestors, inside, join, split_last};

const MAX_DEPTH: usize = 128;
/// How many directories one request lists.
const BATCH: usize = 2048;

/// The paths that a refresh covers, and its limits.
pub(super) struct Scope<'a> {
    pub disk: &'a dyn Disk,
    pub tops: &'a [Vec<u8>],
    /// The paths of errand's own files.
    pub own: &'a [Vec<u8>],
    pub max_entries: usize,
    pub is_excluded: &'a dyn Fn(&[u8]) -> bool,
    pub shallow: Option<&'a ShallowScan>,
}

/// Options for scanning a project in order to copy it. Only the top level of a cache or an excluded
/// directory is listed.
#[derive(Clone, Default)]
pub(super) struct ShallowScan {
    /// The caches that are scanned in full anyway.
    pub entered: Paths,
    /// Whether git's objects are skipped too.
    pub skips_objects: bool,
}

impl Scope<'_> {
    fn skips(&self, index: &Index, dir: &[u8]) -> bool {
        let Some(shallow) = self.shallow else { return false };
        let (parent, name) = split_last(dir);
        // Any other git directory, such as a test fixture, counts as ordinary project files.
        let is_gits_own =
            |it: &[u8]| split_last(it).1 == b".git" || self.tops[1..].iter().any(|top| top == it);
        let is_of_git = || {
            index.folders.get(parent).is_some_and(Folder::is_git)
                && ancestors(parent).any(is_gits_own)
        };
        let is_aside = |it: &[u8]| index.caches.contains(it) || (self.is_excluded)(it);
        shallow.skips_objects && matches!(name, b"objects" | b"lfs") && is_of_git()
            || ancestors(parent).any(is_aside)
                && !ancestors(parent).any(|it| shallow.entered.contains(it))
    }
}

/// How much of the files a refresh examines.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// Only the paths that the disk reports as changed, and the directories that it does not watch.
    Changed,
    Everything,
    /// Everything, without setting up watches, since this process will not refresh again.
    Once,
}

/// Whether any later change is certain to give the file another ctime. A change in the same clock
/// tick would not, and on a filesystem with whole-second times a tick can last two seconds.
fn is_settled(stamp: &Stamp, look_began: i64) -> bool {
    let tick = if stamp.changed % 1_000_000_000 == 0 { 2_100_000_000 } else { 25_000_000 };
    stamp.changed.saturating_add(tick) < look_began
}

impl Index {
    /// Returns whether anything has changed since the last refresh.
    pub(super) fn refresh(&mut self, scope: &Scope, depth: Depth) -> Result<bool> {
        // Take the cursor, so that if this fails halfway, the next refresh lists everything.
        let cursor = std::mem::take(&mut self.cursor);
        let news = if depth == Depth::Once {
            News::default()
        } else {
            scope.disk.news(scope.tops, cursor)?
        };
        let mut update =
            IndexUpdate { index: self, scope, wanted: Paths::new(), has_changed: false };
        match news.changed.filter(|_| depth == Depth::Changed) {
            Some(changed) => update.take_news(changed, news.began),
            None => update.want_everything(),
        }
        update.list()?;
        let has_changed = update.has_changed;
        self.cursor = news.cursor;
        Ok(has_changed)
    }
}

/// One update of the index, in progress.
struct IndexUpdate<'a> {
    index: &'a mut Index,
    scope: &'a Scope<'a>,
    /// The directories that are still to be listed.
    wanted: Paths,
    has_changed: bool,
}

impl IndexUpdate<'_> {
    fn want_everything(&mut self) {
        let tops = self.scope.tops;
        let known = Vec::from_iter(self.index.folders.keys().cloned());
        for path in known {
            match tops.iter().any(|top| inside(&path, top).is_some()) {
                true => drop(self.wanted.insert(path)),
                false => self.forget(&path),
            }
        }
        self.wanted.extend(tops.iter().cloned());
        self.index.is_tracking_stale = true;
    }

    fn take_news(&mut self, changed: Vec<(Vec<u8>, Option<Entry>)>, began: i64) {
        self.wanted = self.index.unwatched.clone();
        let (mut shared, mut dirs) = (BTreeSet::new(), Paths::new());
        for (path, entry) in changed {
            // An event for a directory may mean that another has taken its place.
            if self.index.folders.contains_key(&path) || self.scope.tops.contains(&path) {
                self.wanted.extend(self.index.below(&path).map(|(dir, _)| dir.clone()));
                self.wanted.insert(path.clone());
            }
            let (dir, name) = split_last(&path);
            if self.index.folders.get(dir).is_none_or(|it| it.closed.is_some()) {
                continue;
            }
            let is_in_a_cache = || ancestors(dir).any(|it| self.index.caches.contains(it));
            shared.extend(
                entry.iter().filter(|it| it.is_shared && !is_in_a_cache()).map(|it| it.stamp.inode),
            );
            // The event may report a write that the stamp does not show, such as one through
            // `mmap`.
            self.index.item_mut(&path).into_iter().for_each(|it| it.is_settled = false);
            if self.update(dir, name, entry, began) {
                dirs.insert(dir.into());
            }
        }
        dirs.iter().for_each(|dir| self.note_change(dir));
        if !shared.is_empty() {
            self.wanted.extend(
                self.index.paths_with_inodes(&shared).iter().map(|it| split_last(it).0.to_vec()),
            );
        }
    }

    fn list(&mut self) -> Result<()> {
        while !self.wanted.is_empty() {
            // List level by level, so that the entries nearest the top get into `max_entries`
            // first.
            let mut wave = Vec::from_iter(std::mem::take(&mut self.wanted));
            wave.retain(|dir| !self.scope.skips(self.index, dir));
            let mut rest = &mut wave[..];
            while !rest.is_empty() {
                let count = rest.len().min(BATCH);
                let survey = self.scope.disk.list(&rest[..count], self.scope.max_entries)?;
                let listed;
                (listed, rest) = rest.split_at_mut(survey.listings.len().clamp(1, count));
                for (dir, listing) in listed.iter().zip(survey.listings) {
                    self.apply_listing(dir, listing, survey.began)?;
                }
            }
        }
        Ok(())
    }

    fn apply_listing(&mut self, dir: &[u8], listing: Listing, began: i64) -> Result<()> {
        let Listing { mode, entries, is_watched } = listing;
        let is_top = self.scope.tops.iter().any(|top| top == dir);
        if is_top && mode != 0 && kind(mode) != FileKind::Directory {
            let why = "is not a directory: move it away, or correct checkpoints.paths";
            let why = format!("{} {why}", String::from_utf8_lossy(dir));
            return Err(Error::new(ErrorKind::NotDirectory, why));
        } else if kind(mode) != FileKind::Directory
            || !is_top && !self.index.item(dir).is_some_and(Item::is_dir)
        {
            self.forget(dir);
            self.index.unwatched.extend(is_top.then(|| dir.into()));
            return Ok(());
        }
        let was = self.index.folders.get(dir).map(|it| (it.mode, it.closed));
        let closed = match &entries {
            None => Some(OmitReason::Unreadable),
            Some(all) if all.len() > self.scope.max_entries => Some(OmitReason::Excess),
            Some(all) if was.is_none_or(|it| it.1.is_some()) => self.why_not_admit(dir, all.len()),
            Some(_) => None,
        };
        match is_watched || closed.is_some_and(OmitReason::hides_changes) {
            true => self.index.unwatched.remove(dir),
            false => self.index.unwatched.insert(dir.into()),
        };
        let folder = self.index.folders.entry(dir.into()).or_default();
        (folder.mode, folder.closed) = (mode, closed);
        let mut entries = entries.filter(|_| closed.is_none()).unwrap_or_default();
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let is_gone = |name: &&Vec<u8>| entries.binary_search_by(|it| it.name.cmp(name)).is_err();
        let gone = Vec::from_iter(folder.items.keys().filter(is_gone).cloned());
        let mut has_changed = was != Some((mode, closed));
        for name in gone {
            has_changed |= self.update(dir, &name, None, began);
        }
        for mut entry in entries {
            has_changed |= self.update(dir, &std::mem::take(&mut entry.name), Some(entry), began);
        }
        if has_changed {
            self.note_change(dir);
        }
        Ok(())
    }

    /// Why a directory with this many entries is left out of the index, if it is.
    fn why_not_admit(&self, dir: &[u8], entries: usize) -> Option<OmitReason> {
        let (count, most) = (self.index.count + entries, self.scope.max_entries);
        let below_top =
            self.scope.tops.iter().filter_map(|top| inside(dir, top)).min_by_key(|it| it.len());
        // Caches and excluded paths may use only half of the limit, so that they cannot crowd out
        // the files that are held.
        let is_aside = |it: &[u8]| self.index.caches.contains(it) || (self.scope.is_excluded)(it);
        if below_top.is_some_and(|it| memchr::memchr_iter(b'/', it).count() >= MAX_DEPTH) {
            return Some(OmitReason::TooDeep);
        }
        (count > most || count > most / 2 && ancestors(dir).any(is_aside))
            .then_some(OmitReason::Excess)
    }

    /// Records the entry `name` of a folder. Returns whether it may have changed.
    fn update(&mut self, dir: &[u8], name: &[u8], entry: Option<Entry>, began: i64) -> bool {
        let is_own = self
            .scope
            .own
            .iter()
            .any(|it| it.len() == dir.len() + 1 + name.len() && split_last(it) == (dir, name));
        let Some(folder) = self.index.folders.get_mut(dir) else { return false };
        let item = entry.map(|Entry { mode, stamp, link, is_shared, .. }| {
            let is_own = is_own || name == DRAFT && kind(mode) == FileKind::File;
            let is_settled = is_settled(&stamp, began);
            Item {
                mode,
                stamp,
                link,
                is_shared,
                is_own,
                is_settled,
                content: Content::Unknown,
                built: None,
            }
        });
        let is_dir = item.as_ref().is_some_and(Item::is_dir);
        let old = match (folder.items.get_mut(name), item) {
            (None, None) => return false,
            (Some(old), Some(new)) if is_the_same(old, &new) => {
                (old.stamp, old.is_shared) = (new.stamp, new.is_shared);
                old.is_settled |= old.content == Content::Unknown && new.is_settled;
                if is_dir && !self.index.folders.contains_key(&join(dir, name)) {
                    self.wanted.insert(join(dir, name));
                }
                return false;
            }
            (_, Some(new)) => {
                self.index.count += 1;
                folder.items.insert(name.into(), new)
            }
            (_, None) => folder.items.remove(name),
        };
        self.index.count -= usize::from(old.is_some());
        self.index.is_tracking_stale |= matches!(name, b"index" | b".git");
        if is_dir {
            self.wanted.insert(join(dir, name));
        } else if old.is_some_and(|it| it.is_dir()) {
            self.forget(&join(dir, name));
        }
        true
    }

    fn note_change(&mut self, dir: &[u8]) {
        let Some(folder) = self.index.folders.get(dir) else { return };
        let is_cache =
            folder.is_cache(split_last(dir).1) && self.scope.tops.iter().all(|it| it != dir);
        self.index.is_tracking_stale |= match is_cache {
            true => self.index.caches.insert(dir.into()),
            false => self.index.caches.remove(dir),
        };
        self.index.touch(dir);
        self.has_changed = true;
    }

    /// Drops a folder and everything below it, except for other tops.
    fn forget(&mut self, dir: &[u8]) {
        let mut pending = vec![dir.to_vec()];
        while let Some(path) = pending.pop() {
            let Some(folder) = self.index.folders.remove(&path) else { continue };
            self.index.count -= folder.items.len();
            self.index.caches.remove(&path);
            self.index.unwatched.remove(&path);
            pending
                .extend(folder.items.iter().filter(|it| it.1.is_dir()).map(|it| join(&path, it.0)));
            self.has_changed = true;
        }
        self.index.touch(dir);
    }
}

/// Whether the cached `old` is still valid. Changes inside a directory are tracked by its own
/// `Folder`.
fn is_the_same(old: &Item, new: &Item) -> bool {
    let is_sure = old.is_settled || matches!(old.content, Content::Unknown | Content::NoRoom);
    (old.mode, old.is_own) == (new.mode, new.is_own)
        && (new.is_own || new.is_dir() || old.stamp == new.stamp && old.link == new.link && is_sure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changed_in_the_tick_of_the_look_is_read_again() {
        const SECOND: i64 = 1_000_000_000;
        let changed_at = |changed| Stamp { inode: 1, size: 1, modified: 0, changed };
        let began = 100 * SECOND + SECOND / 2;
        assert!(!is_settled(&changed_at(began - 10_000_000), began));
        assert!(is_settled(&changed_at(began - 100_000_000), began));
        assert!(!is_settled(&changed_at(99 * SECOND), began), "whole seconds may tick in twos");
        assert!(is_settled(&changed_at(98 * SECOND), began));
        assert!(!is_settled(&changed_at(i64::MAX), began));
    }
}
