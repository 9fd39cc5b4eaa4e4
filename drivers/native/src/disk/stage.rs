//! In a confined sandbox, git's config is a link to a copy in a directory beside it. Other sessions of
//! the project see a plain file. Their checkpoints share one history, so a walk shows the plain file too.

use std::os::fd::BorrowedFd;

use rustix::fs::{self as sys, AtFlags};

/// The directory, in a repository's own, that holds the sandbox's copy of the config.
pub const STAGE: &str = ".errand";

/// The path of the copy, if this path is the link to one. Both are relative to `dir`.
pub(super) fn copy_behind(dir: BorrowedFd, path: &[u8]) -> Option<Vec<u8>> {
    let (parent, copy) = (before(path, "config")?, [STAGE, "/config"].concat());
    let is_the_link = sys::readlinkat(dir, path, []).ok()?.as_bytes() == copy.as_bytes();
    is_the_link.then(|| [parent, copy.as_bytes()].concat())
}

/// Whether this path is the directory of such a copy, or the empty one that the host has in its place.
pub(super) fn is_a_stage(dir: BorrowedFd, path: &[u8]) -> bool {
    let has_a_head =
        |parent: &[u8]| sys::statat(dir, [parent, b"HEAD"].concat(), AtFlags::empty()).is_ok();
    before(path, STAGE).is_some_and(has_a_head)
}

/// What comes before the last name of a path, if that is `name`.
fn before<'a>(path: &'a [u8], name: &str) -> Option<&'a [u8]> {
    path.strip_suffix(name.as_bytes()).filter(|it| it.is_empty() || it.ends_with(b"/"))
}
