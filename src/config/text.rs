//! A config file or a `.env`, as text. It is UTF-8, unless a byte order mark says UTF-16.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use errand_core::{Error, ErrorKind, Result};

/// The most that a config file or a `.env` may hold.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct TextFile {
    /// Bytes that are not valid in the encoding are U+FFFD here.
    pub text: String,
    bytes: Vec<u8>,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|why| Error::io(format_args!("cannot read {}", path.display()), &why))?;
        let refuse = |why| Error::new(ErrorKind::Config, format!("{}: {why}", path.display()));
        if bytes.len() as u64 > MAX_BYTES {
            return Err(refuse("it is over the limit of 1 MB for a config file"));
        }
        let text = UTF_8.decode(&bytes).0.into_owned();
        if text.contains('\0') {
            return Err(refuse("it holds NUL bytes; save it as UTF-8 text"));
        }
        Ok(Self { text, bytes })
    }

    /// The file's bytes after `edit` has changed its text, or `None` if nothing changed. The
    /// encoding is preserved, and so are bytes that are invalid in it, as in an old comment.
    pub fn edited(&self, edit: impl FnOnce(String) -> Result<String>) -> Result<Option<Vec<u8>>> {
        let (encoding, mark) = Encoding::for_bom(&self.bytes).unwrap_or((UTF_8, 0));
        let (mark, body) = self.bytes.split_at(mark);
        // Windows-1252 has a character for every byte, so any bytes survive the round trip.
        let is_damaged = encoding == UTF_8 && str::from_utf8(body).is_err();
        let encoding = if is_damaged { WINDOWS_1252 } else { encoding };
        let before = encoding.decode_without_bom_handling(body).0;
        let text = edit(before.to_string())?;
        let body: Vec<u8> = if encoding == UTF_16LE {
            text.encode_utf16().flat_map(u16::to_le_bytes).collect()
        } else if encoding == UTF_16BE {
            text.encode_utf16().flat_map(u16::to_be_bytes).collect()
        } else {
            encoding.encode(&text).0.into_owned()
        };
        Ok((text != before).then(|| [mark, &body].concat()))
    }
}
