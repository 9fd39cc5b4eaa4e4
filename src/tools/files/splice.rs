//! Replaces an edit's matches with its new text, in the file's own style: unchanged text keeps its
//! bytes, and added text takes the file's line ends and indentation.

use std::borrow::Cow;
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, capture_diff_slices_deadline};

use super::fold::{is_blank, is_dash, is_wide_blank, is_word};
use super::indent::{self, Indenter};
use super::matching::{Found, Strategy};
use super::stop::Stop;

/// After this long, the diff algorithm falls back to a coarser result.
pub(super) const DIFF_TIME: Duration = Duration::from_secs(2);

/// Rewritten lines are paired by likeness only if there are at most this many pairs to try.
const MAX_PAIRINGS: usize = 2500;

/// `text` with each of `found.ranges`, which do not overlap, replaced; `None` past `limit` bytes.
pub(super) fn splice(text: &str, found: &Found, limit: usize, stop: Stop) -> Option<String> {
    let (old, new) = (&*found.old, &*found.new);
    // If an exact edit contains a CR, its line ends are taken literally.
    let is_literal = found.strategy == Strategy::Exact
        && (old.contains('\r') || new.contains('\r') || !old.contains('\n') && !new.contains('\n'));
    let new = if found.is_loose && old.ends_with(is_blank) {
        new.trim_end_matches(is_blank)
    } else {
        new
    };
    let old = if found.is_loose { old.trim_end_matches(is_blank) } else { old };
    let plan = (!is_literal).then(|| Plan::new(old, new, stop));
    let mut result = String::with_capacity(text.len() + new.len());
    let is_over = |result: &str| result.len() > limit || stop();
    let (mut done, mut line) = (0, (0, "\n"));
    for range in &found.ranges {
        let mut start = range.start;
        let before = text[done..start].trim_end_matches(is_wide_blank);
        let line_start = done + before.len();
        let starts_line = line_start == 0 || text[..line_start].ends_with('\n');
        let keeps_indent = new.is_empty() && !old.contains('\n') && !old.starts_with(is_blank);
        let owns_indent = found.is_loose && starts_line && !keeps_indent;
        if owns_indent {
            start = line_start;
        }
        result.push_str(&text[done..start]);
        match &plan {
            None => result.push_str(new),
            Some(plan) => {
                if line.0 <= start {
                    line = line_end(text, start);
                }
                let site = Site { is_loose: found.is_loose, owns_indent, line_end: line.1 };
                plan.write(&text[start..range.end], site, &mut result, &is_over);
            }
        }
        done = range.end;
        if is_over(&result) {
            return None;
        }
    }
    result.push_str(&text[done..]);
    (result.len() <= limit).then_some(result)
}

/// The offset at which the line at `at` ends, and its line ending. A last line that has no ending
/// gets that of the line before it.
pub(super) fn line_end(text: &str, at: usize) -> (usize, &'static str) {
    let next = text[at..].find('\n').map(|offset| at + offset);
    let is_crlf = next.or_else(|| text.rfind('\n')).is_some_and(|end| text[..end].ends_with('\r'));
    (next.map_or(usize::MAX, |end| end + 1), if is_crlf { "\r\n" } else { "\n" })
}

/// The lines of `text`, each with its end. The last has none, and may be empty.
fn lines(text: &str) -> Vec<(&str, &'static str)> {
    let mut pieces = text.split('\n');
    let last = pieces.next_back().unwrap_or_default();
    let ended =
        pieces.map(|line| line.strip_suffix('\r').map_or((line, "\n"), |line| (line, "\r\n")));
    ended.chain([(last, "")]).collect()
}

fn compare<T: Eq + std::hash::Hash + Ord>(old: &[T], new: &[T]) -> Vec<DiffOp> {
    capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DIFF_TIME))
}

/// What surrounds one match.
#[derive(Clone, Copy)]
struct Site {
    is_loose: bool,
    /// Whether the match starts at the start of its line.
    owns_indent: bool,
    line_end: &'static str,
}

/// The lines of an edit, and the old line that each new one comes from.
struct Plan<'a> {
    old: Vec<&'a str>,
    new: Vec<&'a str>,
    origins: Vec<Option<usize>>,
}

impl<'a> Plan<'a> {
    fn new(old: &'a str, new: &'a str, stop: Stop) -> Self {
        let bodies = |text| lines(text).into_iter().map(|(body, _)| body).collect::<Vec<_>>();
        let (old, new) = (bodies(old), bodies(new));
        let mut origins = vec![None; new.len()];
        for op in compare(&old, &new) {
            let (from, to) = (op.old_range(), op.new_range());
            let can_pair = from.len() * to.len() <= MAX_PAIRINGS;
            for (offset, index) in to.clone().enumerate().take_while(|_| !stop()) {
                origins[index] = if from.len() == to.len() {
                    Some(from.start + offset)
                } else {
                    can_pair.then(|| most_like(new[index], &old, from.clone())).flatten()
                };
            }
        }
        Self { old, new, origins }
    }

    fn write(
        &self,
        matched: &str,
        site: Site,
        result: &mut String,
        is_over: &dyn Fn(&str) -> bool,
    ) {
        let file = lines(matched);
        let pair = |index: usize| {
            let (edit, rest) = indent::split(self.old[index]);
            let counts = !rest.is_empty() && (index > 0 || site.owns_indent);
            Some((edit, indent::split(file.get(index)?.0).0)).filter(|_| counts)
        };
        let later: Vec<_> = (1..self.old.len()).filter_map(pair).collect();
        // An edit may omit its first line's indentation, and have the right one on all later lines.
        let starts_at_word = pair(0).is_some_and(|(edit, _)| edit.is_empty())
            && !later.is_empty()
            && later.iter().all(|(edit, file)| edit == file);
        let first = pair(0).filter(|_| !starts_at_word);
        let pairs: Vec<_> = first.into_iter().chain(later).collect();
        let written = self.new.iter().map(|line| indent::split(line));
        let written = written.filter(|(_, rest)| !rest.is_empty()).map(|(indent, _)| indent);
        let mut indenter = Indenter::new(&pairs, written);
        let mut line_end = site.line_end;
        for (index, (&new, &origin)) in self.new.iter().zip(&self.origins).enumerate() {
            if is_over(result) {
                return;
            }
            let source =
                origin.and_then(|origin| Some((origin, self.old[origin], *file.get(origin)?)));
            if let Some((origin, _, (_, end))) = source {
                line_end = if end.is_empty() { line_end } else { end };
                if let Some((edit, file)) = pair(origin).filter(|_| origin > 0 || !starts_at_word) {
                    indenter.record_nearest(edit, file);
                }
            }
            let (new_indent, new_rest) = indent::split(new);
            let is_headless = |line: usize| line == 0 && (!site.owns_indent || starts_at_word);
            match source {
                _ if !site.is_loose => result.push_str(new),
                Some((origin, old, (line, _)))
                    if old == new && is_headless(origin) == is_headless(index) =>
                {
                    result.push_str(line);
                }
                _ if new_rest.is_empty() => {}
                _ => {
                    if is_headless(index) {
                        let had = indent::split(self.old[0]).0;
                        result.push_str(indent::split(file[0].0).0);
                        result.push_str(if had.is_empty() { new_indent } else { "" });
                    } else if starts_at_word {
                        result.push_str(new_indent);
                    } else {
                        result.push_str(&indenter.translate(new_indent));
                    }
                    let kept = source.map(|(_, old, (line, _))| reword(line, old, new_rest));
                    result.push_str(kept.as_deref().unwrap_or(new_rest));
                }
            }
            if index + 1 < self.new.len() {
                result.push_str(line_end);
            }
        }
    }
}

fn most_like(line: &str, old: &[&str], among: Range<usize>) -> Option<usize> {
    let scores = among.map(|index| (strsim::sorensen_dice(line, old[index]), index));
    scores.filter(|(score, _)| *score >= 0.5).max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
}

/// Splits a line into pieces, such that two lines that match loosely have the same number.
fn pieces(mut line: &str) -> Vec<&str> {
    let classes: [fn(char) -> bool; 4] =
        [is_word, is_wide_blank, is_dash, |c| c == '.' || c == '…'];
    let mut pieces = Vec::new();
    while let Some(c) = line.chars().next() {
        let class = classes.iter().find(|class| class(c));
        let rest = class.map_or(&line[c.len_utf8()..], |class| line.trim_start_matches(class));
        pieces.push(&line[..line.len() - rest.len()]);
        line = rest;
    }
    pieces
}

/// Returns `new`, with the parts that it shares with `old` copied from `file`. `file` is the line
/// that `old` matched.
fn reword<'a>(file: &str, old: &str, new: &'a str) -> Cow<'a, str> {
    let tail = |line: &str| line.len() - line.trim_end_matches(is_wide_blank).len();
    let kept_tail = if tail(old) == tail(new) { &file[file.len() - tail(file)..] } else { "" };
    let new_body = if tail(old) == tail(new) { &new[..new.len() - tail(new)] } else { new };
    let [file, old] = [file, old].map(|line| pieces(line.trim_matches(is_wide_blank)));
    if file.len() != old.len() {
        return new.into();
    }
    let new = pieces(new_body);
    let spelled = compare(&old, &new).into_iter().flat_map(|op| match op {
        DiffOp::Equal { .. } => &file[op.old_range()],
        _ => &new[op.new_range()],
    });
    spelled.copied().chain([kept_tail]).collect::<String>().into()
}
