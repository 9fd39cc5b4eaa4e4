//! The socket of an exec or of an attachment, as a channel.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bollard::container::LogOutput;
use bollard::errors::Error as ApiError;
use errand_core::streams::{Sink, pipe};
use errand_core::{Channel, Writer};
use tokio::io::{AsyncWrite, AsyncWriteExt};

/// The chunks of output, of up to 32 KiB each, that wait for a reader.
const QUEUE: usize = 8;

/// Whether the end of a channel's input reaches the program.
#[derive(Clone, Copy, PartialEq)]
pub enum Eof {
    /// The program sees the end of its input.
    Sent,
    /// The input stays open. Closing it would make the engine cut off a terminal's output, or end a
    /// throwaway container.
    Withheld,
}

/// Returns the channel, and the `Outputs` that feed it. Dropping the latter ends the output.
pub fn open(input: Writer, eof: Eof) -> (Channel, Outputs) {
    let ((to_stdout, stdout), (to_stderr, stderr)) = (pipe(QUEUE), pipe(QUEUE));
    let stdin = Box::pin(Input { socket: Some(input), eof });
    (Channel::new(stdin, stdout, stderr), Outputs { to_stdout, to_stderr })
}

/// Splits the engine's one stream in two. What is sent to a dropped reader is discarded.
pub struct Outputs {
    to_stdout: Sink,
    to_stderr: Sink,
}

impl Outputs {
    /// Returns false if the stream has failed.
    pub async fn forward(&self, chunk: Result<LogOutput, ApiError>) -> bool {
        let is_sound = chunk.is_ok();
        let _ = match chunk {
            Ok(LogOutput::StdErr { message }) => self.to_stderr.send(Ok(message)).await,
            other => {
                self.to_stdout
                    .send(other.map(LogOutput::into_bytes).map_err(io::Error::other))
                    .await
            }
        };
        is_sound
    }
}

/// The writing half of the socket. The reading half keeps the socket open, so EOF must be sent
/// explicitly.
struct Input {
    socket: Option<Writer>,
    eof: Eof,
}

impl AsyncWrite for Input {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match &mut self.socket {
            Some(socket) => socket.as_mut().poll_write(cx, bytes),
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.as_mut().map_or(Poll::Ready(Ok(())), |socket| socket.as_mut().poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let eof = self.eof;
        let Some(socket) = self.socket.as_mut().filter(|_| eof == Eof::Sent) else {
            return self.poll_flush(cx);
        };
        let result = std::task::ready!(socket.as_mut().poll_shutdown(cx));
        self.socket = None;
        Poll::Ready(result)
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        let Some(mut socket) = self.socket.take().filter(|_| self.eof == Eof::Sent) else { return };
        // A plain socket shuts down at once, with or without a runtime. TLS may have to wait.
        let mut context = Context::from_waker(std::task::Waker::noop());
        if socket.as_mut().poll_shutdown(&mut context).is_pending()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { socket.shutdown().await });
        }
    }
}
