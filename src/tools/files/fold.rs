//! Normalises text for loose matching, and maps positions in it back to the original.

use std::ops::Range;

use unicode_normalization::char::{decompose_canonical, is_combining_mark};

use super::encoding::is_stand_in;

/// Which differences to ignore. CRLF is always folded to LF.
#[derive(Clone, Copy, Default)]
pub(super) struct Folding {
    /// Drop the blanks at both ends of each line.
    pub(super) trim: bool,
    /// Make each run of blanks one space.
    pub(super) collapse: bool,
    /// If set, typographic characters become ASCII and accented letters are decomposed. An em dash
    /// becomes this string.
    pub(super) em_dash: Option<&'static str>,
}

/// Whether `c` is a space or a tab.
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

/// Roughly how many source bytes lie between two of `Folded::marks`. A long run of blanks can make
/// the gap larger.
const STRIDE: usize = 64;

/// Normalised text, with what is needed to map its positions back to the source.
pub(super) struct Folded<'a> {
    pub(super) text: String,
    source: &'a str,
    folding: Folding,
    /// The offsets in `text` and in `source` at which some of the pieces start. Positions between
    /// marks are found by folding again, since recording every change could take many times the
    /// text's memory.
    marks: Vec<(usize, usize)>,
}

impl<'a> Folded<'a> {
    pub(super) fn new(source: &'a str, folding: Folding) -> Self {
        let (mut text, mut marks) = (String::with_capacity(source.len()), vec![(0, 0)]);
        let (mut at, mut marked) = (0, 0);
        while at < source.len() {
            if at - marked >= STRIDE {
                marks.push((text.len(), at));
                marked = at;
            }
            at += folding.piece(source, at, &mut text);
        }
        Self { text, source, folding, marks }
    }

    /// Maps `range` of the folded text to the source, without any blanks that were dropped at its
    /// ends. Returns `None` if that would split a character.
    pub(super) fn source(&self, range: Range<usize>) -> Option<Range<usize>> {
        let (start, _) = self.origin(range.start).filter(|(_, whole)| whole.start)?;
        let (end, _) = self.origin(range.end.checked_sub(1)?).filter(|(_, whole)| whole.end)?;
        Some(start.start..end.end)
    }

    /// The part of the source that produced the byte at `offset`, and whether that byte is the
    /// first or the last that it produced.
    fn origin(&self, offset: usize) -> Option<(Range<usize>, Ends)> {
        let marks = &self.marks[..self.marks.partition_point(|mark| mark.0 <= offset)];
        let (&(mut here, mut at), mut spelling) = (marks.last()?, String::new());
        while at < self.source.len() {
            spelling.clear();
            let piece = at..at + self.folding.piece(self.source, at, &mut spelling);
            let inside = offset - here;
            if inside >= spelling.len() {
                (here, at) = (here + spelling.len(), piece.end);
            } else if spelling == self.source[piece.clone()] {
                return Some((at + inside..at + inside + 1, Ends { start: true, end: true }));
            } else {
                return Some((
                    piece,
                    Ends { start: inside == 0, end: inside + 1 == spelling.len() },
                ));
            }
        }
        None
    }
}

struct Ends {
    start: bool,
    end: bool,
}

impl Folding {
    /// Folds the piece of `source` that starts at `at`, and appends it to `text`. Returns the
    /// piece's length in the source.
    fn piece(self, source: &str, at: usize, text: &mut String) -> usize {
        let (before, rest) = source.split_at(at);
        let plain = plain_length(rest.as_bytes());
        if plain > 0 {
            text.push_str(&rest[..plain]);
            return plain;
        }
        let blank = if self.em_dash.is_some() { is_wide_blank } else { is_blank };
        let Some(c) = rest.chars().next() else { return 0 };
        if rest.starts_with("\r\n") {
            text.push('\n');
            return 2;
        }
        if blank(c) && (self.trim || self.collapse) {
            let after = rest.trim_start_matches(blank);
            let run = &rest[..rest.len() - after.len()];
            let is_edge = before.is_empty()
                || before.ends_with('\n')
                || after.is_empty()
                || after.starts_with('\n')
                || after.starts_with("\r\n");
            if !(self.trim && is_edge) {
                text.push_str(if self.collapse { " " } else { run });
            }
            return run.len();
        }
        match self.em_dash.map(|em_dash| in_ascii(c, em_dash)) {
            Some(Some(spelling)) => text.push_str(spelling),
            Some(None) => decompose_canonical(c, |part| text.push(part)),
            None => text.push(c),
        }
        c.len_utf8()
    }
}

/// The length of a prefix that no folding changes: ASCII with single spaces between words.
fn plain_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    while length < STRIDE {
        length += match bytes[length..] {
            [b'!'..=b'~', b' ', b'!'..=b'~', ..] => 2,
            [b'!'..=b'~' | b'\n', ..] => 1,
            _ => break,
        };
    }
    length
}
