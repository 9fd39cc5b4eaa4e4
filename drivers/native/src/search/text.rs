//! From a file's bytes to its lines.

use encoding_rs::{Decoder, UTF_16BE, UTF_16LE};
use memchr::{memchr, memrchr};

use errand_contract::SearchRequest;

pub(super) const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// The lines of a block, in which each ends with a newline.
pub(super) fn lines(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', block)
        .map(move |end| &block[std::mem::replace(&mut start, end + 1)..end])
}

/// Regroups chunks, none of them longer than a line may be, into blocks of whole lines.
pub(super) struct Blocks {
    partial: Vec<u8>,
    max_line: usize,
}

impl Blocks {
    pub fn new(max_line: usize) -> Self {
        Self { partial: Vec::new(), max_line }
    }

    pub fn feed(&mut self, mut chunk: &[u8], take: &mut dyn FnMut(&[u8])) {
        if !self.partial.is_empty()
            && let Some(end) = memchr(b'\n', chunk)
        {
            self.keep(&chunk[..end]);
            self.finish(take);
            chunk = &chunk[end + 1..];
        }
        let (whole, rest) = chunk.split_at(memrchr(b'\n', chunk).map_or(0, |end| end + 1));
        if !whole.is_empty() {
            take(whole);
        }
        self.keep(rest);
    }

    pub fn finish(&mut self, take: &mut dyn FnMut(&[u8])) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            take(&self.partial);
            self.partial.clear();
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        let room = self.max_line - self.partial.len();
        self.partial.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}

/// Turns the chunks of a whole file into blocks of lines, in UTF-8 if it has a byte order mark.
pub(super) struct Text {
    /// The first bytes, until there are enough to show a byte order mark.
    head: Option<Vec<u8>>,
    utf16: Option<Decoder>,
    blocks: Blocks,
    /// Whether the request names this file, so that it is searched whatever it holds.
    is_named: bool,
    is_binary: bool,
    is_unmarked_utf16: bool,
}

impl Text {
    pub fn new(is_named: bool) -> Self {
        let blocks = Blocks::new(SearchRequest::MAX_LINE);
        let head = Some(Vec::new());
        Self { head, utf16: None, blocks, is_named, is_binary: false, is_unmarked_utf16: false }
    }

    /// Whether it starts as UTF-16 with no byte order mark would. It is not decoded.
    pub fn is_unmarked_utf16(&self) -> bool {
        self.is_unmarked_utf16
    }

    /// Whether a NUL was found. If so, the lines given so far must be discarded.
    pub fn is_binary(&self) -> bool {
        self.is_binary
    }

    pub fn feed(&mut self, chunk: &[u8], take: &mut dyn FnMut(&[u8])) {
        match self.head.take() {
            None => self.decode(chunk, false, take),
            Some(head) if head.is_empty() && chunk.len() >= UTF8_BOM.len() => {
                self.begin(chunk, take);
            }
            Some(mut head) => {
                head.extend_from_slice(chunk);
                if head.len() >= UTF8_BOM.len() {
                    self.begin(&head, take);
                } else {
                    self.head = Some(head);
                }
            }
        }
    }

    pub fn finish(&mut self, take: &mut dyn FnMut(&[u8])) {
        if let Some(head) = self.head.take() {
            self.begin(&head, take);
        }
        self.decode(&[], true, take);
        self.blocks.finish(take);
    }

    fn begin(&mut self, head: &[u8], take: &mut dyn FnMut(&[u8])) {
        self.utf16 = match head {
            [0xff, 0xfe, ..] => Some(UTF_16LE.new_decoder_with_bom_removal()),
            [0xfe, 0xff, ..] => Some(UTF_16BE.new_decoder_with_bom_removal()),
            _ => None,
        };
        self.is_unmarked_utf16 = matches!(head, [0, 1..=255, ..] | [1..=255, 0, ..]);
        self.decode(head.strip_prefix(UTF8_BOM).unwrap_or(head), false, take);
    }

    fn decode(&mut self, chunk: &[u8], last: bool, take: &mut dyn FnMut(&[u8])) {
        let mut decoded = String::new();
        let mut bytes = chunk;
        if let Some(decoder) = &mut self.utf16 {
            decoded.reserve(decoder.max_utf8_buffer_length(chunk.len()).unwrap_or(0));
            let _ = decoder.decode_to_string(chunk, &mut decoded, last);
            bytes = decoded.as_bytes();
        }
        self.is_binary |= !self.is_named && memchr(0, bytes).is_some();
        if !self.is_binary {
            self.blocks.feed(bytes, take);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8], step: usize) -> Option<String> {
        let (mut text, mut all) = (Text::new(false), Vec::new());
        let mut take = |block: &[u8]| all.extend_from_slice(block);
        bytes.chunks(step).for_each(|chunk| text.feed(chunk, &mut take));
        text.finish(&mut take);
        (!text.is_binary()).then(|| String::from_utf8(all).unwrap())
    }

    #[test]
    fn the_size_of_the_chunks_does_not_matter() {
        for step in 1..9 {
            assert_eq!(read(b"\xef\xbb\xbfa\n\nbc", step).unwrap(), "a\n\nbc\n");
            assert_eq!(read(b"\xff\xfea\0\n\0\xe9\0", step).unwrap(), "a\né\n");
            assert_eq!(read(b"a", step).unwrap(), "a\n");
            assert_eq!(read(b"a\nb\n\0", step), None);
        }
    }

    #[test]
    fn a_long_line_is_cut_and_the_next_is_whole() {
        let (mut blocks, mut all) = (Blocks::new(4), Vec::new());
        for chunk in b"abcdefghij\nkl\n".chunks(3) {
            blocks.feed(chunk, &mut |block| all.extend_from_slice(block));
        }
        assert_eq!(all, b"abcd\nkl\n");
    }
}
