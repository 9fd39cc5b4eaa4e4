//! Frames that wait to be written. Streams take turns, so that bulk does not starve a small call.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::frame::{self, Kind, Lane, MAX_DATA, SOCKET_WINDOW};

const MAX_SPARE: usize = SOCKET_WINDOW / MAX_DATA;

/// The frames of one side that wait to be written.
#[derive(Default)]
pub struct Outbox {
    queues: Mutex<Queues>,
    filled: Notify,
}

#[derive(Default)]
struct Queues {
    frames: HashMap<u32, VecDeque<Vec<u8>>>,
    turns: VecDeque<u32>,
    /// The frame that goes after all the others.
    last: Option<Vec<u8>>,
    /// Buffers of large frames that have been written, kept for reuse. If they were freed, the
    /// allocator would return them to the kernel, and each new frame would cause page faults.
    spare: Vec<Vec<u8>>,
    closed: bool,
}

impl Outbox {
    /// Queues a frame, unless the outbox is closed.
    pub fn send(&self, stream: u32, kind: Kind, lane: Lane, payload: &[u8]) {
        let spare = (payload.len() == MAX_DATA).then(|| self.queues.lock().spare.pop()).flatten();
        let frame = frame::encode_in(spare.unwrap_or_default(), stream, kind, lane, payload);
        let Queues { frames, turns, closed: false, .. } = &mut *self.queues.lock() else { return };
        let queue = frames.entry(stream).or_insert_with(|| {
            turns.push_back(stream);
            VecDeque::new()
        });
        queue.push_back(frame);
        self.filled.notify_one();
    }

    /// Queues a final frame, which is sent after all others. The outbox then closes.
    pub fn send_last(&self, stream: u32, kind: Kind, lane: Lane) {
        self.queues.lock().last = Some(frame::encode(stream, kind, lane, &[]));
        self.filled.notify_one();
    }

    /// Drops the queued frames, and ignores any that are sent later.
    pub fn close(&self) {
        *self.queues.lock() = Queues { closed: true, ..Queues::default() };
        self.filled.notify_one();
    }

    /// Waits for frames, and returns enough for one write. Returns `None` once closed. Pass the
    /// previous batch, or an empty vector, as `written`, so that its memory can be reused.
    pub async fn next_batch(&self, written: Vec<u8>) -> Option<Vec<u8>> {
        if (MAX_DATA..4 * MAX_DATA).contains(&written.capacity()) {
            let spare = &mut self.queues.lock().spare;
            spare.extend((spare.len() < MAX_SPARE).then_some(written));
        }
        loop {
            match self.take() {
                Some(batch) if batch.is_empty() => self.filled.notified().await,
                batch => return batch,
            }
        }
    }

    fn take(&self) -> Option<Vec<u8>> {
        let Queues { frames, turns, last, closed: closed @ false, .. } = &mut *self.queues.lock()
        else {
            return None;
        };
        let mut batch = Vec::new();
        while batch.len() < MAX_DATA
            && let Some(stream) = turns.pop_front()
            && let Some(queue) = frames.get_mut(&stream)
        {
            let frame = queue.pop_front().unwrap_or_default();
            match batch.is_empty() {
                // This takes over the frame's memory, and copies nothing.
                true => batch = frame,
                false => batch.extend_from_slice(&frame),
            }
            if queue.is_empty() {
                frames.remove(&stream);
            } else {
                turns.push_back(stream);
            }
        }
        if let Some(last) = last.take_if(|_| turns.is_empty()) {
            batch.extend_from_slice(&last);
            *closed = true;
        }
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_call_overtakes_queued_bulk() {
        let outbox = Outbox::default();
        for _ in 0..32 {
            outbox.send(1, Kind::Data, Lane::Main, &[0; MAX_DATA]);
        }
        outbox.send(2, Kind::Open, Lane::Main, b"small");
        outbox.take();
        let small = frame::encode(2, Kind::Open, Lane::Main, b"small");
        assert!(outbox.take().unwrap().starts_with(&small));
    }
}
