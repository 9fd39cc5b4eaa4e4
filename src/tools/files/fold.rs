//! A view of text with some differences taken out, and the way back to the text itself.

use std::ops::Range;

use unicode_normalization::char::{decompose_canonical, is_combining_mark};

use super::encoding::is_stand_in;

/// Which differences to take out, besides that between CRLF and LF.
#[derive(Clone, Copy, Default)]
pub(super) struct Folding {
    /// Drop the blanks at both ends of each line.
    pub(super) trim: bool,
    /// Make each run of blanks one space.
    pub(super) collapse: bool,
    /// Spell typographic characters in ASCII, an em dash like this, and accents apart.
    pub(super) em_dash: Option<&'static str>,
}

/// A space, a tab, or the like.
pub(super) fn is_blank(c: char) -> bool {
    c == ' ' || c == '\t'
}

pub(super) fn is_wide_blank(c: char) -> bool {
    is_blank(c) || matches!(c, '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{3000}')
}

pub(super) fn is_dash(c: char) -> bool {
    matches!(c, '-' | '\u{2010}'..='\u{2015}' | '\u{2212}')
}

pub(super) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || is_combining_mark(c)
}

fn in_ascii(c: char, em_dash: &'static str) -> Option<&'static str> {
    match c {
        '\u{2018}'..='\u{201b}' => Some("'"),
        '\u{201c}'..='\u{201f}' => Some("\""),
        '\u{2014}' => Some(em_dash),
        '…' => Some("..."),
        _ if is_dash(c) => Some("-"),
        _ if is_stand_in(c) => Some("\u{fffd}"),
        _ => None,
    }
}

/// Folded text.
#[derive(Default)]
pub(super) struct Folded {
    pub(super) text: String,
    /// Each piece that differs: its range here, and where it ends in the source.
    changes: Vec<(Range<u32>, u32)>,
}

impl Folded {
    /// `source` must be shorter than 4 GiB.
    pub(super) fn new(source: &str, folding: Folding) -> Self {
        let blank = if folding.em_dash.is_some() { is_wide_blank } else { is_blank };
        let mut folded = Self { text: String::with_capacity(source.len()), changes: Vec::new() };
        let (mut rest, mut parts) = (source, String::new());
        while let Some(c) = rest.chars().next() {
            let (length, spelling) = if rest.starts_with("\r\n") {
                (2, Some("\n"))
            } else if blank(c) {
                let after = rest.trim_start_matches(blank);
                let is_edge = folded.text.is_empty()
                    || folded.text.ends_with('\n')
                    || after.is_empty()
                    || after.starts_with('\n')
                    || after.starts_with("\r\n");
                let spelling = if folding.trim && is_edge {
                    Some("")
                } else {
                    folding.collapse.then_some(" ")
                };
                (rest.len() - after.len(), spelling)
            } else if let Some(em_dash) = folding.em_dash.filter(|_| !c.is_ascii()) {
                parts.clear();
                decompose_canonical(c, |part| parts.push(part));
                (c.len_utf8(), in_ascii(c, em_dash).or(Some(parts.as_str())))
            } else {
                (c.len_utf8(), None)
            };
            let piece;
            (piece, rest) = rest.split_at(length);
            let start = folded.text.len() as u32;
            folded.text.push_str(spelling.unwrap_or(piece));
            if spelling.is_some_and(|spelling| spelling != piece) {
                let end = (source.len() - rest.len()) as u32;
                folded.changes.push((start..folded.text.len() as u32, end));
            }
        }
        folded
    }

    /// The part of the source that `range` shows, without dropped blanks at its ends; `None` if
    /// it would split a character.
    pub(super) fn source(&self, range: Range<usize>) -> Option<Range<usize>> {
        let (start, end) = (range.start as u32, range.end as u32);
        let before_start =
            self.changes.partition_point(|(change, _)| change.start < start || change.end == start);
        let before_end = self.changes.partition_point(|(change, _)| change.start < end);
        Some(self.locate(start, before_start)?..self.locate(end, before_end)?)
    }

    fn locate(&self, offset: u32, changes_before: usize) -> Option<usize> {
        let Some((change, source_end)) = self.changes[..changes_before].last() else {
            return Some(offset as usize);
        };
        Some((source_end + offset.checked_sub(change.end)?) as usize)
    }
}
