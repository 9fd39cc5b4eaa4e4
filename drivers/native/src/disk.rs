//! This machine's files in bulk, for checkpoints.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use errand_contract::disk::{
    Action, Content, DRAFT, Disk, Entry, Failures, Fetched, Ignores, Listing, MAX_FAILURES,
    MOVED_ON, Stamp, Step, Survey, Take,
};
use errand_contract::{Result, plain_cause};
use rustix::fs::{self as sys, AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

/// The most threads that list directories at once.
pub const MAX_THREADS: usize = 8;
const DIRS_FOR_A_THREAD: usize = 8;

const PLAINLY: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
const DIRECTORY: OFlags = PLAINLY.union(OFlags::DIRECTORY);
const ITSELF: AtFlags = AtFlags::SYMLINK_NOFOLLOW;

/// The files of the machine on which this runs.
pub struct ThisDisk;

impl Disk for ThisDisk {
    fn real_path(&self, path: &str) -> Result<Vec<u8>> {
        let path = Path::new(path);
        let real = path.ancestors().find_map(|start| {
            let mut real = start.canonicalize().ok()?;
            real.extend(path.strip_prefix(start).ok()?);
            Some(real)
        });
        Ok(real.unwrap_or_else(|| path.into()).into_os_string().into_vec())
    }

    fn list(&self, dirs: &[Vec<u8>], above: usize, most: usize) -> Result<Survey> {
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
        let (next, seen) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let listings = Vec::from_iter(dirs.iter().map(|_| OnceLock::new()));
        let work = || {
            while seen.load(Relaxed) <= most
                && let index = next.fetch_add(1, Relaxed)
                && let Some(dir) = dirs.get(index)
            {
                let listing =
                    listings[index].get_or_init(|| list(dir, (index >= above).then_some(most)));
                seen.fetch_add(listing.entries.as_ref().map_or(0, Vec::len), Relaxed);
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            for _ in 1..cores.min(MAX_THREADS).min(dirs.len() / DIRS_FOR_A_THREAD) {
                // With no more threads it is only slower.
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        let listings = listings.into_iter().map_while(OnceLock::into_inner).collect();
        Ok(Survey { began, listings })
    }

    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()> {
        files.iter().try_for_each(|path| {
            take(match read(path, most) {
                Ok(content) => Fetched::Content(content),
                Err(why) if Errno::from_io_error(&why).is_some_and(is_gone) => Fetched::Gone,
                Err(_) => Fetched::Unreadable,
            })
        })
    }

    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures> {
        let mut failures = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            if let Err(why) = take_step(root, step, &content(index)?) {
                failures.push((index, plain_cause(&why)));
            }
        }
        let count = failures.len();
        failures.truncate(MAX_FAILURES);
        Ok((count, failures))
    }
}

fn is_gone(why: Errno) -> bool {
    matches!(why, Errno::NOENT | Errno::NOTDIR)
}

#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
fn describe(about: &Stat) -> (u32, Stamp) {
    let nanoseconds = |whole: i64, rest| whole.wrapping_mul(1_000_000_000).wrapping_add(rest);
    let stamp = Stamp {
        inode: about.st_ino as u64,
        size: about.st_size as u64,
        modified: nanoseconds(about.st_mtime as i64, about.st_mtime_nsec as i64),
        changed: nanoseconds(about.st_ctime as i64, about.st_ctime_nsec as i64),
    };
    (about.st_mode as u32, stamp)
}

/// With no `most`, only the ignore files are read.
fn list(dir: &[u8], most: Option<usize>) -> Listing {
    let mode = match sys::lstat(dir) {
        Ok(about) => describe(&about).0,
        Err(why) if is_gone(why) => return Listing::default(),
        Err(_) => 0o040_000,
    };
    let entries = most.and_then(|most| entries(dir, most).ok());
    let is_of_git = |entry: &Entry| entry.name.starts_with(b".git");
    let mut ignores = Ignores::default();
    if most.is_none() || entries.iter().flatten().any(is_of_git) {
        let inside = |name: &str| [dir, b"/", name.as_bytes()].concat();
        ignores.is_repository = sys::lstat(inside(".git")).is_ok();
        ignores.texts = Ignores::FILES
            .map(|name| read(&inside(name), Ignores::MAX_BYTES as u64).unwrap_or_default());
    }
    Listing { mode, entries, ignores }
}

fn entries(dir: &[u8], most: usize) -> io::Result<Vec<Entry>> {
    let (fd, mut found) = (sys::open(dir, DIRECTORY, Mode::empty())?, Vec::new());
    for entry in sys::Dir::read_from(&fd)? {
        let entry = entry?;
        let name = entry.file_name();
        if found.len() > most {
            break;
        } else if matches!(name.to_bytes(), b"." | b"..") {
            continue;
        }
        let described = sys::statat(&fd, name, ITSELF).and_then(|about| {
            let is_link = FileType::from_raw_mode(about.st_mode) == FileType::Symlink;
            let link = is_link.then(|| sys::readlinkat(&fd, name, [])).transpose()?;
            let ((mode, stamp), link) = (describe(&about), link.unwrap_or_default().into_bytes());
            Ok(Entry { name: name.to_bytes().into(), mode, stamp, link })
        });
        match described {
            // It has gone, or is no longer a link.
            Err(Errno::NOENT | Errno::INVAL) => {}
            described => found.push(described?),
        }
    }
    Ok(found)
}

fn read(path: &[u8], most: u64) -> io::Result<Vec<u8>> {
    let file = File::from(sys::open(path, PLAINLY, Mode::empty())?);
    let about = file.metadata()?;
    if !about.is_file() {
        return Err(Errno::INVAL.into());
    }
    let mut content = Vec::with_capacity(about.len().min(most) as usize + 1);
    file.take(most).read_to_end(&mut content).map(|_| content)
}

fn take_step(root: &[u8], step: &Step, content: &[u8]) -> io::Result<()> {
    let mode = Mode::from_raw_mode(step.mode as sys::RawMode);
    if step.path.is_empty() && step.action == Action::MakeDir {
        return fs::create_dir_all(OsStr::from_bytes(root));
    } else if step.path.is_empty() {
        return set_mode(CWD, root, mode);
    }
    let mut parts = step.path.split(|byte| *byte == b'/');
    let name = parts.next_back().unwrap_or_default();
    let enter = |dir: OwnedFd, part| sys::openat(dir, part, DIRECTORY, Mode::empty());
    let dir = parts.try_fold(sys::open(root, DIRECTORY, Mode::empty())?, enter)?;
    match step.action {
        Action::Remove => {
            check(&dir, name, step.expected)?;
            return Ok(sys::unlinkat(&dir, name, AtFlags::empty())?);
        }
        Action::RemoveDir => return Ok(sys::unlinkat(&dir, name, AtFlags::REMOVEDIR)?),
        Action::SetMode => return set_mode(dir.as_fd(), name, mode),
        Action::Write => return write(&dir, name, mode, step.expected, content),
        Action::MakeDir => sys::mkdirat(&dir, name, mode)?,
        Action::Link => sys::symlinkat(content, &dir, name)?,
    }
    give(&dir, name, &sys::fstat(&dir)?);
    Ok(())
}

/// Returns what describes the path, or its directory if nothing is there.
fn check(dir: &OwnedFd, name: &[u8], expected: Option<Stamp>) -> io::Result<Stat> {
    match (sys::statat(dir, name, ITSELF), expected) {
        (Ok(about), Some(it)) if Stamp { changed: it.changed, ..describe(&about).1 } == it => {
            Ok(about)
        }
        (Err(Errno::NOENT), None) => Ok(sys::fstat(dir)?),
        (Ok(_) | Err(Errno::NOENT), _) => Err(io::Error::other(MOVED_ON)),
        (Err(why), _) => Err(why.into()),
    }
}

fn write(
    dir: &OwnedFd,
    name: &[u8],
    mode: Mode,
    expected: Option<Stamp>,
    content: &[u8],
) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut draft = File::from(sys::openat(dir, DRAFT, flags, Mode::RUSR | Mode::WUSR)?);
    let written = draft.write_all(content).and_then(|()| {
        give(dir, DRAFT, &check(dir, name, expected)?);
        sys::fchmod(&draft, mode)?;
        Ok(sys::renameat(dir, DRAFT, dir, name)?)
    });
    if written.is_err() {
        let _ = sys::unlinkat(dir, DRAFT, AtFlags::empty());
    }
    written
}

fn give(dir: &OwnedFd, name: &[u8], owner: &Stat) {
    if rustix::process::geteuid().is_root() {
        let (user, group) = (Uid::from_raw(owner.st_uid), Gid::from_raw(owner.st_gid));
        let _ = sys::chownat(dir, name, Some(user), Some(group), ITSELF);
    }
}

fn set_mode(dir: BorrowedFd, name: &[u8], mode: Mode) -> io::Result<()> {
    Ok(match sys::openat(dir, name, PLAINLY, Mode::empty()) {
        // A link would have failed in another way.
        Err(Errno::ACCESS) => sys::chmodat(dir, name, mode, AtFlags::empty()),
        opened => sys::fchmod(opened?, mode),
    }?)
}
