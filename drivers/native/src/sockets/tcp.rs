//! A TCP connection that passes resets on, and can tell when its peer has gone.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::table;

/// How often to check whether the peer has gone.
const PERIOD: Duration = Duration::from_millis(500);
/// Where the system has no table of sockets, the peer counts as gone after this many periods.
const BLIND_PERIODS: u32 = 30 * 60;

pub(super) struct Tcp {
    stream: TcpStream,
    is_shut_down: bool,
    /// Whether a write saw a reset. The kernel reports a reset only once, so a later read would
    /// otherwise show a clean EOF.
    was_reset: bool,
    /// Whether a read is pending. That read would see the peer close, so the table need not be
    /// checked.
    is_reading: Arc<AtomicBool>,
}

impl Tcp {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, is_shut_down: false, was_reset: false, is_reading: Arc::default() }
    }

    /// Returns a future that completes once no process holds the other end, which must be on this
    /// machine.
    pub fn gone(&self) -> impl Future<Output = ()> + use<> {
        let ends = self.stream.peer_addr().ok().zip(self.stream.local_addr().ok());
        let is_reading = self.is_reading.clone();
        async move {
            let Some((peer, own)) = ends else { return };
            let mut misses = 0;
            loop {
                tokio::time::sleep(PERIOD).await;
                let is_held = match is_reading.load(Ordering::Relaxed) {
                    true => Some(true),
                    false => table::is_held(peer.port(), own.port()).await,
                };
                misses = if is_held == Some(true) { 0 } else { misses + 1 };
                // The table is read in pieces while it changes, so one miss proves nothing.
                if misses >= if is_held.is_some() { 2 } else { BLIND_PERIODS } {
                    return;
                }
            }
        }
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.is_reading.store(read.is_pending(), Ordering::Relaxed);
        ready!(read)?;
        if self.was_reset && buffer.filled().len() == before {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, data));
        self.was_reset |=
            written.as_ref().is_err_and(|why| why.kind() == io::ErrorKind::ConnectionReset);
        Poll::Ready(written)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut_down = true;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if !self.is_shut_down {
            let _ = self.stream.set_zero_linger();
        }
    }
}
