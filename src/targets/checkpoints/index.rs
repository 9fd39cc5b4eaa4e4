//! The stat cache: each directory's entries, and the hashes of the files that errand has fetched.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use errand_core::disk::Stamp;
use errand_core::{FileKind, Stat};
use serde::{Deserialize, Serialize};

use super::git;
use super::store::{Hash, Store};
use super::tree::{Node, OmitReason};
use crate::targets::paths::{ancestors, join, split_last};

/// The first line of a `CACHEDIR.TAG` has this many bytes.
const TAG_SIZE: u64 = 43;

pub(super) type Paths = BTreeSet<Vec<u8>>;

/// This is saved, so that the next process need not read the files again. A stale copy is safe: it
/// only causes extra reads.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The store's generation when every hash here was last known to have its object.
    generation: Vec<u8>,
    pub folders: BTreeMap<Vec<u8>, Folder>,
    /// The number of entries in all folders.
    pub count: usize,
    /// The folders that a tool rebuilds, `__pycache__` among them.
    pub caches: Paths,
    /// Whether the set of files that git tracks in caches must be computed again.
    #[serde(skip)]
    pub is_tracking_stale: bool,
    /// The folders whose changes the disk does not report.
    #[serde(skip)]
    pub unwatched: Paths,
    /// The position in the disk's change reports up to which this index is current.
    #[serde(skip)]
    pub cursor: u64,
    /// Some of the directory objects that the store is known to have in that generation.
    pub stored: HashSet<Hash>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Folder {
    pub mode: u32,
    pub items: BTreeMap<Vec<u8>, Item>,
    /// Why it has not been listed, if it has not.
    pub closed: Option<OmitReason>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Item {
    pub mode: u32,
    pub stamp: Stamp,
    pub link: Vec<u8>,
    pub is_shared: bool,
    /// Whether it is errand's own state or another top. Either is left out of this folder.
    pub is_own: bool,
    /// Whether any later change is certain to alter its stamp.
    pub is_settled: bool,
    pub content: Content,
    /// For a directory, its cached tree. It is dropped when anything below changes.
    #[serde(skip)]
    pub built: Option<Box<Built>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Content {
    Unknown,
    /// The store holds the content, which has this hash and size.
    Held(Hash, u64),
    /// The file had been deleted by the time of the fetch.
    Gone,
    Unreadable,
    NoRoom,
}

/// The result of building a folder into a tree.
pub(super) struct Built {
    /// The parent folder's policy when this was built.
    pub above: Policy,
    /// `None` if the tree omits the folder entirely.
    pub node: Option<Node>,
    /// The size of the files that it holds.
    pub bytes: u64,
    pub left_out: Vec<(Vec<u8>, OmitReason)>,
    /// The temporary files that a killed restore left behind.
    pub drafts: Vec<Vec<u8>>,
}

/// How much of a folder a tree holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Policy {
    /// Everything except caches and what the settings exclude.
    Usual,
    /// All, as in a git directory.
    All,
    /// Only what git tracks, as in a cache.
    Tracked,
    /// Nothing. Changes are still seen.
    Nothing(OmitReason),
}

pub(super) fn kind(mode: u32) -> FileKind {
    Stat::new(mode, 0, 0).kind
}

impl Item {
    /// The directory's cached tree, if it was built under a parent with this policy.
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
        // Check every name, since `python -m venv .` can put a venv among other files.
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
            // If the sizes differ, the file changed between its stat and its fetch.
            item.is_settled &= matches!(content, Content::Held(_, size) if size == item.stamp.size);
            item.content = content;
        }
    }

    /// The folders at and below `path`.
    pub(super) fn below(&self, path: &[u8]) -> impl Iterator<Item = (&Vec<u8>, &Folder)> + use<'_> {
        let inner = self.folders.range(join(path, b"")..[path, b"0"].concat());
        self.folders.get_key_value(path).into_iter().chain(inner)
    }

    /// Drops the cached trees of `path` and its ancestors, so that they are built again.
    pub(super) fn touch(&mut self, path: &[u8]) {
        for dir in ancestors(path) {
            self.item_mut(dir).into_iter().for_each(|item| item.built = None);
        }
    }

    /// All paths that have one of these inodes, which finds a file's other hard links.
    pub(super) fn paths_with_inodes(&self, inodes: &BTreeSet<u64>) -> Vec<Vec<u8>> {
        let items =
            self.folders.iter().flat_map(|(dir, it)| it.items.iter().map(move |item| (dir, item)));
        let twins = items.filter(|(_, (_, item))| inodes.contains(&item.stamp.inode));
        twins.map(|(dir, (name, _))| join(dir, name)).collect()
    }

    /// Loads the index that an earlier process saved. Files that did not fit then are tried again.
    pub(super) fn load(saved: &[u8]) -> Option<Self> {
        let mut index: Self = postcard::from_bytes(saved).ok()?;
        let items = index.folders.values_mut().flat_map(|it| it.items.values_mut());
        items
            .filter(|it| it.content == Content::NoRoom)
            .for_each(|it| it.content = Content::Unknown);
        Some(index)
    }

    /// Forgets the contents that the store no longer has. Returns true if the store's generation is
    /// unchanged, in which case nothing can be missing.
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
