//! A client's console, as the server sees it. `relay` is the other end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use errand::CancellationToken;
use errand::backend::{PtySize, Reader, Writer};
use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::task::TaskTracker;

use super::ConsoleRequest;
use crate::cli::console::{Console, Stream};
use crate::cli::failure::Failure;
use crate::cli::screen::Screen;
use crate::serve::rpc::{Exchange, Kind, PIECE};

/// How long the final flush of piped output may wait for a client that does not read.
const LAST_FLUSH: Duration = Duration::from_secs(2);

pub(super) struct RemoteConsole {
    exchange: Arc<Exchange>,
    input: Mutex<Option<Reader>>,
    screen: Screen,
    size: (u16, u16),
    /// The task that sends what is written to a pipe.
    piping: TaskTracker,
}

pub(super) struct ConsoleRequests(Arc<Exchange>);

impl ConsoleRequests {
    pub(super) fn send(&self, request: &ConsoleRequest) {
        self.0.peer.send(Kind::Event, self.0.id, request, Bytes::new());
    }
}

impl RemoteConsole {
    pub(super) fn new(mut exchange: Exchange, screen: Screen, size: (u16, u16)) -> Self {
        let input = Mutex::new(Some(exchange.input()));
        Self { exchange: Arc::new(exchange), input, screen, size, piping: TaskTracker::new() }
    }

    pub(super) fn requests(&self) -> ConsoleRequests {
        ConsoleRequests(self.exchange.clone())
    }

    pub(super) async fn flush(&self) {
        self.piping.close();
        let _ = tokio::time::timeout(LAST_FLUSH, self.piping.wait()).await;
    }

    fn take_input(&self, request: &ConsoleRequest) -> Reader {
        self.requests().send(request);
        let input = self.input.lock().take().unwrap_or_else(|| Box::pin(tokio::io::empty()));
        // Block on an error, so that partial input does not look complete. The cancellation then
        // ends whatever is reading.
        let whole = async |piece: io::Result<Bytes>| match piece {
            Ok(piece) => io::Result::Ok(piece),
            Err(_) => std::future::pending().await,
        };
        Box::pin(StreamReader::new(ReaderStream::with_capacity(input, PIECE / 4).then(whole)))
    }
}

fn kind(stream: Stream) -> Kind {
    match stream {
        Stream::Out => Kind::Data,
        Stream::Errors => Kind::Errors,
    }
}

#[async_trait]
impl Console for RemoteConsole {
    fn write(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        for piece in bytes.chunks(PIECE) {
            self.exchange.peer.send(
                kind(stream),
                self.exchange.id,
                &(),
                Bytes::copy_from_slice(piece),
            );
        }
        Ok(())
    }

    async fn write_chunk(&self, stream: Stream, piece: Bytes) -> io::Result<()> {
        self.exchange.output(kind(stream), piece).await;
        Ok(())
    }

    fn input(&self) -> Reader {
        self.take_input(&ConsoleRequest::ReadInput)
    }

    fn pipes(&self) -> (Reader, Writer) {
        let (exchange, (writer, reader)) = (self.exchange.clone(), tokio::io::duplex(PIECE));
        let input = self.take_input(&ConsoleRequest::UsePipes);
        self.piping.spawn(async move { exchange.output_all(Kind::Data, Box::pin(reader)).await });
        (input, Box::pin(writer))
    }

    fn interruption(&self) -> Result<CancellationToken, Failure> {
        Ok(self.exchange.cancel.child_token())
    }

    fn is_gone(&self) -> bool {
        self.exchange.peer.is_gone()
    }

    fn screen(&self) -> Screen {
        self.screen
    }

    fn sizes(&self) -> io::Result<BoxStream<'static, PtySize>> {
        self.requests().send(&ConsoleRequest::FollowSize);
        let changes =
            self.exchange.events().filter_map(async |json| serde_json::from_slice(&json).ok());
        let sizes = futures::stream::iter([self.size]).chain(changes);
        Ok(sizes.map(|(rows, cols)| PtySize { rows, cols }).boxed())
    }

    fn raw_mode(&self) -> Box<dyn Send> {
        struct RemoteRawMode(ConsoleRequests);
        impl Drop for RemoteRawMode {
            fn drop(&mut self) {
                self.0.send(&ConsoleRequest::RawMode(false));
            }
        }
        self.requests().send(&ConsoleRequest::RawMode(true));
        Box::new(RemoteRawMode(self.requests()))
    }
}
