//! Builds streams for a [`Channel`](crate::Channel), and error messages for the program behind one.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use crate::Reader;

/// The end of what a program wrote to stderr, for the error that says why it failed.
#[derive(Default)]
#[non_exhaustive]
pub struct Tail {
    /// The bytes that were kept.
    pub text: String,
    /// Whether more came before it.
    pub is_cut: bool,
}

/// Reads `stream` to its end, and keeps the last `most` bytes.
pub async fn tail(mut stream: impl AsyncRead + Unpin, most: usize) -> Tail {
    let (mut kept, mut is_cut) = (Vec::with_capacity(most + 8192), false);
    while let Ok(1..) = stream.read_buf(&mut kept).await {
        is_cut |= kept.len() > most;
        kept.drain(..kept.len().saturating_sub(most));
    }
    Tail { text: String::from_utf8_lossy(&kept).into_owned(), is_cut }
}

/// Formats an error, followed by each of its causes that the text does not already contain.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        if !text.contains(&source.to_string()) {
            text = format!("{text}: {source}");
        }
    }
    text
}

/// Takes the pieces of a stream, or the error that ends it.
pub type Sink = mpsc::Sender<io::Result<Bytes>>;

/// Creates a stream that buffers up to `pieces` unread pieces, and the sink that feeds it.
pub fn pipe(pieces: usize) -> (Sink, Reader) {
    let (sink, mut source) = mpsc::channel(pieces);
    let source = futures::stream::poll_fn(move |context| source.poll_recv(context));
    (sink, Box::pin(StreamReader::new(source)))
}
