//! What an index stages, apart from the file times that `git status` refreshes.

use gix_hash::{Kind, ObjectId};
use gix_index::State;
use gix_index::entry::Flags;

use crate::targets::paths::inside;

const MEANINGFUL: Flags = Flags::STAGE_MASK
    .union(Flags::ASSUME_VALID)
    .union(Flags::INTENT_TO_ADD)
    .union(Flags::SKIP_WORKTREE);

pub(in super::super) struct Staged(State);

impl Staged {
    pub fn nothing() -> Self {
        Self(State::new(Kind::Sha1))
    }

    /// Returns `None` if the bytes are not a git index.
    pub fn read(index: &[u8]) -> Option<Self> {
        errand_autorun::read_index(index).map(Self)
    }

    /// The staged paths that start with `prefix`.
    pub fn paths(&self, prefix: &[u8]) -> impl Iterator<Item = &[u8]> {
        let entries = self.0.prefixed_entries(prefix.into()).unwrap_or_default();
        entries.iter().map(|entry| &**entry.path(&self.0))
    }

    /// Whether the two stage the same outside `dirs`.
    pub fn agrees_outside(&self, other: &Self, dirs: &[&[u8]]) -> bool {
        let is_outside = |it: &(&[u8], _, _, _)| dirs.iter().all(|dir| inside(it.0, dir).is_none());
        self.entries().filter(is_outside).eq(other.entries().filter(is_outside))
    }

    fn entries(&self) -> impl Iterator<Item = (&[u8], u32, ObjectId, Flags)> {
        let entries = self.0.entries().iter();
        entries.map(|it| (&**it.path(&self.0), it.mode.bits(), it.id, it.flags & MEANINGFUL))
    }

    /// For a split index: the shared one, and which of that one's entries it deletes and replaces.
    fn shared(&self) -> Option<(ObjectId, Vec<(usize, usize)>)> {
        let (link, mut bits) = (self.0.link()?, Vec::new());
        let maps = link.bitmaps.iter().flat_map(|it| [&it.delete, &it.replace]);
        for (kind, map) in maps.enumerate() {
            // Cap the count, since a malformed bitmap can claim any number of bits.
            map.for_each_set_bit(|bit| (bits.len() < 1 << 22).then(|| bits.push((kind, bit))));
        }
        Some((link.shared_index_checksum, bits))
    }
}

impl PartialEq for Staged {
    fn eq(&self, other: &Self) -> bool {
        self.entries().eq(other.entries()) && self.shared() == other.shared()
    }
}
