//! Lists, reads and changes this machine's files in bulk, for checkpoints.

mod stage;
mod steps;
#[cfg_attr(not(target_os = "linux"), path = "disk/no_watch.rs")]
mod watch;

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use errand_contract::disk::{
    Content, Data, Disk, Entry, Failures, Fetched, Listing, MAX_FAILURES, News, Stamp, Step,
    Survey, Take,
};
use errand_contract::{Result, plain_cause};
use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

pub use self::stage::STAGE;
use self::watch::Watcher;
pub use crate::blocking::MAX_THREADS;

const DIRS_FOR_A_THREAD: usize = 8;

const PLAINLY: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
const DIRECTORY: OFlags = PLAINLY.union(OFlags::DIRECTORY);
const ITSELF: AtFlags = AtFlags::SYMLINK_NOFOLLOW;

/// The files of the machine on which this runs. Clones share their watches.
#[derive(Clone, Default)]
pub struct ThisDisk {
    watcher: Arc<Watcher>,
    refuses_links: bool,
}

impl ThisDisk {
    /// Creates a disk that follows no symbolic link in any path. Use it for directories that a
    /// sandbox can change at the same time.
    pub fn refusing_links() -> Self {
        Self { refuses_links: true, ..Self::default() }
    }

    /// Calls `work` with a directory handle, and with `path` relative to that directory.
    fn at<T>(
        &self,
        path: &[u8],
        work: impl FnOnce(BorrowedFd, &[u8]) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        match memchr::memrchr(b'/', path).filter(|_| self.refuses_links) {
            Some(slash) => {
                work(open_with_no_link(&path[..slash.max(1)])?.as_fd(), &path[slash + 1..])
            }
            None => work(CWD, path),
        }
    }

    /// Whether [`Disk::news`] will be quick: it has few paths to describe, all on local filesystems.
    pub fn has_few_changes(&self) -> bool {
        self.watcher.has_few_changes()
    }

    fn listing(&self, dir: &[u8], most: usize) -> Listing {
        // Add the watch before listing, so that no change in between is missed.
        let is_watched = self.watcher.watch_dir(dir);
        let mode = match self.at(dir, describe) {
            Ok(entry) => entry.mode,
            Err(why) if is_gone(why) => return Listing::default(),
            Err(_) => 0o040_000,
        };
        let entries = self.at(dir, |from, dir| entries(from, dir, most)).ok();
        if is_watched {
            self.watcher.watch_files(dir, entries.iter().flatten());
        }
        Listing { mode, entries, is_watched }
    }
}

impl Disk for ThisDisk {
    fn real_path(&self, path: &str) -> Result<Vec<u8>> {
        Ok(real(path.as_ref()).into_os_string().into_vec())
    }

    fn list(&self, dirs: &[Vec<u8>], most: usize) -> Result<Survey> {
        let began = now();
        let seen = AtomicUsize::new(0);
        let listings = crate::in_parallel(dirs, DIRS_FOR_A_THREAD, |dir| {
            let listing = (seen.load(Relaxed) <= most).then(|| self.listing(dir, most))?;
            seen.fetch_add(listing.entries.as_ref().map_or(0, Vec::len), Relaxed);
            Some(listing)
        });
        Ok(Survey { began, listings })
    }

    fn news(&self, roots: &[Vec<u8>], since: u64) -> Result<News> {
        let began = now();
        let (cursor, paths) = self.watcher.changed_paths(roots, since);
        let described = |path: Vec<u8>| {
            let entry = self.at(&path, describe).ok();
            self.watcher.watch_files(&path[..memchr::memrchr(b'/', &path).unwrap_or(0)], &entry);
            (path, entry)
        };
        let changed = paths.map(|paths| paths.into_iter().map(described).collect());
        Ok(News { began, cursor, changed })
    }

    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()> {
        files.iter().try_for_each(|path| {
            let copy = stage::staged_copy_path(CWD, path);
            take(
                match self.at(copy.as_ref().unwrap_or(path), |from, path| open(from, path, most)) {
                    Ok(content) => Fetched::Content(content),
                    Err(why) if is_gone(why) => Fetched::Gone,
                    Err(_) => Fetched::Unreadable,
                },
            )
        })
    }

    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures> {
        let (mut failures, mut last) = (Vec::new(), None);
        for (index, step) in steps.iter().enumerate() {
            let mut outcome = Ok(());
            content(index, &mut |data| {
                outcome = steps::take(root, step, data, &mut last);
                Ok(())
            })?;
            if let Err(why) = outcome {
                failures.push((index, plain_cause(&why)));
                if step.is_needed {
                    break;
                }
            }
        }
        let count = failures.len();
        failures.truncate(MAX_FAILURES);
        Ok((count, failures))
    }
}

/// `path` with the links resolved in as much of it as exists.
pub fn real(path: &Path) -> PathBuf {
    let resolved = path.ancestors().find_map(|start| {
        let mut real = start.canonicalize().ok()?;
        real.extend(path.strip_prefix(start).ok()?);
        Some(real)
    });
    resolved.unwrap_or_else(|| path.into())
}

fn is_gone(why: Errno) -> bool {
    matches!(why, Errno::NOENT | Errno::NOTDIR)
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}

#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
fn stamp_of(about: &Stat) -> Stamp {
    let nanoseconds = |whole: i64, rest| whole.wrapping_mul(1_000_000_000).wrapping_add(rest);
    Stamp {
        inode: about.st_ino as u64,
        size: about.st_size as u64,
        modified: nanoseconds(about.st_mtime as i64, about.st_mtime_nsec as i64),
        changed: nanoseconds(about.st_ctime as i64, about.st_ctime_nsec as i64),
    }
}

/// Describes `path`, which is relative to `dir`.
#[allow(clippy::unnecessary_cast, reason = "the mode's type differs between systems")]
fn describe(dir: BorrowedFd, path: &[u8]) -> Result<Entry, Errno> {
    if stage::is_a_stage(dir, path) {
        return Err(Errno::NOENT);
    }
    let copy = stage::staged_copy_path(dir, path);
    let path = copy.as_deref().unwrap_or(path);
    let about = sys::statat(dir, path, ITSELF)?;
    let kind = FileType::from_raw_mode(about.st_mode);
    let link = (kind == FileType::Symlink).then(|| sys::readlinkat(dir, path, [])).transpose()?;
    Ok(Entry {
        name: path.rsplit(|byte| *byte == b'/').next().unwrap_or_default().into(),
        mode: about.st_mode as u32,
        stamp: stamp_of(&about),
        link: link.unwrap_or_default().into_bytes(),
        is_shared: kind == FileType::RegularFile && about.st_nlink > 1,
    })
}

fn entries(from: BorrowedFd, dir: &[u8], most: usize) -> Result<Vec<Entry>, Errno> {
    let (fd, mut found) = (sys::openat(from, dir, DIRECTORY, Mode::empty())?, Vec::new());
    for entry in sys::Dir::read_from(&fd)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if found.len() > most {
            break;
        } else if matches!(name, b"." | b"..") {
            continue;
        }
        match describe(fd.as_fd(), name) {
            // The entry was removed meanwhile, or is no longer a link.
            Err(Errno::NOENT | Errno::INVAL) => {}
            described => found.push(described?),
        }
    }
    Ok(found)
}

/// Opens a regular file. The reader stops at the size that the file has now, or at `most`, so that
/// reading a growing file ends.
fn open(from: BorrowedFd, path: &[u8], most: u64) -> Result<Data<'static>, Errno> {
    let file = sys::openat(from, path, PLAINLY, Mode::empty())?;
    let about = sys::fstat(&file)?;
    if FileType::from_raw_mode(about.st_mode) != FileType::RegularFile {
        return Err(Errno::INVAL);
    }
    Ok(Data::File(File::from(file).take(stamp_of(&about).size.min(most))))
}

/// Opens a directory without following links. A link in the path fails with `ENOTDIR`.
fn open_with_no_link(dir: &[u8]) -> Result<OwnedFd, Errno> {
    #[cfg(target_os = "linux")]
    match sys::openat2(CWD, dir, DIRECTORY, Mode::empty(), sys::ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP) => return Err(Errno::NOTDIR),
        // The kernel is older than 5.6, or a filter forbids the call.
        Err(Errno::NOSYS | Errno::PERM) => {}
        opened => return opened,
    }
    let mut names = dir.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
    names.try_fold(sys::open("/", DIRECTORY, Mode::empty())?, |dir, name| {
        sys::openat(dir, name, DIRECTORY, Mode::empty())
    })
}
