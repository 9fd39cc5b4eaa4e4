//! Sends bytes of unknown length inside a longer stream.
//!
//! Each chunk is preceded by its length. A length of 0 marks the end. [`BROKEN`] means that the
//! source failed, so that the reader does not mistake partial data for the whole.

use std::io::{self, Read, Write};

const BROKEN: u32 = u32::MAX;
const CHUNK: u64 = 256 << 10;

/// Sends all of `from`. Only a failure to write is an error here.
pub fn write_chunks(to: &mut impl Write, from: &mut dyn Read) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(8 << 10);
    loop {
        chunk.clear();
        let Ok(length) = from.take(CHUNK).read_to_end(&mut chunk) else {
            return to.write_all(&BROKEN.to_be_bytes());
        };
        to.write_all(&(length as u32).to_be_bytes())?;
        if length == 0 {
            return Ok(());
        }
        to.write_all(&chunk)?;
    }
}

/// Reads what [`write_chunks`] sent, and nothing after it.
pub struct Chunks<'a> {
    from: &'a mut dyn Read,
    /// What is left of the current chunk.
    left: usize,
    room: u64,
    has_ended: bool,
}

impl<'a> Chunks<'a> {
    /// Creates a reader that fails if the chunks hold more than `most` bytes in all.
    pub fn new(from: &'a mut dyn Read, most: u64) -> Self {
        Self { from, left: 0, room: most, has_ended: false }
    }

    /// Moves the stream past the last chunk.
    pub fn skip_the_rest(mut self) -> io::Result<()> {
        if !self.has_ended {
            io::copy(&mut self, &mut io::sink())?;
        }
        Ok(())
    }
}

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && !self.has_ended {
            let mut length = [0; 4];
            self.from.read_exact(&mut length)?;
            let length = u32::from_be_bytes(length);
            self.has_ended = matches!(length, 0 | BROKEN);
            if length == BROKEN {
                return Err(io::Error::other("a file could not be read to its end"));
            }
            self.room = self.room.checked_sub(length.into()).ok_or(io::ErrorKind::FileTooLarge)?;
            self.left = length as usize;
        }
        let most = buffer.len().min(self.left);
        if most == 0 {
            return Ok(0);
        }
        let count = self.from.read(&mut buffer[..most])?;
        self.left -= count;
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Failing;

    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::Other.into())
        }
    }

    #[test]
    fn a_part_is_never_taken_for_the_whole() {
        let (long, mut sent) = (vec![7; 600_000], Vec::new());
        write_chunks(&mut sent, &mut long.as_slice().chain(Failing)).unwrap();
        write_chunks(&mut sent, &mut &long[..]).unwrap();
        let read = |from: &mut &[u8], most| {
            let mut bytes = Vec::new();
            Chunks::new(from, most).read_to_end(&mut bytes).map(|_| bytes).ok()
        };
        let rest = &mut &sent[..];
        assert_eq!(read(rest, u64::MAX), None, "its source failed");
        assert_eq!(read(&mut &rest[..rest.len() - 9], u64::MAX), None, "the stream was cut");
        assert_eq!(read(&mut &rest[..], 599_999), None, "it is too long");
        assert_eq!(read(rest, 600_000), Some(long));
    }
}
