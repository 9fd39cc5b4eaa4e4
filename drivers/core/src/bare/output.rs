//! Carries one stream of a process from its channel to its reader.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;

use super::records::{Item, Records};
use crate::Reader;

/// The most unread output that is buffered. The outcome arrives after the output, so this must
/// cover what a process on another backend can write before it exits, with nobody reading.
const WINDOW: usize = 1 << 20;

/// Extra buffer for a process that was signalled or killed, to hold output still in transit.
const LAST_WINDOW: usize = 32 << 20;

/// The least that a chunk is charged against the window, to cover its allocation overhead.
const LEAST_CHARGE: usize = 64;

/// How long after the exit a descendant's output is still taken.
const GRACE: Duration = Duration::from_millis(50);

/// The buffer space that is left for one stream's unread output.
#[derive(Clone)]
pub(super) struct Window {
    room: Arc<Semaphore>,
    nonblocking: CancellationToken,
}

impl Window {
    pub fn widen(&self) {
        self.room.add_permits(LAST_WINDOW);
    }

    /// From now on, output that does not fit ends the stream instead of waiting for the reader.
    pub fn stop_blocking(&self) {
        self.nonblocking.cancel();
    }

    async fn admit(&self, chunk: &Bytes) -> Option<OwnedSemaphorePermit> {
        let charge = chunk.len().clamp(LEAST_CHARGE, WINDOW) as u32;
        let waiting = self.room.clone().acquire_many_owned(charge);
        match self.nonblocking.run_until_cancelled(waiting).await {
            Some(room) => room.ok(),
            None => self.room.clone().try_acquire_many_owned(charge).ok(),
        }
    }
}

/// The writing end of a stream. Dropping it ends the stream.
pub(super) struct StreamWriter {
    chunks: mpsc::UnboundedSender<io::Result<(Bytes, OwnedSemaphorePermit)>>,
    pub window: Window,
}

impl StreamWriter {
    pub fn new() -> (Self, Reader) {
        let (chunks, mut receiver) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(WINDOW));
        let outlet =
            Self { chunks, window: Window { room, nonblocking: CancellationToken::new() } };
        let stream = futures::stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|next| next.map(|held| held.map(|(chunk, _)| chunk)))
        });
        (outlet, Box::pin(StreamReader::new(stream)))
    }

    /// Forwards output until the `closed` record, or until `GRACE` has passed after the `exit`
    /// record. Returns whether `closed` arrived.
    pub async fn forward(self, records: &mut Records) -> bool {
        match self.until_record(records).await.as_deref() {
            Some("exit") => {}
            other => return other == Some("closed"),
        }
        let last = timeout_at(Instant::now() + GRACE, self.until_record(records)).await;
        last.is_ok_and(|record| record.as_deref() == Some("closed"))
    }

    async fn until_record(&self, records: &mut Records) -> Option<String> {
        loop {
            match records.next().await? {
                Item::Record(words) => return Some(words),
                Item::Output(_) if self.window.room.is_closed() => {}
                Item::Output(chunk) => {
                    let room = self.window.admit(&chunk).await.ok_or_else(|| {
                        self.window.room.close();
                        io::Error::other("the process was killed, and its last output dropped")
                    });
                    // With the reader gone, the output is discarded.
                    let _ = self.chunks.send(room.map(|room| (chunk, room)));
                }
            }
        }
    }
}
