//! Which processes there are, and who started each, as `/proc` tells. Other systems show none.

use std::fs;

/// No chain of parents is followed further, in case ids are reused while it is read.
const MAX_DEPTH: usize = 1024;

pub(crate) fn processes() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The process, its parent, and so on.
pub(crate) fn lineage(pid: i32) -> impl Iterator<Item = i32> {
    let parent = |pid: &i32| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        parent.trim().parse().ok().filter(|parent| *parent > 0)
    };
    std::iter::successors(Some(pid), parent).take(MAX_DEPTH)
}

/// Whether some errand runs this process for a session, as a command or as what one has started.
pub fn is_supervised(pid: i32) -> bool {
    let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    lineage(pid).any(|pid| matches!(name(pid).trim_end(), "keeper" | "errand-keeper"))
}
