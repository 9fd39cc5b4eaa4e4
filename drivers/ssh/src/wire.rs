//! The byte stream under a connection, with back-pressure and a watch for silence.
//!
//! russh renews a channel's window as data arrives, read or not, so the only way to slow a server
//! is to stop reading the stream. Doing that here, instead of blocking russh's task, lets input and
//! keep-alives still be sent.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use errand_core::{Reader, Writer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};

/// Stops and starts a [`Wire`].
#[derive(Default)]
pub(crate) struct Throttle(Mutex<State>);

#[derive(Default)]
struct State {
    /// The current channel's number, so that an earlier channel's unread data is not counted.
    turn: u64,
    unread: usize,
    limit: usize,
    watched: bool,
    cut: bool,
    waker: Option<Waker>,
}

impl Throttle {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        let was_shut = state.unread > state.limit;
        change(&mut state);
        if (state.cut || was_shut && state.unread <= state.limit)
            && let Some(waker) = state.waker.take()
        {
            waker.wake();
        }
    }

    /// Starts a new channel: resets the unread count, and pauses reading above `limit` bytes.
    pub fn reset(&self, limit: usize) {
        self.change(|state| (state.turn, state.unread, state.limit) = (state.turn + 1, 0, limit));
    }

    /// Counts `size` bytes as unread for as long as the result lives.
    pub fn hold(self: &Arc<Self>, size: usize) -> UnreadBytesGuard {
        let mut state = self.0.lock();
        state.unread += size;
        UnreadBytesGuard { throttle: self.clone(), turn: state.turn, size }
    }

    /// Starts treating silence as a failure. Call it after login, when keep-alives begin.
    pub fn watch(&self) {
        self.0.lock().watched = true;
    }

    /// Fails the wire, which ends russh's task whatever that is waiting for.
    pub fn cut(&self) {
        self.change(|state| state.cut = true);
    }
}

/// Counts some bytes as unread until it is dropped. [`Throttle::hold`] returns it.
pub(crate) struct UnreadBytesGuard {
    throttle: Arc<Throttle>,
    turn: u64,
    size: usize,
}

impl Drop for UnreadBytesGuard {
    fn drop(&mut self) {
        self.throttle.change(|state| {
            if state.turn == self.turn {
                state.unread -= self.size;
            }
        });
    }
}

pub(crate) struct Wire {
    reader: Reader,
    writer: Writer,
    throttle: Arc<Throttle>,
    interval: Duration,
    /// Silence is counted in ticks, so that a process that was suspended misses only one.
    tick: Pin<Box<Sleep>>,
    silent_ticks: u32,
    max_silent_ticks: u32,
    write_blocked: bool,
}

impl Wire {
    /// A wire that fails once `count` keep-alives, `interval` apart, have had no answer.
    pub fn new(
        streams: (Reader, Writer),
        throttle: Arc<Throttle>,
        interval: Duration,
        count: u32,
    ) -> Self {
        Self {
            reader: streams.0,
            writer: streams.1,
            throttle,
            interval,
            tick: Box::pin(tokio::time::sleep(interval)),
            silent_ticks: 0,
            max_silent_ticks: count.max(1).saturating_add(1),
            write_blocked: false,
        }
    }

    /// Whether reading may go on. Either way, the throttle will wake the task.
    fn is_open(&mut self, cx: &Context<'_>) -> io::Result<bool> {
        let mut state = self.throttle.0.lock();
        if state.cut {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        state.waker = Some(cx.waker().clone());
        let open = state.unread <= state.limit;
        if !open || !state.watched {
            self.silent_ticks = 0;
        }
        Ok(open)
    }

    fn poll_silence<T>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        while self.silent_ticks <= self.max_silent_ticks {
            ready!(self.tick.as_mut().poll(cx));
            self.tick.as_mut().reset(Instant::now() + self.interval);
            self.silent_ticks += 1;
        }
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the server stopped answering")))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.is_open(cx)? {
            return Poll::Pending;
        }
        let Poll::Ready(result) = self.reader.as_mut().poll_read(cx, buf) else {
            return self.poll_silence(cx);
        };
        self.silent_ticks = 0;
        Poll::Ready(result)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.is_open(cx)?;
        let Poll::Ready(result) = self.writer.as_mut().poll_write(cx, buf) else {
            self.write_blocked = true;
            return self.poll_silence(cx);
        };
        // russh does not read while it writes, so a blocked write that resumes counts as a reply.
        if std::mem::take(&mut self.write_blocked) {
            self.silent_ticks = 0;
        }
        Poll::Ready(result)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_shutdown(cx)
    }
}
