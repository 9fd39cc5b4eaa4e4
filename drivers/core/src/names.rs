//! Words that go into commands and paths on a target.

use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};

/// Quotes `text` as one word for a POSIX shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Like [`quote`], for a name that need not be UTF-8.
pub(crate) fn quote_bytes(text: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = text.split(|byte| *byte == b'\'').collect();
    [b"'", pieces.join(&br"'\''"[..]).as_slice(), b"'"].concat()
}

/// `digits` unguessable hexadecimal digits.
pub fn random_hex(digits: usize) -> String {
    let mut text = String::with_capacity(digits + 16);
    while text.len() < digits {
        // The standard library's hash keys also come from the system's generator.
        let word = getrandom::u64().unwrap_or_else(|_| RandomState::new().hash_one(text.len()));
        let _ = write!(text, "{word:016x}");
    }
    text.truncate(digits);
    text
}
