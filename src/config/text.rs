//! A small text file in the encoding that its editor chose.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use errand_core::{Error, ErrorKind, Result};

/// The most that a config file or a `.env` may hold.
const MAX_BYTES: u64 = 1 << 20;

pub(super) struct TextFile {
    pub text: String,
    encoding: &'static Encoding,
    bom: bool,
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
        let file = Self::decode(&bytes);
        if file.text.contains('\0') {
            return Err(refuse("it holds NUL bytes; save it as UTF-8 text"));
        }
        Ok(file)
    }

    /// A byte order mark names the encoding. Files with none have loaded as UTF-16 or as
    /// Windows-1252 since the first release, so those two must still be told from UTF-8.
    pub fn decode(bytes: &[u8]) -> Self {
        let unmarked = match bytes {
            [0, 1..=255, ..] => UTF_16BE,
            [1..=255, 0, ..] => UTF_16LE,
            _ if str::from_utf8(bytes).is_ok() => UTF_8,
            _ => WINDOWS_1252,
        };
        let (text, encoding, _) = unmarked.decode(bytes);
        Self { text: text.into_owned(), encoding, bom: Encoding::for_bom(bytes).is_some() }
    }

    /// Whether characters beyond ASCII are the ones that the author meant.
    pub fn is_unicode(&self) -> bool {
        self.encoding != WINDOWS_1252
    }

    /// `text` as this file would hold it.
    pub fn encode(&self, text: &str) -> Vec<u8> {
        let text = format!("{}{text}", if self.bom { "\u{feff}" } else { "" });
        if self.encoding == UTF_16LE {
            text.encode_utf16().flat_map(u16::to_le_bytes).collect()
        } else if self.encoding == UTF_16BE {
            text.encode_utf16().flat_map(u16::to_be_bytes).collect()
        } else {
            self.encoding.encode(&text).0.into_owned()
        }
    }
}
