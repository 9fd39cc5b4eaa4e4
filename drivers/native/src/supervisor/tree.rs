//! Finds a process's descendants in `/proc`. It runs after the fork, so it never allocates.

use std::mem::MaybeUninit;

use rustix::fs::{Mode, OFlags, RawDir};

use crate::lineage::{MAX_DEPTH, Stat, number};

/// Calls `visit` with the process group of each member of the session that `root` leads, and of
/// each of their descendants. It leaves out the group of `root` itself.
pub(super) fn each_group(root: i32, mut visit: impl FnMut(i32)) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY;
    let Ok(dir) = rustix::fs::open(c"/proc", flags, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let Some(found) = number(entry.file_name().to_bytes()).and_then(Stat::read) else {
            continue;
        };
        let lineage = std::iter::successors(Some(found), |child| Stat::read(child.parent));
        // Check the parent too: under QEMU, a process's own entry in `/proc` shows no session.
        let is_member = lineage.take(MAX_DEPTH).any(|it| it.session == root || it.parent == root);
        if found.group > 1 && found.group != root && is_member {
            visit(found.group);
        }
    }
}
