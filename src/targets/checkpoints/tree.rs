//! A checkpoint's files: a tree of objects, in which what is the same is stored once.
//!
//! The top directory has an entry for each of the checkpointed paths, named by its index.

use std::collections::{BTreeMap, BTreeSet};

use errand_core::Result;
use serde::{Deserialize, Serialize};

use super::store::{Hash, Store, damaged};
use crate::targets::paths::join;

/// This is stored: add variants only at the end.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Node {
    File { mode: u32, size: u64, hash: Hash },
    Dir { mode: u32, hash: Hash },
    Link(Vec<u8>),
    Out(Out),
}

/// Why something is left out. This is stored too.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Out {
    Ignored,
    TooLarge {
        size: u64,
        modified: i64,
    },
    Special,
    Unreadable,
    TooDeep,
    /// errand's own state, its audit log, or another of the checkpointed paths.
    Own,
    /// A new directory in a tree that is too large for a checkpoint.
    Excess,
}

impl Out {
    pub(super) fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Ignored => "an ignored directory",
            Self::TooLarge { .. } => "over checkpoints.max_file_size_mb",
            Self::Special => "not a regular file",
            Self::Unreadable => "unreadable",
            Self::TooDeep => "nested too deep",
            Self::Excess => "new, in a tree that is past the limits",
            Self::Own => return None,
        })
    }
}

pub(super) type Dir = Vec<(Vec<u8>, Node)>;

/// A name, and what each of several directories has under it.
pub(super) type Row<const N: usize> = (Vec<u8>, [Option<Node>; N]);

impl Store {
    /// The entries are sorted by name.
    pub(super) fn put_dir(&self, dir: &[(Vec<u8>, Node)]) -> Result<Hash> {
        self.put(&postcard::to_stdvec(dir).map_err(|_| damaged(&self.dir))?)
    }

    pub(super) fn dir(&self, hash: &Hash) -> Result<Dir> {
        postcard::from_bytes(&self.get(hash)?).map_err(|_| damaged(&self.path_of(hash)))
    }

    /// What the directories among `nodes` hold, side by side.
    pub(super) fn rows<const N: usize>(&self, nodes: [&Option<Node>; N]) -> Result<Vec<Row<N>>> {
        let mut rows = BTreeMap::new();
        for (column, node) in nodes.into_iter().enumerate() {
            let Some(Node::Dir { hash, .. }) = node else { continue };
            for (name, node) in self.dir(hash)? {
                rows.entry(name).or_insert([const { None }; N])[column] = Some(node);
            }
        }
        Ok(rows.into_iter().collect())
    }

    /// What the trees hold at each of `roots`, side by side.
    pub(super) fn roots<const N: usize>(
        &self,
        roots: &[Vec<u8>],
        trees: [Hash; N],
    ) -> Result<Vec<Row<N>>> {
        let tops = trees.map(|hash| Some(Node::Dir { mode: 0, hash }));
        let mut rows = BTreeMap::from_iter(self.rows(tops.each_ref())?);
        let row = |(index, root): (u8, &Vec<u8>)| {
            (root.clone(), rows.remove(&vec![index]).unwrap_or([const { None }; N]))
        };
        Ok((0..).zip(roots).map(row).collect())
    }

    /// Each path at which two trees differ. A directory is listed only for its mode, or if it is empty.
    pub(super) fn differences(&self, roots: &[Vec<u8>], trees: [Hash; 2]) -> Result<Vec<Row<2>>> {
        let mut rows = self.roots(roots, trees)?;
        rows.retain(|(_, [old, new])| old != new);
        self.differences_under(rows)
    }

    pub(super) fn differences_under(&self, mut pending: Vec<Row<2>>) -> Result<Vec<Row<2>>> {
        let mut found = Vec::new();
        pending.reverse();
        while let Some((path, nodes)) = pending.pop() {
            let modes = nodes.each_ref().map(mode_of_dir);
            let is_hidden =
                nodes.iter().any(|it| matches!(it, Some(Node::Out(why)) if why.hides_a_dir()));
            if modes == [None; 2] || is_hidden {
                found.extend((nodes[0] != nodes[1]).then_some((path, nodes)));
                continue;
            }
            let mut rows = self.rows(nodes.each_ref())?;
            let is_empty = rows.is_empty();
            rows.retain(|(_, [old, new])| old != new);
            pending.extend(rows.into_iter().rev().map(|(name, row)| (join(&path, &name), row)));
            if modes.iter().all(Option::is_some) {
                found.extend((modes[0] != modes[1]).then_some((path, nodes)));
                continue;
            }
            let nodes =
                nodes.map(|node| node.filter(|it| is_empty || !matches!(it, Node::Dir { .. })));
            found.extend((nodes != [None, None]).then_some((path, nodes)));
        }
        Ok(found)
    }

    /// Adds the path of each directory of `tree` to `found`.
    pub(super) fn add_dirs(
        &self,
        roots: &[Vec<u8>],
        tree: Hash,
        found: &mut BTreeSet<Vec<u8>>,
    ) -> Result<()> {
        let mut pending = self.roots(roots, [tree])?;
        while let Some((path, [node])) = pending.pop() {
            if mode_of_dir(&node).is_some() {
                pending.extend(
                    self.rows([&node])?.into_iter().map(|(name, row)| (join(&path, &name), row)),
                );
                found.insert(path);
            }
        }
        Ok(())
    }

    /// Adds the objects of `tree` that `held` lacks to `found`, with their sizes. What lies under a
    /// damaged directory is out of reach.
    pub(super) fn reach(&self, tree: Hash, held: &Reached, found: &mut Reached) {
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
                    Node::Dir { hash, .. } => pending.push(hash),
                    _ => {}
                }
            }
        }
    }
}

impl Out {
    fn hides_a_dir(self) -> bool {
        !matches!(self, Self::TooLarge { .. } | Self::Special)
    }
}

/// A set of objects.
#[derive(Default)]
pub(super) struct Reached {
    pub objects: BTreeSet<Hash>,
    pub bytes: u64,
    /// Those that have been read as directories. A file may have the same bytes.
    dirs: BTreeSet<Hash>,
}

impl Reached {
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

pub(super) fn mode_of_dir(node: &Option<Node>) -> Option<u32> {
    match node {
        Some(Node::Dir { mode, .. }) => Some(*mode),
        _ => None,
    }
}
