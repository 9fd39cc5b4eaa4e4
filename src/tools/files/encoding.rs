//! Turns a file's bytes into text and back without changing one of them.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use errand_native::search::is_legacy;

/// Private-use characters from here on represent the lone surrogates of invalid UTF-16.
const SURROGATE_BASE: u32 = 0x10_F000;
/// Private-use characters from here on represent bytes that could not be decoded.
const BYTE_BASE: u32 = 0x10_FF00;
/// How much non-ASCII text the detector sees.
const SAMPLE_BYTES: usize = 16 << 10;
/// With fewer accented letters than this, the detector does worse than assuming Western text.
const FEW_ACCENTS: usize = 24;

pub(super) const BOM: char = '\u{feff}';

/// A file's text encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    charset: &'static encoding_rs::Encoding,
    has_bom: bool,
    /// Whether the text holds private-use characters in place of what could not be decoded.
    has_stand_ins: bool,
}

impl Encoding {
    const PLAIN: Self = Self { charset: UTF_8, has_bom: false, has_stand_ins: false };

    /// Decodes `start`, the first bytes of a file. Returns the text, and the encoding in which to
    /// write new text to that file.
    pub(super) fn of_start(start: &[u8]) -> (String, Self) {
        let (text, encoding) = decode(start);
        (text, Self { has_stand_ins: false, ..encoding })
    }

    pub(super) fn name(self) -> &'static str {
        self.charset.name()
    }

    pub(super) fn has_bom(self) -> bool {
        self.has_bom
    }

    /// Encodes `text`. The error is the first character that the encoding cannot represent.
    pub(super) fn encode(self, text: &str) -> Result<Vec<u8>, char> {
        let is_utf16 = self.charset == UTF_16LE || self.charset == UTF_16BE;
        if !is_utf16 && self.charset != UTF_8 {
            let (bytes, _, is_lossy) = self.charset.encode(text);
            let lacks = |c: &char| self.charset.encode(c.encode_utf8(&mut [0; 4])).2;
            return match is_lossy.then(|| text.chars().find(lacks)).flatten() {
                Some(missing) => Err(missing),
                None => Ok(bytes.into_owned()),
            };
        }
        if self == Self::PLAIN {
            return Ok(text.into());
        }
        let order = if self.charset == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
        let mut bytes = Vec::with_capacity(text.len());
        for c in self.has_bom.then_some(BOM).into_iter().chain(text.chars()) {
            match u32::from(c) {
                code @ BYTE_BASE.. if self.has_stand_ins => bytes.push((code - BYTE_BASE) as u8),
                code @ SURROGATE_BASE..0x10_F800 if self.has_stand_ins && is_utf16 => {
                    bytes.extend(order((code - SURROGATE_BASE + 0xD800) as u16));
                }
                _ if is_utf16 => {
                    bytes.extend(c.encode_utf16(&mut [0; 2]).iter().flat_map(|&unit| order(unit)));
                }
                _ => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
            }
        }
        Ok(bytes)
    }
}

/// Whether `c` may stand for something that could not be decoded.
pub(super) fn is_stand_in(c: char) -> bool {
    u32::from(c) >= SURROGATE_BASE
}

/// `text` as `read_file` would show it.
pub(super) fn shown(text: &str) -> String {
    text.replace(is_stand_in, "\u{fffd}")
}

/// Decodes a whole file for a raw read, and keeps its byte order mark. The flag says whether every
/// byte could be decoded.
pub(super) fn raw_text(bytes: &[u8]) -> (String, bool) {
    let (text, encoding) = decode(bytes);
    let mut text = if encoding.has_stand_ins { shown(&text) } else { text };
    if encoding.has_bom {
        text.insert(0, BOM);
    }
    (text, !encoding.has_stand_ins)
}

fn stand_in(code: u32) -> char {
    char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
}

/// The text of a whole file, without its byte order mark. Encoding it gives `bytes` again.
pub(super) fn decode(bytes: &[u8]) -> (String, Encoding) {
    let (charset, mark) =
        encoding_rs::Encoding::for_bom(bytes).unwrap_or_else(|| (guess(bytes), 0));
    let body = &bytes[mark..];
    let mut encoding = Encoding { charset, has_bom: mark > 0, has_stand_ins: false };
    let text = match charset.decode_without_bom_handling_and_without_replacement(body) {
        Some(text) if charset == UTF_8 => return (text.into_owned(), encoding),
        Some(text) => text.into_owned(),
        None => {
            encoding.has_stand_ins = true;
            with_stand_ins(body, charset)
        }
    };
    if encoding.encode(&text).is_ok_and(|again| again == bytes) {
        return (text, encoding);
    }
    // Windows-1252 maps every byte to a character, so nothing can be lost.
    let text = WINDOWS_1252.decode_without_bom_handling(bytes).0.into_owned();
    (text, Encoding { charset: WINDOWS_1252, ..Encoding::PLAIN })
}

fn with_stand_ins(body: &[u8], charset: &'static encoding_rs::Encoding) -> String {
    let stray = |&byte: &u8| stand_in(BYTE_BASE + u32::from(byte));
    if charset == UTF_16LE || charset == UTF_16BE {
        let order = if charset == UTF_16BE { u16::from_be_bytes } else { u16::from_le_bytes };
        let (units, odd) = body.as_chunks();
        let lone = |unit: u16| stand_in(SURROGATE_BASE + u32::from(unit) - 0xD800);
        char::decode_utf16(units.iter().copied().map(order))
            .map(|c| c.unwrap_or_else(|error| lone(error.unpaired_surrogate())))
            .chain(odd.iter().map(stray))
            .collect()
    } else {
        let chunks = body.utf8_chunks();
        chunks.flat_map(|c| c.valid().chars().chain(c.invalid().iter().map(stray))).collect()
    }
}

/// The encoding of text with no byte order mark. UTF-8 with a few stray bytes is still UTF-8.
fn guess(bytes: &[u8]) -> &'static encoding_rs::Encoding {
    if !is_legacy(bytes) {
        return UTF_8;
    }
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.is_ascii());
    let sample: Vec<u8> = lines.flatten().copied().take(SAMPLE_BYTES).collect();
    let runs = || sample.split(u8::is_ascii).map(<[u8]>::len);
    if runs().sum::<usize>() < FEW_ACCENTS && runs().all(|run| run < 3) {
        return WINDOWS_1252;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, false);
    detector.guess(None, Utf8Detection::Deny)
}

/// Decodes the lines of one page of a file, for showing.
#[derive(Clone, Copy)]
pub(super) struct PageDecoder(&'static encoding_rs::Encoding);

impl PageDecoder {
    /// `lines` must not contain a partial character. If the file is UTF-16 with a byte order mark,
    /// the backend has already converted its lines to UTF-8.
    pub(super) fn new(head: &[u8], lines: &[&[u8]]) -> Self {
        let is_utf8 = encoding_rs::Encoding::for_bom(head).is_some()
            || lines.iter().all(|line| std::str::from_utf8(line).is_ok());
        if is_utf8 {
            return Self(UTF_8);
        }
        Self(guess(&[whole_characters(head), b"\n", &lines.concat()].concat()))
    }

    pub(super) fn decode(self, line: &[u8]) -> Cow<'_, str> {
        self.0.decode_without_bom_handling(line).0
    }
}

/// `bytes` without any incomplete UTF-8 character at the end.
pub(super) fn whole_characters(bytes: &[u8]) -> &[u8] {
    let is_partial = |tail| {
        std::str::from_utf8(tail).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    };
    let cut = (bytes.len().saturating_sub(3)..bytes.len()).find(|&at| is_partial(&bytes[at..]));
    &bytes[..cut.unwrap_or(bytes.len())]
}

/// Whether a file that starts with `head` is something other than text.
pub(super) fn is_binary(head: &[u8]) -> bool {
    if encoding_rs::Encoding::for_bom(head).is_some() {
        // UTF-32LE counts as binary. Its byte order mark starts like that of UTF-16LE.
        return head.starts_with(b"\xff\xfe\0\0");
    }
    let is_control = |byte: &&u8| matches!(byte, 0..=6 | 14..=26 | 28..=31);
    let controls = head.iter().filter(is_control).count();
    let is_utf8 = std::str::from_utf8(whole_characters(head)).is_ok();
    // About a tenth of compressed data is control bytes, and it is never valid UTF-8.
    controls * 10 > head.len() * 3
        || (!is_utf8 && (head.contains(&0) || controls * 20 > head.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn legacy_text_is_recognised() {
        for (charset, text) in [
            (WINDOWS_1252, "naïve café, £5, Größe"),
            (encoding_rs::WINDOWS_1251, "Съешь ещё этих мягких французских булок"),
            (encoding_rs::SHIFT_JIS, "これは日本語のテキストです。"),
        ] {
            assert_eq!(decode(&charset.encode(text).0).0, text);
        }
    }

    #[test]
    fn a_stray_byte_does_not_make_utf8_legacy() {
        let (text, encoding) = decode(b"caf\xc3\xa9 \xff");
        assert_eq!((shown(&text).as_str(), encoding.name()), ("café \u{fffd}", "UTF-8"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

        #[test]
        fn any_bytes_survive_decoding(
            mark in prop::sample::select(vec![&b""[..], b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf"]),
            text in ".{0,8}",
            noise in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            let bytes = [mark, text.as_bytes(), &noise].concat();
            let (text, encoding) = decode(&bytes);
            prop_assert_eq!(encoding.encode(&text), Ok(bytes));
        }
    }
}
