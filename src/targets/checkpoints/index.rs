//! What errand knows of the files: each directory's entries, and the hashes of the files that it has
//! fetched.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use errand_core::disk::Stamp;
use errand_core::{FileKind, Stat};
use serde::{Deserialize, Serialize};

use super::git;
use super::store::{Hash, Store};
use super::tree::{Node, Out};
use crate::targets::paths::{ancestors, join, split_last};

/// The first line of a `CACHEDIR.TAG` has this many bytes.
const TAG_SIZE: u64 = 43;

pub(super) type Paths = BTreeSet<Vec<u8>>;

/// This is saved, so that the next process need not read the files again. A stale copy is safe: it
/// only causes extra reads.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The store's era in which all of the hashes had their objects.
    generation: Vec<u8>,
    pub folders: BTreeMap<Vec<u8>, Folder>,
    /// The number of entries in all folders.
    pub count: usize,
    /// The folders that a tool rebuilds, `__pycache__` among them.
    pub caches: Paths,
    /// Whether git may track other files in the caches than when that was last worked out.
    #[serde(skip)]
    pub is_tracking_stale: bool,
    /// The folders whose changes the disk does not report.
    #[serde(skip)]
    pub unwatched: Paths,
    /// What the disk's last news ended with.
    #[serde(skip)]
    pub cursor: u64,
    /// Some directories that the store has had in that era.
    pub stored: HashSet<Hash>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Folder {
    pub mode: u32,
    pub items: BTreeMap<Vec<u8>, Item>,
    /// Why it has not been listed, if it has not.
    pub closed: Option<Out>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Item {
    pub mode: u32,
    pub stamp: Stamp,
    pub link: Vec<u8>,
    pub is_shared: bool,
    /// Whether it is errand's own, or another of the tops.
    pub is_own: bool,
    /// Whether a later change must give it another stamp.
    pub is_settled: bool,
    pub content: Content,
    /// For a directory. It is dropped when anything below changes.
    #[serde(skip)]
    pub built: Option<Box<Built>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Content {
    Unknown,
    /// Its hash and its size.
    Held(Hash, u64),
    /// It was gone when it was to be fetched.
    Gone,
    Unreadable,
    NoRoom,
}

/// A folder as a part of a tree.
pub(super) struct Built {
    /// The policy of the folder above, with which this was built.
    pub above: Policy,
    /// `None` if the tree leaves it out with no trace.
    pub node: Option<Node>,
    /// The size of the files that it holds.
    pub bytes: u64,
    pub left_out: Vec<(Vec<u8>, Out)>,
    /// What a killed restore left.
    pub drafts: Vec<Vec<u8>>,
}

/// What a tree holds of a folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Policy {
    /// All but caches, and what the settings leave out.
    Usual,
    /// All, as in a git directory.
    All,
    /// Only what git tracks, as in a cache.
    Tracked,
    /// Nothing. Changes are still seen.
    Nothing(Out),
}

pub(super) fn kind(mode: u32) -> FileKind {
    Stat::new(mode, 0, 0).kind
}

impl Item {
    /// What has been built of a directory, if that holds under a folder with this policy.
    pub(super) fn built_under(&self, policy: Policy) -> Option<&Built> {
        self.built.as_deref().filter(|it| it.above == policy)
    }

    pub(super) fn is_dir(&self) -> bool {
        kind(self.mode) == FileKind::Directory && !self.is_own
    }
}

impl Folder {
    pub(super) fn is_git(&self) -> bool {
        git::is_git_dir(|name| self.items.contains_key(name))
    }

    pub(super) fn is_cache(&self, name: &[u8]) -> bool {
        let has = |name: &str| self.items.contains_key(name.as_bytes());
        // `python -m venv .` makes a venv of a directory that holds other things too.
        let is_of_a_venv = |name: &Vec<u8>| {
            let names = "bin Scripts include Include lib lib64 Lib share etc man pyvenv.cfg .gitignore .lock";
            names.split(' ').any(|it| it.as_bytes() == name)
        };
        matches!(name, b"node_modules" | b"__pycache__")
            || self.items.get(&b"CACHEDIR.TAG"[..]).is_some_and(|tag| tag.stamp.size >= TAG_SIZE)
            || has("pyvenv.cfg") && self.items.keys().all(is_of_a_venv)
    }
}

impl Index {
    pub(super) fn item(&self, path: &[u8]) -> Option<&Item> {
        let (dir, name) = split_last(path);
        self.folders.get(dir)?.items.get(name)
    }

    pub(super) fn item_mut(&mut self, path: &[u8]) -> Option<&mut Item> {
        let (dir, name) = split_last(path);
        self.folders.get_mut(dir)?.items.get_mut(name)
    }

    pub(super) fn set_content(&mut self, path: &[u8], content: Content) {
        if let Some(item) = self.item_mut(path) {
            // It changed between its stat and its fetch.
            item.is_settled &= matches!(content, Content::Held(_, size) if size == item.stamp.size);
            item.content = content;
        }
    }

    /// The folders at and below `path`.
    pub(super) fn below(&self, path: &[u8]) -> impl Iterator<Item = (&Vec<u8>, &Folder)> + use<'_> {
        let inner = self.folders.range(join(path, b"")..[path, b"0"].concat());
        self.folders.get_key_value(path).into_iter().chain(inner)
    }

    /// Has the folders from `path` upwards built again.
    pub(super) fn touch(&mut self, path: &[u8]) {
        for dir in ancestors(path) {
            self.item_mut(dir).into_iter().for_each(|item| item.built = None);
        }
    }

    /// The other paths of a file that has hard links.
    pub(super) fn twins(&self, inodes: &BTreeSet<u64>) -> Vec<Vec<u8>> {
        let items =
            self.folders.iter().flat_map(|(dir, it)| it.items.iter().map(move |item| (dir, item)));
        let twins = items.filter(|(_, (_, item))| inodes.contains(&item.stamp.inode));
        twins.map(|(dir, (name, _))| join(dir, name)).collect()
    }

    /// The copy that an earlier process saved. What had no room then may have some now.
    pub(super) fn load(saved: &[u8]) -> Option<Self> {
        let mut index: Self = postcard::from_bytes(saved).ok()?;
        let items = index.folders.values_mut().flat_map(|it| it.items.values_mut());
        items
            .filter(|it| it.content == Content::NoRoom)
            .for_each(|it| it.content = Content::Unknown);
        Some(index)
    }

    /// Forgets the contents that the store no longer has. Returns whether it surely has them all.
    pub(super) fn check(&mut self, store: &Store) -> bool {
        let generation = store.generation();
        if generation == self.generation {
            return true;
        }
        for folder in self.folders.values_mut() {
            for item in folder.items.values_mut() {
                item.built = None;
                if matches!(&item.content, Content::Held(hash, _) if !store.path_of(hash).exists())
                {
                    item.content = Content::Unknown;
                }
            }
        }
        self.stored.clear();
        self.generation = generation;
        false
    }
}
