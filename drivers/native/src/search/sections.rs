//! Splits a target's answer at a separator, in bounded memory. It blocks its thread.

use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem::Finder;
use tokio::io::AsyncReadExt;

use super::stop::Stop;
use errand_contract::{Error, ErrorKind, Reader, Result};

const CHUNK: usize = 64 << 10;

/// A stream of sections, each of which ends with the separator.
pub(super) struct Sections<'a> {
    stop: &'a Stop,
    reader: Reader,
    separator: Finder<'static>,
    buffer: BytesMut,
}

impl<'a> Sections<'a> {
    pub fn new(reader: Reader, separator: &[u8], stop: &'a Stop) -> Self {
        let separator = Finder::new(separator).into_owned();
        Self { stop, reader, separator, buffer: BytesMut::new() }
    }

    /// The next piece of the current section, or `None` at its end. The next call starts another.
    pub fn chunk(&mut self) -> Result<Option<Bytes>> {
        let width = self.separator.needle().len();
        loop {
            let sure = match self.separator.find(&self.buffer) {
                Some(0) => {
                    self.buffer.advance(width);
                    return Ok(None);
                }
                Some(end) => end,
                None => self.buffer.len().saturating_sub(width - 1),
            };
            if sure > 0 {
                return Ok(Some(self.buffer.split_to(sure).freeze()));
            }
            self.buffer.reserve(CHUNK);
            match self.stop.wait(self.reader.read_buf(&mut self.buffer))? {
                Ok(0) => return Err(garbled()),
                Ok(_) => {}
                Err(why) => return Err(Error::io("the search", &why)),
            }
        }
    }

    /// The first `most` bytes of the next section.
    pub fn next(&mut self, most: usize) -> Result<Vec<u8>> {
        let mut section = Vec::new();
        while let Some(chunk) = self.chunk()? {
            section.extend_from_slice(&chunk[..chunk.len().min(most - section.len())]);
        }
        Ok(section)
    }
}

pub(super) fn garbled() -> Error {
    Error::new(ErrorKind::Other, "the target's answer to a search was cut or garbled: try again")
}
