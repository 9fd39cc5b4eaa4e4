//! The head and the tail of a stream, with a count of what lay between.

use super::redraws::Redraws;

/// The last `count` characters of `text`.
pub(crate) fn last_chars(text: &str, count: usize) -> &str {
    let start = text.char_indices().rev().take(count).last().map_or(text.len(), |(index, _)| index);
    &text[start..]
}

fn first_chars(text: &str, count: usize) -> &str {
    &text[..text.char_indices().nth(count).map_or(text.len(), |(index, _)| index)]
}

fn marker(omitted: u64, total: u64, unit: &str) -> String {
    format!("\n\n... [OUTPUT TRUNCATED: {omitted} of {total} {unit} omitted] ...\n\n")
}

/// Text that is cut to a number of characters, the marker included.
pub(crate) struct TextExcerpt {
    limit: usize,
    /// The size limit of `start`, in bytes.
    keep: usize,
    start: String,
    /// What came after `start`, of which at least the last `limit` characters are kept.
    end: String,
    total: u64,
}

impl TextExcerpt {
    /// The excerpt retains at least the first `keep` bytes, for [`kept`](Self::kept).
    pub(crate) fn new(limit: usize, keep: usize) -> Self {
        let keep = keep.max(limit.saturating_mul(4));
        Self { limit, keep, start: String::new(), end: String::new(), total: 0 }
    }

    pub(crate) fn push(&mut self, text: &str) {
        self.total += text.chars().count() as u64;
        let room = if self.end.is_empty() { self.keep - self.start.len() } else { 0 };
        let (first, rest) = text.split_at(text.floor_char_boundary(room));
        self.start.push_str(first);
        self.end.push_str(rest);
        let needed = self.limit.saturating_add(1).saturating_mul(4);
        if self.end.len() / 2 > needed {
            self.end.drain(..self.end.floor_char_boundary(self.end.len() - needed));
        }
    }

    pub(super) fn size(&self) -> usize {
        self.start.len() + self.end.len()
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.total > self.limit as u64
    }

    /// All of the text if it fits; else 40% head and 60% tail.
    pub(crate) fn text(&self) -> String {
        if !self.is_cut() {
            return self.start.clone();
        }
        let room = self.limit.saturating_sub(marker(self.total, self.total, "characters").len());
        let (head, tail) = (room / 5 * 2, room - room / 5 * 2);
        let of_end = last_chars(&self.end, tail);
        let of_start = last_chars(&self.start, tail - of_end.chars().count());
        let marker = marker(self.total - room as u64, self.total, "characters");
        [first_chars(&self.start, head), &marker, of_start, of_end].concat()
    }

    /// All the text that was retained, with a marker if some of the middle is missing.
    pub(crate) fn kept(self) -> String {
        let Self { mut start, end, total, .. } = self;
        let omitted = total - (start.chars().count() + end.chars().count()) as u64;
        if omitted > 0 {
            start.push_str(&marker(omitted, total, "characters"));
        }
        start + &end
    }
}

/// Output that is cut to a number of bytes, 40% head and 60% tail, plus a marker. Redrawn lines are
/// reduced to their last state before the cut.
pub(crate) struct ByteExcerpt {
    redraws: Redraws,
    /// How many bytes were received, before redrawn lines were reduced.
    received: u64,
    limit: usize,
    head: Vec<u8>,
    tail: Vec<u8>,
    total: u64,
}

impl ByteExcerpt {
    pub(crate) fn new(limit: usize) -> Self {
        let redraws = Redraws::default();
        Self { redraws, received: 0, limit, head: Vec::new(), tail: Vec::new(), total: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.received += bytes.len() as u64;
        let mut redraws = std::mem::take(&mut self.redraws);
        redraws.feed(bytes, |piece| self.keep(piece));
        self.redraws = redraws;
    }

    /// Call this after the last bytes. Returns whether redrawn text was dropped.
    pub(crate) fn finish(&mut self) -> bool {
        let mut redraws = std::mem::take(&mut self.redraws);
        redraws.finish(|piece| self.keep(piece));
        redraws.has_dropped()
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (first, rest) = bytes.split_at(bytes.len().min(self.limit / 5 * 2 - self.head.len()));
        self.head.extend_from_slice(first);
        self.tail.extend_from_slice(rest);
        if self.tail.len() / 2 > self.limit {
            self.tail.drain(..self.tail.len() - self.limit);
        }
    }

    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    /// The text, and how many bytes it leaves out. No character is cut in two.
    pub(crate) fn text(&self) -> (String, u64) {
        if self.total <= self.limit as u64 {
            return (plain(&[&self.head[..], &self.tail].concat()), 0);
        }
        let cut = self.head.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let head = &self.head[..self.head.len() - cut];
        let tail = &self.tail[self.tail.len() - (self.limit - self.head.len())..];
        let tail = &tail[tail.iter().take(3).take_while(|byte| *byte & 0xc0 == 0x80).count()..];
        let omitted = self.total - (head.len() + tail.len()) as u64;
        (plain(head) + &marker(omitted, self.total, "bytes") + &plain(tail), omitted)
    }
}

fn plain(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    let mut keep = |token: super::Token<'_>| {
        if let super::Token::Text(piece) = token {
            text.push_str(piece);
        }
    };
    let mut tokenizer = super::Tokenizer::default();
    tokenizer.feed(bytes, &mut keep);
    tokenizer.finish(&mut keep);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cut_text_fits_its_limit_and_counts_what_it_left_out() {
        for repeats in [201, 400, 5000] {
            let mut excerpt = TextExcerpt::new(200, 0);
            excerpt.push("<");
            (2..repeats).for_each(|_| excerpt.push("é"));
            excerpt.push(">");
            let text = excerpt.text();
            let shown = text.matches('é').count() + 2;
            assert!(text.chars().count() <= 200 && text.starts_with('<') && text.ends_with('>'));
            assert!(
                text.contains(&format!("{} of {repeats} characters", repeats - shown)),
                "{text}"
            );
        }
    }

    #[test]
    fn text_at_the_limit_is_whole() {
        let mut excerpt = TextExcerpt::new(100, 0);
        excerpt.push(&"日".repeat(100));
        assert_eq!((excerpt.is_cut(), excerpt.text()), (false, "日".repeat(100)));
    }

    #[test]
    fn cut_bytes_keep_whole_characters() {
        let mut excerpt = ByteExcerpt::new(20);
        (0..100).for_each(|_| excerpt.push("日".as_bytes()));
        excerpt.finish();
        let (text, omitted) = excerpt.text();
        assert_eq!(text, format!("日日{}日日日日", marker(282, 300, "bytes")));
        assert_eq!(omitted, 282);
    }
}
