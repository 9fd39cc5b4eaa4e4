//! Reads a small file that the kernel has in memory. That is quicker than waking a thread for it.

use std::fs::{File, Metadata};
use std::io::IoSliceMut;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::ReadWriteFlags;

/// Copying more than this would hold up the thread's other tasks.
const MAX_BYTES: u64 = 128 << 10;

/// All of the file, or `None` if that could mean a wait or an error.
pub(super) fn read(path: &str) -> Option<(Vec<u8>, Metadata)> {
    let open = |flags| {
        let flags = flags | OFlags::CLOEXEC;
        rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).ok()
    };
    let as_known = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let about = rustix::fs::statx(open(OFlags::PATH)?, "", as_known, StatxFlags::TYPE).ok()?;
    // A filesystem without a disk may be a server's, and then even the open waits for it.
    if about.stx_dev_major == 0 || !FileType::from_raw_mode(about.stx_mode.into()).is_file() {
        return None;
    }
    let file = File::from(open(OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
    let metadata = file.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_BYTES)?;
    Some((whole(&file, metadata.len() as usize)?, metadata))
}

/// The file's `size` bytes. A read that stops at a page not in memory gives fewer.
fn whole(file: &File, size: usize) -> Option<Vec<u8>> {
    // One byte more shows whether the file has grown.
    let mut content = vec![0; size + 1];
    let room = &mut [IoSliceMut::new(&mut content)];
    let length = rustix::io::preadv2(file, room, 0, ReadWriteFlags::NOWAIT).ok()?;
    content.truncate(length);
    (length == size).then_some(content)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_read_that_is_short_or_long_is_left_to_a_thread() {
        let mut file = tempfile::tempfile_in("/var/tmp").unwrap();
        file.write_all(b"12345").unwrap();
        assert_eq!(whole(&file, 6), None);
        assert_eq!(whole(&file, 4), None);
        // Some filesystems refuse every read that may not wait.
        assert!(whole(&file, 5).is_none_or(|content| content == b"12345"));
    }

    #[test]
    fn all_but_a_small_file_on_a_disk_is_left_to_a_thread() {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let at = |name| format!("{}/{name}", dir.path().display());
        std::fs::write(at("large"), vec![7; MAX_BYTES as usize + 1]).unwrap();
        rustix::fs::mkfifoat(CWD, at("fifo"), Mode::RWXU).unwrap();
        let others = ["/dev/null", "/proc/version"].map(String::from);
        for path in ["large", "fifo", "missing", "."].map(at).into_iter().chain(others) {
            assert!(read(&path).is_none(), "{path}");
        }
    }
}
