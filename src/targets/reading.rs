//! Reads a process's output in chunks, and distinguishes the end of the stream from a failure.

use bytes::{Bytes, BytesMut};
use errand_core::Reader;
use futures::FutureExt;
use tokio::io::AsyncReadExt;

/// How much is read at a time.
const CHUNK: usize = 32 << 10;

/// On a terminal, a few bytes can fill a row or scroll the whole screen. So each byte is costed at
/// this many, and smaller chunks are read.
const TERMINAL_COST: usize = 256;
pub(super) const TERMINAL_CHUNK: usize = 4 << 10;

/// After reading this much without waiting, yield to other tasks. It is more than a backend buffers
/// for one stream, so those buffers are still drained.
const TURN: usize = 512 << 10;

pub(super) struct Chunks {
    reader: Reader,
    terminal: bool,
    buffer: BytesMut,
    /// How much has been read since other tasks last had a turn.
    run: usize,
    failure: Option<String>,
}

impl Chunks {
    pub(super) fn new(reader: Reader, terminal: bool) -> Self {
        Self { reader, terminal, buffer: BytesMut::new(), run: 0, failure: None }
    }

    /// The next chunk, or `None` at the end or after a failure.
    pub(super) async fn next(&mut self) -> Option<Bytes> {
        let most = if self.terminal { TERMINAL_CHUNK } else { CHUNK };
        if self.run >= TURN {
            self.run = 0;
            tokio::task::yield_now().await;
        }
        self.buffer.reserve(most);
        let mut reader = (&mut self.reader).take(most as u64);
        let read = match reader.read_buf(&mut self.buffer).now_or_never() {
            Some(read) => read,
            None => {
                self.run = 0;
                reader.read_buf(&mut self.buffer).await
            }
        };
        match read {
            Ok(0) => None,
            Ok(_) => {
                self.run += self.cost(&self.buffer);
                Some(self.buffer.split().freeze())
            }
            Err(why) => {
                // Dropping the stream discards the rest, so the process does not block on it.
                self.reader = Box::pin(tokio::io::empty());
                self.failure = Some(format!("{:.200}", why.to_string()));
                None
            }
        }
    }

    /// The size to give `offload` for the rendering of `chunk`.
    pub(super) fn cost(&self, chunk: &[u8]) -> usize {
        cost(chunk, self.terminal)
    }

    /// A notice, if the stream failed. `name` is the stream's key in the result.
    pub(super) fn missing(&self, name: &str) -> Option<String> {
        let why = self.failure.as_ref()?;
        Some(format!("The end of {name} is missing, since its stream failed: {why}."))
    }
}

pub(super) fn cost(chunk: &[u8], terminal: bool) -> usize {
    chunk.len() * if terminal { TERMINAL_COST } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stream_that_is_always_ready_gives_other_tasks_a_turn() {
        let mut chunks = Chunks::new(Box::pin(std::io::Cursor::new(vec![0; 4 * TURN])), false);
        let mut read = 0;
        let reading = async {
            while let Some(chunk) = chunks.next().await {
                read += chunk.len();
            }
        };
        assert_eq!(reading.now_or_never(), None);
        assert_eq!(read, TURN);
    }
}
