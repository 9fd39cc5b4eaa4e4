//! The search of a target that walks and prefilters. A small tree takes two round trips.
//!
//! **A walk** lists directories breadth first until its budget of entries is spent, and enters no
//! hidden one unasked. The host applies the ignore rules and asks for what is left, so an ignored
//! directory costs at most a share of one budget. The answer is records, each a letter, its text
//! and a NUL:
//!
//! | Record | Meaning |
//! |---|---|
//! | `N`, `P`, `S` | the root is missing, is forbidden, is a special file |
//! | `F` | the root is a regular file |
//! | `A` path | a directory above the root, from the outermost |
//! | `D` path | a directory, with no symlink in its path and a slash at its end; the root is first |
//! | `U` | it cannot be listed |
//! | `g` | it holds `.git` |
//! | `0` to `3` text | it holds that one of the ignore files; the text has its NULs removed |
//! | `f` name, `d` name | it holds that regular file, that directory |
//! | `Z` | the end |
//!
//! **A scan** answers with sections, each ended by a random mark. A heading is a letter and the
//! index of a file, and a body follows it as the next section:
//!
//! | Heading | Body |
//! |---|---|
//! | `W` | the whole file |
//! | `L` | the lines that hold a literal and their context, as `grep -n` prints them |
//! | `B`, `U` | empty: whatever came before, the file is binary, is unreadable |
//! | `Z` | none: the end |

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use async_trait::async_trait;

pub(crate) use super::literals::Literals;
use super::page::{Matches, Page};
use super::sections::{Sections, garbled};
pub(crate) use super::select::{IGNORE_FILES, MAX_IGNORE_FILE};
use super::select::{IgnoreFiles, Rules, Selection};
use super::text::{self, Blocks, Pattern, Text, UTF8_BOM};
use super::{SearchMode, SearchRequest, SearchResult};
use crate::{Error, ErrorKind, Reader, Result};

/// The entries that the first walk may list. Each later one may list more, up to the most.
const FIRST_BUDGET: usize = 2000;
const MAX_BUDGET: usize = 32_000;
/// The most bytes of paths in one request.
const MAX_ASKED: usize = 256 << 10;
/// With more files than this in hand, the walk goes no wider than it must to get them scanned.
const CROWD: usize = 50_000;
/// The most bytes that the answer to one walk may take, and that the paths in hand may take.
const MAX_HELD: usize = 128 << 20;
/// What a path in hand takes besides its bytes.
const PATH_COST: usize = 64;

/// A request to list directories.
pub(crate) struct Walk<'a> {
    /// Whether `dirs` is the root alone, which may be a file or hold symlinks.
    pub is_first: bool,
    pub dirs: Vec<&'a [u8]>,
    pub budget: usize,
}

/// A request for the lines of files that may match.
pub(crate) struct Scan<'a> {
    pub files: &'a [Vec<u8>],
    /// With none, every line may match.
    pub literals: Option<&'a Literals>,
    pub context: usize,
    pub mark: &'a str,
}

/// The two things that a target does for a search. Dropping the answer abandons the work.
#[async_trait]
pub(crate) trait Target: Sync {
    async fn walk(&self, walk: Walk<'_>) -> Result<Reader>;
    async fn scan(&self, scan: Scan<'_>) -> Result<Reader>;
}

pub(crate) async fn search(target: &dyn Target, request: &SearchRequest) -> Result<SearchResult> {
    request.validate()?;
    let is_for_names = request.mode == SearchMode::Names;
    let selection = Selection::new(request)?;
    let pattern = (!is_for_names).then(|| Pattern::new(&request.pattern)).transpose()?;
    let mut search = Search {
        target,
        request,
        selection,
        literals: pattern.as_ref().and_then(Pattern::literals),
        pattern,
        page: Page::new(request),
        root: 0,
        held: 0,
        dirs: BTreeMap::new(),
        files: BTreeSet::new(),
    };
    match in_time(request.timeout, search.run()).await {
        Some(outcome) => outcome?,
        None => search.page.result.timed_out = true,
    }
    Ok(search.page.result)
}

/// A timeout that also reads the clock, since a busy runtime fires its timers late.
async fn in_time<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let (began, mut work) = (Instant::now(), pin!(tokio::time::timeout(limit, work)));
    poll_fn(|context| {
        if began.elapsed() >= limit {
            return Poll::Ready(None);
        }
        work.as_mut().poll(context).map(Result::ok)
    })
    .await
}

struct Search<'a> {
    target: &'a dyn Target,
    request: &'a SearchRequest,
    selection: Selection,
    pattern: Option<Pattern>,
    literals: Option<Literals>,
    page: Page<'a>,
    /// The length of the root's path.
    root: usize,
    /// What `dirs` and `files` take.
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
    entries: Vec<(Vec<u8>, bool)>,
}

impl Search<'_> {
    async fn run(&mut self) -> Result<()> {
        let mut budget = FIRST_BUDGET;
        self.begin().await?;
        while !self.dirs.is_empty() {
            let is_crowded = self.files.len() > CROWD;
            if is_crowded || self.pattern.is_none() {
                self.scan_ready().await?;
            }
            budget = if is_crowded { FIRST_BUDGET } else { MAX_BUDGET.min(budget * 4) };
            let dirs = self.dirs.keys().take(if is_crowded { 16 } else { budget });
            let dirs: Vec<_> = dirs.map(Vec::as_slice).take_while(within(MAX_ASKED)).collect();
            let first = dirs[0].to_vec();
            let answer = self.target.walk(Walk { is_first: false, dirs, budget }).await?;
            self.listings(answer).await?.into_iter().try_for_each(|one| self.enter(one))?;
            if self.dirs.contains_key(&first) {
                return Err(garbled());
            }
        }
        self.scan_ready().await
    }

    async fn begin(&mut self) -> Result<()> {
        let path = self.request.path.as_bytes();
        let walk = Walk { is_first: true, dirs: vec![path], budget: FIRST_BUDGET };
        let answer = self.target.walk(walk).await?;
        let (above, below): (Vec<_>, Vec<_>) =
            self.listings(answer).await?.into_iter().partition(|listing| listing.is_above);
        let Some(root) = below.first() else {
            self.root = path.len();
            self.files.extend(self.selection.admits_named(path).then(|| path.to_vec()));
            return Ok(());
        };
        if root.is_unreadable {
            return Err(self.request.refusal(ErrorKind::Permission));
        }
        if !above.iter().all(|parent| root.dir.starts_with(&parent.dir)) {
            return Err(garbled());
        }
        self.root = root.dir.len();
        let rules = Rules::above(above.into_iter().map(|parent| (parent.dir, parent.ignores)));
        self.dirs.insert(root.dir.clone(), rules);
        below.into_iter().try_for_each(|listing| self.enter(listing))
    }

    /// Reads the answer to a walk. It holds no listing if the root is a file.
    async fn listings(&self, answer: Reader) -> Result<Vec<Listing>> {
        let mut records = Sections::new(answer, b"\0");
        let (mut all, mut bytes) = (Vec::<Listing>::new(), 0);
        loop {
            let record = records.next(1 + MAX_IGNORE_FILE).await?;
            let (&letter, text) = record.split_first().ok_or_else(garbled)?;
            bytes += text.len() + size_of::<Listing>();
            self.check_size(bytes)?;
            match (letter, all.last_mut()) {
                (b'Z', Some(_)) | (b'F', None) => return Ok(all),
                (b'N', None) => return Err(self.request.refusal(ErrorKind::NotFound)),
                (b'P', None) => return Err(self.request.refusal(ErrorKind::Permission)),
                (b'S', None) => return Err(self.request.refusal(ErrorKind::NotRegular)),
                (b'A' | b'D', _) if text.ends_with(b"/") => {
                    let is_above = letter == b'A';
                    all.push(Listing { dir: text.to_vec(), is_above, ..Listing::default() });
                }
                (b'U', Some(last)) => last.is_unreadable = true,
                (b'g', Some(last)) => last.ignores.is_repository = true,
                (b'0'..=b'3', Some(last)) => {
                    last.ignores.texts[usize::from(letter - b'0')] = text.to_vec();
                }
                (b'f' | b'd', Some(last)) if is_name(text) => {
                    last.entries.push((text.to_vec(), letter == b'd'));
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
        // The target could not know that the directory is ignored.
        let Some(rules) = self.dirs.remove(&listing.dir) else { return Ok(()) };
        self.held = self.held.saturating_sub(listing.dir.len() - 1 + PATH_COST);
        self.page.result.unreadable += u64::from(listing.is_unreadable);
        let rules = rules.enter(&listing.dir, &listing.ignores);
        for (name, is_dir) in listing.entries {
            let mut path = [listing.dir.as_slice(), &name].concat();
            if !self.selection.admits(&rules, &path, self.root, is_dir) {
                continue;
            }
            self.held += path.len() + PATH_COST;
            self.check_size(self.held)?;
            if is_dir {
                path.push(b'/');
                self.dirs.insert(path, rules.clone());
            } else {
                self.files.insert(path);
            }
        }
        Ok(())
    }

    /// Scans the files that sort before all that is yet to be listed.
    async fn scan_ready(&mut self) -> Result<()> {
        let later = self.dirs.keys().next().map(|dir| self.files.split_off(dir));
        let ready = std::mem::replace(&mut self.files, later.unwrap_or_default());
        let ready = Vec::from_iter(ready);
        self.held = self.held.saturating_sub(ready.iter().map(|path| path.len() + PATH_COST).sum());
        let mut rest = ready.as_slice();
        while !rest.is_empty() {
            let fit = rest.iter().map(Vec::as_slice).take_while(within(MAX_ASKED)).count();
            self.scan(&rest[..fit]).await?;
            rest = &rest[fit..];
        }
        Ok(())
    }

    async fn scan(&mut self, files: &[Vec<u8>]) -> Result<()> {
        let Some(pattern) = &self.pattern else {
            for path in files {
                self.page.add(self.page.file(&path[self.root..]));
            }
            return Ok(());
        };
        let (mark, literals) = (crate::random_hex(32), self.literals.as_ref());
        let scan = Scan { files, literals, context: self.request.context(), mark: &mark };
        let mut sections = Sections::new(self.target.scan(scan).await?, mark.as_bytes());
        let mut last: Option<(usize, Matches)> = None;
        loop {
            let heading = sections.next(32).await?;
            let (&letter, digits) = heading.split_first().ok_or_else(garbled)?;
            let index = number(digits).and_then(|index| usize::try_from(index).ok());
            if let Some((_, matches)) = last.take().filter(|(last, _)| Some(*last) != index) {
                self.page.add(matches);
            }
            if letter == b'Z' {
                return Ok(());
            }
            let index = index.filter(|index| *index < files.len()).ok_or_else(garbled)?;
            let mut matches = self.page.file(&files[index][self.root..]);
            let is_text = match letter {
                b'W' => whole(&mut sections, pattern, &mut matches).await?,
                b'L' => numbered(&mut sections, pattern, &mut matches).await.map(|()| true)?,
                b'B' | b'U' => sections.next(0).await.map(|_| false)?,
                _ => return Err(garbled()),
            };
            self.page.result.unreadable += u64::from(letter == b'U');
            last = is_text.then_some((index, matches));
        }
    }
}

/// Admits paths until they have passed `most` bytes, and so always the first.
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
async fn whole(body: &mut Sections, pattern: &Pattern, matches: &mut Matches) -> Result<bool> {
    let mut text = Text::new();
    while let Some(chunk) = body.chunk().await? {
        text.feed(&chunk, &mut |block| matches.block(pattern, block));
    }
    text.finish(&mut |block| matches.block(pattern, block));
    Ok(!text.is_binary())
}

/// Reads a body of numbered lines.
async fn numbered(body: &mut Sections, pattern: &Pattern, matches: &mut Matches) -> Result<()> {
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
            matches.line(number, line, pattern.matches(line));
        }
    };
    while let Some(chunk) = body.chunk().await? {
        blocks.feed(&chunk, &mut take);
    }
    blocks.finish(&mut take);
    Ok(())
}

#[cfg(test)]
mod tests;
