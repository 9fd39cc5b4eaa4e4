//! The connection to the client. Each request has its own flow control, so a request whose output
//! is not read, or whose input does not come, blocks no other.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytes::{Bytes, BytesMut};
use errand::backend::Reader;
use errand::{CancellationToken, Error, ErrorKind, ToolError};
use futures::Stream;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::io::StreamReader;

use errand_native::frames::{BATCH, Frame, Kind, PIECE, WINDOW};

pub type Outcome = Result<(Value, Bytes), Failure>;

#[derive(Serialize)]
pub struct Failure {
    kind: String,
    message: String,
    may_have_started: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        // A client's settings did not come from a command line, so do not mention `--set`.
        let message = error.to_string().replace("--set: ", "");
        Self {
            kind: error.kind().as_str().into(),
            message,
            may_have_started: error.may_have_started(),
        }
    }
}

impl From<ToolError> for Failure {
    fn from(error: ToolError) -> Self {
        Self {
            kind: error.kind().into(),
            message: error.to_string(),
            may_have_started: error.may_have_started(),
        }
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(why: tokio::task::JoinError) -> Self {
        Error::new(ErrorKind::Other, format!("errand failed: {why}")).after_start().into()
    }
}

impl Failure {
    pub fn interrupted() -> Self {
        ToolError::new("interrupted", "the request was cancelled, or its session was closed").into()
    }
}

pub struct Peer {
    frames: mpsc::UnboundedSender<Frame>,
    open: Mutex<HashMap<u32, Open>>,
    asked: Mutex<HashMap<u32, oneshot::Sender<Frame>>>,
    asks: AtomicU32,
    is_gone: AtomicBool,
}

struct Open {
    cancel: CancellationToken,
    room: Arc<Semaphore>,
    input: mpsc::Sender<Bytes>,
    event: watch::Sender<Bytes>,
}

impl Peer {
    pub fn start(mut socket: OwnedWriteHalf) -> Arc<Self> {
        let (frames, mut queue) = mpsc::unbounded_channel::<Frame>();
        tokio::spawn(async move {
            while let Some(frame) = queue.recv().await {
                socket.write_all_buf(&mut frame.encode()).await?;
            }
            io::Result::Ok(())
        });
        Arc::new(Self {
            frames,
            open: Mutex::default(),
            asked: Mutex::default(),
            asks: 0.into(),
            is_gone: false.into(),
        })
    }

    pub fn send(&self, kind: Kind, id: u32, json: &impl Serialize, data: Bytes) {
        let json = serde_json::to_vec(json).unwrap_or_default().into();
        self.forward(Frame { kind, id, json, data });
    }

    pub fn forward(&self, frame: Frame) {
        // If the client is gone, the reader will find that out.
        let _ = self.frames.send(frame);
    }

    pub fn begin(self: &Arc<Self>, id: u32) -> Exchange {
        let (cancel, room) = (CancellationToken::new(), Arc::new(Semaphore::new(WINDOW)));
        let (sender, input) = mpsc::channel(WINDOW);
        let (event, events) = watch::channel(Bytes::new());
        self.open
            .lock()
            .insert(id, Open { cancel: cancel.clone(), room: room.clone(), input: sender, event });
        Exchange { id, peer: self.clone(), cancel, room, input: Some(input), events }
    }

    /// Finishes the request `id` by sending its reply or its failure.
    pub fn end(&self, id: u32, outcome: Outcome) {
        self.open.lock().remove(&id);
        match outcome {
            Ok((json, data)) => self.send(Kind::Reply, id, &json, data),
            Err(failure) => self.send(Kind::Failure, id, &failure, Bytes::new()),
        }
    }

    /// Handles any frame other than a request. A frame for a request that has ended is dropped.
    pub fn receive(&self, frame: Frame) {
        if frame.kind == Kind::Answer {
            let asker = self.asked.lock().remove(&frame.id);
            return drop(asker.map(|asker| asker.send(frame)));
        }
        let open = self.open.lock();
        let Some(request) = open.get(&frame.id) else { return };
        match frame.kind {
            Kind::Data => drop(request.input.try_send(frame.data)),
            Kind::Event => drop(request.event.send_replace(frame.json)),
            Kind::More => request.room.add_permits(BATCH),
            _ => request.cancel.cancel(),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Ordering::Relaxed)
    }

    pub fn cancel_all(&self) {
        self.is_gone.store(true, Ordering::Relaxed);
        self.open.lock().values().for_each(|request| request.cancel.cancel());
    }

    /// Dropping the future withdraws the question.
    pub async fn ask(&self, question: &Value) -> Option<Frame> {
        struct Waiting<'a>(&'a Peer, u32);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                if self.0.asked.lock().remove(&self.1).is_some() {
                    self.0.send(Kind::Withdraw, self.1, &(), Bytes::new());
                }
            }
        }
        let (id, (asker, answer)) = (self.asks.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.asked.lock().insert(id, asker);
        let _waiting = Waiting(self, id);
        self.send(Kind::Ask, id, question, Bytes::new());
        answer.await.ok()
    }
}

/// One request under way.
pub struct Exchange {
    pub id: u32,
    pub peer: Arc<Peer>,
    pub cancel: CancellationToken,
    room: Arc<Semaphore>,
    input: Option<mpsc::Receiver<Bytes>>,
    events: watch::Receiver<Bytes>,
}

impl Exchange {
    /// The JSON of the client's events. A later one replaces one that is not yet read.
    pub fn events(&self) -> impl Stream<Item = Bytes> + use<> {
        futures::stream::unfold(self.events.clone(), async |mut events| {
            events.changed().await.ok()?;
            let json = events.borrow_and_update().clone();
            Some((json, events))
        })
    }

    /// The bytes that the client sends after the request.
    pub fn input(&mut self) -> Reader {
        let (peer, id, cancel) = (self.peer.clone(), self.id, self.cancel.clone());
        let pieces = futures::stream::unfold((self.input.take(), 1), move |(mut input, count)| {
            let (peer, cancel) = (peer.clone(), cancel.clone());
            async move {
                let piece = cancel.run_until_cancelled(input.as_mut()?.recv()).await.flatten();
                if count % BATCH == 0 {
                    peer.send(Kind::More, id, &(), Bytes::new());
                }
                match piece {
                    Some(piece) if piece.is_empty() => None,
                    Some(piece) => Some((Ok(piece), (input, count + 1))),
                    None => Some((Err(io::Error::other("the input was cancelled")), (None, count))),
                }
            }
        });
        Box::pin(StreamReader::new(futures::StreamExt::fuse(pieces)))
    }

    /// Sends a piece of output once the client has room for it, unless the request is cancelled.
    pub async fn output(&self, kind: Kind, piece: Bytes) {
        if let Some(Ok(room)) = self.cancel.run_until_cancelled(self.room.acquire()).await {
            room.forget();
            self.peer.send(kind, self.id, &(), piece);
        }
    }

    pub async fn output_all(&self, kind: Kind, mut stream: Reader) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        while !self.cancel.is_cancelled() {
            buffer.reserve(PIECE / 4);
            if (&mut stream).take(PIECE as u64).read_buf(&mut buffer).await? == 0 {
                break;
            }
            self.output(kind, buffer.split().freeze()).await;
        }
        Ok(())
    }
}
