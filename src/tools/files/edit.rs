//! Applies a replacement or a hunk to text, or says why it cannot.

use std::collections::HashMap;
use std::fmt::Write;

use errand_core::{Error, ErrorKind};

use super::encoding::shown;
use super::matching::{Found, MAX_MATCHES, Scope, Strategy, find};
use super::splice::{line_end, splice};
use super::stop::Stop;
use super::v4a::{Hunk, Sides};

/// The largest file that `patch` edits or makes.
pub(super) const MAX_FILE_BYTES: usize = 64 << 20;

/// Limits on the nearest text that an error quotes, and on the search for that text.
const NEAR_LINES: usize = 20;
const NEAR_LINE_CHARS: usize = 200;
const NEAR_SEARCH_LINES: usize = 50_000;

/// Why an edit cannot be made.
#[derive(Debug)]
pub(super) enum Refusal {
    NoMatch(String),
    Ambiguous(String),
    Other(Error),
}

/// Text after an edit.
#[derive(Debug)]
pub(super) struct Edited {
    pub(super) text: String,
    /// The loosest matching strategy that was needed.
    pub(super) strategy: Strategy,
    pub(super) replacements: usize,
}

/// Whether each line of `text` ends in a lone CR, as on classic Mac OS.
pub(super) fn has_cr_lines(text: &str) -> bool {
    !text.contains('\n') && text.contains('\r')
}

/// Applies `edit` to text whose lines end in a lone CR, as if they ended in LF.
fn in_cr_lines(
    text: &str,
    edit: impl FnOnce(&str) -> Result<Edited, Refusal>,
) -> Result<Edited, Refusal> {
    let edited = edit(&text.replace('\r', "\n"))?;
    Ok(Edited { text: edited.text.replace('\n', "\r"), ..edited })
}

pub(super) fn replace(
    text: &str,
    old: &str,
    new: &str,
    scope: Scope,
    stop: Stop,
) -> Result<Edited, Refusal> {
    if has_cr_lines(text) && !old.contains('\r') && !new.contains('\r') {
        return in_cr_lines(text, |text| replace(text, old, new, scope, stop));
    }
    let found =
        find(text, old, new, scope, stop).ok_or_else(|| no_match(text, old, "old_string", stop))?;
    if found.ranges.len() > 1 && scope != Scope::All {
        let remedy = "add the lines around the one you mean, or set replace_all";
        return Err(ambiguous(text, starts(&found), "old_string", remedy));
    }
    if found.ranges.len() == MAX_MATCHES {
        let why = format!("old_string has {MAX_MATCHES} matches or more: use terminal for this");
        return Err(Refusal::Other(Error::new(ErrorKind::TooLarge, why)));
    }
    let (strategy, replacements) = (found.strategy, found.ranges.len());
    Ok(Edited { text: spliced(text, &found, stop)?, strategy, replacements })
}

fn spliced(text: &str, found: &Found, stop: Stop) -> Result<String, Refusal> {
    if found.is_unclear {
        let why = "the old text matches only if its backslash escapes are decoded, and it is \
                   unclear which of the new text's are meant as written: give both texts as the \
                   file is to hold them, with real tabs and line breaks";
        return Err(Refusal::Other(Error::new(ErrorKind::Invalid, why)));
    }
    // Decoded text can be three times the size of its file.
    splice(text, found, MAX_FILE_BYTES + text.len(), stop).ok_or_else(|| {
        let why = format!("the file would grow past {} MiB: use terminal", MAX_FILE_BYTES >> 20);
        Refusal::Other(Error::new(ErrorKind::TooLarge, why))
    })
}

pub(super) fn apply_hunks(text: &str, hunks: &[Hunk], stop: Stop) -> Result<Edited, Refusal> {
    if has_cr_lines(text) {
        return in_cr_lines(text, |text| apply_hunks(text, hunks, stop));
    }
    // Hunks work on whole lines, so add a line end to the last line while they are applied.
    let lacks_end = !text.is_empty() && !text.ends_with('\n');
    let lent = if lacks_end { line_end(text, text.len()).1 } else { "" };
    let mut edited = Edited {
        text: [text, lent].concat(),
        strategy: Strategy::Exact,
        replacements: hunks.len(),
    };
    let mut cursor = 0;
    for (index, hunk) in hunks.iter().enumerate().take_while(|_| !stop()) {
        let name = format!("hunk {}", index + 1);
        let (text, strategy, end) = apply_hunk(&edited.text, hunk, cursor, &name, stop)?;
        (edited.text, edited.strategy, cursor) = (text, edited.strategy.max(strategy), end);
    }
    if lacks_end {
        let body = edited.text.strip_suffix(lent).or_else(|| edited.text.strip_suffix('\n'));
        edited.text.truncate(body.map_or(edited.text.len(), str::len));
    }
    Ok(edited)
}

/// Returns the new text, the strategy that matched, and where the hunk ends in the new text.
fn apply_hunk(
    text: &str,
    hunk: &Hunk,
    cursor: usize,
    name: &str,
    stop: Stop,
) -> Result<(String, Strategy, usize), Refusal> {
    let Hunk { spaced, tight, .. } = hunk;
    let anchors = anchors(text, &hunk.hints, cursor, stop);
    let found = if tight.old.is_empty() {
        let at = insertion_point(text, hunk, &anchors, name, stop)?;
        let new = spaced.new.replace('\n', line_end(text, text[..at].trim_end().len()).1);
        let text = [&text[..at], &new, &text[at..]].concat();
        return Ok((text, Strategy::Exact, at + new.len()));
    } else {
        let locate = |sides| locate(text, hunk, sides, &anchors, cursor, stop);
        locate(spaced)
            .or_else(|| (tight != spaced).then(|| locate(tight))?)
            .ok_or_else(|| no_match(text, &spaced.old, name, stop))?
    };
    let [range] = &found.ranges[..] else {
        let remedy = "add lines of context, or '@@ ' and a line that comes before the one you mean";
        return Err(ambiguous(text, starts(&found), name, remedy));
    };
    let result = spliced(text, &found, stop)?;
    let end = result.len() - (text.len() - range.end);
    Ok((result, found.strategy, end))
}

fn insertion_point(
    text: &str,
    hunk: &Hunk,
    anchors: &[usize],
    name: &str,
    stop: Stop,
) -> Result<usize, Refusal> {
    let what = format!("the '@@' line of {name}");
    match (hunk.hints.lines().last(), anchors) {
        (None, _) => Ok(text.len()),
        _ if hunk.at_end => Ok(text.len()),
        (_, &[anchor]) => Ok(line_end(text, anchor).0.min(text.len())),
        (Some(hint), []) => Err(no_match(text, hint, &what, stop)),
        _ => Err(ambiguous(text, anchors.iter().copied(), &what, "add lines of context")),
    }
}

/// The offsets of the lines that `hints` point to. If any lie at or after `cursor`, only those are
/// returned.
fn anchors(text: &str, hints: &str, cursor: usize, stop: Stop) -> Vec<usize> {
    let lines_where = |test: &dyn Fn(&str) -> bool| -> Vec<usize> {
        let mut at = 0;
        let starts = text.split_inclusive('\n').take_while(|_| !stop()).filter_map(|line| {
            at += line.len();
            test(line).then_some(at - line.len())
        });
        starts.collect()
    };
    let mut anchors = Vec::new();
    for (depth, hint) in hints.lines().enumerate().take_while(|_| !stop()) {
        let is_words = |line: &str| {
            let joins = |c: Option<char>| c.is_some_and(super::fold::is_word);
            line.match_indices(hint).any(|(at, _)| {
                !joins(line[..at].chars().next_back())
                    && !joins(line[at + hint.len()..].chars().next())
            })
        };
        let tests: [&dyn Fn(&str) -> bool; 3] =
            [&|line| line.trim() == hint, &is_words, &|line| line.contains(hint)];
        let places = tests.into_iter().map(lines_where).find(|places| !places.is_empty());
        let places = places.unwrap_or_default();
        let next_after = |&outer: &usize| places.get(places.partition_point(|&at| at <= outer));
        anchors = match depth {
            0 => places,
            _ => anchors.iter().filter_map(next_after).copied().collect(),
        };
        anchors.dedup();
    }
    if anchors.last().is_some_and(|&last| last >= cursor) {
        anchors.retain(|&at| at >= cursor);
    }
    anchors
}

/// The places where a hunk could apply. Its end-of-file marker, its hints and the previous hunk's
/// position each narrow the search, if there is a match where they point.
fn locate<'a>(
    text: &str,
    hunk: &Hunk,
    Sides { old, new }: &'a Sides,
    anchors: &[usize],
    cursor: usize,
    stop: Stop,
) -> Option<Found<'a>> {
    let from = |start: usize| {
        let mut found = find(&text[start..], old, new, Scope::Lines, stop)?;
        found.ranges.iter_mut().for_each(|range| *range = range.start + start..range.end + start);
        Some(found)
    };
    let height = old.lines().count();
    let lines_before = |at: usize, count: usize| {
        text[..at].rmatch_indices('\n').nth(count).map_or(0, |(end, _)| end + 1)
    };
    let at_end = || {
        let mut found = from(lines_before(text.trim_end().len(), height - 1))?;
        found.ranges.drain(..found.ranges.len() - 1);
        Some(found)
    };
    let hinted = || {
        // The hinted line may be one of the hunk's own.
        let mut found = from(lines_before(*anchors.first()?, height - 1))?;
        let all = std::mem::take(&mut found.ranges);
        let first_past = |&at: &usize| all.get(all.partition_point(|range| range.end <= at));
        found.ranges = anchors.iter().filter_map(first_past).cloned().collect();
        found.ranges.dedup();
        (!found.ranges.is_empty()).then_some(found)
    };
    hunk.at_end.then(at_end).flatten().or_else(hinted).or_else(|| {
        let mut found = from(0)?;
        // Use the previous hunk's position only if there are no hints. A hunk whose hint failed
        // must stay ambiguous.
        if hunk.hints.is_empty() && found.ranges.last().is_some_and(|last| last.start >= cursor) {
            found.ranges.retain(|range| range.start >= cursor);
        }
        Some(found)
    })
}

fn starts(found: &Found) -> impl ExactSizeIterator<Item = usize> {
    found.ranges.iter().map(|range| range.start)
}

fn ambiguous(
    text: &str,
    starts: impl ExactSizeIterator<Item = usize>,
    what: &str,
    remedy: &str,
) -> Refusal {
    let number = |at| (memchr::memchr_iter(b'\n', &text.as_bytes()[..at]).count() + 1).to_string();
    let count = starts.len();
    let lines = starts.take(5).map(number).collect::<Vec<_>>().join(", ");
    let more = if count > 5 { ", …" } else { "" };
    Refusal::Ambiguous(format!("{what} has {count} matches (lines {lines}{more}): {remedy}"))
}

fn no_match(text: &str, old: &str, what: &str, stop: Stop) -> Refusal {
    let mut why = format!("{what} was not found: read the file and copy its text exactly");
    let wanted: Vec<&str> = old.trim().lines().map(str::trim).collect();
    if let Some(start) = nearest(text, &wanted, stop) {
        why.push_str(". The nearest text is:");
        for (index, line) in text.lines().enumerate().skip(start).take(wanted.len().min(NEAR_LINES))
        {
            let _ = write!(why, "\n{}|{}", index + 1, shown(clip(line)));
        }
    }
    Refusal::NoMatch(why)
}

fn clip(line: &str) -> &str {
    line.char_indices().nth(NEAR_LINE_CHARS).map_or(line, |(at, _)| &line[..at])
}

/// The index of the line at which the passage of `text` most similar to `wanted` starts.
fn nearest(text: &str, wanted: &[&str], stop: Stop) -> Option<usize> {
    let places: HashMap<&str, usize> = wanted.iter().copied().zip(0..wanted.len()).rev().collect();
    let (offset, longest) = wanted.iter().enumerate().max_by_key(|(_, line)| line.len())?;
    // Each line that equals a wanted line, or resembles the longest one, votes for a start.
    let mut votes: HashMap<usize, f64> = HashMap::new();
    let lines = text.lines().map(str::trim).enumerate().take_while(|_| !stop());
    for (index, line) in lines.filter(|(_, line)| !line.is_empty()) {
        let (offset, weight) = match places.get(line) {
            Some(&offset) => (offset, line.len() as f64),
            None if index < NEAR_SEARCH_LINES => {
                let likeness = strsim::sorensen_dice(clip(line), clip(longest));
                (offset, if likeness < 0.4 { 0.0 } else { likeness * longest.len() as f64 })
            }
            None => continue,
        };
        if weight > 0.0 && votes.len() < NEAR_SEARCH_LINES {
            *votes.entry(index.saturating_sub(offset)).or_default() += weight;
        }
    }
    votes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).map(|best| best.0)
}

#[cfg(test)]
mod tests;
