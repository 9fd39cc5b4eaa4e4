//! Searches this machine's own disk. It counts matches on every core, and then reads the lines of
//! the requested page.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::fs::{Mode, OFlags};
use tokio_util::sync::CancellationToken;

use super::glob::as_path;
use super::misses::MissClues;
use super::page::Page;
use super::pattern::{Matcher, Pattern};
use super::request::{refusal, validate};
use super::select::{Entry, IGNORE_FILES, IgnoreFiles, Kind, MAX_IGNORE_FILE, Rules, Selection};
use super::stop::Stop;
use super::text::Text;
use errand_contract::{
    Error, ErrorKind, FoundFile, Miss, Result, SearchMode, SearchRequest, SearchResult,
};

const MAX_THREADS: usize = 12;
const CHUNK: usize = 64 << 10;
/// How many files a thread takes at a time.
const BATCH: usize = 32;
/// The least time for reading the page's lines, if counting has used up the limit.
const MIN_GRACE: Duration = Duration::from_millis(250);

/// Searches the files of the machine on which this runs. Dropping the future stops the search.
pub async fn search_host(request: SearchRequest) -> Result<SearchResult> {
    let abandoned = CancellationToken::new();
    let _on_drop = abandoned.clone().drop_guard();
    let work = tokio::task::spawn_blocking(move || search(&request, abandoned));
    work.await.map_err(|why| Error::new(ErrorKind::Other, format!("the search failed: {why}")))?
}

fn search(request: &SearchRequest, abandoned: CancellationToken) -> Result<SearchResult> {
    validate(request)?;
    let stop = Stop::new(request.timeout, abandoned);
    let selection = Selection::new(request)?;
    let is_for_names = request.mode == SearchMode::Names;
    let pattern = (!is_for_names).then(|| Pattern::new(&request.pattern)).transpose()?;
    let (root, first) = begin(request, &selection)?;
    let walk = Walk {
        request,
        selection,
        root: root.len(),
        stop,
        state: Mutex::new(State { jobs: vec![first], ..State::default() }),
        changed: Condvar::new(),
    };
    let most = if pattern.as_ref().is_some_and(Pattern::is_large) { 2 } else { MAX_THREADS };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(most);
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread cannot be started, the search still works, only more slowly.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || walk.work(pattern.as_ref()));
        }
        walk.work(pattern.as_ref());
    });

    let State { leading, totals: mut result, .. } = std::mem::take(&mut *walk.state.lock());
    let grace = walk.stop.extended(MIN_GRACE.max(request.timeout / 10));
    result.files = walk.page(leading, pattern.as_ref(), &grace);
    result.timed_out = walk.stop.has_cut() || grace.has_cut();
    if result.total_files == 0 {
        result.misses = walk.selection.misses.list();
    }
    Ok(result)
}

/// The real path of what the request names, and the job that starts on it.
fn begin(request: &SearchRequest, selection: &Selection) -> Result<(Vec<u8>, Job)> {
    let refuse = |why: io::Error| match why.kind() {
        io::ErrorKind::PermissionDenied => refusal(request, ErrorKind::Permission),
        _ => refusal(request, ErrorKind::NotFound),
    };
    let real = fs::canonicalize(&request.path).map_err(refuse)?;
    let kind = fs::metadata(&real).map_err(refuse)?.file_type();
    let mut root = real.into_os_string().into_vec();
    if kind.is_file() {
        open(&root).map_err(refuse)?;
        let is_wanted = !selection.skips(&root) && selection.admits_named(request.path.as_bytes());
        return Ok((root.clone(), Job::Files(Vec::from_iter(is_wanted.then_some(root)))));
    }
    if !kind.is_dir() {
        return Err(refusal(request, ErrorKind::NotRegular));
    }
    if root != b"/" {
        root.push(b'/');
    }
    list(&root).map_err(refuse)?;
    let parents = memchr::memchr_iter(b'/', &root[..root.len() - 1]).map(|end| &root[..=end]);
    let rules = Rules::above(parents.map(|dir| (dir.to_vec(), ignore_files(dir, |_| true))), &root);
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
    /// The first matching files in path order, as many as the page could need, with their counts.
    leading: BTreeMap<Vec<u8>, u64>,
    totals: SearchResult,
}

/// What the threads of one search share.
struct Walk<'a> {
    request: &'a SearchRequest,
    selection: Selection,
    root: usize,
    stop: Stop,
    state: Mutex<State>,
    changed: Condvar,
}

impl Walk<'_> {
    fn work(&self, pattern: Option<&Pattern>) {
        let mut matcher = pattern.map(|pattern| pattern.matcher(&self.stop));
        let mut buffer = vec![0; CHUNK];
        while let Some((job, _busy)) = self.next_job() {
            match job {
                Job::Dir(..) if self.stop.is_due() => {}
                Job::Dir(dir, rules) => self.enter(&dir, rules),
                Job::Files(files) => {
                    for file in files.into_iter().take_while(|_| !self.stop.is_due()) {
                        self.count(file, matcher.as_mut(), &mut buffer);
                    }
                }
            }
        }
    }

    fn next_job(&self) -> Option<(Job, Busy<'_>)> {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop() {
                state.busy += 1;
                return Some((job, Busy(self)));
            }
            if state.busy == 0 {
                return None;
            }
            state.idle += 1;
            self.changed.wait(&mut state);
            state.idle -= 1;
        }
    }

    fn enter(&self, dir: &[u8], rules: Arc<Rules>) {
        let Ok(listing) = list(dir) else {
            self.state.lock().totals.unreadable += 1;
            return;
        };
        let mut entries = Vec::new();
        for entry in listing.take_while(|_| !self.stop.is_due()) {
            let Ok(entry) = entry else {
                self.state.lock().totals.unreadable += 1;
                break;
            };
            entries.extend(classify(&entry));
        }
        let holds = |name: &str| entries.iter().any(|(held, _)| held == name.as_bytes());
        let mut rules = rules.enter(dir, &ignore_files(dir, holds));
        if dir.len() == self.root {
            rules = rules.unless_total(dir, &entries);
        }
        let (mut jobs, mut files) = (Vec::new(), Vec::new());
        for (name, kind) in entries.into_iter().take_while(|_| !self.stop.is_due()) {
            let mut path = [dir, &name].concat();
            // Skip an empty hidden directory, so that it is not reported as a reason for finding
            // nothing.
            let is_empty = || fs::read_dir(as_path(&path)).is_ok_and(|mut it| it.next().is_none());
            if kind == Kind::Dir && name.starts_with(b".") && name != b".git" && is_empty()
                || !self.selection.admits(&rules, &path, self.root, kind)
            {
                continue;
            }
            if kind == Kind::Dir {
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
        self.state.lock().jobs.append(&mut jobs);
    }

    fn count(&self, path: Vec<u8>, matcher: Option<&mut Matcher>, buffer: &mut [u8]) {
        let mut count = 0;
        if let Some(matcher) = matcher {
            let (misses, mut signs) = (&self.selection.misses, MissClues::default());
            let outcome = self.read(&path, buffer, &self.stop, |block| {
                count += matcher.count(block);
                if count == 0 {
                    signs.inspect_text(matcher.pattern, block);
                }
                true
            });
            match outcome {
                Ok(text) if text.is_binary() => {
                    return misses.content(Miss::Binary, &path[self.root..]);
                }
                Ok(text) if count == 0 => {
                    signs.encoding |= text.is_unmarked_utf16();
                    return misses.record_clues(signs, &path[self.root..]);
                }
                Ok(_) => {}
                Err(_) => return self.state.lock().totals.unreadable += 1,
            }
        }
        // Each row takes at least a byte, so a page has at most `MAX_PAGE` rows.
        let most = self.request.limit.min(SearchRequest::MAX_PAGE as u64);
        let mut state = self.state.lock();
        state.totals.total_files += 1;
        state.totals.total_lines += count;
        state.leading.insert(path, count);
        if state.leading.len() as u64 > self.request.offset.saturating_add(most) {
            state.leading.pop_last();
        }
    }

    /// Reads the lines of those files that are on the page.
    fn page(
        &self,
        leading: BTreeMap<Vec<u8>, u64>,
        pattern: Option<&Pattern>,
        stop: &Stop,
    ) -> Vec<FoundFile> {
        let (mut page, mut buffer) = (Page::new(self.request), vec![0; CHUNK]);
        let mut matcher = pattern.map(|pattern| pattern.matcher(stop));
        for (path, count) in leading {
            let mut matches = page.file(&path[self.root..]);
            if let Some(matcher) = matcher.as_mut().filter(|_| matches.expect(count)) {
                if stop.is_due() {
                    break;
                }
                // A file that has gone since it was counted has no lines to show.
                let _ = self.read(&path, &mut buffer, stop, |block| {
                    matches.block(matcher, block);
                    matches.wants_more()
                });
            }
            matches.found.count = count;
            page.add(matches);
        }
        page.result.files
    }

    /// Passes the file's lines to `take` in blocks, until `take` returns false.
    fn read(
        &self,
        path: &[u8],
        buffer: &mut [u8],
        stop: &Stop,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<Text> {
        let (mut file, mut text) = (open(path)?, Text::new(path.len() == self.root));
        let mut goes_on = true;
        while goes_on && !text.is_binary() {
            match file.read(buffer) {
                Ok(0) => {
                    text.finish(&mut |block| _ = take(block));
                    break;
                }
                Ok(_) if stop.is_due() => break,
                Ok(size) => text.feed(&buffer[..size], &mut |block| goes_on &= take(block)),
                Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
                Err(why) => return Err(why),
            }
        }
        Ok(text)
    }
}

/// Marks a job as under way. It ends on drop, so that a panic leaves no thread waiting.
struct Busy<'a>(&'a Walk<'a>);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.busy -= 1;
        if state.idle > 0 {
            self.0.changed.notify_all();
        }
    }
}

/// The trailing `.` makes this fail on a directory that is readable but not searchable.
fn list(dir: &[u8]) -> io::Result<fs::ReadDir> {
    fs::read_dir(as_path(&[dir, b"."].concat()))
}

/// Returns an entry's name and kind, or `None` if it has been removed since it was listed.
fn classify(entry: &fs::DirEntry) -> Option<Entry> {
    let kind = match entry.file_type().ok()? {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Dir,
        kind if kind.is_symlink() && entry.path().is_dir() => Kind::LinkToDir,
        _ => Kind::Other,
    };
    Some((entry.file_name().into_vec(), kind))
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

/// Opens a file without blocking, in case it has become a FIFO since it was listed.
fn open(path: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}
