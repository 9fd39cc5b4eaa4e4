//! Reads a script's output, to its end or to the fence that a persistent interpreter writes.

use bytes::{Buf, Bytes, BytesMut};
use errand_core::Reader;

use crate::output::{ByteExcerpt, REDRAWN};
use crate::targets::reading::Chunks;
use crate::targets::{Context, Output};

/// The length of the status that follows a fence's marker.
const STATUS: usize = 4;

pub(super) struct Stream {
    chunks: Chunks,
    /// Bytes that were read but not yet passed on: the possible start of a fence, or what came
    /// after one.
    held: BytesMut,
    wrap: fn(Bytes) -> Output,
}

impl Stream {
    pub(super) fn new(reader: Reader, wrap: fn(Bytes) -> Output) -> Self {
        Self { chunks: Chunks::new(reader, false), held: BytesMut::new(), wrap }
    }

    /// A notice, if the stream failed.
    pub(super) fn missing(&self, name: &str) -> Option<String> {
        self.chunks.missing(name)
    }

    /// Returns the fence's status, or `None` if the stream ended first.
    pub(super) async fn drain(
        &mut self,
        marker: Option<&[u8]>,
        into: &mut ByteExcerpt,
        context: &Context,
    ) -> Option<Bytes> {
        let status = self.read(marker, into, context).await;
        if into.finish() {
            context.notice_once(REDRAWN.into());
        }
        status
    }

    async fn read(
        &mut self,
        marker: Option<&[u8]>,
        into: &mut ByteExcerpt,
        context: &Context,
    ) -> Option<Bytes> {
        let mut ended = false;
        loop {
            let text = match marker {
                Some(marker) if !ended => fence_start(&self.held, marker),
                _ => self.held.len(),
            };
            if text > 0 {
                let piece = self.held.split_to(text).freeze();
                into.push(&piece);
                context.stream(|| (self.wrap)(piece)).await;
            }
            if let Some(marker) = marker.filter(|marker| self.held.len() >= marker.len() + STATUS) {
                self.held.advance(marker.len());
                return Some(self.held.split_to(STATUS).freeze());
            }
            if ended {
                return None;
            }
            match self.chunks.next().await {
                Some(chunk) => self.held.extend_from_slice(&chunk),
                None => ended = true,
            }
        }
    }
}

/// The index at which `marker` starts in `bytes`, or at which a partial marker ends them. If there
/// is neither, the length of `bytes`.
fn fence_start(bytes: &[u8], marker: &[u8]) -> usize {
    let partly = || {
        (bytes.len().saturating_sub(marker.len())..bytes.len())
            .find(|start| marker.starts_with(&bytes[*start..]))
    };
    memchr::memmem::find(bytes, marker).or_else(partly).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::fence_start;

    #[test]
    fn only_what_may_be_a_fence_is_held_back() {
        assert_eq!(fence_start(b"out\0ab000f", b"\0ab"), 3);
        assert_eq!(fence_start(b"out\0a", b"\0ab"), 3);
        assert_eq!(fence_start(b"out\0x", b"\0ab"), 5);
    }
}
