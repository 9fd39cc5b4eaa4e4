//! Carries one stream of a process from its channel to its reader.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};
use tokio_util::io::StreamReader;

use super::records::{Item, Records};
use crate::Reader;

/// How much waits for the reader. The outcome travels behind the output, so this must cover what
/// a process can write elsewhere, and exit, with nobody reading.
const WINDOW: usize = 1 << 20;

/// How much more is taken from a process that is being killed: all that can be on its way.
const LAST_WINDOW: usize = 32 << 20;

/// The least that a chunk counts for, since keeping one costs more than its bytes.
const LEAST_CHARGE: usize = 64;

/// How long after the exit a descendant's output is still taken.
const GRACE: Duration = Duration::from_millis(50);

/// The room that is left for one stream's unread output.
#[derive(Clone)]
pub(super) struct Window(Arc<Semaphore>);

impl Window {
    pub fn widen(&self) {
        self.0.add_permits(LAST_WINDOW);
    }
}

/// The writing end of a stream. Dropping it ends the stream.
pub(super) struct Outlet {
    chunks: mpsc::UnboundedSender<(Bytes, tokio::sync::OwnedSemaphorePermit)>,
    pub window: Window,
}

impl Outlet {
    pub fn new() -> (Self, Reader) {
        let (chunks, mut receiver) = mpsc::unbounded_channel();
        let outlet = Self { chunks, window: Window(Arc::new(Semaphore::new(WINDOW))) };
        let stream = futures::stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|next| next.map(|(chunk, _)| io::Result::Ok(chunk)))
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
                Item::Output(chunk) => {
                    let charge = chunk.len().clamp(LEAST_CHARGE, WINDOW) as u32;
                    let room = self.window.0.clone().acquire_many_owned(charge).await.ok()?;
                    // With the reader gone, the output is discarded.
                    let _ = self.chunks.send((chunk, room));
                }
            }
        }
    }
}
