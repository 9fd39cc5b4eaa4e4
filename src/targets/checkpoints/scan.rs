//! Turns the files into a tree in the store. Only the folders that have changed are built again.

use std::path::Path;

use errand_core::disk::DRAFT;
use errand_core::{FileKind, Result};

use super::fetch::Fetcher;
use super::hold::{self, BYTECODE, Candidate, Repositories, Rules, Verdict};
use super::index::{Built, Content, Index, Item, Paths, Policy, kind};
use super::options::Options;
use super::refresh::{Depth, Scope, ShallowScan};
use super::site::Site;
use super::store::{self, Hash, Store};
use super::tree::{Dir, Node, OmitReason};
use crate::targets::paths::{ancestors, join, split_last};

/// The most left-out paths that a folder remembers. Those that can hide changes are kept first.
const MAX_LEFT_OUT: usize = 200;

/// What a session remembers of the files between scans.
#[derive(Default)]
pub(super) struct Files {
    pub index: Index,
    pub shallow: Option<ShallowScan>,
    is_loaded: bool,
    tracked: Paths,
    /// The paths that the last tree held although the rules would leave them out.
    forced: Paths,
    /// How many files and bytes have been fetched since the index was saved.
    unsaved: (usize, u64),
    /// The last scan, if nothing has changed since.
    last: Option<Scan>,
}

impl Files {
    /// The outermost caches in which git tracks a file.
    pub(super) fn tracked_caches(&self) -> Paths {
        let outermost = |path| ancestors(path).filter(|it| self.index.caches.contains(*it)).last();
        self.tracked.iter().filter_map(|path| outermost(path)).map(Vec::from).collect()
    }

    /// The state for a new directory, which has no saved index worth reading.
    pub(super) fn none(store: &Store) -> Self {
        let mut files = Self { is_loaded: true, ..Self::default() };
        files.index.check(store);
        files
    }

    /// Notes what errand has just written to a file, so that it need not be read.
    pub(super) fn note_written(&mut self, path: &[u8], hash: Hash, size: u64) {
        self.index.set_content(path, Content::Held(hash, size));
        self.unsaved.0 += 1;
    }
}

/// The tree of the files at one moment, and what it leaves out.
#[derive(Clone)]
pub(super) struct Scan {
    pub tree: Hash,
    pub left_out: Vec<(Vec<u8>, OmitReason)>,
    /// The temporary files that a killed restore left behind.
    pub drafts: Vec<Vec<u8>>,
}

pub(super) struct Scanner<'a> {
    pub fetcher: Fetcher<'a>,
    pub site: &'a Site,
    pub options: &'a Options,
    /// The backend's scratch directory.
    pub scratch: &'a [u8],
    /// The history's directory.
    pub dir: &'a Path,
}

impl Scanner<'_> {
    /// Finds what has changed, and fetches nothing. Returns whether anything has.
    pub(super) fn refresh(&self, files: &mut Files, depth: Depth) -> Result<bool> {
        if !std::mem::replace(&mut files.is_loaded, true) {
            let saved = store::read(&self.dir.join("index")).ok().flatten();
            files.index = saved.and_then(|saved| Index::load(&saved)).unwrap_or_default();
        }
        let tops = self.site.top_paths();
        let own = [&self.site.own[..], &tops, &[self.scratch.into()]].concat();
        let is_excluded = |path: &[u8]| hold::is_excluded(self.site, self.options, path, true);
        let (disk, max_entries) = (self.fetcher.disk, self.options.max_entries);
        let scope = Scope {
            disk,
            tops: &tops,
            own: &own,
            max_entries,
            is_excluded: &is_excluded,
            shallow: files.shallow.as_ref(),
        };
        let last = files.last.take();
        let has_changed = files.index.refresh(&scope, depth)?;
        files.last = last.filter(|_| !has_changed);
        Ok(has_changed)
    }

    /// Builds the tree of the files as the last refresh found them. The `forced` paths are held
    /// regardless of the rules.
    pub(super) fn build(&self, files: &mut Files, forced: &Paths) -> Result<Scan> {
        let store = self.fetcher.store;
        let is_whole = files.index.check(store);
        if let Some(last) = files.last.take().filter(|_| is_whole && files.forced == *forced) {
            return Ok(files.last.insert(last).clone());
        }
        files.forced.symmetric_difference(forced).for_each(|path| files.index.touch(path));
        files.forced = forced.clone();
        self.fetch_all(files)?;
        let rules =
            Rules { site: self.site, options: self.options, tracked: &files.tracked, forced };
        let (mut top, mut left_out, mut drafts) = (Dir::new(), Vec::new(), Vec::new());
        for it in self.site.tops() {
            let Some(built) = build(store, &rules, &mut files.index, Policy::Usual, &it.path)?
            else {
                continue;
            };
            top.extend(built.node.map(|node| (it.name, node)));
            left_out.extend(built.left_out);
            drafts.extend(built.drafts);
        }
        top.sort_by(|a, b| a.0.cmp(&b.0));
        // Saving the index costs about as much as fetching a twentieth of the files.
        let (count, (fetched, bytes)) = (files.index.count, files.unsaved);
        // Save after a sweep too, or every new process would check again that each object exists.
        if !is_whole && count > 1000
            || fetched > 64 + count / 20
            || bytes > (1 << 20) + count as u64 * 200
        {
            let saved = postcard::to_stdvec(&files.index).unwrap_or_default();
            store.write(&self.dir.join("index"), &saved)?;
            files.unsaved = (0, 0);
        }
        Ok(files.last.insert(Scan { tree: store.put_dir(&top)?, left_out, drafts }).clone())
    }

    /// Fetches every file that should be held and is not yet in the store.
    fn fetch_all(&self, files: &mut Files) -> Result<()> {
        let (mut found, mut skipped) = self.gather(files, Some(0));
        if files.index.is_tracking_stale {
            // Fetch git's index and `.git` files first, since they decide what else to hold.
            let is_git_metadata = |it: &mut Candidate| {
                !it.is_fetched
                    && it.size < 1 << 30
                    && matches!(split_last(&it.path).1, b"index" | b".git")
            };
            let is_needed =
                !files.index.caches.is_empty() || self.room_for(&found, skipped).is_some();
            if is_needed {
                self.fetch(files, Vec::from_iter(found.extract_if(.., is_git_metadata)))?;
            }
            if is_needed || !files.tracked.is_empty() {
                self.find_tracked(files);
                (found, skipped) = self.gather(files, Some(0));
            }
            files.index.is_tracking_stale = false;
        }
        if let Some(room) = self.room_for(&found, skipped) {
            let (all, _) = self.gather(files, None);
            for path in
                self.rules(files).without_room((self.fetcher.store, &files.index), all, room)
            {
                files.index.set_content(&path, Content::NoRoom);
                files.index.touch(&path);
            }
            (found, _) = self.gather(files, Some(0));
        }
        found.retain(|it| !it.is_fetched);
        self.fetch(files, found)
    }

    fn rules<'a>(&'a self, Files { tracked, forced, .. }: &'a Files) -> Rules<'a> {
        Rules { site: self.site, options: self.options, tracked, forced }
    }

    fn gather(&self, files: &Files, mut skipped: Option<u64>) -> (Vec<Candidate>, u64) {
        let mut found = Vec::new();
        for top in self.site.tops() {
            self.rules(files).gather(
                &files.index,
                (Policy::Usual, &top.path),
                &mut found,
                &mut skipped,
            );
        }
        (found, skipped.unwrap_or(0))
    }

    /// How many bytes may be held and how many fetched, if these files need more than that. A
    /// checkpoint never takes more than half of what is free on the disk.
    fn room_for(&self, files: &[Candidate], others: u64) -> Option<[u64; 2]> {
        let sum = |is_counted: fn(&&Candidate) -> bool| {
            files.iter().filter(is_counted).fold(0, |sum, it| it.size.saturating_add(sum))
        };
        let room = [self.options.max_total, self.fetcher.store.free_bytes() / 2];
        (sum(|_| true).saturating_add(others) > room[0] || sum(|it| !it.is_fetched) > room[1])
            .then_some(room)
    }

    fn fetch(
        &self,
        Files { index, unsaved, .. }: &mut Files,
        wanted: Vec<Candidate>,
    ) -> Result<()> {
        self.fetcher.fetch(&wanted, |path, content| {
            if let Content::Held(_, size) = content {
                *unsaved = (unsaved.0 + 1, unsaved.1 + size);
            }
            index.set_content(path, content);
        })
    }

    fn find_tracked(&self, Files { index, tracked, .. }: &mut Files) {
        let mut repositories = Repositories::new(self.fetcher.store, index, self.site);
        let is_outermost =
            |cache: &&Vec<u8>| !ancestors(cache).skip(1).any(|it| index.caches.contains(it));
        let caches = index.caches.iter().filter(is_outermost);
        let now = Paths::from_iter(caches.flat_map(|cache| repositories.tracked_in(cache, b"/")));
        tracked.symmetric_difference(&now).for_each(|path| index.touch(path));
        *tracked = now;
    }
}

/// Builds the folder at `path`, reusing cached subfolders. Returns `None` if it no longer exists.
fn build(
    store: &Store,
    rules: &Rules,
    index: &mut Index,
    above: Policy,
    path: &[u8],
) -> Result<Option<Built>> {
    let Some(folder) = index.folders.get(path) else { return Ok(None) };
    let policy = rules.policy(index, above, path, folder);
    let stale =
        folder.items.iter().filter(|(_, it)| it.is_dir() && it.built_under(policy).is_none());
    for inner in Vec::from_iter(stale.map(|(name, _)| join(path, name))) {
        let built = build(store, rules, index, policy, &inner)?.map(Box::new);
        if let Some(item) = index.item_mut(&inner) {
            item.built = built;
        }
    }
    let Some(folder) = index.folders.get(path) else { return Ok(None) };
    let (mode, closed, is_hidden) =
        (folder.mode & 0o7777, folder.closed, matches!(policy, Policy::Nothing(_)));
    let mut built = Built { above, node: None, bytes: 0, left_out: Vec::new(), drafts: Vec::new() };
    let mut dir = Vec::with_capacity(folder.items.len());
    for (name, item) in &folder.items {
        if item.is_own && name == DRAFT {
            built.drafts.extend((!is_hidden).then(|| join(path, name)));
        } else if item.is_dir() {
            let Some(inner) = &item.built else { continue };
            dir.extend(inner.node.clone().map(|node| (name, node)));
            built.bytes += inner.bytes;
            built.left_out.extend(
                inner.left_out.iter().filter(|it| !is_hidden || it.1.hides_changes()).cloned(),
            );
            built.drafts.extend_from_slice(&inner.drafts);
        } else if let Some(node) = leaf(rules, policy, (path, name), item) {
            match node {
                Node::File { size, .. } => built.bytes += size,
                Node::Out(why) | Node::Seen { why, .. } if !is_hidden => {
                    built.left_out.push((join(path, name), why))
                }
                _ => {}
            }
            dir.push((name, node));
        }
    }
    built.node = match (closed, policy) {
        (Some(why), _) => Some(Node::Out(why)),
        _ if dir.is_empty() && split_last(path).1 == BYTECODE => None,
        (_, Policy::Nothing(why)) => {
            Some(Node::Seen { why, is_dir: true, mark: store.put_new_dir(&dir, &index.stored)? })
        }
        _ => Some(Node::Dir { mode, hash: store.put_new_dir(&dir, &index.stored)? }),
    };
    if let Some(Node::Dir { hash, .. } | Node::Seen { mark: hash, .. }) = built.node {
        if index.stored.len() > 2 * index.folders.len() {
            index.stored.clear();
        }
        index.stored.insert(hash);
    }
    if policy == Policy::Tracked {
        built.left_out.retain(|it| it.1 != OmitReason::Cache);
        built.left_out.push((path.into(), OmitReason::Cache));
    } else if let Some(Node::Out(why) | Node::Seen { why, .. }) = built.node {
        built.left_out.push((path.into(), why));
    }
    built.left_out.sort_by_key(|it| !it.1.hides_changes());
    built.left_out.truncate(MAX_LEFT_OUT);
    Ok(Some(built))
}

fn leaf(rules: &Rules, policy: Policy, (dir, name): (&[u8], &[u8]), item: &Item) -> Option<Node> {
    Some(match kind(item.mode) {
        _ if item.is_own => Node::Out(OmitReason::Own),
        FileKind::Symlink => Node::Link(item.link.clone()),
        FileKind::File => match (rules.verdict(policy, dir, name, item), item.content) {
            (Verdict::Seen(why), _) => Node::Seen { why, is_dir: false, mark: mark_of(item) },
            (Verdict::Omitted, _) | (_, Content::Gone) => return None,
            (_, Content::Held(hash, size)) => Node::File { mode: item.mode & 0o7777, size, hash },
            _ => Node::Out(OmitReason::Unreadable),
        },
        _ => Node::Out(OmitReason::Special),
    })
}

/// A fingerprint of a file's metadata. It omits the ctime of a file with other hard links, since
/// that changes whenever another project links to the file.
fn mark_of(Item { stamp, mode, is_shared, .. }: &Item) -> Hash {
    let changed = if *is_shared { 0 } else { stamp.changed };
    let fields = [stamp.size, stamp.modified as u64, changed as u64, (*mode).into()];
    std::array::from_fn(|at| fields[at / 8].to_le_bytes()[at % 8])
}
