//! The two directions of a stream's lane, as a reader and a writer.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::frame::{Kind, Lane, MAX_DATA};
use super::stream::{CancelOnDrop, State, Stream};

/// Copies all of `from` to `to`, a frame's worth at a time, and then shuts `to` down.
pub async fn pump(from: impl AsyncRead, to: impl AsyncWrite) -> io::Result<()> {
    let (mut from, mut to, mut piece) = (pin!(from), pin!(to), Vec::with_capacity(MAX_DATA));
    while from.read_buf(&mut piece).await? > 0 {
        to.write_all(&piece).await?;
        piece.clear();
    }
    to.shutdown().await
}

/// The bytes that the other side sends on one lane. Dropping it discards the rest.
pub struct Download {
    stream: Arc<Stream>,
    lane: Lane,
    /// Whether the last read fails if the stream does.
    shows_failure: bool,
    /// For an operation, the guard that cancels it once the last reference is dropped.
    _call: Option<Arc<CancelOnDrop>>,
}

impl Download {
    /// A reader that simply ends when the stream does.
    pub fn new(stream: Arc<Stream>, lane: Lane) -> Self {
        Self { stream, lane, shows_failure: false, _call: None }
    }

    /// A reader of the main lane whose last read fails if the stream does.
    pub fn of_connection(stream: Arc<Stream>) -> Self {
        Self { stream, lane: Lane::Main, shows_failure: true, _call: None }
    }

    /// A reader of an operation's answer.
    pub fn of_call(call: Arc<CancelOnDrop>) -> Self {
        Self { stream: call.0.clone(), lane: Lane::Main, shows_failure: true, _call: Some(call) }
    }

    /// Discards the rest, and tells the other side so.
    pub fn refuse(&mut self) {
        let was_wanted = {
            let lane = &mut self.stream.state.lock().incoming[self.lane as usize];
            lane.unread = BytesMut::new();
            !std::mem::replace(&mut lane.unwanted, true)
        };
        if was_wanted {
            self.stream.send(Kind::Unwanted, self.lane, &[]);
        }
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
                Some(Err(error)) if self.shows_failure => {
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
        // The other side need not be told, if it has nothing more to send.
        lane.unwanted |= lane.ended;
        drop(state);
        self.refuse();
    }
}

/// The bytes that this side sends on one lane. The lane ends with a shutdown, or with its stream.
pub struct Upload {
    stream: Arc<Stream>,
    lane: Lane,
    has_ended: bool,
    ends_on_drop: bool,
}

impl Upload {
    /// A writer that sends no `End` when dropped, so that a failure is never mistaken for the end
    /// of the data.
    pub fn new(stream: Arc<Stream>, lane: Lane) -> Self {
        Self { stream, lane, has_ended: false, ends_on_drop: false }
    }

    /// A writer that also ends the lane when it is dropped, as a pipe does.
    pub fn like_a_pipe(stream: Arc<Stream>, lane: Lane) -> Self {
        Self { stream, lane, has_ended: false, ends_on_drop: true }
    }

    /// Tells the other side that no more bytes will come.
    pub fn end(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.stream.send(Kind::End, self.lane, &[]);
        }
    }

    /// Ready once the other side has stopped reading this lane, or the stream has ended.
    pub fn poll_unwanted(&self, context: &Context<'_>) -> Poll<()> {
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
        if result.is_some() || lane.unwanted || self.has_ended {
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
        self.end();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.ends_on_drop {
            self.end();
        }
    }
}
