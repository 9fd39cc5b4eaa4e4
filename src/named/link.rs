//! The errand process that carries frames to a named session, and the requests under way there.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use errand_core::{Error, ErrorKind, Result, Settings};
use errand_native::frames::{BATCH, Frame, Frames, Kind, MAX_FRAME, PIECE, PROTOCOL, WINDOW};
use futures::StreamExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::codec::FramedRead;

const SESSIONS_DIR: &str = "ERRAND_SESSIONS_DIR";

/// Where a request's frames go, and its room for more input.
type Receiver = (mpsc::UnboundedSender<Frame>, Arc<Semaphore>);

pub struct Link {
    outgoing: mpsc::UnboundedSender<Frame>,
    /// `None` once the process has ended.
    open: Mutex<Option<HashMap<u32, Receiver>>>,
    ids: AtomicU32,
}

/// Dropping it cancels it.
pub struct Request {
    pub id: u32,
    link: Arc<Link>,
    frames: mpsc::UnboundedReceiver<Frame>,
    room: Arc<Semaphore>,
    pieces: usize,
}

fn ended() -> Error {
    Error::new(ErrorKind::Lost, "the named session has ended: join it again to start another")
}

pub fn decode<T: DeserializeOwned>(frame: &Frame) -> Result<T> {
    serde_json::from_slice(&frame.json).map_err(|why| {
        let why =
            format!("errand's answer cannot be read ({why}): use the command of this release");
        Error::new(ErrorKind::Other, why)
    })
}

impl Link {
    pub fn start(name: &str, settings: &Settings) -> Result<Arc<Self>> {
        let binary = settings.variable("ERRAND_BINARY").unwrap_or_else(|| "errand".into());
        let spawn = || {
            let (near, far) = std::os::unix::net::UnixStream::pair()?;
            let mut command = tokio::process::Command::new(&binary);
            command.args(["serve", &PROTOCOL.to_string(), "--join", "--", name]);
            command.envs(settings.variable(SESSIONS_DIR).map(|it| (SESSIONS_DIR, it)));
            command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).process_group(0).spawn()?;
            near.set_nonblocking(true).and_then(|()| UnixStream::from_std(near))
        };
        let socket = spawn().map_err(|why: io::Error| {
            let why = format!("cannot start {binary}: {why}. Install it, or set ERRAND_BINARY");
            Error::new(ErrorKind::Unavailable, why)
        })?;
        let ((input, mut output), (outgoing, mut queue)) =
            (socket.into_split(), mpsc::unbounded_channel::<Frame>());
        let link = Arc::new(Self { outgoing, open: Some(HashMap::new()).into(), ids: 1.into() });
        tokio::spawn(async move {
            while let Some(frame) = queue.recv().await
                && output.write_all_buf(&mut frame.encode()).await.is_ok()
            {}
        });
        tokio::spawn(deliver(input, Arc::downgrade(&link)));
        Ok(link)
    }

    fn send(&self, kind: Kind, id: u32, json: Bytes, data: Bytes) {
        // If the process has ended, the reader finds that out.
        let _ = self.outgoing.send(Frame { kind, id, json, data });
    }

    pub fn request(self: &Arc<Self>, request: &Value, data: Bytes) -> Result<Request> {
        let json = Bytes::from(request.to_string());
        if json.len() + data.len() > MAX_FRAME {
            return Err(Error::new(ErrorKind::TooLarge, "the request is over 80 MiB: send less"));
        }
        let (id, room) =
            (self.ids.fetch_add(1, Ordering::Relaxed), Arc::new(Semaphore::new(WINDOW)));
        let (sender, frames) = mpsc::unbounded_channel();
        self.open.lock().as_mut().ok_or_else(ended)?.insert(id, (sender, room.clone()));
        self.send(Kind::Request, id, json, data);
        Ok(Request { id, link: self.clone(), frames, room, pieces: 0 })
    }
}

async fn deliver(input: OwnedReadHalf, link: Weak<Link>) {
    let mut frames = FramedRead::new(input, Frames);
    while let Some(Ok(frame)) = frames.next().await
        && let Some(link) = link.upgrade()
    {
        match link.open.lock().as_ref().and_then(|it| it.get(&frame.id)) {
            Some((_, room)) if frame.kind == Kind::More => room.add_permits(BATCH),
            Some((sender, _)) => drop(sender.send(frame)),
            None => {}
        }
    }
    link.upgrade().inspect(|link| *link.open.lock() = None);
}

impl Request {
    /// Its next piece of output, its next event, or its reply.
    pub async fn next(&mut self) -> Result<Frame> {
        let frame = self.frames.recv().await.ok_or_else(|| ended().after_start())?;
        match frame.kind {
            Kind::Data | Kind::Errors => {
                self.pieces += 1;
                if self.pieces.is_multiple_of(BATCH) {
                    self.link.send(Kind::More, self.id, Bytes::new(), Bytes::new());
                }
            }
            Kind::Failure => {
                let failure: Value = decode(&frame)?;
                let kind = ErrorKind::from_word(failure["kind"].as_str().unwrap_or_default());
                let error = Error::new(kind, frame.message());
                return Err(if failure["may_have_started"] == true {
                    error.after_start()
                } else {
                    error
                });
            }
            _ => {}
        }
        Ok(frame)
    }

    /// Sends its input. An empty piece is the end.
    pub fn feed<R: AsyncRead + Unpin>(&self, mut input: R) -> impl Future<Output = ()> + use<R> {
        let (link, id, room) = (self.link.clone(), self.id, self.room.clone());
        async move {
            while let Ok(turn) = room.acquire().await {
                turn.forget();
                let mut piece = BytesMut::with_capacity(PIECE / 4);
                let length = input.read_buf(&mut piece).await.unwrap_or(0);
                link.send(Kind::Data, id, Bytes::new(), piece.freeze());
                if length == 0 {
                    return;
                }
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.link.open.lock().as_mut().map(|open| open.remove(&self.id));
        self.link.send(Kind::Cancel, self.id, Bytes::new(), Bytes::new());
    }
}
