//! The streams of a container's first process.
//!
//! A throwaway container ends when they close, so it cannot outlive errand. Where that process is
//! the guest, they are also the first session's channel.

use bollard::container::{AttachContainerResults, LogOutput};
use errand_core::Channel;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::channel::{self, Eof};

/// What the first process prints on stderr once the first session's shell has ended.
pub const SESSION_ENDED: &str = "errand: the first session has ended";

/// The most bytes of the container's errors that are kept.
pub const MAX_FINAL_OUTPUT: usize = 500;

pub struct Attachment {
    channel: Mutex<Option<Channel>>,
    /// The last bytes printed on stderr. The sender is dropped when the container ends.
    said: watch::Receiver<Vec<u8>>,
    _reading: AbortOnDropHandle<()>,
}

impl Attachment {
    /// `offers_shell` says whether the first process starts `sh` when bytes arrive.
    pub fn new(streams: AttachContainerResults, eof: Eof, offers_shell: bool) -> Self {
        let AttachContainerResults { mut output, input } = streams;
        let ((channel, outputs), (say, said)) = (channel::open(input, eof), watch::channel(vec![]));
        let reading = tokio::spawn(async move {
            let mut outputs = Some(outputs);
            while let Some(chunk) = output.next().await {
                // Without a shell, stdout is the entrypoint's, and may also explain why it ended.
                let printed = match &chunk {
                    Ok(LogOutput::StdErr { message }) => Some(message),
                    Ok(LogOutput::StdOut { message }) if !offers_shell => Some(message),
                    _ => None,
                };
                if let Some(message) = printed {
                    if String::from_utf8_lossy(message).contains(SESSION_ENDED) {
                        outputs = None;
                    }
                    say.send_modify(|said| {
                        said.extend(message);
                        said.drain(..said.len().saturating_sub(MAX_FINAL_OUTPUT));
                    });
                }
                let has_failed = chunk.is_err();
                if let Some(outputs) = &outputs {
                    outputs.forward(chunk).await;
                }
                if has_failed {
                    return;
                }
            }
        });
        let channel = Mutex::new(offers_shell.then_some(channel));
        Self { channel, said, _reading: AbortOnDropHandle::new(reading) }
    }

    /// Takes the channel to a shell that runs as root. Only the first call gets it.
    pub fn take_shell(&self) -> Option<Channel> {
        self.channel.lock().take()
    }

    /// Waits until the container has ended, and gives the end of its errors.
    pub async fn final_output(&self) -> String {
        let mut said = self.said.clone();
        while said.changed().await.is_ok() {}
        String::from_utf8_lossy(&said.borrow()).replace(SESSION_ENDED, "")
    }
}
