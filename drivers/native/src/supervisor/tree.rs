//! Finds a process's descendants in `/proc`. It runs after the fork, so it never allocates.

use std::ffi::CStr;
use std::io::Write;
use std::mem::MaybeUninit;

use rustix::fs::{Mode, OFlags, RawDir};

/// Bounds the walk up the parent chain, which reused pids could turn into a cycle.
const MAX_DEPTH: usize = 4096;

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
        // The parent counts too, because QEMU shows a process no session in its own entry.
        let is_member = lineage.take(MAX_DEPTH).any(|it| it.session == root || it.parent == root);
        if found.group > 1 && found.group != root && is_member {
            visit(found.group);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Stat {
    parent: i32,
    group: i32,
    session: i32,
}

impl Stat {
    fn read(pid: i32) -> Option<Self> {
        let mut path = [0; 32];
        write!(&mut path[..], "/proc/{pid}/stat").ok()?;
        let path = CStr::from_bytes_until_nul(&path).ok()?;
        let file = rustix::fs::open(path, OFlags::RDONLY, Mode::empty()).ok()?;
        let mut line = [0; 160];
        let length = rustix::io::read(file, &mut line).ok()?;
        Self::parse(&line[..length])
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let name_end = line.iter().rposition(|byte| *byte == b')')?;
        let mut fields = line[name_end..].split(|byte| *byte == b' ').skip(2);
        let mut next = || number(fields.next()?);
        Some(Self { parent: next()?, group: next()?, session: next()? })
    }
}

fn number(digits: &[u8]) -> Option<i32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::Stat;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = Stat::parse(b"77 (a) S 1 1\n\xff) S 40 41 42 0 -1");
        assert_eq!(stat, Some(Stat { parent: 40, group: 41, session: 42 }));
    }
}
