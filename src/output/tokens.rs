//! Splits a byte stream into text and escape sequences, in bounded memory.
//!
//! A real terminal's parser waits indefinitely for the end of a title string, so one stray byte
//! could hide all later output. This parser abandons a sequence at the end of the line.

/// A longer sequence is abandoned.
const MAX_SEQUENCE: usize = 4096;

const ESC: char = '\x1b';

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token<'a> {
    /// Text and control characters. Bytes that are not UTF-8 are U+FFFD.
    Text(&'a str),
    /// One whole sequence, including its ESC. String sequences, such as titles and links, are
    /// dropped.
    Escape(&'a str),
}

/// Decodes UTF-8 that comes in chunks. Other bytes become U+FFFD.
#[derive(Default)]
pub(super) struct Decoder {
    /// The first bytes of a character that was split at the end of the last chunk.
    partial: Vec<u8>,
    pub has_replaced: bool,
}

impl Decoder {
    pub(super) fn feed(&mut self, bytes: &[u8], mut emit: impl FnMut(&str)) {
        let joined;
        let mut rest = bytes;
        if !self.partial.is_empty() {
            joined = [std::mem::take(&mut self.partial).as_slice(), bytes].concat();
            rest = &joined;
        }
        loop {
            let error = match str::from_utf8(rest) {
                Ok(text) => return emit(text),
                Err(error) => error,
            };
            let (valid, after) = rest.split_at(error.valid_up_to());
            emit(str::from_utf8(valid).unwrap_or_default());
            let Some(length) = error.error_len() else {
                self.partial = after.to_vec();
                return;
            };
            self.has_replaced = true;
            emit("\u{fffd}");
            rest = &after[length..];
        }
    }

    pub(super) fn finish(&mut self, mut emit: impl FnMut(&str)) {
        if !std::mem::take(&mut self.partial).is_empty() {
            self.has_replaced = true;
            emit("\u{fffd}");
        }
    }
}

#[derive(Default)]
pub(crate) struct Tokenizer {
    decoder: Decoder,
    splitter: Splitter,
}

impl Tokenizer {
    pub(crate) fn feed(&mut self, bytes: &[u8], mut emit: impl FnMut(Token<'_>)) {
        self.decoder.feed(bytes, |text| self.splitter.split(text, &mut emit));
    }

    pub(crate) fn finish(&mut self, mut emit: impl FnMut(Token<'_>)) {
        self.decoder.finish(|text| emit(Token::Text(text)));
    }
}

#[derive(Default)]
struct Splitter {
    /// The sequence being read, if any.
    sequence: String,
}

impl Splitter {
    fn split(&mut self, mut text: &str, emit: &mut impl FnMut(Token<'_>)) {
        while let Some(next) = text.chars().next() {
            if self.sequence.is_empty() && next != ESC {
                let end = memchr::memchr(ESC as u8, text.as_bytes()).unwrap_or(text.len());
                emit(Token::Text(&text[..end]));
                text = &text[end..];
            } else if self.take(next, emit) {
                text = &text[next.len_utf8()..];
            }
        }
    }

    /// Adds `next` to the sequence, or abandons the sequence and returns false.
    fn take(&mut self, next: char, emit: &mut impl FnMut(Token<'_>)) -> bool {
        let (belongs, ends) = match self.sequence.as_bytes() {
            [] => (true, false),
            _ if next == '\n' || self.sequence.len() > MAX_SEQUENCE => (false, false),
            // The terminator of a string is itself a sequence, ESC and a backslash.
            [_, b']' | b'P' | b'X' | b'^' | b'_', ..] if matches!(next, '\x07' | ESC) => {
                self.sequence.clear();
                return next != ESC;
            }
            [_, b']' | b'P' | b'X' | b'^' | b'_', ..] => (true, false),
            _ if !(' '..='~').contains(&next) => (false, false),
            [_] if "[]PX^_".contains(next) => (true, false),
            [_, b'[', ..] => (true, next >= '@'),
            _ => (true, next >= '0'),
        };
        if belongs {
            self.sequence.push(next);
        }
        if ends {
            emit(Token::Escape(&self.sequence));
        }
        if ends || !belongs {
            self.sequence.clear();
        }
        belongs
    }
}
