//! The byte stream under a connection, with back-pressure and a watch for silence.
//!
//! russh renews a channel's window as data arrives, read or not, so the only way to slow a
//! server is to stop reading the stream. To do that here, and not by blocking russh's task,
//! keeps input and keep-alives flowing out meanwhile.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use errand_core::{Reader, Writer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};

/// Stops and starts a [`Wire`].
#[derive(Default)]
pub(crate) struct Valve(Mutex<State>);

#[derive(Default)]
struct State {
    /// Counts channels, so that what an earlier one left unread holds no later one up.
    turn: u64,
    unread: usize,
    limit: usize,
    watched: bool,
    cut: bool,
    waker: Option<Waker>,
}

impl Valve {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        let was_shut = state.unread > state.limit;
        change(&mut state);
        if (state.cut || was_shut && state.unread <= state.limit)
            && let Some(waker) = state.waker.take()
        {
            waker.wake();
        }
    }

    /// Forgets what is unread, and lets the next channel fall `limit` bytes behind.
    pub fn reset(&self, limit: usize) {
        self.change(|state| (state.turn, state.unread, state.limit) = (state.turn + 1, 0, limit));
    }

    /// Counts `size` bytes as unread for as long as the result lives.
    pub fn hold(self: &Arc<Self>, size: usize) -> Held {
        let mut state = self.state();
        state.unread += size;
        Held { valve: self.clone(), turn: state.turn, size }
    }

    /// From now on, silence is a failure. There are no keep-alives before the login.
    pub fn watch(&self) {
        self.state().watched = true;
    }

    /// Fails the wire, which ends russh's task whatever that is waiting for.
    pub fn cut(&self) {
        self.change(|state| state.cut = true);
    }
}

/// See [`Valve::hold`].
pub(crate) struct Held {
    valve: Arc<Valve>,
    turn: u64,
    size: usize,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.valve.change(|state| {
            if state.turn == self.turn {
                state.unread -= self.size;
            }
        });
    }
}

pub(crate) struct Wire {
    reader: Reader,
    writer: Writer,
    valve: Arc<Valve>,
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
        valve: Arc<Valve>,
        interval: Duration,
        count: u32,
    ) -> Self {
        Self {
            reader: streams.0,
            writer: streams.1,
            valve,
            interval,
            tick: Box::pin(tokio::time::sleep(interval)),
            silent_ticks: 0,
            max_silent_ticks: count.max(1).saturating_add(1),
            write_blocked: false,
        }
    }

    /// Whether reading may go on. Either way, the valve will wake the task.
    fn is_open(&mut self, cx: &Context<'_>) -> io::Result<bool> {
        let mut state = self.valve.state();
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
        // russh does not read while it writes, but room in a full buffer is a sign of life too.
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
