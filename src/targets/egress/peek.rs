//! Inspects the first bytes of a connection without consuming them.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BytesMut};
use errand_core::Socket;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

pub(super) struct Peeked<T = Socket> {
    inner: T,
    /// The bytes that have been peeked at. The next read returns them first.
    pub ahead: BytesMut,
}

/// The parts of a TLS ClientHello that errand uses.
pub(super) struct Hello {
    pub site: Option<String>,
    /// The ALPN protocols that the client offers.
    pub protocols: Vec<Vec<u8>>,
}

/// This many bytes are enough to tell whether a connection starts with TLS, and too few to hold a
/// server name.
pub(super) const NAMELESS: usize = 6;

/// Whether `start` begins a TLS connection, or `None` if more bytes are needed. A server may skip
/// other records, or accept an odd version, and then read a ClientHello that follows. So every
/// record type counts as TLS, and on port 443 so does every version.
fn is_tls(start: &[u8], port: u16) -> Option<bool> {
    match start {
        [] => None,
        [20..=24, ..] if port == 443 => Some(true),
        [20..=24, 3, 1..=4, ..] => Some(true),
        // Some other protocols start with a length that looks like an SSL 3.0 record, so check that
        // this really is a ClientHello.
        [22, 3, 0, high, low, kind, ..] => Some(*kind == 1 && (*high, *low) >= (0, 40)),
        [20..=24] | [20..=24, 3] | [22, 3, 0, ..] => None,
        _ => Some(false),
    }
}

impl<T: AsyncRead + Unpin> Peeked<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, ahead: BytesMut::new() }
    }

    /// Waits for more bytes. Returns false if there will be none.
    pub async fn peek_more(&mut self) -> io::Result<bool> {
        self.ahead.reserve(4 << 10);
        Ok(self.inner.read_buf(&mut self.ahead).await? > 0)
    }

    /// Whether the connection starts with `start`. It waits for more bytes only while a match is
    /// still possible.
    pub async fn starts_with(&mut self, start: &[u8]) -> io::Result<bool> {
        while self.ahead.len() < start.len()
            && start.starts_with(&self.ahead)
            && self.peek_more().await?
        {}
        Ok(self.ahead.starts_with(start))
    }

    /// `None` if the connection does not start with TLS. The inner error says why TLS cannot be
    /// read.
    pub async fn hello(&mut self, port: u16) -> io::Result<Result<Option<Hello>, rustls::Error>> {
        while is_tls(&self.ahead, port).is_none() && self.peek_more().await? {}
        if is_tls(&self.ahead, port) != Some(true) {
            return Ok(Ok(None));
        }
        let (mut acceptor, mut taken) = (Acceptor::default(), 0);
        loop {
            if taken == self.ahead.len() && !self.peek_more().await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            taken += acceptor.read_tls(&mut &self.ahead[taken..])?;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                    let site = hello.server_name().map(String::from);
                    return Ok(Ok(Some(Hello { site, protocols })));
                }
                Err((why, _)) => return Ok(Err(why)),
            }
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Peeked<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return Pin::new(&mut self.inner).poll_read(context, buffer);
        }
        let count = self.ahead.len().min(buffer.remaining());
        buffer.put_slice(&self.ahead[..count]);
        self.ahead.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Peeked<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
