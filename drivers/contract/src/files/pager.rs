//! Picks a range of lines out of a stream of bytes, in bounded memory.

use bytes::{Bytes, BytesMut};

use super::{LinesRequest, Page};

/// Builds a [`Page`] from a whole file that is fed to it in pieces of any size.
#[derive(Debug)]
pub struct Pager {
    lines: LinePicker,
    head: Vec<u8>,
    size: u64,
    /// Bytes not yet decodable: the file's first byte, or part of a UTF-16 character.
    pending: Vec<u8>,
}

impl Pager {
    /// A pager at the start of the file.
    pub fn new(request: &LinesRequest) -> Self {
        Self { lines: LinePicker::new(request), head: Vec::new(), size: 0, pending: Vec::new() }
    }

    /// Takes the file's next bytes.
    pub fn feed(&mut self, bytes: &[u8]) {
        let room = Page::HEAD - self.head.len();
        self.head.extend_from_slice(&bytes[..bytes.len().min(room)]);
        self.size += bytes.len() as u64;
        if self.size < 2 {
            self.pending.extend_from_slice(bytes);
        } else if let Some(unit) = utf16_unit(&self.head) {
            self.pending.extend_from_slice(bytes);
            let mut units: Vec<u16> =
                self.pending.as_chunks().0.iter().copied().map(unit).collect();
            units.pop_if(|last| (0xD800..0xDC00).contains(last));
            self.pending.drain(..units.len() * 2);
            self.lines.feed(String::from_utf16_lossy(&units).as_bytes());
        } else {
            self.lines.feed(&std::mem::take(&mut self.pending));
            self.lines.feed(bytes);
        }
    }

    /// The page, once the file has ended.
    pub fn finish(mut self) -> Page {
        if !self.pending.is_empty() {
            let rest = if self.size < 2 { &self.pending } else { "\u{fffd}".as_bytes() };
            self.lines.feed(rest);
        }
        self.lines.end_open_line();
        let LinePicker { kept, seen, .. } = self.lines;
        Page { lines: kept, total_lines: seen, size: self.size, head: self.head.into() }
    }

    /// Whether `head` starts with a UTF-16 byte order mark. Such a file cannot be split at `\n`.
    pub fn is_utf16(head: &[u8]) -> bool {
        utf16_unit(head).is_some()
    }
}

fn utf16_unit(head: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match head {
        [0xFF, 0xFE, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

/// Counts lines that end at `\n`, and keeps those that a request asks for.
#[derive(Debug)]
pub struct LinePicker {
    /// The lines that have been kept so far.
    pub kept: Vec<Bytes>,
    /// How many lines have ended.
    seen: u64,
    skip: u64,
    count: usize,
    line_bytes: usize,
    room: usize,
    /// The unfinished line. Kept lines are split off from it, and share its allocations.
    line: BytesMut,
    is_open: bool,
}

impl LinePicker {
    /// A picker at the start of a line, which it counts as the first.
    pub fn new(request: &LinesRequest) -> Self {
        let &LinesRequest { skip, count, line_bytes, page_bytes: room, .. } = request;
        let (kept, line) = (Vec::new(), BytesMut::with_capacity(16 << 10));
        Self { kept, seen: 0, skip, count, line_bytes, room, line, is_open: false }
    }

    /// Whether it will keep no more lines.
    pub fn is_full(&self) -> bool {
        self.room == 0 || self.kept.len() == self.count
    }

    /// Takes the next bytes.
    pub fn feed(&mut self, mut bytes: &[u8]) {
        let Some(&last) = bytes.last() else { return };
        let ends = memchr::memchr_iter(b'\n', bytes).count() as u64;
        let seen_after = self.seen + ends;
        while seen_after >= self.skip && !self.is_full() && !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let (part, rest) = bytes.split_at(end.map_or(bytes.len(), |at| at + 1));
            if self.seen >= self.skip {
                let room = self.line_bytes - self.line.len();
                self.line.extend_from_slice(&part[..part.len().min(room)]);
            }
            if end.is_some() {
                self.end_line();
            }
            bytes = rest;
        }
        self.seen = seen_after;
        self.is_open = last != b'\n';
    }

    /// Drops the unfinished line, unless it has already reached `line_bytes`.
    pub fn drop_short_open_line(&mut self) {
        if self.line.len() < self.line_bytes {
            self.line.clear();
            self.is_open = false;
        }
    }

    /// Ends a line that has begun, as the end of the file does.
    pub fn end_open_line(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.end_line();
        }
    }

    fn end_line(&mut self) {
        self.seen += 1;
        if !self.line.is_empty() {
            self.room = self.room.saturating_sub(self.line.len());
            self.kept.push(self.line.split().freeze());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pages(file: &[u8], count: usize, piece: usize) -> Vec<u8> {
        let mut request = LinesRequest::new("/f");
        (request.count, request.page_bytes) = (count, 9);
        let mut joined = Vec::new();
        loop {
            let mut pager = Pager::new(&request);
            file.chunks(piece).for_each(|piece| pager.feed(piece));
            let page = pager.finish();
            assert_eq!(page.size, file.len() as u64);
            if page.lines.is_empty() {
                assert_eq!(page.total_lines, request.skip);
                return joined;
            }
            request.skip += page.lines.len() as u64;
            joined.extend(page.lines.concat());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn paging_gives_every_line_once(
            text in "[a\n\r\u{10a}\u{a00}😀]{0,40}", count in 1..5usize, piece in 1..9usize,
        ) {
            prop_assert_eq!(pages(text.as_bytes(), count, piece), text.as_bytes());
            let marked = format!("\u{feff}{text}");
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let file: Vec<u8> = marked.encode_utf16().flat_map(order).collect();
                prop_assert_eq!(pages(&file, count, piece), marked.as_bytes());
            }
        }
    }
}
