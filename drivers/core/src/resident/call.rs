//! Operations: functions that the guest runs in a worker thread.
//!
//! The operation `files.stat` is the function marked `@operation("stat")` in `guest/files.py`.
//! A module is listed in [`sources`](super::sources), and compiled at its first use.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::BULK_WINDOW;
use super::link::Link;
use super::stream::{CancelOnDrop, Download, Stream, Upload, parse};
use crate::Result;

/// An operation under way. It is cancelled once both `reply` and `download` are dropped.
pub(crate) struct Call {
    /// What the function returns. A function that writes more than one flow-control window blocks
    /// until `download` is read or dropped.
    pub reply: Reply,
    /// What the function gives to `call.write()`. If the operation fails, so does the last
    /// read, with an [`io::Error`](std::io::Error) that wraps the [`Error`](crate::Error).
    pub download: Download,
    /// What the function gets from `call.read()`. End it with `shutdown`: if it is only dropped,
    /// `call.read()` raises. Writes fail once the function has ended; `reply` says why.
    pub upload: Upload,
}

pub(crate) struct Reply {
    stream: Arc<Stream>,
    _cancel: Arc<CancelOnDrop>,
}

impl Reply {
    /// Waits for the function to return or to raise.
    pub async fn get<T: DeserializeOwned>(self) -> Result<T> {
        parse(&self.stream.ended().await?)
    }
}

impl Link {
    /// Starts an operation, without waiting for the guest. `args` becomes `call.args`.
    pub fn request(&self, operation: &str, args: &impl Serialize) -> Result<Call> {
        let stream = self.open(operation, args, &[], BULK_WINDOW)?;
        let cancel = Arc::new(CancelOnDrop(stream.clone()));
        Ok(Call {
            download: Download::of_call(stream.clone(), cancel.clone()),
            upload: Upload::of_call(stream.clone()),
            reply: Reply { stream, _cancel: cancel },
        })
    }

    /// Runs an operation that neither reads nor writes.
    pub async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        args: &impl Serialize,
    ) -> Result<T> {
        let Call { reply, download: _download, upload: _upload } = self.request(operation, args)?;
        reply.get().await
    }
}

/// An upload for the guest's `words`. Paths and literals go as bytes, since they need not be UTF-8.
pub(super) fn terminated(words: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    words.into_iter().flat_map(|word| [word.as_ref(), b"\0"].concat()).collect()
}
