//! Helpers shared by errand's own crates. They are not part of the public API.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

pub use super::backend::copy_tree;
pub use super::blocking::blocking;
pub use super::boundary::{Boundary, is_secret};
pub use super::cleaner::{Cleaner, DEFAULT_PATH, detached};
pub use super::commit::{Commit, committing, finish_commits};
pub use super::descriptors::{
    keep_descriptors_from, original_descriptor_limit, raise_descriptor_limit,
};
pub use super::disk;
pub use super::error::plain_cause;
pub use super::facts::Refusal;
pub use super::images::{
    DEFAULT_HOME, Mode, NO_HOMES, SEED, describe_sandbox, lent, plain_user, trust_repositories,
};
pub use super::names::quote_into;
pub use super::provider::Mount;
pub use super::search::Ignored;
pub use super::sockets::{Duplex, Listener, Socket, no_sockets};
pub use super::trees::Sieve;
use crate::{Error, ErrorKind, OpenRequest, Reader, Result};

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

/// An error and each of its causes that it does not already name.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        if !text.contains(&source.to_string()) {
            text = format!("{text}: {source}");
        }
    }
    text
}

/// Runs a slow step of opening a sandbox, and drops it if the session closes.
pub async fn unless_closed<T>(
    request: &OpenRequest,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    let closed = || Error::new(ErrorKind::Unavailable, "the session closed");
    request.closing.run_until_cancelled(step).await.ok_or_else(closed)?
}

/// Takes the pieces of a stream, or the error that ends it.
pub type Sink = mpsc::Sender<io::Result<Bytes>>;

/// A stream that holds up to `pieces` that are not yet read.
pub fn pipe(pieces: usize) -> (Sink, Reader) {
    let (sink, mut source) = mpsc::channel(pieces);
    let source = futures::stream::poll_fn(move |context| source.poll_recv(context));
    (sink, Box::pin(StreamReader::new(source)))
}
