//! Learns from inotify which paths have appeared or changed.
//!
//! The kernel queues an event before the call that caused it returns. So once a command has ended,
//! an empty queue means that it planted nothing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

const PLAINLY: WatchFlags =
    WatchFlags::DONT_FOLLOW.union(WatchFlags::MASK_ADD).union(WatchFlags::ATTRIB);

const ENTRIES: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE).union(WatchFlags::ONLYDIR);
const DIRS_FOR_A_THREAD: usize = 32;

/// A path, and what happened to it.
pub struct Event {
    pub path: PathBuf,
    pub is_dir: bool,
    /// Whether it was made or moved there.
    pub is_new: bool,
}

#[derive(Default)]
pub struct Events {
    /// The inotify instance. `None` if the user has reached the kernel's limit on those.
    pub queue: Option<Arc<OwnedFd>>,
    /// The paths of each watch descriptor. A file has several if it has hard links.
    paths: HashMap<i32, Vec<PathBuf>>,
    /// The most watches to use, which is a quarter of the user's limit. Checkpoints take half, and
    /// editors need the rest.
    most: usize,
}

impl Events {
    pub fn new() -> Self {
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let most = limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(8192) / 4;
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(Arc::new);
        Self { queue, paths: HashMap::new(), most }
    }

    /// Returns whether entries that come and go will be reported.
    pub fn watch_dir(&mut self, dir: &Path) -> bool {
        self.add(dir, ENTRIES, self.most).map(|paths| *paths = vec![dir.into()]).is_some()
    }

    /// Watches whole trees, on several threads. Returns two lists: the directories with an entry
    /// whose name satisfies `is_significant_name`, and those that could not be watched and so were not
    /// entered.
    pub fn watch_trees(
        &mut self,
        mut level: Vec<PathBuf>,
        enters: impl Fn(&Path) -> bool + Sync,
        is_significant_name: fn(&OsStr) -> bool,
    ) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let (mut telling, mut unwatched) = (Vec::new(), Vec::new());
        let Some(queue) = self.queue.clone() else { return (telling, level) };
        let visit = |dir: &Path| {
            let number = inotify::add_watch(&queue, dir, ENTRIES | PLAINLY).ok()?;
            let (mut tells, mut below) = (false, Vec::new());
            for entry in std::fs::read_dir(dir).ok()?.flatten() {
                tells |= is_significant_name(&entry.file_name());
                below.extend(
                    entry
                        .file_type()
                        .is_ok_and(|it| it.is_dir())
                        .then(|| entry.path())
                        .filter(|it| enters(it)),
                );
            }
            Some((number, tells, below))
        };
        while !level.is_empty() {
            unwatched
                .extend(level.drain(self.most.saturating_sub(self.paths.len()).min(level.len())..));
            let found =
                errand_native::in_parallel(&level, DIRS_FOR_A_THREAD, |dir| Some(visit(dir)));
            for (dir, found) in std::mem::take(&mut level).into_iter().zip(found) {
                let Some((number, tells, below)) = found else {
                    unwatched.push(dir);
                    continue;
                };
                telling.extend(tells.then(|| dir.clone()));
                self.paths.insert(number, vec![dir]);
                level.extend(below);
            }
        }
        (telling, unwatched)
    }

    /// Returns whether writes will be reported, also those through another hard link.
    pub fn watch_file(&mut self, file: &Path) -> bool {
        self.watch_file_for(file, WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE)
    }

    /// Reports writes only once their writer has closed the file.
    pub fn watch_finished_writes(&mut self, file: &Path) {
        self.watch_file_for(file, WatchFlags::CLOSE_WRITE);
    }

    fn watch_file_for(&mut self, file: &Path, flags: WatchFlags) -> bool {
        self.add(file, flags, usize::MAX)
            .map(|paths| paths.extend((!paths.iter().any(|it| it == file)).then(|| file.into())))
            .is_some()
    }

    fn add(&mut self, path: &Path, flags: WatchFlags, most: usize) -> Option<&mut Vec<PathBuf>> {
        let queue = self.queue.as_ref()?;
        let number = inotify::add_watch(queue, path, flags | PLAINLY).ok()?;
        if self.paths.len() >= most && !self.paths.contains_key(&number) {
            return inotify::remove_watch(queue, number).ok().and(None);
        }
        Some(self.paths.entry(number).or_default())
    }

    /// The size of the queued events, in bytes.
    pub fn backlog(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| rustix::io::ioctl_fionread(queue).unwrap_or(u64::MAX))
    }

    /// Takes the events that are queued now. Returns `None` if the queue overflowed.
    pub fn take(&mut self) -> Option<Vec<Event>> {
        // An event has at least 16 bytes, so this count covers the backlog. With a fixed count, a
        // fast writer cannot keep the loop going.
        let mut left = self.backlog() / 16;
        let Some(queue) = &self.queue else { return Some(Vec::new()) };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let (mut reader, mut all, mut is_lost) =
            (inotify::Reader::new(queue, &mut buffer), Vec::new(), false);
        while left > 0 || !reader.is_buffer_empty() {
            left = left.saturating_sub(1);
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::INTR) => continue,
                Err(_) => break,
            };
            let kinds = event.events();
            is_lost |= kinds.contains(ReadFlags::QUEUE_OVERFLOW);
            if kinds.contains(ReadFlags::IGNORED) {
                self.paths.remove(&event.wd());
            }
            let name = event.file_name().map(|it| OsStr::from_bytes(it.to_bytes()));
            all.extend(self.paths.get(&event.wd()).into_iter().flatten().map(|path| Event {
                path: name.map_or_else(|| path.clone(), |name| path.join(name)),
                is_dir: kinds.contains(ReadFlags::ISDIR),
                is_new: kinds.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO),
            }));
        }
        (!is_lost).then_some(all)
    }
}
