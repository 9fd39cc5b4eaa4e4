//! The unified diff in a patch's result. Its memory does not grow with the files.

use std::ops::Range;
use std::time::Instant;

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

use super::edit::has_cr_lines;
use super::encoding::shown;
use super::splice::DIFF_TIME;
use super::stop::Stop;

/// The most bytes of a diff that are kept.
const MAX_BYTES: usize = 50_000;

/// The lines shown before and after a change.
const CONTEXT: usize = 3;

/// The most lines of each side that are compared at once. The algorithm takes tens of bytes a line.
const WINDOW: usize = 50_000;

/// A diff that keeps only its first `MAX_BYTES` of text, but counts its full size.
#[derive(Default)]
pub(super) struct Diff {
    text: String,
    bytes: usize,
}

impl Diff {
    pub(super) fn push(&mut self, text: &str) {
        let room = MAX_BYTES.saturating_sub(self.bytes);
        if room > 0 {
            self.text.push_str(&text[..text.floor_char_boundary(room)]);
        }
        self.bytes += text.len();
    }

    /// Adds the difference between two versions of a file, under their names.
    pub(super) fn compare(&mut self, [from, to]: [&str; 2], old: &str, new: &str, stop: Stop) {
        if old != new {
            self.push(&format!("--- {from}\n+++ {to}\n"));
            self.hunks(old, new, WINDOW, stop);
        }
    }

    pub(super) fn finish(self) -> String {
        let (text, kept, total) = (shown(&self.text), self.text.len(), self.bytes);
        if kept == total {
            return text;
        }
        format!("{text}\n[DIFF TRUNCATED: {kept} of {total} bytes shown]\n")
    }

    fn hunks(&mut self, old: &str, new: &str, window: usize, stop: Stop) {
        let end = if has_cr_lines(old) && !new.contains('\n') { b'\r' } else { b'\n' };
        let mut writer = Writer { diff: self, old, end, done: 0, lines: [0; 2], hunk: None };
        let tail = common_tail(old, new, end);
        let (old, new) = (&old[..old.len() - tail], &new[..new.len() - tail]);
        let deadline = Some(Instant::now() + DIFF_TIME);
        let (mut old_at, mut new_at) = (0, 0);
        while !stop() {
            let same = common_head(&old[old_at..], &new[new_at..], end);
            (old_at, new_at) = (old_at + same, new_at + same);
            let sides = [&old[old_at..], &new[new_at..]];
            let [from, to] = sides.map(|side| lines(side, end).take(window).collect::<Vec<_>>());
            let mut ops = capture_diff_slices_deadline(Algorithm::Myers, &from, &to, deadline);
            if ops.is_empty() {
                break;
            }
            // Lines after the last common line may match lines in the next window, so defer them.
            let last_common = ops.iter().rposition(|op| op.tag() == DiffTag::Equal);
            if let Some(last) = last_common.filter(|_| from.len().max(to.len()) == window) {
                ops.truncate(last + 1);
            }
            for op in ops {
                let size = |lines: &[&str]| lines.iter().map(|line| line.len()).sum::<usize>();
                let old_end = old_at + size(&from[op.old_range()]);
                let new_end = new_at + size(&to[op.new_range()]);
                if op.tag() != DiffTag::Equal {
                    writer.change(old_at..old_end, &new[new_at..new_end]);
                }
                (old_at, new_at) = (old_end, new_end);
            }
        }
        writer.close();
    }
}

fn lines(text: &str, end: u8) -> impl DoubleEndedIterator<Item = &str> {
    text.split_inclusive(char::from(end))
}

/// Texts are compared in blocks of this many bytes before they are compared byte by byte.
const BLOCK: usize = 256;

/// The length in bytes of the whole lines that both texts start with.
fn common_head(a: &str, b: &str, end: u8) -> usize {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let blocks = a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK));
    let same = blocks.take_while(|(a, b)| a == b).count() * BLOCK;
    let same = same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count();
    memchr::memrchr(end, &a[..same]).map_or(0, |at| at + 1)
}

/// The length in bytes of the whole lines that both texts end with, not counting any that are part
/// of their common head.
fn common_tail(a: &str, b: &str, end: u8) -> usize {
    let head = common_head(a, b, end);
    let (a, b) = (&a.as_bytes()[head..], &b.as_bytes()[head..]);
    let blocks = a.rchunks_exact(BLOCK).zip(b.rchunks_exact(BLOCK));
    let same = blocks.take_while(|(a, b)| a == b).count() * BLOCK;
    let rest = a[..a.len() - same].iter().rev().zip(b[..b.len() - same].iter().rev());
    let same = same + rest.take_while(|(a, b)| a == b).count();
    let starts_line = |text: &[u8]| text[..text.len() - same].last().is_none_or(|&c| c == end);
    if starts_line(a) && starts_line(b) {
        return same;
    }
    memchr::memchr(end, &a[a.len() - same..]).map_or(0, |at| same - at - 1)
}

/// Groups changes, which come in order, into hunks.
struct Writer<'a> {
    diff: &'a mut Diff,
    old: &'a str,
    /// The byte that ends a line.
    end: u8,
    /// How many bytes of `old` have been written or skipped.
    done: usize,
    /// How many lines of the old and of the new text have been written or skipped.
    lines: [usize; 2],
    /// The open hunk: the number of old and of new lines before it, and its text.
    hunk: Option<([usize; 2], Diff)>,
}

impl Writer<'_> {
    fn change(&mut self, removed: Range<usize>, added: &str) {
        let (old, end) = (self.old, self.end);
        if lines(&old[self.done..removed.start], end).nth(2 * CONTEXT).is_some() {
            self.close();
        }
        if self.hunk.is_none() {
            let gap = &old[self.done..removed.start];
            let context: usize = lines(gap, end).rev().take(CONTEXT).map(str::len).sum();
            let passed = &gap.as_bytes()[..gap.len() - context];
            let count = memchr::memchr_iter(end, passed).count();
            self.lines = self.lines.map(|lines| lines + count);
            self.done += passed.len();
            self.hunk = Some((self.lines, Diff::default()));
        }
        self.write(" ", &old[self.done..removed.start]);
        self.write("-", &old[removed.clone()]);
        self.write("+", added);
        self.done = removed.end;
    }

    fn write(&mut self, sign: &str, text: &str) {
        let Some((_, hunk)) = &mut self.hunk else { return };
        for line in lines(text, self.end) {
            hunk.push(sign);
            hunk.push(line);
            if !line.ends_with(char::from(self.end)) {
                hunk.push("\n\\ No newline at end of file\n");
            }
            self.lines[0] += usize::from(sign != "+");
            self.lines[1] += usize::from(sign != "-");
        }
    }

    fn close(&mut self) {
        if self.hunk.is_some() {
            let rest = &self.old[self.done..];
            let context: usize = lines(rest, self.end).take(CONTEXT).map(str::len).sum();
            self.write(" ", &rest[..context]);
            self.done += context;
        }
        let Some((before, hunk)) = self.hunk.take() else { return };
        let [from, to] = [0, 1].map(|side| match self.lines[side] - before[side] {
            0 => format!("{},0", before[side]),
            1 => format!("{}", before[side] + 1),
            count => format!("{},{count}", before[side] + 1),
        });
        self.diff.push(&format!("@@ -{from} +{to} @@\n"));
        self.diff.push(&hunk.text);
        self.diff.bytes += hunk.bytes - hunk.text.len();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn hunks(old: &str, new: &str, window: usize) -> String {
        let mut diff = Diff::default();
        diff.hunks(old, new, window, &|| false);
        diff.finish()
    }

    /// Applies `diff` strictly: each number and each old line must be right.
    fn applied(old: &str, diff: &str) -> String {
        let diff = diff.replace("\n\\ No newline at end of file\n", "$\n");
        let old: Vec<_> = old.split_inclusive('\n').collect();
        let (mut new, mut at) = (Vec::<String>::new(), 0);
        for hunk in diff.split("@@ -").skip(1) {
            let (header, body) = hunk.split_once(" @@\n").unwrap();
            let [from, to] = <[&str; 2]>::from(header.split_once(" +").unwrap()).map(|side| {
                let (first, count) = side.split_once(',').unwrap_or((side, "1"));
                let [first, count] = [first, count].map(|text| text.parse::<usize>().unwrap());
                let start = first - usize::from(count > 0);
                start..start + count
            });
            new.extend(old[at..from.start].iter().map(|line| line.to_string()));
            let side = |other: char| -> Vec<String> {
                let lines = body.split_inclusive('\n').filter(|line| !line.starts_with(other));
                lines.map(|line| line[1..].replace("$\n", "")).collect()
            };
            assert_eq!(side('+'), old[from.clone()]);
            assert_eq!(to, new.len()..new.len() + side('-').len());
            new.extend(side('-'));
            at = from.end;
        }
        new.concat() + &old[at..].concat()
    }

    #[test]
    fn changes_share_a_hunk_if_their_context_touches() {
        let old: String = (0..400).map(|number| format!("<{number}>\n")).collect();
        for second in 200..212 {
            let new = old.replace("<200>", "a\nb").replace(&format!("<{second}>\n"), "");
            let usual = similar::TextDiff::from_lines(&old, &new).unified_diff().to_string();
            assert_eq!(hunks(&old, &new, WINDOW), usual);
        }
    }

    #[test]
    fn a_lone_cr_ends_a_line_only_in_a_file_with_no_lf() {
        assert_eq!(hunks("a\rb\r", "a\rc\r", WINDOW), "@@ -1,2 +1,2 @@\n a\r-b\r+c\r");
        assert_eq!(hunks("a\rb\n", "a\rc\n", WINDOW), "@@ -1 +1 @@\n-a\rb\n+a\rc\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(4),
            cases: 1000,
            ..Default::default()
        })]

        #[test]
        fn a_diff_turns_the_old_text_into_the_new(
            parts in prop::collection::vec(("([aé]?\n){0,12}", "[aéè\n]{0,4}", "[aéè\n]{0,4}"), 0..5),
            window in 1..30usize,
        ) {
            let old: String = parts.iter().flat_map(|(same, old, _)| [&**same, old]).collect();
            let new: String = parts.iter().flat_map(|(same, _, new)| [&**same, new]).collect();
            prop_assert_eq!(applied(&old, &hunks(&old, &new, window)), new);
        }
    }
}
