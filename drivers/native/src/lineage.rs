//! Lists processes and their parents from `/proc`. On systems without it, none are found.

use std::ffi::CStr;
use std::fs;
use std::io::Write;

use rustix::fs::{Mode, OFlags};

/// The most ancestors to follow. Pids that are reused during the walk could otherwise form a loop.
pub(crate) const MAX_DEPTH: usize = 4096;

pub(crate) fn processes() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The process, its parent, and so on.
pub(crate) fn lineage(pid: i32) -> impl Iterator<Item = i32> {
    let parent = |pid: &i32| Some(Stat::read(*pid)?.parent).filter(|parent| *parent > 0);
    std::iter::successors(Some(pid), parent).take(MAX_DEPTH)
}

/// Whether this process is a supervisor or keeper of any errand, or descends from one.
pub fn is_supervised(pid: i32) -> bool {
    let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    lineage(pid)
        .any(|pid| matches!(name(pid).trim_end(), "cmd-super" | "errand-super" | "errand-keeper"))
}

/// The ids of a process's parent, group and session, from `/proc/PID/stat`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stat {
    pub parent: i32,
    pub group: i32,
    pub session: i32,
}

impl Stat {
    /// Reads `/proc/PID/stat`. It never allocates, so a supervisor can call it after its fork.
    pub fn read(pid: i32) -> Option<Self> {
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

pub(crate) fn number(digits: &[u8]) -> Option<i32> {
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
