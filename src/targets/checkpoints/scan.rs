//! Reads the checkpointed paths into the store. Only a file whose stat has changed is fetched.

use std::collections::{BTreeSet, HashMap};

use errand_core::disk::{DRAFT, Disk, Entry, Fetched, Ignores, Listing, Stamp};
use errand_core::{Error, ErrorKind, FileKind, Key, Result, Stat};
use errand_native::search::Ignored;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::git;
use super::options::{MAX_ENTRIES, MAX_TOTAL, Options};
use super::site::Site;
use super::store::{Hash, Store};
use super::tree::{Node, Out};
use crate::targets::paths::join;

const MAX_DEPTH: usize = 128;

/// The files of the last scan.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Known {
    /// The store's era in which all of their objects existed.
    era: Vec<u8>,
    /// All but the directories in each directory, by name.
    dirs: HashMap<Vec<u8>, Vec<KnownFile>>,
}

#[derive(Serialize, Deserialize)]
struct KnownFile {
    name: Vec<u8>,
    stamp: Stamp,
    /// Set if the file has this content for as long as it has that stamp.
    hash: Option<Hash>,
}

impl Known {
    fn file(&self, dir: &[u8], name: &[u8]) -> Option<&KnownFile> {
        let files = self.dirs.get(dir)?;
        files.get(files.binary_search_by(|file| file.name[..].cmp(name)).ok()?)
    }

    pub(super) fn stamp(&self, path: &[u8]) -> Option<Stamp> {
        let slash = memchr::memrchr(b'/', path)?;
        Some(self.file(&path[..slash], &path[slash + 1..])?.stamp)
    }

    /// Forgets the contents that the store no longer has.
    fn check(&mut self, store: &Store) {
        let era = store.era();
        if era != self.era {
            for file in self.dirs.values_mut().flatten() {
                file.hash.take_if(|hash| !store.path_of(hash).exists());
            }
            self.era = era;
        }
    }
}

pub(super) struct Scanner<'a> {
    pub store: &'a Store,
    pub disk: &'a dyn Disk,
    pub site: &'a Site,
    pub options: &'a Options,
    pub scratch: &'a [u8],
    /// Directories to hold even though they are ignored.
    pub wanted: &'a BTreeSet<Vec<u8>>,
    /// If set, all other directories are left out.
    pub only: Option<&'a BTreeSet<Vec<u8>>>,
    pub abandoned: &'a CancellationToken,
}

pub(super) struct Scan {
    pub tree: Hash,
    pub left_out: Vec<(Vec<u8>, Out)>,
    /// What a killed restore left.
    pub drafts: Vec<Vec<u8>>,
    /// How many files, and how many bytes.
    pub fetched: (usize, u64),
}

/// A directory to list, the rules of its parent, and its depth.
type Visit = (Vec<u8>, [Ignored; 2], usize);

struct Visited {
    path: Vec<u8>,
    mode: u32,
    /// With its node, once that is known.
    entries: Option<Vec<(Entry, Option<Node>)>>,
}

fn kind(mode: u32) -> FileKind {
    Stat::new(mode, 0, 0).kind
}

/// Whether a later change must give the file another ctime. One in the same tick of the clock would
/// not, and a filesystem with whole seconds ticks as seldom as every two.
fn is_settled(stamp: &Stamp, scan_began: i64) -> bool {
    let tick = if stamp.changed % 1_000_000_000 == 0 { 2_100_000_000 } else { 25_000_000 };
    stamp.changed.saturating_add(tick) < scan_began
}

impl Scanner<'_> {
    pub(super) fn scan(&self, known: &mut Known) -> Result<Scan> {
        known.check(self.store);
        let (mut visited, began) = self.walk(known)?;
        let fetched = self.fetch(&mut visited)?;
        let (mut left_out, mut drafts) = (Vec::new(), Vec::new());
        let (mut dirs, mut nodes) = (HashMap::new(), HashMap::new());
        // A directory comes after its parent.
        for Visited { path, mode, entries } in visited.into_iter().rev() {
            let Some(entries) = entries else {
                nodes.insert(path, Node::Out(Out::Unreadable));
                continue;
            };
            let (mut dir, mut files) = (Vec::new(), Vec::new());
            for (Entry { name, mode, stamp, .. }, mut node) in entries {
                if kind(mode) == FileKind::Directory {
                    node = node.or_else(|| nodes.remove(&join(&path, &name)));
                } else {
                    let hash = match node {
                        Some(Node::File { hash, size, .. }) if size == stamp.size => Some(hash),
                        _ => None,
                    };
                    let hash = hash.filter(|_| is_settled(&stamp, began));
                    files.push(KnownFile { name: name.clone(), stamp, hash });
                }
                match node {
                    Some(Node::Out(Out::Own)) if name == DRAFT => drafts.push(join(&path, &name)),
                    Some(node) => {
                        if let Node::Out(why) = node {
                            left_out.push((join(&path, &name), why));
                        }
                        dir.push((name, node));
                    }
                    None => {}
                }
            }
            let hash = self.store.put_dir(&dir)?;
            nodes.insert(path.clone(), Node::Dir { mode: mode & 0o7777, hash });
            dirs.insert(path, files);
        }
        let roots = (0..).zip(&self.site.roots);
        let top = roots.filter_map(|(index, root)| Some((vec![index], nodes.remove(root)?)));
        let tree = self.store.put_dir(&Vec::from_iter(top))?;
        known.dirs = dirs;
        left_out.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Scan { tree, left_out, drafts, fetched })
    }

    /// The directories of the last scan are asked for at once, so a walk usually takes one request.
    fn walk(&self, known: &Known) -> Result<(Vec<Visited>, i64)> {
        let (roots, most) = (&self.site.roots, self.options.max_entries);
        let above = roots.iter().flat_map(|root| parents(root)).collect::<Vec<_>>();
        let inner = known.dirs.keys().filter(|dir| !roots.contains(dir));
        let mut asked = Vec::from_iter(above.iter().chain(roots).chain(inner).cloned());
        let survey = self.disk.list(&asked, above.len(), most)?;
        let mut answers = asked.into_iter().zip(survey.listings);
        let mut pending: Vec<Visit> = Vec::new();
        for root in roots {
            let outer = answers.by_ref().take(parents(root).count());
            let of_git = Ignored::above(outer.map(|(dir, it)| (dir, it.ignores)), root);
            let texts = [self.options.exclude.clone().into(), Vec::new()];
            let excluded = Ignored::default().enter(root, Ignores { is_repository: false, texts });
            pending.push((root.clone(), [of_git, excluded], 0));
        }
        let mut listed: HashMap<_, _> = answers.collect();
        let (mut visited, mut waiting, mut totals) = (Vec::new(), Vec::new(), (0, 0));
        loop {
            while let Some(visit) = pending.pop() {
                self.go_on()?;
                match listed.remove(&visit.0) {
                    Some(listing) => visited.extend(self.visit(
                        visit,
                        listing,
                        known,
                        &mut pending,
                        &mut totals,
                    )?),
                    None => waiting.push(visit),
                }
            }
            if waiting.is_empty() {
                return Ok((visited, survey.began));
            }
            asked = waiting.iter().map(|visit| visit.0.clone()).collect();
            let listings = self.disk.list(&asked, 0, most - totals.0)?.listings;
            listed.extend(asked.into_iter().zip(listings));
            pending.append(&mut waiting);
        }
    }

    fn visit(
        &self,
        (path, [of_git, excluded], depth): Visit,
        Listing { mode, entries, ignores }: Listing,
        known: &Known,
        pending: &mut Vec<Visit>,
        (count, bytes): &mut (usize, u64),
    ) -> Result<Option<Visited>> {
        if depth == 0 && mode != 0 && kind(mode) != FileKind::Directory {
            let why = "is not a directory: move it away, or correct checkpoints.paths";
            let why = format!("{} {why}", String::from_utf8_lossy(&path));
            return Err(Error::new(ErrorKind::NotDirectory, why));
        } else if kind(mode) != FileKind::Directory {
            return Ok(None);
        }
        let Some(mut entries) = entries else {
            return Ok(Some(Visited { path, mode, entries: None }));
        };
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        entries.dedup_by(|a, b| a.name == b.name);
        *count += entries.len();
        if *count > self.options.max_entries {
            return Err(too_large(&format!("{} files", self.options.max_entries), &MAX_ENTRIES));
        }
        let rules = [of_git.enter(&path, ignores), excluded];
        let own =
            self.site.own.iter().chain(&self.site.roots).map(|it| &it[..]).chain([self.scratch]);
        let own =
            Vec::from_iter(own.filter_map(|own| own.strip_prefix(&path[..])?.strip_prefix(b"/")));
        let mut judge = |entry: &mut Entry| match kind(entry.mode) {
            _ if own.contains(&&entry.name[..]) => Some(Node::Out(Out::Own)),
            FileKind::File if entry.name == DRAFT => Some(Node::Out(Out::Own)),
            FileKind::File if entry.stamp.size > self.options.max_file => Some(oversized(entry)),
            FileKind::File => {
                *bytes += entry.stamp.size;
                let known = known.file(&path, &entry.name).filter(|it| it.stamp == entry.stamp)?;
                Some(Node::File {
                    mode: entry.mode & 0o7777,
                    size: entry.stamp.size,
                    hash: known.hash?,
                })
            }
            FileKind::Symlink => Some(Node::Link(std::mem::take(&mut entry.link))),
            FileKind::Other => Some(Node::Out(Out::Special)),
            FileKind::Directory if depth == MAX_DEPTH => Some(Node::Out(Out::TooDeep)),
            FileKind::Directory => {
                let inner = join(&path, &entry.name);
                let is_ignored = rules[1].covers(&inner)
                    || git::dir_of(&inner).is_none() && rules[0].covers(&inner);
                if is_ignored && !self.wanted.contains(&inner) {
                    return Some(Node::Out(Out::Ignored));
                } else if self.only.is_some_and(|only| !only.contains(&inner)) {
                    return Some(Node::Out(Out::Excess));
                }
                pending.push((inner, rules.clone(), depth + 1));
                None
            }
        };
        let judged = entries.into_iter().map(|mut entry| (judge(&mut entry), entry));
        let entries = Some(judged.map(|(node, entry)| (entry, node)).collect());
        self.within_total(*bytes)?;
        Ok(Some(Visited { path, mode, entries }))
    }

    fn fetch(&self, visited: &mut [Visited]) -> Result<(usize, u64)> {
        let (mut paths, mut slots) = (Vec::new(), Vec::new());
        for Visited { path, entries, .. } in visited {
            for slot in entries.iter_mut().flatten() {
                if slot.1.is_none() && kind(slot.0.mode) == FileKind::File {
                    paths.push(join(path, &slot.0.name));
                    slots.push(slot);
                }
            }
        }
        let (mut slots, mut bytes) = (slots.into_iter(), 0);
        let mut take = |fetched| {
            let Some((entry, node)) = slots.next() else { return Ok(()) };
            *node = match fetched {
                Fetched::Gone => None,
                Fetched::Unreadable => Some(Node::Out(Out::Unreadable)),
                Fetched::Content(it) if it.len() as u64 > self.options.max_file => {
                    Some(oversized(entry))
                }
                Fetched::Content(content) => {
                    let (mode, size) = (entry.mode & 0o7777, content.len() as u64);
                    bytes += size;
                    self.within_total(bytes)?;
                    Some(Node::File { mode, size, hash: self.store.put(&content)? })
                }
            };
            self.go_on()
        };
        if !paths.is_empty() {
            self.disk.fetch(&paths, self.options.max_file + 1, &mut take)?;
        }
        Ok((paths.len(), bytes))
    }

    fn within_total(&self, bytes: u64) -> Result<()> {
        let most = self.options.max_total;
        if bytes <= most {
            return Ok(());
        }
        Err(too_large(&format!("{} MB", (most as f64 / 1048.576).round() / 1000.0), &MAX_TOTAL))
    }

    fn go_on(&self) -> Result<()> {
        if self.abandoned.is_cancelled() {
            return Err(Error::new(ErrorKind::Other, "the checkpoint was abandoned"));
        }
        Ok(())
    }
}

fn oversized(entry: &Entry) -> Node {
    Node::Out(Out::TooLarge { size: entry.stamp.size, modified: entry.stamp.modified })
}

fn too_large(limit: &str, key: &Key) -> Error {
    let why = format!(
        "the checkpointed paths hold over {limit}: raise {}, or narrow checkpoints.paths or checkpoints.exclude",
        key.name
    );
    Error::new(ErrorKind::TooLarge, why)
}

/// The directories above `path`, outermost first.
fn parents(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    memchr::memchr_iter(b'/', path).map(|slash| path[..slash.max(1)].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changed_in_the_tick_of_the_scan_is_read_again() {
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
