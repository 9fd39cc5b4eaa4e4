//! Keeps the page that was asked for and counts the rest, given files in path order.

use std::collections::VecDeque;

use super::misses::MissClues;
use super::pattern::{Hit, Matcher};
use super::request::context;
use super::{text, window};
use errand_contract::{FoundFile, FoundLine, SearchMode, SearchRequest, SearchResult};

/// What a row costs besides its path and its text.
const ROW_BYTES: usize = 32;
/// The caller puts the root before each path. This many bytes of the root do not count toward the
/// page's size, so that a page usually does not depend on where the tree is.
const FREE_ROOT: usize = 256;

pub(super) struct Page<'a> {
    request: &'a SearchRequest,
    bytes: usize,
    pub result: SearchResult,
}

impl<'a> Page<'a> {
    pub fn new(request: &'a SearchRequest) -> Self {
        Self { request, bytes: 0, result: SearchResult::default() }
    }

    /// Starts on the next file. It counts only once it is given to [`add`](Self::add).
    pub fn file(&self, path: &[u8]) -> Matches {
        let mut found = FoundFile::default();
        found.path = String::from_utf8_lossy(path).into_owned();
        let (passed, end) = (self.result.total_lines, self.end());
        let wants_lines = matches!(self.request.mode, SearchMode::Lines { .. });
        Matches {
            row_bytes: found.path.len()
                + ROW_BYTES
                + self.request.path.len().saturating_sub(FREE_ROOT),
            found,
            signs: MissClues::default(),
            first: self.request.offset.saturating_sub(passed),
            end: if wants_lines { end.saturating_sub(passed) } else { 0 },
            context: context(self.request),
            bytes: self.bytes,
            number: 0,
            before: VecDeque::new(),
            after: 0,
        }
    }

    pub fn add(&mut self, matches: Matches) {
        let Matches { found, bytes, row_bytes, .. } = matches;
        if found.count == 0 && self.request.mode != SearchMode::Names {
            return;
        }
        let place = self.result.total_files;
        self.result.total_files += 1;
        self.result.total_lines += found.count;
        if let SearchMode::Lines { .. } = self.request.mode {
            self.bytes = bytes;
            self.result.files.extend(Some(found).filter(|found| !found.lines.is_empty()));
        } else if (self.request.offset..self.end()).contains(&place)
            && self.bytes < SearchRequest::MAX_PAGE
        {
            self.bytes += row_bytes;
            self.result.files.push(found);
        }
    }

    fn end(&self) -> u64 {
        self.request.offset.saturating_add(self.request.limit)
    }
}

/// The matches of one file.
pub(super) struct Matches {
    pub found: FoundFile,
    pub signs: MissClues,
    /// The page holds this file's matches `first..end`, counted from 0.
    first: u64,
    end: u64,
    context: usize,
    bytes: usize,
    /// What each row of this file costs besides its text.
    row_bytes: usize,
    /// The number of the last line seen.
    number: u64,
    before: VecDeque<FoundLine>,
    /// How many lines of context are still to be shown after the last match.
    after: usize,
}

impl Matches {
    /// Records that the file has `count` matches, and returns whether the page holds any of them.
    pub fn expect(&mut self, count: u64) -> bool {
        self.end = self.end.min(count);
        self.first < count && self.wants_more()
    }

    /// Whether a later line may still be on the page.
    pub fn wants_more(&self) -> bool {
        self.after > 0 || self.has_room()
    }

    fn has_room(&self) -> bool {
        self.found.count < self.end && self.bytes < SearchRequest::MAX_PAGE
    }

    /// Takes the next lines of the file.
    pub fn block(&mut self, matcher: &mut Matcher, block: &[u8]) {
        let mut rest = block;
        while let Some((place, hit)) = matcher.next(rest) {
            self.skip_block(&rest[..place.start]);
            self.number += 1;
            self.hit(matcher, &hit);
            rest = &rest[place.end..];
        }
        if self.found.count == 0 {
            self.signs.inspect_text(matcher.pattern, block);
        }
        if !matcher.is_stopped() {
            self.skip_block(rest);
        }
    }

    /// Takes a line. Lines may be left out if they neither match nor are near one that does.
    pub fn line(&mut self, matcher: &mut Matcher, number: u64, line: &[u8]) {
        self.number = number;
        if let Some(hit) = matcher.line(line) {
            self.hit(matcher, &hit);
        } else if !matcher.is_stopped() {
            self.signs.inspect_text(matcher.pattern, line);
            self.near(number, line);
        }
    }

    /// Takes a block in which no line matches.
    fn skip_block(&mut self, block: &[u8]) {
        if !self.wants_more() {
            return;
        }
        let before = self.number;
        self.number += memchr::memchr_iter(b'\n', block).count() as u64;
        if self.context > 0 {
            for (number, line) in (before + 1..).zip(text::lines(block)) {
                if self.after > 0 || self.number - number < self.context as u64 {
                    self.near(number, line);
                }
            }
        }
    }

    fn hit(&mut self, matcher: &mut Matcher, hit: &Hit) {
        // Context stops at a match of another page, so that each match is on one page only.
        self.after = 0;
        if self.found.count >= self.first && self.has_room() {
            while let Some(near) = self.before.pop_front() {
                self.show(near);
            }
            self.show(matcher.row(self.number, hit));
            self.after = self.context;
        }
        self.before.clear();
        self.found.count += 1;
    }

    fn near(&mut self, number: u64, line: &[u8]) {
        if self.after > 0 {
            self.after -= 1;
            self.show(window::of_context(number, line));
        } else if self.context > 0 && self.has_room() {
            if self.before.len() == self.context {
                self.before.pop_front();
            }
            self.before.push_back(window::of_context(number, line));
        }
    }

    fn show(&mut self, line: FoundLine) {
        self.bytes += self.row_bytes + line.text.len();
        self.found.lines.push(line);
    }
}
