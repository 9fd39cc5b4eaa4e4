//! The part of a line that is shown: its start, or else what lies round the match.

use std::ops::Range;

use errand_contract::{FoundLine, SearchRequest};

const WIDTH: usize = SearchRequest::MAX_SHOWN;

pub(super) fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

pub(super) fn of_context(number: u64, line: &[u8]) -> FoundLine {
    let mut found = starting_at(number, without_cr(line), 0);
    found.is_context = true;
    found
}

/// The first match ends at `end`, or later if it is greedy. `span` finds it within a part of the
/// line, and `literal` finds a string that it requires.
pub(super) fn of_match(
    number: u64,
    line: &[u8],
    end: usize,
    span: impl FnOnce(Range<usize>) -> Option<Range<usize>>,
    literal: impl FnOnce() -> Option<Range<usize>>,
) -> FoundLine {
    let line = without_cr(line);
    let (end, head) = (end.min(line.len()), forward(line, 0, WIDTH));
    if head == line.len() {
        return starting_at(number, line, 0);
    }
    let near = back(line, end, WIDTH + 1)..forward(line, end, WIDTH + 1);
    let found = span(near).filter(|found| forward(line, found.start, WIDTH) >= found.end);
    // If the match is too long to show, show the place where it first ends. If that is just the end
    // of the line, as for `^.*word.*$`, show the required literal instead.
    let found = found.or_else(|| (end == line.len()).then(literal)?.filter(|word| word.end <= end));
    let found = found.unwrap_or(end..end);
    if found.end <= head {
        return starting_at(number, line, 0);
    }
    let spare = WIDTH.saturating_sub(characters(&line[found.clone()]).count());
    let start = back(line, found.start, spare / 2).min(back(line, line.len(), WIDTH));
    starting_at(number, line, start)
}

fn starting_at(number: u64, line: &[u8], start: usize) -> FoundLine {
    let end = forward(line, start, WIDTH);
    let mut found = FoundLine::default();
    (found.number, found.text) = (number, String::from_utf8_lossy(&line[start..end]).into_owned());
    (found.starts_late, found.ends_early) = (start > 0, end < line.len());
    found.is_cut = found.starts_late || found.ends_early;
    found
}

/// The size in bytes of each character. A run of invalid bytes that shows as `�` counts as one.
fn characters(text: &[u8]) -> impl Iterator<Item = usize> {
    text.utf8_chunks().flat_map(|chunk| {
        let stray = Some(chunk.invalid().len()).filter(|size| *size > 0);
        chunk.valid().chars().map(char::len_utf8).chain(stray)
    })
}

/// The place `count` characters after `at`.
fn forward(line: &[u8], at: usize, count: usize) -> usize {
    if line.len() - at <= count {
        return line.len();
    }
    at + characters(&line[at..line.len().min(at + 4 * count)]).take(count).sum::<usize>()
}

/// The place `count` characters before `at`.
fn back(line: &[u8], at: usize, count: usize) -> usize {
    let sizes = Vec::from_iter(characters(&line[at.saturating_sub(4 * count)..at]));
    at - sizes.iter().rev().take(count).sum::<usize>()
}
