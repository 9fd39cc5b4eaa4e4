//! Operations: the requests that the guest answers with bytes, and then ends.

use std::sync::Arc;

use errand_guest::wire::frame::Lane;
use errand_guest::wire::{CancelOnDrop, Download, Request, Upload, decode};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

use super::link::Link;
use crate::defaults::replies::garbled;
use crate::{Error, Result};

/// The most bytes of an answer that holds no list and no content.
pub(super) const SMALL: usize = 128;

/// An operation under way. It is cancelled once `answer` is dropped.
pub(super) struct Call {
    /// If the operation fails, so does the last read, with an [`io::Error`](std::io::Error) that
    /// wraps the [`Error`].
    pub answer: Download,
    /// Writes fail once the operation has ended, and `answer` then says why.
    pub upload: Upload,
}

impl Link {
    /// Starts an operation, without waiting for the guest.
    pub(super) fn request(&self, request: &Request) -> Result<Call> {
        let stream = self.open(request)?;
        let upload = Upload::new(stream.clone(), Lane::Main);
        Ok(Call { answer: Download::of_call(Arc::new(CancelOnDrop(stream))), upload })
    }

    /// Runs an operation that takes no upload. Its errors name `subject`.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        request: Request,
        most: usize,
        subject: &str,
    ) -> Result<T> {
        value(self.request(&request)?.answer, most, subject).await
    }
}

/// Reads a whole answer. Fails if the guest sends more than `most` bytes.
pub(super) async fn value<T: DeserializeOwned>(
    answer: Download,
    most: usize,
    subject: &str,
) -> Result<T> {
    // This is large enough for most answers, so that the buffer seldom has to grow.
    let mut bytes = Vec::with_capacity(most.min(32 << 10));
    let read = answer.take(most as u64 + 1).read_to_end(&mut bytes).await;
    if read.map_err(|error| Error::io(subject, &error))? > most {
        return Err(garbled(subject));
    }
    decode(&bytes)
}
