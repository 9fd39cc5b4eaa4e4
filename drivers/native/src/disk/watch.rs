//! Learns from inotify which paths may have changed.
//!
//! The kernel queues an event before the call that caused it returns, so nothing has to wait or to
//! run in the background: the queue is read when a caller asks for the changes. If the queue
//! overflows, the answer is that anything may have changed.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use errand_contract::disk::{Entry, MAX_NEWS};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{self as sys, FileType};
use rustix::io::Errno;

/// The filesystems on which every change passes through this kernel: ext4, XFS, Btrfs, tmpfs,
/// overlayfs, F2FS, ZFS, bcachefs and ramfs. On NFS, FUSE or a virtual machine's share, another
/// machine can change a file and cause no event.
const LOCAL: [u32; 9] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    OVERLAY,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
    0x8584_58f6,
];

const OVERLAY: u32 = 0x794c_7630;
const MOUNTS: &str = "/proc/self/mountinfo";

/// A directory's watch misses a write through a hard link that lies elsewhere, and a file's own
/// watch does not. Watches are scarce, so only this many files get one.
const FILES: usize = 2_000;
/// Files that already have another hard link get a watch up to this higher limit.
const SHARED_FILES: usize = 10_000;

/// The events to watch on a file. They include `CLOSE_WRITE`, because a write through `mmap` causes
/// no event until its file is closed.
const OF_A_FILE: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::DONT_FOLLOW)
    .union(WatchFlags::MASK_ADD);
const OF_A_DIR: WatchFlags = OF_A_FILE
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

/// Tracks changed paths with inotify. It watches nothing until it is first asked what has changed.
#[derive(Default)]
pub(super) struct Watcher(Mutex<Option<Watches>>);

/// An inotify instance and its watches.
struct Watches {
    queue: OwnedFd,
    by_number: HashMap<i32, Watch>,
    /// The most watches to use. It is half of the user's limit, which leaves some for editors and
    /// dev servers.
    most: usize,
    files: usize,
    cursor: u64,
    covers_the_roots: bool,
    /// Whether inotify works on overlayfs. Before Linux 4.19, the events of an open file went to
    /// the underlying filesystem instead.
    trusts_overlay: bool,
    /// The open mount table, and its lines that mention the roots. It is checked for changes,
    /// because a mount over a directory causes no inotify event.
    mounts: Option<(File, Vec<Vec<u8>>)>,
}

struct Watch {
    /// The paths of the watched inode. Hard links and bind mounts can give it more than one.
    paths: Vec<Vec<u8>>,
    is_file: bool,
}

impl Watcher {
    /// Returns whether each change to the directory's entries will be reported.
    pub(super) fn watch_dir(&self, dir: &[u8]) -> bool {
        self.0.lock().as_mut().is_some_and(|it| it.is_local(dir) && it.add(dir, OF_A_DIR))
    }

    pub(super) fn watch_files<'a>(&self, dir: &[u8], entries: impl IntoIterator<Item = &'a Entry>) {
        let Some(watches) = &mut *self.0.lock() else { return };
        for entry in entries {
            let most = if entry.is_shared { SHARED_FILES } else { FILES };
            if watches.files < most.min(watches.most / 4)
                && FileType::from_raw_mode(entry.mode) == FileType::RegularFile
            {
                watches.add(&[dir, b"/", &entry.name].concat(), OF_A_FILE);
            }
        }
    }

    /// Whether few events are queued, and all the roots were watched at the last check.
    pub(super) fn has_few_changes(&self) -> bool {
        let is_short =
            |it: &Watches| rustix::io::ioctl_fionread(&it.queue).is_ok_and(|bytes| bytes <= 4096);
        self.0
            .try_lock()
            .is_some_and(|it| it.as_ref().is_some_and(|it| it.covers_the_roots && is_short(it)))
    }

    /// Returns the new cursor, and the sorted paths that may have changed after the cursor `since`.
    /// The paths are `None` if anything may have changed.
    pub(super) fn changed_paths(
        &self,
        roots: &[Vec<u8>],
        since: u64,
    ) -> (u64, Option<Vec<Vec<u8>>>) {
        let mut watches = self.0.lock();
        *watches = watches.take().or_else(Watches::new);
        let Some(watches) = &mut *watches else { return (0, None) };
        // If `since` is not the current cursor, the caller missed the last answer and its events.
        let has_new_mounts = watches.has_new_mounts(roots);
        let mut paths = watches.drain().filter(|_| since == watches.cursor && !has_new_mounts);
        // Renaming a directory above a root causes no event, so check each root's watch.
        let uncovered = Vec::from_iter(roots.iter().filter(|root| !watches.covers(root)).cloned());
        watches.covers_the_roots = uncovered.is_empty();
        if let Some(paths) = &mut paths {
            paths.extend(uncovered);
        }
        watches.cursor += 1;
        (watches.cursor, paths.filter(|it| it.len() <= MAX_NEWS).map(Vec::from_iter))
    }
}

impl Watches {
    fn new() -> Option<Self> {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let most = limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(8192) / 2;
        // Starting from the time keeps the cursor of an earlier connection from matching.
        let cursor = super::now().unsigned_abs().max(1);
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let version = release.split(['.', '-']).take(2).map(|it| it.parse().unwrap_or(0));
        let (trusts_overlay, by_number) = (version.ge([4, 19]), HashMap::new());
        Some(Self {
            queue,
            by_number,
            most,
            files: 0,
            cursor,
            covers_the_roots: false,
            trusts_overlay,
            mounts: None,
        })
    }

    fn is_local(&self, dir: &[u8]) -> bool {
        let kind = sys::statfs(dir).map(|it| it.f_type as u32);
        kind.is_ok_and(|kind| LOCAL.contains(&kind) && (kind != OVERLAY || self.trusts_overlay))
    }

    fn has_new_mounts(&mut self, roots: &[Vec<u8>]) -> bool {
        if let Some((table, _)) = &self.mounts
            && poll(&mut [PollFd::new(table, PollFlags::PRI)], Some(&Timespec::default())) == Ok(0)
        {
            return false;
        }
        let (table, old) = self.mounts.take().unzip();
        let Some(table) = table.or_else(|| File::open(MOUNTS).ok()) else { return false };
        // The table escapes blanks and backslashes, so a path is compared up to the first of those.
        let starts =
            roots.iter().filter_map(|root| root.split(|it| b" \t\n\\".contains(it)).next());
        let is_about_a_root =
            |line: &&[u8]| starts.clone().any(|it| memchr::memmem::find(line, it).is_some());
        let text = std::fs::read(MOUNTS).unwrap_or_default();
        let lines =
            Vec::from_iter(text.split(|it| *it == b'\n').filter(is_about_a_root).map(Vec::from));
        old.as_ref() != Some(&self.mounts.insert((table, lines)).1)
    }

    fn add(&mut self, path: &[u8], flags: WatchFlags) -> bool {
        let Ok(number) = inotify::add_watch(&self.queue, path, flags) else { return false };
        if self.by_number.len() >= self.most && !self.by_number.contains_key(&number) {
            let _ = inotify::remove_watch(&self.queue, number);
            return false;
        }
        let watch = self.by_number.entry(number).or_insert_with(|| {
            self.files += usize::from(flags == OF_A_FILE);
            Watch { paths: Vec::new(), is_file: flags == OF_A_FILE }
        });
        if !watch.paths.iter().any(|known| known == path) {
            // A watch follows its inode through a rename, so the old names may be stale.
            let inode = |path: &[u8]| sys::lstat(path).ok().map(|it| (it.st_dev, it.st_ino));
            if watch.paths.len() == 1 {
                watch.paths.retain(|known| inode(known) == inode(path));
            }
            watch.paths.push(path.into());
        }
        true
    }

    /// Whether the directory that is now at `dir` has a watch that is recorded under that path.
    fn covers(&self, dir: &[u8]) -> bool {
        let number = inotify::add_watch(&self.queue, dir, OF_A_DIR).ok();
        let watch = number.and_then(|number| self.by_number.get(&number));
        watch.is_some_and(|watch| watch.paths.iter().any(|path| path == dir))
    }

    /// Empties the queue. `None` if events were lost.
    fn drain(&mut self) -> Option<BTreeSet<Vec<u8>>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
        let (mut changed, mut is_lost) = (BTreeSet::new(), false);
        // The loop is bounded, in case a writer causes events faster than they are read.
        for _ in 0..10 * MAX_NEWS {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::INTR) => continue,
                Err(why) => return (why == Errno::AGAIN && !is_lost).then_some(changed),
            };
            is_lost |= event.events().intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT);
            let Some(watch) = self.by_number.get(&event.wd()) else { continue };
            changed.extend(watch.paths.iter().map(|path| match event.file_name() {
                Some(name) => [path, &b"/"[..], name.to_bytes()].concat(),
                None => path.clone(),
            }));
            if event.events().contains(ReadFlags::IGNORED) {
                self.files -= usize::from(watch.is_file);
                self.by_number.remove(&event.wd());
            }
        }
        None
    }
}
