//! What checkpoints know of a git directory.

use super::store::Store;
use super::tree::{Node, Row};

/// The path up to its first `.git`, if it has one.
pub(super) fn dir_of(path: &[u8]) -> Option<&[u8]> {
    let end = memchr::memmem::find(path, b"/.git/").map(|at| at + 5);
    end.map(|end| &path[..end]).or(path.ends_with(b"/.git").then_some(path))
}

/// Whether the difference is only that of an index which `git status` has given fresh file times.
pub(super) fn is_refresh(store: &Store, (path, nodes): &Row<2>) -> bool {
    let [Some(Node::File { hash: old, .. }), Some(Node::File { hash: new, .. })] = nodes else {
        return false;
    };
    let entries = |hash| staged(&store.get(hash).ok()?);
    dir_of(path).is_some()
        && path.ends_with(b"/index")
        && entries(old).is_some_and(|old| entries(new) == Some(old))
}

/// The mode, the id, the flags and the name of each entry of an index, of version 2 or 3 with SHA-1.
fn staged(index: &[u8]) -> Option<Vec<u8>> {
    let ([b'D', b'I', b'R', b'C', 0, 0, 0, 2 | 3, count @ ..], mut rest) =
        index.split_first_chunk::<12>()?
    else {
        return None;
    };
    let mut staged = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let name = if rest.get(60)? & 0x40 == 0 { 62 } else { 64 };
        let end = name + memchr::memchr(0, rest.get(name..)?)? + 1;
        staged.extend(rest[24..28].iter().chain(&rest[40..end]));
        rest = rest.get(end.next_multiple_of(8)..)?;
    }
    Some(staged)
}
