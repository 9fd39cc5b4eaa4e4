//! A checkpoint's files, as a content-addressed tree in which identical content is stored once.
//!
//! The top directory has an entry for each of the checkpointed paths, named by its index, and one
//! for each git directory outside them, named by its path.

use std::collections::{BTreeMap, HashSet};

use errand_core::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::store::{Hash, Store, damaged};
use crate::targets::paths::inside;

/// An entry of a tree. This is serialized in the store, so add variants only at the end.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Node {
    File {
        mode: u32,
        size: u64,
        hash: Hash,
    },
    Dir {
        mode: u32,
        hash: Hash,
    },
    Link(Vec<u8>),
    /// Something that is left out entirely, so that changes to it cannot be detected.
    Out(OmitReason),
    /// Something whose content is not held, but whose changes are detected because they alter
    /// `mark`. A directory's mark is the hash of its entries, which are stored.
    Seen {
        why: OmitReason,
        is_dir: bool,
        mark: Hash,
    },
}

/// Why something is left out. This is serialized too, so add variants only at the end.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum OmitReason {
    /// Only in format 1, which left out ignored directories.
    Ignored,
    /// Only in format 1.
    TooLarge {
        size: u64,
        modified: i64,
    },
    Special,
    Unreadable,
    TooDeep,
    /// errand's own state, its audit log, or another of the checkpointed paths.
    Own,
    /// A directory that did not fit `checkpoints.max_files`.
    Excess,
    Cache,
    Excluded,
    OverFileSize,
    NoRoom,
}

impl OmitReason {
    pub(super) fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Ignored => "an ignored directory",
            Self::TooLarge { .. } | Self::OverFileSize => "over checkpoints.max_file_size_mb",
            Self::Special => "not a regular file",
            Self::Unreadable => "unreadable",
            Self::TooDeep => "nested too deep",
            Self::Excess => "past checkpoints.max_files",
            Self::Cache => "a cache",
            Self::Excluded => "in checkpoints.exclude",
            Self::NoRoom => "no room on the disk, or in checkpoints.max_total_size_mb",
            Self::Own => return None,
        })
    }

    /// Whether files below such a path can change undetected.
    pub(super) fn hides_changes(self) -> bool {
        matches!(self, Self::Excess | Self::TooDeep)
    }
}

/// A directory that a checkpoint covers: its name in the checkpoint's root tree, and its real path.
#[derive(Clone)]
pub(super) struct Top {
    pub name: Vec<u8>,
    pub path: Vec<u8>,
}

/// A path relative to some directory, and the node to put there. `None` removes it.
pub(super) type Edit = (Vec<u8>, Option<Node>);

pub(super) type Dir = Vec<(Vec<u8>, Node)>;

/// A name, and what each of several directories has under it.
pub(super) type Row<const N: usize> = (Vec<u8>, [Option<Node>; N]);

impl Store {
    /// Stores a directory. Its entries must be sorted by name.
    pub(super) fn put_dir(&self, dir: &[(impl AsRef<[u8]>, Node)]) -> Result<Hash> {
        self.put(&self.encode(dir)?)
    }

    /// Like [`put_dir`](Self::put_dir), but skips the write if the directory's hash is in `stored`.
    pub(super) fn put_new_dir(
        &self,
        dir: &[(impl AsRef<[u8]>, Node)],
        stored: &HashSet<Hash>,
    ) -> Result<Hash> {
        let content = self.encode(dir)?;
        let hash = Sha256::digest(&content).into();
        if stored.contains(&hash) { Ok(hash) } else { self.put(&content) }
    }

    fn encode(&self, dir: &[(impl AsRef<[u8]>, Node)]) -> Result<Vec<u8>> {
        let dir = Vec::from_iter(dir.iter().map(|(name, node)| (name.as_ref(), node)));
        postcard::to_stdvec(&dir).map_err(|_| damaged(&self.dir))
    }

    pub(super) fn dir(&self, hash: &Hash) -> Result<Dir> {
        postcard::from_bytes(&self.get(hash)?).map_err(|_| damaged(&self.path_of(hash)))
    }

    /// What the directories among `nodes` hold, side by side.
    pub(super) fn rows<const N: usize>(&self, nodes: [&Option<Node>; N]) -> Result<Vec<Row<N>>> {
        let mut rows = Vec::<Row<N>>::new();
        for (column, node) in nodes.into_iter().enumerate() {
            let Some(Node::Dir { hash, .. }) = node else { continue };
            let (dir, mut earlier) = (self.dir(hash)?, rows.into_iter().peekable());
            rows = Vec::with_capacity(dir.len().max(earlier.len()));
            for (name, node) in dir {
                rows.extend(std::iter::from_fn(|| earlier.next_if(|it| it.0 < name)));
                let mut row =
                    earlier.next_if(|it| it.0 == name).unwrap_or((name, [const { None }; N]));
                row.1[column] = Some(node);
                rows.push(row);
            }
            rows.extend(earlier);
        }
        Ok(rows)
    }

    /// The path of each top, and what the trees hold there.
    pub(super) fn tops<const N: usize>(
        &self,
        tops: &[Top],
        trees: [Hash; N],
    ) -> Result<Vec<Row<N>>> {
        let dirs = trees.map(|hash| Some(Node::Dir { mode: 0, hash }));
        let mut rows = BTreeMap::from_iter(self.rows(dirs.each_ref())?);
        let row =
            |top: &Top| (top.path.clone(), rows.remove(&top.name).unwrap_or([const { None }; N]));
        Ok(tops.iter().map(row).collect())
    }

    /// A tree's node for the first checkpointed path.
    pub(super) fn first_root(&self, tree: Hash) -> Result<Option<Node>> {
        Ok(self.dir(&tree)?.into_iter().find(|it| it.0 == [0]).map(|it| it.1))
    }

    /// Makes a tree that has `root` as its only checkpointed path.
    pub(super) fn tree_of(&self, root: &Option<Node>) -> Result<Hash> {
        self.put_dir(&Vec::from_iter(root.clone().map(|node| ([0], node))))
    }

    pub(super) fn put_file(&self, mode: u32, content: &[u8]) -> Result<Node> {
        Ok(Node::File { mode, size: content.len() as u64, hash: self.put(content)? })
    }

    /// Makes a tree of what `make` returns for each top.
    pub(super) fn map_tops<const N: usize>(
        &self,
        tops: &[Top],
        trees: [Hash; N],
        mut make: impl FnMut(&[u8], [Option<Node>; N]) -> Result<Option<Node>>,
    ) -> Result<Hash> {
        let mut dir = BTreeMap::new();
        for (top, (path, nodes)) in tops.iter().zip(self.tops(tops, trees)?) {
            dir.extend(make(&path, nodes)?.map(|node| (top.name.clone(), node)));
        }
        self.put_dir(&Vec::from_iter(dir))
    }

    /// The node at `path` below `node`. For a path inside a `Seen` directory, it returns that
    /// directory.
    pub(super) fn at(&self, node: &Option<Node>, path: &[u8]) -> Result<Option<Node>> {
        let mut node = node.clone();
        for name in path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            node = match node {
                Some(Node::Dir { hash, .. }) => {
                    self.dir(&hash)?.into_iter().find(|it| it.0 == name).map(|it| it.1)
                }
                Some(Node::Seen { is_dir: true, .. }) => break,
                _ => None,
            };
        }
        Ok(node)
    }

    /// What a tree has at an absolute path.
    pub(super) fn lookup(&self, tops: &[Top], tree: Hash, path: &[u8]) -> Result<Option<Node>> {
        let rows = self.tops(tops, [tree])?.into_iter();
        let nearest = rows
            .filter_map(|(top, [node])| Some((inside(path, &top)?, node)))
            .min_by_key(|it| it.0.len());
        nearest.map_or(Ok(None), |(inner, node)| self.at(&node, inner))
    }

    /// The content of the file at `path` below `node`, if one is held there.
    pub(super) fn content(&self, node: &Option<Node>, path: &[u8]) -> Result<Option<Vec<u8>>> {
        /// No file that git keeps about its own state is larger.
        const MOST: u64 = 1 << 30;
        match self.at(node, path)? {
            Some(Node::File { hash, size: ..=MOST, .. }) => self.get(&hash).map(Some),
            _ => Ok(None),
        }
    }

    /// Everything below `node` except directories, keyed by relative path.
    pub(super) fn leaves(&self, node: &Option<Node>) -> Result<BTreeMap<Vec<u8>, Node>> {
        let (mut leaves, mut pending) = (BTreeMap::new(), vec![(Vec::new(), node.clone())]);
        while let Some((prefix, Some(Node::Dir { hash, .. }))) = pending.pop() {
            for (name, node) in self.dir(&hash)? {
                match node {
                    Node::Dir { .. } => {
                        pending.push(([&prefix, &name, &b"/"[..]].concat(), Some(node)))
                    }
                    _ => drop(leaves.insert([&prefix[..], &name].concat(), node)),
                }
            }
        }
        Ok(leaves)
    }

    /// Applies the edits to `node` in order, and creates any missing parent directories.
    pub(super) fn edit(&self, node: &Option<Node>, edits: &[Edit]) -> Result<Option<Node>> {
        let (mut node, mut inner) = (node.clone(), BTreeMap::<_, Vec<Edit>>::new());
        for (path, new) in edits {
            match split_first(path) {
                (b"", _) => (node, inner) = (new.clone(), BTreeMap::new()),
                (name, rest) => inner.entry(name).or_default().push((rest.into(), new.clone())),
            }
        }
        if inner.is_empty() {
            return Ok(node);
        }
        let mut dir = BTreeMap::from_iter(self.rows([&node])?);
        for (name, edits) in inner {
            let [child] = dir.entry(name.into()).or_default();
            *child = self.edit(child, &edits)?;
        }
        let dir = Dir::from_iter(dir.into_iter().filter_map(|(name, [it])| Some((name, it?))));
        Ok(match mode_of_dir(&node) {
            None if dir.is_empty() => node,
            mode => Some(Node::Dir { mode: mode.unwrap_or(0o755), hash: self.put_dir(&dir)? }),
        })
    }

    /// The first tree, with what the second has at `paths`.
    pub(super) fn graft(&self, tops: &[Top], trees: [Hash; 2], paths: &[Vec<u8>]) -> Result<Hash> {
        self.map_tops(tops, trees, |top, nodes| {
            let paths =
                paths.iter().filter_map(|it| inside(it, top).or(inside(top, it).and(Some(b""))));
            self.graft_below(nodes, paths.collect())
        })
    }

    fn graft_below(
        &self,
        [base, new]: [Option<Node>; 2],
        paths: Vec<&[u8]>,
    ) -> Result<Option<Node>> {
        let modes = [&base, &new].map(mode_of_dir);
        let is_in_the_way = |node: &Option<Node>| node.is_some() && mode_of_dir(node).is_none();
        if paths.is_empty() || base == new {
            return Ok(base);
        } else if paths.contains(&&b""[..]) || is_in_the_way(&base) || is_in_the_way(&new) {
            return Ok(new);
        }
        let mut inner = BTreeMap::<_, Vec<_>>::new();
        for (name, rest) in paths.into_iter().map(split_first) {
            inner.entry(name).or_default().push(rest);
        }
        let mut dir = Dir::new();
        for (name, row) in self.rows([&base, &new])? {
            let paths = inner.remove(&name[..]).unwrap_or_default();
            dir.extend(self.graft_below(row, paths)?.map(|node| (name, node)));
        }
        match modes[0].or(modes[1]) {
            Some(mode) if !dir.is_empty() || !modes.contains(&None) => {
                Ok(Some(Node::Dir { mode, hash: self.put_dir(&dir)? }))
            }
            _ => Ok(None),
        }
    }

    /// Adds the objects of `tree` that `held` lacks to `found`, with their sizes. Anything below a
    /// damaged directory is skipped.
    pub(super) fn reach(&self, tree: Hash, held: &ObjectSet, found: &mut ObjectSet) {
        let mut pending = vec![tree];
        while let Some(hash) = pending.pop() {
            if held.dirs.contains(&hash) || !found.dirs.insert(hash) {
                continue;
            }
            let Ok(bytes) = self.get(&hash) else { continue };
            found.add(hash, bytes.len() as u64, held);
            for (_, node) in postcard::from_bytes::<Dir>(&bytes).unwrap_or_default() {
                match node {
                    Node::File { size, hash, .. } => found.add(hash, size, held),
                    Node::Dir { hash, .. } | Node::Seen { mark: hash, is_dir: true, .. } => {
                        pending.push(hash)
                    }
                    _ => {}
                }
            }
        }
    }
}

/// A set of objects.
#[derive(Default)]
pub(super) struct ObjectSet {
    pub objects: HashSet<Hash>,
    pub bytes: u64,
    /// The objects that have been walked as directories. They are tracked separately, since a file
    /// may have the same bytes.
    dirs: HashSet<Hash>,
}

impl ObjectSet {
    pub(super) fn add(&mut self, hash: Hash, size: u64, held: &Self) {
        if !held.objects.contains(&hash) && self.objects.insert(hash) {
            self.bytes += size;
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.objects.extend(other.objects);
        self.dirs.extend(other.dirs);
        self.bytes += other.bytes;
    }
}

/// The first name of a relative path, and the rest.
pub(super) fn split_first(path: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(b'/', path).map_or((path, b""), |slash| (&path[..slash], &path[slash + 1..]))
}

/// Why `node` is not held, if it is not.
pub(super) fn why_out(node: &Option<Node>) -> Option<OmitReason> {
    match node {
        Some(Node::Out(why) | Node::Seen { why, .. }) => Some(*why),
        _ => None,
    }
}

pub(super) fn mode_of_dir(node: &Option<Node>) -> Option<u32> {
    match node {
        Some(Node::Dir { mode, .. }) => Some(*mode),
        _ => None,
    }
}
