//! The host's part of a remote search: it picks the files and matches their lines.
//!
//! The amount of work depends on the request and on the target, so it runs on a thread of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::super::page::{Matches, Page};
use super::super::pattern::{Matcher, Pattern};
use super::super::request::{context, refusal};
use super::super::sections::{Sections, garbled};
use super::super::select::{Entry, IgnoreFiles, Kind, MAX_IGNORE_FILE, Rules, Selection};
use super::super::stop::Stop;
use super::super::text::{self, Blocks, Text, UTF8_BOM};
use super::messages::{RemoteRequest, Scan, Walk};
use errand_contract::{
    Error, ErrorKind, Miss, Reader, Result, SearchMode, SearchRequest, SearchResult,
};

/// How many entries the first walk may list. Each later walk may list more, up to `MAX_BUDGET`.
const FIRST_BUDGET: usize = 2000;
const MAX_BUDGET: usize = 32_000;
/// The most bytes of paths in one request.
const MAX_ASKED: usize = 256 << 10;
/// With more files than this waiting, list only the directories needed to start scanning them.
const MANY_FILES: usize = 50_000;
/// The most bytes of one walk's answer, and also of all the paths that are waiting.
const MAX_HELD: usize = 128 << 20;
/// The overhead charged for each waiting path, besides its bytes.
const PATH_COST: usize = 64;

/// A request for the target, and where its answer goes.
pub(super) type PendingRequest = (RemoteRequest, oneshot::Sender<Result<Reader>>);

pub(super) fn search(
    request: &SearchRequest,
    questions: mpsc::UnboundedSender<PendingRequest>,
    stop: &Stop,
) -> Result<SearchResult> {
    let is_for_names = request.mode == SearchMode::Names;
    let selection = Selection::new(request)?;
    let pattern = (!is_for_names).then(|| Pattern::new(&request.pattern)).transpose()?;
    let mut search = Search {
        questions,
        stop,
        request,
        selection,
        matcher: pattern.as_ref().map(|pattern| pattern.matcher(stop)),
        page: Page::new(request),
        root: 0,
        held: 0,
        dirs: BTreeMap::new(),
        files: BTreeSet::new(),
    };
    let outcome = search.run();
    let mut result = search.page.result;
    result.timed_out = stop.has_cut();
    if result.total_files == 0 {
        result.misses = search.selection.misses.list();
    }
    if result.timed_out { Ok(result) } else { outcome.map(|()| result) }
}

struct Search<'a> {
    questions: mpsc::UnboundedSender<PendingRequest>,
    stop: &'a Stop,
    request: &'a SearchRequest,
    selection: Selection,
    matcher: Option<Matcher<'a>>,
    page: Page<'a>,
    /// The length of the root's path.
    root: usize,
    /// The memory that `dirs` and `files` take, in bytes.
    held: usize,
    /// The directories yet to list, with the rules that they inherit.
    dirs: BTreeMap<Vec<u8>, Arc<Rules>>,
    /// The files yet to scan.
    files: BTreeSet<Vec<u8>>,
}

#[derive(Default)]
struct Listing {
    dir: Vec<u8>,
    is_above: bool,
    is_unreadable: bool,
    ignores: IgnoreFiles,
    entries: Vec<Entry>,
}

impl Search<'_> {
    fn ask(&self, ask: RemoteRequest) -> Result<Reader> {
        let (reply, answer) = oneshot::channel();
        // Sending fails only if the search has been stopped, which `wait` then reports.
        let _ = self.questions.send((ask, reply));
        self.stop.wait(answer)?.map_err(|_| garbled())?
    }

    fn run(&mut self) -> Result<()> {
        let mut budget = FIRST_BUDGET;
        self.begin()?;
        while !self.dirs.is_empty() {
            let is_crowded = self.files.len() > MANY_FILES;
            if is_crowded || self.matcher.is_none() {
                self.scan_ready()?;
            }
            budget = if is_crowded { FIRST_BUDGET } else { MAX_BUDGET.min(budget * 4) };
            let dirs = self.dirs.keys().take(if is_crowded { 16 } else { budget });
            let dirs = dirs.map(Vec::as_slice).take_while(within(MAX_ASKED));
            let dirs = Vec::from_iter(dirs.map(<[u8]>::to_vec));
            let first = dirs[0].clone();
            let answer = self.ask(RemoteRequest::Walk(Walk { is_first: false, dirs, budget }))?;
            self.listings(answer)?.into_iter().try_for_each(|one| self.enter(one))?;
            if self.dirs.contains_key(&first) {
                return Err(garbled());
            }
        }
        self.scan_ready()
    }

    fn begin(&mut self) -> Result<()> {
        let path = self.request.path.as_bytes();
        let walk = Walk { is_first: true, dirs: vec![path.to_vec()], budget: FIRST_BUDGET };
        let answer = self.ask(RemoteRequest::Walk(walk))?;
        let (above, below): (Vec<_>, Vec<_>) =
            self.listings(answer)?.into_iter().partition(|listing| listing.is_above);
        let Some(root) = below.first() else {
            self.root = path.len();
            self.files.extend(self.selection.admits_named(path).then(|| path.to_vec()));
            return Ok(());
        };
        if root.is_unreadable {
            return Err(refusal(self.request, ErrorKind::Permission));
        }
        if !above.iter().all(|parent| root.dir.starts_with(&parent.dir)) {
            return Err(garbled());
        }
        self.root = root.dir.len();
        let parents = above.into_iter().take_while(|_| !self.stop.is_due());
        let rules = Rules::above(parents.map(|parent| (parent.dir, parent.ignores)), &root.dir);
        self.dirs.insert(root.dir.clone(), rules);
        below.into_iter().try_for_each(|listing| self.enter(listing))
    }

    /// Reads the answer to a walk. It holds no listing if the root is a file.
    fn listings(&self, answer: Reader) -> Result<Vec<Listing>> {
        let mut records = Sections::new(answer, b"\0", self.stop);
        let (mut all, mut bytes) = (Vec::<Listing>::new(), 0);
        loop {
            let record = records.next(1 + MAX_IGNORE_FILE)?;
            let (&letter, text) = record.split_first().ok_or_else(garbled)?;
            bytes += text.len() + size_of::<Listing>();
            self.check_size(bytes)?;
            match (letter, all.last_mut()) {
                (b'Z', Some(_)) | (b'F', None) => return Ok(all),
                (b'N', None) => return Err(refusal(self.request, ErrorKind::NotFound)),
                (b'P', None) => return Err(refusal(self.request, ErrorKind::Permission)),
                (b'S', None) => return Err(refusal(self.request, ErrorKind::NotRegular)),
                (b'A' | b'D', _) if text.ends_with(b"/") => {
                    let is_above = letter == b'A';
                    all.push(Listing { dir: text.to_vec(), is_above, ..Listing::default() });
                }
                (b'U', Some(last)) => last.is_unreadable = true,
                (b'g', Some(last)) => last.ignores.is_repository = true,
                (b'0'..=b'3', Some(last)) => {
                    last.ignores.texts[usize::from(letter - b'0')] = text.to_vec();
                }
                (b'f' | b'd' | b'l' | b'o', Some(last)) if is_name(text) => {
                    let kind = match letter {
                        b'f' => Kind::File,
                        b'd' => Kind::Dir,
                        b'l' => Kind::LinkToDir,
                        _ => Kind::Other,
                    };
                    last.entries.push((text.to_vec(), kind));
                }
                _ => return Err(garbled()),
            }
        }
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes > MAX_HELD {
            let why = "a directory there is too large to search: name a path inside it";
            return Err(Error::new(ErrorKind::TooLarge, format!("{}: {why}", self.request.path)));
        }
        Ok(())
    }

    fn enter(&mut self, listing: Listing) -> Result<()> {
        // Skip a directory that the host does not expect. The target has no ignore rules, so it
        // lists ignored directories too.
        let Some(rules) = self.dirs.remove(&listing.dir) else { return Ok(()) };
        self.held = self.held.saturating_sub(listing.dir.len() - 1 + PATH_COST);
        self.page.result.unreadable += u64::from(listing.is_unreadable);
        self.stop.check()?;
        let mut rules = rules.enter(&listing.dir, &listing.ignores);
        if listing.dir.len() == self.root {
            rules = rules.unless_total(&listing.dir, &listing.entries);
        }
        for (name, kind) in listing.entries {
            self.stop.check()?;
            let mut path = [listing.dir.as_slice(), &name].concat();
            if !self.selection.admits(&rules, &path, self.root, kind) {
                continue;
            }
            self.held += path.len() + PATH_COST;
            self.check_size(self.held)?;
            if kind == Kind::Dir {
                path.push(b'/');
                self.dirs.insert(path, rules.clone());
            } else {
                self.files.insert(path);
            }
        }
        Ok(())
    }

    /// Scans the files whose place in the sort order is final, because they come before every
    /// directory that is still to be listed.
    fn scan_ready(&mut self) -> Result<()> {
        let later = self.dirs.keys().next().map(|dir| self.files.split_off(dir));
        let ready = std::mem::replace(&mut self.files, later.unwrap_or_default());
        let ready = Vec::from_iter(ready);
        self.held = self.held.saturating_sub(ready.iter().map(|path| path.len() + PATH_COST).sum());
        let mut rest = ready.as_slice();
        while !rest.is_empty() {
            let fit = rest.iter().map(Vec::as_slice).take_while(within(MAX_ASKED)).count();
            self.scan(&rest[..fit])?;
            rest = &rest[fit..];
        }
        Ok(())
    }

    fn scan(&mut self, files: &[Vec<u8>]) -> Result<()> {
        let Some(pattern) = self.matcher.as_ref().map(|matcher| matcher.pattern) else {
            for path in files {
                self.page.add(self.page.file(&path[self.root..]));
            }
            return Ok(());
        };
        let scan = self.scan_of(files, pattern);
        let is_seeking = scan.literals.is_some() && (scan.seeks_binary || scan.seeks_encoding);
        let survey = is_seeking.then(|| scan.clone());
        let mark = scan.mark.clone();
        self.read(files, &mark, self.ask(RemoteRequest::Scan(scan))?)?;
        if let Some(survey) = survey.filter(|_| self.page.result.total_files == 0) {
            self.read(files, &mark, self.ask(RemoteRequest::Survey(survey))?)?;
        }
        Ok(())
    }

    fn scan_of(&self, files: &[Vec<u8>], pattern: &Pattern) -> Scan {
        let seeks = |miss| self.page.result.total_files == 0 && !self.selection.misses.has(miss);
        let is_named = files.iter().all(|path| path.len() == self.root);
        Scan {
            files: files.to_vec(),
            is_named,
            literals: pattern.literals.clone(),
            context: context(self.request),
            mark: errand_contract::random_hex(32),
            seeks_binary: !is_named && seeks(Miss::Binary),
            seeks_encoding: pattern.needs_encoding && seeks(Miss::Encoding),
        }
    }

    /// Reads the answer to a scan or a survey. If time runs out inside a file, its matches count.
    fn read(&mut self, files: &[Vec<u8>], mark: &str, answer: Reader) -> Result<()> {
        let Self { matcher: Some(matcher), page, selection, root, stop, .. } = self else {
            return Ok(());
        };
        let mut sections = Sections::new(answer, mark.as_bytes(), stop);
        let (misses, mut last) = (&selection.misses, None::<(&[u8], Matches)>);
        let conclude = |page: &mut Page, last: Option<(&[u8], Matches)>| {
            if let Some((path, matches)) = last {
                misses.record_clues(matches.signs, path);
                page.add(matches);
            }
        };
        let outcome = (|| loop {
            let heading = sections.next(32)?;
            let (&letter, digits) = heading.split_first().ok_or_else(garbled)?;
            if letter == b'Z' {
                return Ok(());
            }
            let index = number(digits).and_then(|index| usize::try_from(index).ok());
            let path = &index.and_then(|index| files.get(index)).ok_or_else(garbled)?[*root..];
            if letter == b'E' {
                misses.content(Miss::Encoding, path);
                sections.next(0)?;
                continue;
            }
            conclude(page, last.take().filter(|(last, _)| *last != path));
            let (_, matches) = last.insert((path, page.file(path)));
            let is_text = match letter {
                b'W' => whole(&mut sections, Text::new(path.is_empty()), matcher, matches)?,
                b'L' => numbered(&mut sections, matcher, matches).map(|()| true)?,
                b'B' | b'U' => sections.next(0).map(|_| false)?,
                _ => return Err(garbled()),
            };
            if letter == b'U' {
                page.result.unreadable += 1;
            } else if !is_text {
                misses.content(Miss::Binary, path);
            }
            last.take_if(|_| !is_text);
        })();
        conclude(page, last);
        outcome
    }
}

/// A filter that accepts paths until their total passes `most` bytes. It always accepts the first.
fn within(most: usize) -> impl FnMut(&&[u8]) -> bool {
    let mut used = 0;
    move |path| {
        used += path.len();
        used - path.len() < most
    }
}

fn is_name(text: &[u8]) -> bool {
    !matches!(text, b"" | b"." | b"..") && !text.contains(&b'/')
}

fn number(digits: &[u8]) -> Option<u64> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

/// Reads a body that is a whole file, and says whether it is text.
fn whole(
    body: &mut Sections,
    mut text: Text,
    matcher: &mut Matcher,
    matches: &mut Matches,
) -> Result<bool> {
    while let Some(chunk) = body.chunk()? {
        text.feed(&chunk, &mut |block| matches.block(matcher, block));
    }
    text.finish(&mut |block| matches.block(matcher, block));
    matches.signs.encoding |= text.is_unmarked_utf16();
    Ok(!text.is_binary())
}

/// Reads a body of numbered lines.
fn numbered(body: &mut Sections, matcher: &mut Matcher, matches: &mut Matches) -> Result<()> {
    let mut blocks = Blocks::new(SearchRequest::MAX_LINE + 32);
    let mut take = |block: &[u8]| {
        for line in text::lines(block) {
            let digits = line.iter().take_while(|byte| byte.is_ascii_digit()).count();
            // grep sets groups apart with a line that has no number.
            let (Some(number), Some(mut line)) = (number(&line[..digits]), line.get(digits + 1..))
            else {
                continue;
            };
            if number == 1 {
                line = line.strip_prefix(UTF8_BOM).unwrap_or(line);
            }
            let line = &line[..line.len().min(SearchRequest::MAX_LINE)];
            matches.line(matcher, number, line);
        }
    };
    while let Some(chunk) = body.chunk()? {
        blocks.feed(&chunk, &mut take);
    }
    blocks.finish(&mut take);
    Ok(())
}
