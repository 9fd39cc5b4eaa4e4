//! Makes a confined sandbox's git config look like a plain file to checkpoints.
//!
//! In such a sandbox, the config is a link to a copy in a directory beside it. Other sessions of
//! the project see a plain file. All of them share one history of checkpoints, so a walk in the
//! sandbox must report a plain file too.

use std::os::fd::BorrowedFd;

use rustix::fs::{self as sys, AtFlags};

/// The directory inside a repository's git directory that holds the sandbox's copy of the config.
pub const STAGE: &str = ".errand";

/// If `path` is the link to the config's copy, returns the copy's path. Both are relative to `dir`.
pub(super) fn staged_copy_path(dir: BorrowedFd, path: &[u8]) -> Option<Vec<u8>> {
    let (parent, copy) = (before(path, "config")?, [STAGE, "/config"].concat());
    let is_the_link = sys::readlinkat(dir, path, []).ok()?.as_bytes() == copy.as_bytes();
    is_the_link.then(|| [parent, copy.as_bytes()].concat())
}

/// Whether `path` is the directory that holds the config's copy, or the empty directory that the
/// host has in its place.
pub(super) fn is_a_stage(dir: BorrowedFd, path: &[u8]) -> bool {
    let has_a_head =
        |parent: &[u8]| sys::statat(dir, [parent, b"HEAD"].concat(), AtFlags::empty()).is_ok();
    before(path, STAGE).is_some_and(has_a_head)
}

/// If the last component of `path` is `name`, returns the part before it.
fn before<'a>(path: &'a [u8], name: &str) -> Option<&'a [u8]> {
    path.strip_suffix(name.as_bytes()).filter(|it| it.is_empty() || it.ends_with(b"/"))
}
