//! Moves a file's content between the host and the backend.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use errand_core::{
    Backend, Condition, Error, ErrorKind, ReadRequest, Result, WriteRequest, Written,
};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;

use crate::targets::seen::Fingerprint;

/// How long an interrupted change waits for the backend to report its outcome.
const GRACE: Duration = Duration::from_secs(10);

/// A write is sent in pieces of this many bytes, and checks for cancellation between them.
const PIECE: usize = 256 << 10;

/// A file's whole content.
#[derive(Clone)]
pub(super) struct Content {
    pub(super) bytes: Bytes,
    pub(super) version: Fingerprint,
}

impl Content {
    /// This hashes `bytes`, so keep large ones off the async threads.
    pub(super) fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { version: Fingerprint::of(&bytes), bytes }
    }
}

/// Reads the file's first `most` bytes. If `whole` is set, a larger file is an error instead.
pub(super) async fn get(
    backend: &dyn Backend,
    path: &str,
    most: usize,
    whole: bool,
) -> Result<Vec<u8>> {
    let mut request = ReadRequest::new(path);
    request.length = Some(most as u64 + u64::from(whole));
    let download = backend.read(request).await?;
    let mut bytes = Vec::new();
    let mut is_too_large = whole && download.stat.size > most as u64;
    if !is_too_large {
        bytes.reserve(download.stat.size.min(most as u64) as usize + 1);
        let read = download.data.take(most as u64 + 1).read_to_end(&mut bytes).await;
        read.map_err(|error| Error::io(path, &error))?;
        is_too_large = bytes.len() > most;
    }
    if is_too_large {
        let why = format!("{path} is larger than {} MiB. Edit it with terminal.", most >> 20);
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    Ok(bytes)
}

/// Writes `bytes`. Once `cancel` fires, no more data is sent, so the backend abandons the write. If
/// the backend already has all the data, it finishes the write. In both cases the result is what
/// the backend reports.
pub(super) async fn put(
    backend: &dyn Backend,
    path: &str,
    mut bytes: Bytes,
    condition: Condition,
    cancel: &CancellationToken,
) -> Result<Written> {
    let mut request = WriteRequest::new(path, bytes.len() as u64);
    request.condition = condition;
    let is_sent = Arc::new(AtomicBool::new(bytes.is_empty()));
    let (sent, stop) = (is_sent.clone(), cancel.clone());
    let pieces = std::iter::from_fn(move || {
        (!bytes.is_empty() && !stop.is_cancelled()).then(|| {
            sent.store(bytes.len() <= PIECE, Ordering::SeqCst);
            io::Result::Ok(bytes.split_to(bytes.len().min(PIECE)))
        })
    });
    let data = Box::pin(StreamReader::new(futures::stream::iter(pieces)));
    match see_through(path, backend.write(request, data), cancel).await {
        Err(_) if cancel.is_cancelled() && !is_sent.load(Ordering::SeqCst) => Err(not_begun(path)),
        written => written,
    }
}

/// Runs `change` unless `cancel` has already fired. If it fires later, this waits up to `GRACE` for
/// the backend to report the outcome.
pub(super) async fn see_through<T>(
    path: &str,
    change: impl Future<Output = Result<T>>,
    cancel: &CancellationToken,
) -> Result<T> {
    if cancel.is_cancelled() {
        return Err(not_begun(path));
    }
    let mut change = pin!(change);
    if let Some(result) = cancel.run_until_cancelled(&mut change).await {
        return result;
    }
    tokio::time::timeout(GRACE, change).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::Other, format!("{path}: the target is silent")).after_start())
    })
}

fn not_begun(path: &str) -> Error {
    Error::new(ErrorKind::Other, format!("{path}: the change was not begun"))
}
