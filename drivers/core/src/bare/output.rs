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

/// How much waits for the reader. The outcome travels behind the output, so this must cover what
/// a process can write elsewhere, and exit, with nobody reading.
const WINDOW: usize = 1 << 20;

/// How much more is kept of a process that is signalled or killed, for what is on its way.
const LAST_WINDOW: usize = 32 << 20;

/// The least that a chunk counts for, since keeping one costs more than its bytes.
const LEAST_CHARGE: usize = 64;

/// How long after the exit a descendant's output is still taken.
const GRACE: Duration = Duration::from_millis(50);

/// The room that is left for one stream's unread output.
#[derive(Clone)]
pub(super) struct Window {
    room: Arc<Semaphore>,
    hurried: CancellationToken,
}

impl Window {
    pub fn widen(&self) {
        self.room.add_permits(LAST_WINDOW);
    }

    /// From now on, output that finds no room ends the stream, and no longer waits for the reader.
    pub fn hurry(&self) {
        self.hurried.cancel();
    }

    async fn admit(&self, chunk: &Bytes) -> Option<OwnedSemaphorePermit> {
        let charge = chunk.len().clamp(LEAST_CHARGE, WINDOW) as u32;
        let waiting = self.room.clone().acquire_many_owned(charge);
        match self.hurried.run_until_cancelled(waiting).await {
            Some(room) => room.ok(),
            None => self.room.clone().try_acquire_many_owned(charge).ok(),
        }
    }
}

/// The writing end of a stream. Dropping it ends the stream.
pub(super) struct Outlet {
    chunks: mpsc::UnboundedSender<io::Result<(Bytes, OwnedSemaphorePermit)>>,
    pub window: Window,
}

impl Outlet {
    pub fn new() -> (Self, Reader) {
        let (chunks, mut receiver) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(WINDOW));
        let outlet = Self { chunks, window: Window { room, hurried: CancellationToken::new() } };
        let stream = futures::stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|next| next.map(|held| held.map(|(chunk, _)| chunk)))
        });
        (outlet, Box::pin(StreamReader::new(stream)))
    }

    /// Passes output on until `closed`, or for the grace after `exit`. Says whether `closed` came.
    pub async fn pour(self, records: &mut Records) -> bool {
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
