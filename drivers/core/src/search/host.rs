//! The search of this machine's own disk: count on every core, then read the page's lines.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use tokio_util::sync::CancellationToken;

use super::page::Page;
use super::select::{IGNORE_FILES, IgnoreFiles, MAX_IGNORE_FILE, Rules, Selection, as_path};
use super::text::{Pattern, Text};
use super::{SearchMode, SearchRequest, SearchResult};
use crate::{Error, ErrorKind, Result};

const MAX_THREADS: usize = 12;
const CHUNK: usize = 64 << 10;
/// How many files a thread takes at a time.
const BATCH: usize = 32;

/// [`Backend::search`](crate::Backend::search) for a backend whose files are the host's.
pub async fn search_host(request: SearchRequest) -> Result<SearchResult> {
    let abandoned = CancellationToken::new();
    let _on_drop = abandoned.clone().drop_guard();
    let work = tokio::task::spawn_blocking(move || search(&request, abandoned));
    work.await.map_err(|why| Error::new(ErrorKind::Other, format!("the search failed: {why}")))?
}

fn search(request: &SearchRequest, abandoned: CancellationToken) -> Result<SearchResult> {
    request.validate()?;
    let selection = Selection::new(request)?;
    let is_for_names = request.mode == SearchMode::Names;
    let pattern = (!is_for_names).then(|| Pattern::new(&request.pattern)).transpose()?;
    let (root, first) = begin(request, &selection)?;
    let walk = Walk {
        request,
        selection,
        root: root.len(),
        deadline: Instant::now().checked_add(request.timeout),
        abandoned,
        state: Mutex::new(State { jobs: vec![first], ..State::default() }),
        changed: Condvar::new(),
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // With fewer threads than cores, the search is only slower.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || walk.work(pattern.clone()));
        }
        walk.work(pattern.clone());
    });

    let State { leading, totals, .. } = std::mem::take(&mut *walk.lock());
    let (mut page, mut buffer) = (Page::new(request), vec![0; CHUNK]);
    for (path, count) in leading {
        let mut matches = page.file(&path[root.len()..]);
        if let Some(pattern) = pattern.as_ref().filter(|_| matches.shows_any_of(count)) {
            // A file that has gone since it was counted has no lines to show.
            let _ = read(&path, &mut buffer, |block| {
                matches.block(pattern, block);
                matches.wants_more() && matches.found.count <= count && !walk.is_abandoned()
            });
        }
        matches.found.count = count;
        page.add(matches);
    }
    Ok(SearchResult { files: page.result.files, ..totals })
}

/// The real path of what the request names, and the job that starts on it.
fn begin(request: &SearchRequest, selection: &Selection) -> Result<(Vec<u8>, Job)> {
    let refuse = |why: io::Error| match why.kind() {
        io::ErrorKind::PermissionDenied => request.refusal(ErrorKind::Permission),
        _ => request.refusal(ErrorKind::NotFound),
    };
    let real = fs::canonicalize(&request.path).map_err(refuse)?;
    let kind = fs::metadata(&real).map_err(refuse)?.file_type();
    let mut root = real.into_os_string().into_vec();
    if kind.is_file() {
        open(&root).map_err(refuse)?;
        let is_skipped = request.skip.as_ref().is_some_and(|s| s(&String::from_utf8_lossy(&root)));
        let is_wanted = !is_skipped && selection.admits_named(request.path.as_bytes());
        return Ok((root.clone(), Job::Files(Vec::from_iter(is_wanted.then_some(root)))));
    }
    if !kind.is_dir() {
        return Err(request.refusal(ErrorKind::NotRegular));
    }
    if root != b"/" {
        root.push(b'/');
    }
    list(&root).map_err(refuse)?;
    let parents = memchr::memchr_iter(b'/', &root[..root.len() - 1]).map(|end| &root[..=end]);
    let rules = Rules::above(parents.map(|dir| (dir.to_vec(), ignore_files(dir, |_| true))));
    Ok((root.clone(), Job::Dir(root, rules)))
}

enum Job {
    Dir(Vec<u8>, Arc<Rules>),
    Files(Vec<Vec<u8>>),
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    busy: usize,
    idle: usize,
    /// The first files that match, as many as the page can reach to, with their counts.
    leading: BTreeMap<Vec<u8>, u64>,
    totals: SearchResult,
}

struct Walk<'a> {
    request: &'a SearchRequest,
    selection: Selection,
    root: usize,
    deadline: Option<Instant>,
    abandoned: CancellationToken,
    state: Mutex<State>,
    changed: Condvar,
}

impl Walk<'_> {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_abandoned(&self) -> bool {
        self.abandoned.is_cancelled()
    }

    fn must_stop(&self) -> bool {
        let stop = self.deadline.is_some_and(|end| Instant::now() >= end) || self.is_abandoned();
        if stop {
            self.lock().totals.timed_out = true;
        }
        stop
    }

    /// Each thread has a pattern of its own, since threads that share one contend for its caches.
    fn work(&self, pattern: Option<Pattern>) {
        let mut buffer = vec![0; CHUNK];
        while let Some((job, _busy)) = self.next_job() {
            match job {
                _ if self.must_stop() => {}
                Job::Dir(dir, rules) => self.enter(&dir, rules),
                Job::Files(files) => {
                    files
                        .into_iter()
                        .for_each(|file| self.count(file, pattern.as_ref(), &mut buffer));
                }
            }
        }
    }

    fn next_job(&self) -> Option<(Job, Busy<'_>)> {
        let mut state = self.lock();
        loop {
            if let Some(job) = state.jobs.pop() {
                state.busy += 1;
                return Some((job, Busy(self)));
            }
            if state.busy == 0 {
                return None;
            }
            state.idle += 1;
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.idle -= 1;
        }
    }

    fn enter(&self, dir: &[u8], rules: Arc<Rules>) {
        let Ok(listing) = list(dir) else {
            self.lock().totals.unreadable += 1;
            return;
        };
        let (mut entries, mut hidden) = (Vec::new(), Vec::new());
        for entry in listing.map_while(io::Result::ok) {
            let name = entry.file_name();
            match entry.file_type() {
                Ok(kind) if kind.is_dir() || kind.is_file() => {
                    entries.push(([dir, name.as_bytes()].concat(), kind.is_dir()));
                }
                _ => {}
            }
            if name.as_bytes().starts_with(b".") {
                hidden.push(name);
            }
        }
        let rules = rules.enter(dir, &ignore_files(dir, |name| hidden.iter().any(|h| h == name)));
        let (mut jobs, mut files) = (Vec::new(), Vec::new());
        for (mut path, is_dir) in entries {
            if !self.selection.admits(&rules, &path, self.root, is_dir) {
                continue;
            }
            if is_dir {
                path.push(b'/');
                jobs.push(Job::Dir(path, rules.clone()));
            } else {
                files.push(path);
                if files.len() == BATCH {
                    jobs.push(Job::Files(std::mem::take(&mut files)));
                }
            }
        }
        jobs.push(Job::Files(files));
        self.lock().jobs.append(&mut jobs);
    }

    fn count(&self, path: Vec<u8>, pattern: Option<&Pattern>, buffer: &mut [u8]) {
        let mut count = 0;
        if let Some(pattern) = pattern {
            let mut unchecked = 0;
            let outcome = read(&path, buffer, |block| {
                count += pattern.count(block);
                unchecked += block.len().max(1);
                unchecked < CHUNK || {
                    unchecked = 0;
                    !self.must_stop()
                }
            });
            match outcome {
                Ok(Content::Text) if count > 0 => {}
                Ok(_) => return,
                Err(_) => return self.lock().totals.unreadable += 1,
            }
        }
        // No row is shorter than a byte.
        let most = self.request.limit.min(SearchRequest::MAX_PAGE as u64);
        let mut state = self.lock();
        state.totals.total_files += 1;
        state.totals.total_lines += count;
        state.leading.insert(path, count);
        if state.leading.len() as u64 > self.request.offset.saturating_add(most) {
            state.leading.pop_last();
        }
    }
}

/// Marks a job as under way. It ends on drop, so that a panic leaves no thread waiting.
struct Busy<'a>(&'a Walk<'a>);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.busy -= 1;
        if state.idle > 0 {
            self.0.changed.notify_all();
        }
    }
}

/// The `.` makes it fail on a directory that can be read and not entered.
fn list(dir: &[u8]) -> io::Result<fs::ReadDir> {
    fs::read_dir(as_path(&[dir, b"."].concat()))
}

fn ignore_files(dir: &[u8], may_hold: impl Fn(&str) -> bool) -> IgnoreFiles {
    let text = |name: &str| {
        let mut text = Vec::new();
        if may_hold(name.split('/').next().unwrap_or(name)) {
            let path = [dir, name.as_bytes()].concat();
            if as_path(&path).is_file() {
                let _ = open(&path).map(|f| f.take(MAX_IGNORE_FILE as u64).read_to_end(&mut text));
            }
        }
        text
    };
    let is_repository = may_hold(".git") && as_path(dir).join(".git").exists();
    IgnoreFiles { texts: IGNORE_FILES.map(text), is_repository }
}

/// Does not wait if the file has become a FIFO since it was listed.
fn open(path: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

enum Content {
    Text,
    Binary,
}

/// Gives the file's lines to `take`, in blocks, for as long as it answers true.
fn read(
    path: &[u8],
    buffer: &mut [u8],
    mut take: impl FnMut(&[u8]) -> bool,
) -> io::Result<Content> {
    let (mut file, mut text, mut goes_on) = (open(path)?, Text::new(), true);
    while goes_on && !text.is_binary() {
        match file.read(buffer) {
            Ok(0) => {
                text.finish(&mut |block| _ = take(block));
                break;
            }
            Ok(size) => text.feed(&buffer[..size], &mut |block| goes_on &= take(block)),
            Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
            Err(why) => return Err(why),
        }
    }
    Ok(if text.is_binary() { Content::Binary } else { Content::Text })
}
