//! A lasting job's output, in files that are each named for the offset at which they start.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use super::messages::MAX_PIECE;
use super::record;

/// The size at which the next file begins.
const SEGMENT: u64 = 1 << 20;

/// Writes a job's log. Output that does not fit on the disk is dropped, and readers can tell the
/// gap from the offsets in the files' names.
pub(super) struct Log {
    file: File,
    start: u64,
    pub total: u64,
    has_gap: bool,
}

fn name(start: u64) -> String {
    format!("log.{start}")
}

/// Where each file starts, in order.
fn segments() -> io::Result<Vec<u64>> {
    let start =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("log.")?.parse().ok();
    let mut starts = Vec::from_iter(fs::read_dir(".")?.flatten().filter_map(start));
    starts.sort_unstable();
    Ok(starts)
}

impl Log {
    pub fn create() -> io::Result<Self> {
        Ok(Self { file: record::create(&name(0), b"")?, start: 0, total: 0, has_gap: false })
    }

    pub fn add(&mut self, data: &[u8]) {
        let is_due = self.has_gap || self.total - self.start >= SEGMENT;
        let ready = if is_due { self.begin_segment() } else { Ok(()) };
        self.has_gap = ready.and_then(|()| self.file.write_all(data)).is_err();
        self.total += data.len() as u64;
    }

    fn begin_segment(&mut self) -> io::Result<()> {
        let last = std::mem::replace(&mut self.file, record::create(&name(self.total), b"")?);
        let last_start = std::mem::replace(&mut self.start, self.total);
        if last.metadata()?.len() == 0 {
            return fs::remove_file(name(last_start));
        }
        segments()?.into_iter().rev().skip(2).try_for_each(|start| fs::remove_file(name(start)))
    }
}

/// Gives `take` what the log holds from `offset` on, piece by piece with each one's offset.
/// Returns the offset at which the log ends.
pub(super) fn read(
    mut offset: u64,
    take: impl Fn(u64, &[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    // The keeper may remove a file at any time, so all are opened before any is read.
    let open = |start| Some((start, File::open(name(start)).ok()?));
    let mut piece = vec![0; MAX_PIECE];
    for (start, file) in Vec::from_iter(segments()?.into_iter().filter_map(open)) {
        offset = offset.max(start);
        while let length @ 1.. = file.read_at(&mut piece, offset - start)? {
            take(offset, &piece[..length])?;
            offset += length as u64;
        }
    }
    Ok(offset)
}
