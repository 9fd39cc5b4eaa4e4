//! Keeps the page that was asked for and counts the rest, given files in path order.

use std::collections::VecDeque;

use super::text::{self, Pattern};
use super::{FoundFile, FoundLine, SearchMode, SearchRequest, SearchResult};

/// What a row costs besides its path and its text.
const ROW_BYTES: usize = 32;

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
        let path = String::from_utf8_lossy(path).into_owned();
        let (passed, end) = (self.result.total_lines, self.end());
        let wants_lines = matches!(self.request.mode, SearchMode::Lines { .. });
        Matches {
            found: FoundFile { path, ..FoundFile::default() },
            first: self.request.offset.saturating_sub(passed),
            end: if wants_lines { end.saturating_sub(passed) } else { 0 },
            context: self.request.context(),
            bytes: self.bytes,
            number: 0,
            before: VecDeque::new(),
            after: 0,
        }
    }

    pub fn add(&mut self, matches: Matches) {
        let Matches { found, bytes, .. } = matches;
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
            self.bytes += found.path.len() + ROW_BYTES;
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
    /// The page holds this file's matches from the `first` to before the `end`, from 0.
    first: u64,
    end: u64,
    context: usize,
    bytes: usize,
    /// The number of the last line seen.
    number: u64,
    before: VecDeque<FoundLine>,
    /// How many more lines belong to the last match.
    after: usize,
}

impl Matches {
    /// Whether the page holds any of the first `count` matches.
    pub fn shows_any_of(&self, count: u64) -> bool {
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
    pub fn block(&mut self, pattern: &Pattern, block: &[u8]) {
        let count = pattern.count(block);
        if !self.wants_more() {
            self.found.count += count;
            return;
        }
        let mut idle = 0;
        if count == 0 && self.after == 0 {
            idle = memchr::memchr_iter(b'\n', block).count().saturating_sub(self.context);
        }
        let start = self.number + 1;
        self.number += idle as u64;
        if idle == 0 || self.context > 0 {
            for (number, line) in (start..).zip(text::lines(block)).skip(idle) {
                self.line(number, line, count > 0 && pattern.matches(line));
            }
        }
    }

    /// Takes a line. Lines may be left out if they neither match nor are near one that does.
    pub fn line(&mut self, number: u64, line: &[u8], is_match: bool) {
        self.number = number;
        if is_match {
            // Context stops at a match of another page, so that each match is on one page only.
            self.after = 0;
            if self.found.count >= self.first && self.has_room() {
                while let Some(near) = self.before.pop_front() {
                    self.show(near);
                }
                self.show(row(number, line, false));
                self.after = self.context;
            }
            self.before.clear();
            self.found.count += 1;
        } else if self.after > 0 {
            self.after -= 1;
            self.show(row(number, line, true));
        } else if self.context > 0 && self.has_room() {
            if self.before.len() == self.context {
                self.before.pop_front();
            }
            self.before.push_back(row(number, line, true));
        }
    }

    fn show(&mut self, line: FoundLine) {
        self.bytes += self.found.path.len() + line.text.len() + ROW_BYTES;
        self.found.lines.push(line);
    }
}

fn row(number: u64, line: &[u8], is_context: bool) -> FoundLine {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let enough = line.len().min(4 * (SearchRequest::MAX_SHOWN + 1));
    let text = String::from_utf8_lossy(&line[..enough]);
    let cut = text.char_indices().nth(SearchRequest::MAX_SHOWN).map(|(at, _)| at);
    let text = text[..cut.unwrap_or(text.len())].to_owned();
    FoundLine { number, text, is_context, is_cut: cut.is_some() }
}
