//! Finds the text that an edit names. Whitespace and typography may differ, but words may not.

use std::borrow::Cow;
use std::ops::Range;

use memchr::memmem::Finder;

use super::escapes::{self, DoubledBackslash};
use super::fold::{Folded, Folding, is_blank, is_wide_blank, is_word};
use super::stop::Stop;

/// The search stops at this many matches.
pub(super) const MAX_MATCHES: usize = 1_000_000;

/// The search also stops once its matches, which may overlap, cover this many bytes.
const MAX_MATCHED_BYTES: usize = 256 << 20;

/// The matching strategies, in the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Strategy {
    Exact,
    LineTrimmed,
    WhitespaceNormalized,
    IndentationFlexible,
    EscapeNormalized,
    TrimmedBoundary,
    UnicodeNormalized,
}

/// What counts as a match.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// Any range of text. Matches may overlap, since one is to be picked.
    One,
    /// Any range of text. Matches do not overlap, since all are to be replaced.
    All,
    /// Like `One`, but whole lines only.
    Lines,
}

/// The matches of the first strategy that has any.
pub(super) struct Found<'a> {
    pub(super) strategy: Strategy,
    /// Whether the matches differ from `old` in more than line ends. If so, their ranges leave out
    /// the blanks at the start and end of `old`.
    pub(super) is_loose: bool,
    pub(super) ranges: Vec<Range<usize>>,
    /// The old and new text, as that strategy interpreted them.
    pub(super) old: Cow<'a, str>,
    pub(super) new: Cow<'a, str>,
    /// Whether `new` was decoded although its escapes may be meant as written.
    pub(super) is_unclear: bool,
}

/// Looks for `old`, which is not empty, in `text`.
pub(super) fn find<'a>(
    text: &str,
    old: &'a str,
    new: &'a str,
    scope: Scope,
    stop: Stop,
) -> Option<Found<'a>> {
    let found = |strategy, is_loose, ranges: Vec<_>, old: Cow<'a, str>, new: Cow<'a, str>| {
        let is_unclear = false;
        (!ranges.is_empty()).then_some(Found { strategy, is_loose, ranges, old, new, is_unclear })
    };
    let loosely = |strategy, (old, new): (&'a str, &'a str), folding, whole_lines| {
        let ranges = (!stop()).then(|| loose(text, old, folding, scope, whole_lines))?;
        found(strategy, true, ranges, old.into(), new.into())
    };
    let by_lines = scope == Scope::Lines;
    let trim = Folding { trim: true, ..Folding::default() };
    let collapse = Folding { collapse: true, ..Folding::default() };
    let both = Folding { trim: true, ..collapse };
    let typography = |em_dash| {
        let folding = Folding { em_dash: Some(em_dash), ..both };
        loosely(Strategy::UnicodeNormalized, (old, new), folding, by_lines)
    };
    let unescaped = |doubled| {
        let plain = escapes::decode(old, new, doubled).filter(|_| !stop())?;
        let ranges = but_for_line_ends(text, &plain.old, scope);
        let found =
            found(Strategy::EscapeNormalized, false, ranges, plain.old.into(), plain.new.into())?;
        Some(Found { is_unclear: plain.is_unclear, ..found })
    };
    found(Strategy::Exact, false, exact(text, old, scope), old.into(), new.into())
        .or_else(|| {
            let has_cr = |text: &str| memchr::memchr(b'\r', text.as_bytes()).is_some();
            let ranges =
                (has_cr(text) || has_cr(old)).then(|| but_for_line_ends(text, old, scope))?;
            found(Strategy::LineTrimmed, false, ranges, old.into(), new.into())
        })
        .or_else(|| loosely(Strategy::LineTrimmed, (old, new), trim, true))
        .or_else(|| loosely(Strategy::WhitespaceNormalized, (old, new), collapse, by_lines))
        .or_else(|| loosely(Strategy::IndentationFlexible, (old, new), both, by_lines))
        .or_else(|| unescaped(DoubledBackslash::One))
        .or_else(|| old.contains(r"\\").then(|| unescaped(DoubledBackslash::Two))?)
        .or_else(|| {
            let sides = without_blank_lines(old, new, by_lines);
            (sides.0 != old).then(|| loosely(Strategy::TrimmedBoundary, sides, both, true))?
        })
        .or_else(|| typography("--"))
        .or_else(|| typography("-"))
}

/// The places of `needle` in `haystack` that `accept` maps to a range.
fn search(
    haystack: &str,
    needle: &str,
    scope: Scope,
    accept: impl Fn(Range<usize>) -> Option<Range<usize>>,
) -> Vec<Range<usize>> {
    let finder = Finder::new(needle);
    let (mut ranges, mut from, mut compared) = (Vec::new(), 0, 0);
    while let Some(at) = haystack.as_bytes().get(from..).and_then(|rest| finder.find(rest)) {
        let start = from + at;
        let accepted = accept(start..start + needle.len());
        from = start + if accepted.is_some() && scope == Scope::All { needle.len() } else { 1 };
        ranges.extend(accepted);
        compared += needle.len();
        if ranges.len() == MAX_MATCHES || compared > MAX_MATCHED_BYTES {
            break;
        }
    }
    ranges
}

fn starts_line(text: &str, at: usize) -> bool {
    at == 0 || text[..at].ends_with('\n')
}

fn exact(text: &str, old: &str, scope: Scope) -> Vec<Range<usize>> {
    search(text, old, scope, |range| {
        let splits_crlf = old.starts_with('\n') && text[..range.start].ends_with('\r');
        let fits = scope != Scope::Lines || starts_line(text, range.start);
        (fits && !splits_crlf).then_some(range)
    })
}

fn but_for_line_ends(text: &str, old: &str, scope: Scope) -> Vec<Range<usize>> {
    let folded = Folded::new(text, Folding::default());
    search(&folded.text, &old.replace("\r\n", "\n"), scope, |range| {
        let fits = scope != Scope::Lines || starts_line(&folded.text, range.start);
        folded.source(range).filter(|_| fits)
    })
}

fn loose(
    text: &str,
    old: &str,
    folding: Folding,
    scope: Scope,
    whole_lines: bool,
) -> Vec<Range<usize>> {
    let needle = Folded::new(old.trim_matches(is_blank), folding).text;
    if needle.trim().is_empty() {
        return Vec::new();
    }
    let folded = Folded::new(text, folding);
    // The ends of `old` must not fall inside a word. If `old` starts or ends with a blank, the text
    // must have whitespace there too.
    let edge_fits = |inside: Option<char>, outside: Option<char>| match (inside, outside) {
        (Some(inside), Some(outside)) if is_wide_blank(inside) => outside.is_whitespace(),
        (Some(inside), Some(outside)) => !(is_word(inside) && is_word(outside)),
        _ => true,
    };
    search(&folded.text, &needle, scope, |range| {
        let (before, after) = (&folded.text[..range.start], &folded.text[range.end..]);
        let ends_line = needle.ends_with('\n');
        let fits = if whole_lines {
            let (before, after) = (before.trim_end_matches(' '), after.trim_start_matches(' '));
            (before.is_empty() || before.ends_with('\n'))
                && (ends_line || after.is_empty() || after.starts_with('\n'))
        } else {
            (needle.starts_with('\n') || edge_fits(old.chars().next(), before.chars().next_back()))
                && (ends_line || edge_fits(old.chars().next_back(), after.chars().next()))
        };
        folded.source(range).filter(|_| fits)
    })
}

/// Takes the blank lines off the ends of `old`, and as many off the ends of `new`.
fn without_blank_lines<'a>(
    mut old: &'a str,
    mut new: &'a str,
    keep_last_end: bool,
) -> (&'a str, &'a str) {
    let skip_blank_line = |text: &'a str| {
        text.split_once('\n').filter(|(first, _)| first.trim().is_empty()).map(|(_, rest)| rest)
    };
    let curtail = |text: &'a str| {
        let (rest, _) = text.rsplit_once('\n').filter(|(_, last)| last.trim().is_empty())?;
        let rest = rest.strip_suffix('\r').unwrap_or(rest);
        (!keep_last_end || rest.ends_with('\n')).then_some(rest)
    };
    while let Some(rest) = skip_blank_line(old) {
        (old, new) = (rest, skip_blank_line(new).unwrap_or(new));
    }
    while let Some(rest) = curtail(old) {
        (old, new) = (rest, curtail(new).unwrap_or(new));
    }
    (old, new)
}
