//! Shell quoting and random names, for commands and paths on a target.

use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};

/// Quotes `text` as one word for a POSIX shell.
pub fn quote(text: &str) -> String {
    let mut word = Vec::with_capacity(text.len() + 2);
    quote_into(&mut word, text.as_bytes());
    String::from_utf8_lossy(&word).into_owned()
}

/// Appends `bytes` as one single-quoted word of a POSIX shell.
pub fn quote_into(script: &mut Vec<u8>, bytes: &[u8]) {
    script.push(b'\'');
    for (index, piece) in bytes.split(|byte| *byte == b'\'').enumerate() {
        if index > 0 {
            script.extend_from_slice(br"'\''");
        }
        script.extend_from_slice(piece);
    }
    script.push(b'\'');
}

/// `digits` unguessable hexadecimal digits.
pub fn random_hex(digits: usize) -> String {
    let mut text = String::with_capacity(digits + 16);
    while text.len() < digits {
        // If `getrandom` fails, use std's hash keys, which also come from the system's generator.
        let word = getrandom::u64().unwrap_or_else(|_| RandomState::new().hash_one(text.len()));
        let _ = write!(text, "{word:016x}");
    }
    text.truncate(digits);
    text
}
