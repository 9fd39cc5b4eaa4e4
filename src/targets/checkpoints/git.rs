//! What checkpoints know about git. A git directory is stored as plain files, and this module
//! interprets them as a repository.
//!
//! Nothing here runs git, so nothing that a repository configures can run on the host.

pub(super) mod outer;
pub(super) mod refs;
pub(super) mod staged;

use errand_core::Result;

use self::staged::Staged;
use super::store::Store;
use super::tree::{Node, Row, mode_of_dir};

/// Whether a directory is a git directory, judging by the names in it. That of a linked worktree
/// has a `commondir`.
pub(super) fn is_git_dir(has: impl Fn(&[u8]) -> bool) -> bool {
    has(b"HEAD") && (has(b"objects") && has(b"refs") || has(b"commondir") && has(b"gitdir"))
}

/// For each of the directories whose entries are side by side in `rows`, whether it is a git
/// directory.
pub(super) fn git_dirs_among<const N: usize>(rows: &[Row<N>]) -> [bool; N] {
    std::array::from_fn(|side| {
        is_git_dir(|name| rows.iter().any(|it| it.0 == name && it.1[side].is_some()))
    })
}

/// Whether git rewrites the file of this name as a side effect, so that changes to it can be
/// ignored.
pub(super) fn is_incidental_file(name: &[u8]) -> bool {
    const NAMES: [&[u8]; 7] = [
        b"FETCH_HEAD",
        b"ORIG_HEAD",
        b"AUTO_MERGE",
        b"COMMIT_EDITMSG",
        b"gc.log",
        b"gc.pid",
        b"gitk.cache",
    ];
    NAMES.contains(&name) || name.ends_with(b".lock") || name.starts_with(b"fsmonitor--daemon")
}

/// Whether two versions of a git directory differ only by the side effects of `git status` or of an
/// empty fetch.
pub(super) fn is_alike(store: &Store, nodes: [&Option<Node>; 2]) -> Result<bool> {
    let (mut pending, mut indexes) = (vec![nodes.map(Option::clone)], Vec::new());
    while let Some([old, new]) = pending.pop() {
        if old == new {
            continue;
        } else if mode_of_dir(&old).is_none() || mode_of_dir(&old) != mode_of_dir(&new) {
            return Ok(false);
        }
        for (name, row) in store.rows([&old, &new])? {
            match &name[..] {
                b"index" => indexes.push(row),
                name if is_incidental_file(name) => {}
                _ => pending.push(row),
            }
        }
    }
    // Compare the indexes last, since that is the slowest part.
    Ok(indexes.iter().all(|[old, new]| stages_the_same(store, [old, new])))
}

/// Whether two versions of an index stage the same contents.
pub(super) fn stages_the_same(store: &Store, [old, new]: [&Option<Node>; 2]) -> bool {
    old == new || staged(store, old).zip(staged(store, new)).is_some_and(|(old, new)| old == new)
}

/// What the index `node` stages. A missing index stages nothing, and a broken one gives `None`.
pub(super) fn staged(store: &Store, node: &Option<Node>) -> Option<Staged> {
    match node {
        None => Some(Staged::nothing()),
        Some(_) => Staged::read(&store.content(node, b"").ok()??),
    }
}
