//! Separates the scripts' records from the process output on the same stream.
//!
//! A record is the byte 0x1e, the nonce, some words and a newline. The target is not trusted, so
//! only a bounded number of bytes is buffered while a record is incomplete.

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use crate::Reader;

/// The most bytes in a record's words. Anything longer is output.
const MAX_WORDS: usize = 200;

const CHUNK: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub(super) enum Item {
    Output(Bytes),
    Record(String),
}

/// Reads a stream as a sequence of output and records.
pub(super) struct Records {
    reader: Reader,
    marker: Vec<u8>,
    buffer: BytesMut,
}

impl Records {
    pub fn new(reader: Reader, nonce: &str) -> Self {
        Self { reader, marker: [b"\x1e", nonce.as_bytes()].concat(), buffer: BytesMut::new() }
    }

    /// The next item, or `None` when the stream ends or fails. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Item> {
        loop {
            if let Some(item) = self.take() {
                return Some(item);
            }
            self.buffer.reserve(CHUNK);
            if !matches!(self.reader.read_buf(&mut self.buffer).await, Ok(1..)) {
                return self.output(self.buffer.len());
            }
        }
    }

    /// The next record, skipping what comes before it, such as a login's greeting.
    pub async fn next_record(&mut self) -> Option<String> {
        loop {
            if let Item::Record(words) = self.next().await? {
                return Some(words);
            }
        }
    }

    fn take(&mut self) -> Option<Item> {
        match memchr::memmem::find(&self.buffer, &self.marker) {
            Some(0) => {}
            Some(start) => return self.output(start),
            None => {
                let forming = |length: &usize| self.buffer.ends_with(&self.marker[..*length]);
                let held = (1..self.marker.len()).rev().find(forming).unwrap_or(0);
                return self.output(self.buffer.len() - held);
            }
        }
        let rest = &self.buffer[self.marker.len()..];
        match rest.iter().take(MAX_WORDS).position(|byte| *byte == b'\n') {
            Some(end) => {
                let words = String::from_utf8_lossy(&rest[..end]).trim_end().to_owned();
                self.buffer.advance(self.marker.len() + end + 1);
                Some(Item::Record(words))
            }
            None if rest.len() >= MAX_WORDS => self.output(self.marker.len()),
            None => None,
        }
    }

    fn output(&mut self, length: usize) -> Option<Item> {
        // A copy, so that a few bytes that wait to be read do not pin a whole buffer.
        let bytes = Bytes::copy_from_slice(&self.buffer[..length]);
        self.buffer.advance(length);
        (length > 0).then_some(Item::Output(bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    /// The stream as text, with each record in brackets, when it arrives cut at `cut`.
    async fn render(stream: &[u8], cut: usize) -> String {
        let (head, tail) = stream.split_at(cut);
        let reader = AsyncReadExt::chain(Cursor::new(head.to_vec()), Cursor::new(tail.to_vec()));
        let mut records = Records::new(Box::pin(reader), "n0nce");
        let mut text = String::new();
        while let Some(item) = records.next().await {
            text += &match item {
                Item::Output(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
                Item::Record(words) => format!("[{words}]"),
            };
        }
        text
    }

    #[tokio::test]
    async fn records_are_found_wherever_the_stream_is_cut() {
        let stream = b"a\x1en0\x1e\x1en0ncestart 1\r\nb\x1en0nceexit\n\x1en0n";
        for cut in 0..=stream.len() {
            assert_eq!(render(stream, cut).await, "a\x1en0\x1e[start 1]b[exit]\x1en0n");
        }
    }

    #[tokio::test]
    async fn an_endless_record_is_output() {
        let stream = format!("\x1en0nce{}\n", "x".repeat(MAX_WORDS));
        assert_eq!(render(stream.as_bytes(), 9).await, stream);
    }
}
