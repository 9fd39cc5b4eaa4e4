//! Reads and writes the quoting of shells. Values are bytes, since a variable need not be UTF-8.

/// The most entries in a listing. It is more than any real shell has, and it bounds a forged
/// listing.
pub(super) const MAX_ENTRIES: usize = 50_000;

/// One logical line of a shell's listing. A quoted newline does not end it.
pub(super) struct Line<'a> {
    pub raw: &'a [u8],
    pub unquoted: Vec<u8>,
}

/// Splits a listing into lines. `None` if a quote is left open, or if there are too many.
pub(super) fn lines(mut text: &[u8]) -> Option<Vec<Line<'_>>> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        if lines.len() == MAX_ENTRIES {
            return None;
        }
        let mut unquoted = Vec::new();
        let mut rest = text;
        loop {
            rest = match rest {
                [] | [b'\n', ..] => break,
                [b'$', b'\'', rest @ ..] => ansi_c(rest, &mut unquoted)?,
                [b'"', rest @ ..] => double_quoted(rest, &mut unquoted)?,
                [b'\'', rest @ ..] => {
                    let end = memchr::memchr(b'\'', rest)?;
                    unquoted.extend_from_slice(&rest[..end]);
                    &rest[end + 1..]
                }
                [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                    unquoted.push(*byte);
                    rest
                }
            };
        }
        lines.push(Line { raw: &text[..text.len() - rest.len()], unquoted });
        text = rest.get(1..).unwrap_or_default();
    }
    Some(lines)
}

fn double_quoted<'a>(mut text: &'a [u8], into: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        text = match text {
            [] => return None,
            [b'"', rest @ ..] => return Some(rest),
            // Only bash 3 escapes a newline, and it means the newline.
            [b'\\', byte @ (b'"' | b'\\' | b'$' | b'`' | b'\n'), rest @ ..] | [byte, rest @ ..] => {
                into.push(*byte);
                rest
            }
        };
    }
}

fn ansi_c<'a>(mut text: &'a [u8], into: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match text {
            [] => return None,
            [b'\'', rest @ ..] => return Some(rest),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [b'\\', letter, rest @ ..] => {
                let index = b"abeEfnrtv".iter().position(|known| known == letter);
                (index.map_or(*letter, |index| b"\x07\x08\x1b\x1b\x0c\n\r\t\x0b"[index]), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        into.push(byte);
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use errand_core::quote_into;

    use super::*;

    #[test]
    fn every_style_of_quoting_is_read() {
        let listing = b"a=\"x\\\"\\$\\q\ny\"\nb=$'\\n\\377\\'\\E'\nc='it'\\''s'\"'\"\n";
        let values: Vec<_> =
            lines(listing).unwrap().into_iter().map(|line| line.unquoted).collect();
        assert_eq!(values, [&b"a=x\"$\\q\ny"[..], b"b=\n\xff'\x1b", b"c=it's'"]);
        assert!(lines(b"a='open\n").is_none());
    }

    #[test]
    fn a_quoted_word_reads_back() {
        let bytes: Vec<u8> = (1..=255).chain(*b"''\\").collect();
        let mut word = Vec::new();
        quote_into(&mut word, &bytes);
        assert_eq!(lines(&word).unwrap()[0].unquoted, bytes);
    }
}
