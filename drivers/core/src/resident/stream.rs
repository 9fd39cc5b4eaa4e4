//! One conversation with the guest: its lanes, with their flow control, and its result.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::frame::{Frame, Kind, Lane, MAX_DATA, Violation};
use super::outbox::Outbox;
use crate::{Error, ErrorKind, ExecRequest, Exit, Outcome, Result};

pub(super) struct Stream {
    pub id: u32,
    window: usize,
    outbox: Arc<Outbox>,
    state: Mutex<State>,
    /// Notified when the pid, the outcome or the result arrives.
    progressed: Notify,
}

#[derive(Default)]
struct State {
    incoming: [Incoming; Lane::ALL.len()],
    outgoing: [Outgoing; Lane::ALL.len()],
    pid: Option<u32>,
    outcome: Option<Outcome>,
    result: Option<Result<Bytes>>,
}

#[derive(Default)]
struct Incoming {
    unread: BytesMut,
    /// Bytes received for which no credit has been returned yet.
    debt: usize,
    ended: bool,
    unwanted: bool,
    reader: Option<Waker>,
}

#[derive(Default)]
struct Outgoing {
    /// Bytes sent for which the guest has returned no credit yet.
    debt: usize,
    unwanted: bool,
    writer: Option<Waker>,
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl Stream {
    pub fn new(id: u32, window: usize, outbox: Arc<Outbox>) -> Self {
        Self { id, window, outbox, state: Mutex::default(), progressed: Notify::new() }
    }

    /// Sends a frame, unless the guest is done with this stream.
    pub fn send(&self, kind: Kind, lane: Lane, payload: &[u8]) {
        if self.state.lock().result.is_none() {
            self.outbox.send(self.id, kind, lane, payload);
        }
    }

    /// Handles a frame from the guest. Each kind is limited in size or count, which bounds memory.
    pub fn accept(&self, frame: &Frame) -> Result<(), Violation> {
        let mut payload = &frame.payload[..];
        match frame.kind {
            Kind::Reply => self.finish(Ok(Bytes::copy_from_slice(payload))),
            Kind::Fail => self.finish(Err(failure(payload))),
            Kind::Started | Kind::Exited => {
                let mut state = self.state.lock();
                match (frame.kind, state.pid, &state.outcome) {
                    (Kind::Started, None, _) => state.pid = Some(payload.get_u32()),
                    (Kind::Exited, Some(_), None) => {
                        let ending = if payload[0] == 0 { Exit::Code } else { Exit::Signal };
                        let side = state.incoming[Lane::Side as usize].unread.split().freeze();
                        let (exit, timed_out) = (ending(payload[1].into()), payload[2] != 0);
                        state.outcome = Some(Outcome { exit, timed_out, side });
                    }
                    _ => return Err("a process's events out of order"),
                }
                self.progressed.notify_waiters();
            }
            _ => return self.accept_on_lane(frame),
        }
        Ok(())
    }

    fn accept_on_lane(&self, frame: &Frame) -> Result<(), Violation> {
        let State { incoming, outgoing, .. } = &mut *self.state.lock();
        let incoming = &mut incoming[frame.lane as usize];
        let outgoing = &mut outgoing[frame.lane as usize];
        let mut payload = &frame.payload[..];
        match frame.kind {
            Kind::Data if !incoming.ended => {
                let side = frame.lane == Lane::Side;
                incoming.debt += payload.len();
                if incoming.debt > if side { ExecRequest::MAX_SIDE } else { self.window } {
                    return Err("more than it had credit for");
                }
                if !incoming.unwanted {
                    incoming.unread.extend_from_slice(payload);
                }
                wake(&mut incoming.reader);
            }
            Kind::End if !incoming.ended => {
                incoming.ended = true;
                wake(&mut incoming.reader);
            }
            Kind::Credit => {
                let count = Some(payload.get_u32() as usize).filter(|count| *count > 0);
                let debt = count.and_then(|count| outgoing.debt.checked_sub(count));
                outgoing.debt = debt.ok_or("credit for bytes that it never got")?;
                wake(&mut outgoing.writer);
            }
            Kind::Unwanted if !outgoing.unwanted => {
                outgoing.unwanted = true;
                wake(&mut outgoing.writer);
            }
            _ => return Err("a frame out of place"),
        }
        Ok(())
    }

    pub fn finish(&self, result: Result<Bytes>) {
        let mut state = self.state.lock();
        state.result = Some(result);
        state.incoming.iter_mut().for_each(|lane| wake(&mut lane.reader));
        state.outgoing.iter_mut().for_each(|lane| wake(&mut lane.writer));
        self.progressed.notify_waiters();
    }

    /// Waits for the last frame.
    pub async fn ended(&self) -> Result<Bytes> {
        self.until(|state| state.result.clone()).await
    }

    /// Waits for the process's id.
    pub async fn started(&self) -> Result<u32> {
        let odd = || Error::new(ErrorKind::Other, "the target gave no process").after_start();
        self.until(|state| match (state.pid, &state.result) {
            (Some(pid), _) => Some(Ok(pid)),
            (None, result) => Some(Err(result.clone()?.err().unwrap_or_else(odd))),
        })
        .await
    }

    /// Waits for the process's end.
    pub async fn exited(&self) -> Outcome {
        let lost = |state: &State| state.result.as_ref().map(|_| Outcome::new(Exit::Lost));
        self.until(|state| state.outcome.clone().or_else(|| lost(state))).await
    }

    async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let progressed = self.progressed.notified();
            if let Some(found) = look(&self.state.lock()) {
                return found;
            }
            progressed.await;
        }
    }
}

/// Parses the guest's JSON. File names in it may not be UTF-8, so it is decoded lossily.
pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_str(&String::from_utf8_lossy(json)).map_err(|why| {
        Error::new(ErrorKind::Other, format!("the target's reply makes no sense: {why}"))
            .after_start()
    })
}

fn failure(json: &[u8]) -> Error {
    let (word, message): (String, String) = match parse(json) {
        Ok(pair) => pair,
        Err(error) => return error,
    };
    let kind = match word.as_str() {
        "ENOENT" | "not_found" => ErrorKind::NotFound,
        "EACCES" | "EPERM" | "permission_denied" => ErrorKind::Permission,
        "EROFS" | "read_only" => ErrorKind::ReadOnly,
        "EISDIR" | "is_directory" => ErrorKind::IsDirectory,
        "ENOTDIR" | "not_directory" => ErrorKind::NotDirectory,
        "not_regular_file" => ErrorKind::NotRegular,
        "EEXIST" | "already_exists" => ErrorKind::AlreadyExists,
        "changed" => ErrorKind::Changed,
        "ENOSPC" | "EDQUOT" | "no_space" => ErrorKind::NoSpace,
        "E2BIG" | "EFBIG" | "too_large" => ErrorKind::TooLarge,
        "ENAMETOOLONG" | "ELOOP" | "invalid_argument" => ErrorKind::Invalid,
        "unsupported" => ErrorKind::Unsupported,
        "in_doubt" => return Error::new(ErrorKind::Other, message).after_start(),
        _ => ErrorKind::Other,
    };
    Error::new(kind, message)
}

/// Abandons an operation, or ends a process's tree, when dropped.
pub(super) struct CancelOnDrop(pub Arc<Stream>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.send(Kind::Cancel, Lane::Main, &[]);
    }
}

/// The bytes that the guest sends on one lane. Dropping it discards the rest.
pub(crate) struct Download {
    stream: Arc<Stream>,
    lane: Lane,
    /// Set for an operation: keeps it from being cancelled, and makes reads fail if it fails.
    call: Option<Arc<CancelOnDrop>>,
}

impl Download {
    pub(super) fn of_process(stream: Arc<Stream>, lane: Lane) -> Self {
        Self { stream, lane, call: None }
    }

    pub(super) fn of_call(stream: Arc<Stream>, call: Arc<CancelOnDrop>) -> Self {
        Self { stream, lane: Lane::Main, call: Some(call) }
    }
}

impl AsyncRead for Download {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stream = &self.stream;
        let State { incoming, result, .. } = &mut *stream.state.lock();
        let lane = &mut incoming[self.lane as usize];
        if lane.unread.is_empty() {
            return match result {
                Some(Err(error)) if self.call.is_some() => {
                    Poll::Ready(Err(io::Error::other(error.clone())))
                }
                None if !lane.ended => {
                    lane.reader = Some(context.waker().clone());
                    Poll::Pending
                }
                _ => Poll::Ready(Ok(())),
            };
        }
        let count = lane.unread.len().min(buffer.remaining());
        buffer.put_slice(&lane.unread[..count]);
        lane.unread.advance(count);
        let consumed = lane.debt - lane.unread.len();
        if consumed >= stream.window / 4 && result.is_none() {
            lane.debt -= consumed;
            stream.outbox.send(
                stream.id,
                Kind::Credit,
                self.lane,
                &(consumed as u32).to_be_bytes(),
            );
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let mut state = self.stream.state.lock();
        let lane = &mut state.incoming[self.lane as usize];
        lane.unwanted = true;
        lane.unread = BytesMut::new();
        let ended = lane.ended;
        drop(state);
        if !ended {
            self.stream.send(Kind::Unwanted, self.lane, &[]);
        }
    }
}

/// The bytes that the host sends on one lane.
pub(crate) struct Upload {
    stream: Arc<Stream>,
    lane: Lane,
    /// The payload of the `End` frame that is sent on drop. `None` after a shutdown.
    end_payload: Option<&'static [u8]>,
}

impl Upload {
    pub(super) fn of_process(stream: Arc<Stream>, lane: Lane) -> Self {
        Self { stream, lane, end_payload: Some(b"") }
    }

    pub(super) fn of_call(stream: Arc<Stream>) -> Self {
        Self { stream, lane: Lane::Main, end_payload: Some(b"cut") }
    }

    /// Ready once the guest takes no more.
    pub(super) fn poll_unwanted(&self, context: &Context<'_>) -> Poll<()> {
        let State { outgoing, result, .. } = &mut *self.stream.state.lock();
        let lane = &mut outgoing[self.lane as usize];
        if lane.unwanted || result.is_some() {
            return Poll::Ready(());
        }
        lane.writer = Some(context.waker().clone());
        Poll::Pending
    }
}

impl AsyncWrite for Upload {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let stream = &self.stream;
        let State { outgoing, result, .. } = &mut *stream.state.lock();
        let lane = &mut outgoing[self.lane as usize];
        if let Some(Err(error)) = result {
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, error.clone())));
        }
        if result.is_some() || lane.unwanted || self.end_payload.is_none() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let count = data.len().min(stream.window - lane.debt).min(MAX_DATA);
        if count > 0 {
            lane.debt += count;
            stream.outbox.send(stream.id, Kind::Data, self.lane, &data[..count]);
        } else if !data.is_empty() {
            lane.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.end_payload.take().is_some() {
            self.stream.send(Kind::End, self.lane, &[]);
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(end_payload) = self.end_payload {
            self.stream.send(Kind::End, self.lane, end_payload);
        }
    }
}
