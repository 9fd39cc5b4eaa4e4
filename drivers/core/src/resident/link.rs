//! The connection to the guest. Nothing that comes from it is trusted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use errand_guest::wire::frame::{
    self, Frame, Kind, Lane, MAX_DATA, MAX_REQUEST, Sender, Violation,
};
use errand_guest::wire::{Hello, Outbox, Request, Stream, encode};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{Channel, Error, ErrorKind, OpenRequest, Reader, Result, Writer};

/// How long a guest gets to end its processes and exit.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(7);

const CLOSED: &str = "it was closed";

/// A handle on the connection to the guest. Clones share the connection.
#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

#[derive(Default)]
struct Shared {
    outbox: Arc<Outbox>,
    state: Mutex<State>,
    /// Cancelled once the connection has ended and every stream has been failed.
    gone: CancellationToken,
}

#[derive(Default)]
struct State {
    streams: HashMap<u32, Arc<Stream>>,
    last_id: u32,
    /// Why no more streams can be opened.
    lost: Option<String>,
    /// Whether the guest has answered the goodbye, so that all its work is over.
    has_left: bool,
    heard: bool,
    unanswered_pings: u64,
}

impl Link {
    pub(super) fn start(channel: Channel, hello: &Hello, request: &OpenRequest) -> Self {
        let link = Self(Arc::default());
        link.0.outbox.send(0, Kind::Hello, Lane::Main, &encode(hello).unwrap_or_default());
        let (silence_limit, lease) = (request.patience, request.lease);
        let (reader, writer) = (link.clone(), link.clone());
        tokio::spawn(async move {
            let shared = &reader.0;
            tokio::select! {
                why = shared.read(channel.stdout) => shared.mark_lost(&why),
                why = shared.watch(silence_limit, lease) => shared.mark_lost(&why),
                () = shared.gone.cancelled() => {}
            }
        });
        tokio::spawn(async move { writer.0.write(channel.stdin).await });
        link
    }

    pub fn is_lost(&self) -> bool {
        self.0.state.lock().lost.is_some()
    }

    /// Asks the guest to start something.
    pub(super) fn open(&self, request: &Request) -> Result<Arc<Stream>> {
        let payload = encode(request)?;
        if payload.len() > MAX_REQUEST {
            return Err(Error::new(ErrorKind::TooLarge, "the request is over 256 MiB: split it"));
        }
        let mut state = self.0.state.lock();
        if let Some(why) = &state.lost {
            return Err(lost(why));
        }
        let mut id = state.last_id.wrapping_add(1);
        while id == 0 || state.streams.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        state.last_id = id;
        let stream = Arc::new(Stream::new(id, request.window(), self.0.outbox.clone()));
        state.streams.insert(id, stream.clone());
        self.0.outbox.send(id, Kind::Open, Lane::Main, &payload);
        Ok(stream)
    }

    /// Tells the guest to end what runs and to exit.
    pub(super) fn send_bye(&self) {
        let mut state = self.0.state.lock();
        if state.lost.is_none() {
            state.lost = Some(CLOSED.into());
            self.0.outbox.send(0, Kind::Bye, Lane::Main, &[]);
        }
    }

    /// Tells the guest to exit, and waits until it has.
    pub(super) async fn close(&self) {
        self.send_bye();
        let _ = timeout(CLOSE_TIMEOUT, self.0.gone.cancelled()).await;
        self.0.mark_lost(CLOSED);
    }

    /// Gives up on a guest that has broken the protocol.
    pub(super) fn refuse(&self, violation: Violation) {
        self.0.mark_lost(&sent(violation));
    }
}

impl Shared {
    /// Routes frames until the connection ends, and returns the reason.
    async fn read(&self, mut output: Reader) -> String {
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(MAX_DATA);
            match output.read_buf(&mut buffer).await {
                Ok(0) => return "its connection ended".into(),
                Ok(_) => {}
                Err(error) => return format!("its connection failed: {error}"),
            }
            if let Err(violation) = self.route_all(&mut buffer) {
                return sent(violation);
            }
            if self.state.lock().has_left {
                return CLOSED.into();
            }
            tokio::task::consume_budget().await;
        }
    }

    fn route_all(&self, buffer: &mut BytesMut) -> Result<(), Violation> {
        let mut state = self.state.lock();
        while let Some(frame) = frame::decode(buffer, Sender::Guest)? {
            state.route(frame)?;
        }
        Ok(())
    }

    async fn write(&self, mut input: Writer) {
        let pump = async {
            let mut written = Vec::new();
            while let Some(batch) = self.outbox.next_batch(written).await {
                input.write_all(&batch).await?;
                input.flush().await?;
                written = batch;
            }
            std::io::Result::Ok(())
        };
        if let Some(Err(error)) = self.gone.run_until_cancelled(pump).await {
            // Give the reader time to deliver what the guest sent before the connection broke.
            let _ = timeout(Duration::from_secs(1), self.gone.cancelled()).await;
            self.mark_lost(&format!("its connection failed: {error}"));
        }
        let _ = timeout(Duration::from_secs(1), input.shutdown()).await;
    }

    /// Pings, and returns once the guest has been silent for too long. It counts ticks, not elapsed
    /// time, so that time for which the host was suspended does not count as silence.
    async fn watch(&self, silence_limit: Duration, lease: Duration) -> String {
        let tick = (silence_limit.min(lease) / 4).max(Duration::from_millis(1));
        let mut silence = Duration::ZERO;
        while silence < silence_limit {
            self.state.lock().unanswered_pings += 1;
            self.outbox.send(0, Kind::Ping, Lane::Main, &[]);
            sleep(tick).await;
            let heard = std::mem::take(&mut self.state.lock().heard);
            silence = if heard { Duration::ZERO } else { silence + tick };
        }
        format!("it was silent for {} s (terminal.silence_seconds)", silence_limit.as_secs_f64())
    }

    fn mark_lost(&self, why: &str) {
        let mut state = self.state.lock();
        let error = lost(state.lost.get_or_insert_with(|| why.into())).after_start();
        for (_, stream) in state.streams.drain() {
            stream.finish(Err(error.clone()));
        }
        self.outbox.close();
        self.gone.cancel();
    }
}

impl State {
    fn route(&mut self, frame: Frame) -> Result<(), Violation> {
        self.heard = true;
        if (frame.stream, frame.kind) == (0, Kind::Ping) {
            let left = self.unanswered_pings.checked_sub(1);
            self.unanswered_pings = left.ok_or("an answer to no ping")?;
            return Ok(());
        }
        if (frame.stream, frame.kind) == (0, Kind::Bye) && self.lost.is_some() {
            self.has_left = true;
            return Ok(());
        }
        let stream = self.streams.get(&frame.stream).ok_or("a frame for an unknown stream")?;
        stream.accept(&frame)?;
        if matches!(frame.kind, Kind::Done | Kind::Fail) {
            self.streams.remove(&frame.stream);
        }
        Ok(())
    }
}

/// Takes `bytes` as if from a guest that has streams 1 to 3 open, and says whether they keep to
/// the protocol. It is for fuzzers: no input may make it panic.
#[cfg(feature = "conformance")]
pub fn accepts_frames(bytes: &[u8]) -> bool {
    let link = Link(Arc::default());
    for _ in 0..3 {
        let _ = link.open(&Request::Dial(0));
    }
    link.0.route_all(&mut BytesMut::from(bytes)).is_ok()
}

fn sent(violation: Violation) -> String {
    format!("the target sent {violation}")
}

fn lost(why: &str) -> Error {
    Error::new(ErrorKind::Lost, format!("the backend is lost: {why}"))
}
