//! The plain exec that a driver supplies.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Error, ErrorKind, Facts, Observer, PtySize, Reader, Result, Writer};

/// A way to start a program in a sandbox and reach its standard streams.
///
/// That is all a driver needs: exit codes, signals and files travel inside the streams.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Starts `argv`, which is short, printable ASCII, and holds no secret.
    ///
    /// The streams are binary-clean and have back-pressure, but see
    /// [`buffers_output`](Self::buffers_output). The output ends, or fails, when the program exits
    /// or the sandbox goes away. The program must see EOF when stdin is shut down or dropped, and
    /// should see it when errand dies. Noise before its first byte is tolerated.
    async fn spawn(&self, argv: &[String]) -> Result<Channel>;

    /// Whether a service on the way buffers output, and so gives the program no back-pressure.
    fn buffers_output(&self) -> bool {
        false
    }

    /// Whether [`spawn_on_pty`](Self::spawn_on_pty) works.
    fn has_pty(&self) -> bool {
        false
    }

    /// Starts `argv` on a terminal. Only targets with no resident guest need this.
    async fn spawn_on_pty(&self, _argv: &[String], _size: PtySize) -> Result<Channel> {
        Err(Error::new(ErrorKind::Unsupported, "this backend has no terminal of its own"))
    }

    /// Returns a transport to the same sandbox that starts programs as another user, if the
    /// provider can do that. `user` is `NAME` or `UID`, with an optional `:GID`. The returned
    /// transport is never closed.
    fn as_user(&self, _user: &str) -> Option<std::sync::Arc<dyn Transport>> {
        None
    }

    /// Whether the sandbox shows the host's files at their own paths, and has the host's
    /// environment variables.
    fn mirrors_host(&self) -> bool {
        false
    }

    /// How errand's guest gets to the sandbox.
    fn delivery(&self) -> Delivery {
        Delivery::Sent
    }

    /// Adds what only the driver knows: `id`, `notices`, `read_only_hint`, or another `cwd`.
    fn describe(&self, facts: &mut Facts);

    /// The observer that checks the files which the sandbox writes on the host, if there is one.
    fn observer(&self) -> Option<std::sync::Arc<dyn Observer>> {
        None
    }

    /// Called after the connection was lost. Returns whether to reconnect through this transport,
    /// because closing it would destroy a sandbox that still runs. If it fails, it is asked again
    /// on the next call.
    async fn can_reconnect(&self) -> Result<bool> {
        Ok(false)
    }

    /// Lets go of the sandbox, and removes it unless it is persistent.
    async fn close(&self) -> Result<()>;
}

/// How errand's guest gets to a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// The guest is sent over the stream for each connection, and leaves no file behind.
    Sent,
    /// The guest is sent once, and kept in a private cache in the account's home directory.
    Cached,
    /// The driver has put the guest at this path in the sandbox. If it cannot run there, it is
    /// sent.
    Placed(String),
}

/// The streams of a program that a [`Transport`] started.
#[non_exhaustive]
pub struct Channel {
    /// Its input.
    pub stdin: Writer,
    /// Its output.
    pub stdout: Reader,
    /// Its errors. The reader drains or drops this, so it never holds `stdout` up.
    pub stderr: Reader,
    /// What resizes its terminal, if it has one.
    pub resize: Option<Box<dyn Resize>>,
}

impl Channel {
    /// A channel with no terminal.
    pub fn new(stdin: Writer, stdout: Reader, stderr: Reader) -> Self {
        Self { stdin, stdout, stderr, resize: None }
    }

    /// A channel over unbuffered pipes, which send EOF only when dropped. Shutting its input down
    /// drops `stdin`.
    pub fn over_pipes(
        stdin: impl AsyncWrite + Send + 'static,
        stdout: impl AsyncRead + Send + 'static,
        stderr: impl AsyncRead + Send + 'static,
    ) -> Self {
        Self::new(
            Box::pin(CloseOnShutdown(Some(Box::pin(stdin)))),
            Box::pin(stdout),
            Box::pin(stderr),
        )
    }
}

/// Changes the size of a [`Channel`]'s terminal.
#[async_trait]
pub trait Resize: Send + Sync {
    /// Sets the size.
    async fn resize(&self, size: PtySize) -> Result<()>;
}

/// A pipe that closes when it is shut down.
struct CloseOnShutdown(Option<Writer>);

impl AsyncWrite for CloseOnShutdown {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        match &mut self.0 {
            Some(pipe) => pipe.as_mut().poll_write(context, data),
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0 = None;
        Poll::Ready(Ok(()))
    }
}
