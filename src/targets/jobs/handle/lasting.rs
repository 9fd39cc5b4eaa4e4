//! The way to a job that outlives errand.

use std::sync::Weak;
use std::time::Duration;

use errand_core::{Error, ErrorKind, Result, WriteRequest};
use errand_native::helper::jobs::Input;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};

use super::program;
use crate::targets::{Failure, Target};

/// How long the close waits for the note that a job's end was seen.
const NOTE_TIMEOUT: Duration = Duration::from_secs(5);

/// How well the job is known.
#[derive(Clone, PartialEq)]
pub(crate) enum JobVisibility {
    Seeking,
    Current,
    Failed(String),
}

pub(crate) struct Lasting {
    pub target: Weak<Target>,
    /// The directory of all records, and the name of this one in it.
    pub root: String,
    pub name: String,
    pub contact: watch::Sender<JobVisibility>,
    /// Tells the follower that a caller wants it to connect now.
    pub wanted: Notify,
}

impl Lasting {
    async fn ask<T: DeserializeOwned>(&self, action: &str, input: &[u8]) -> Result<T> {
        let closed = || Error::new(ErrorKind::Unavailable, "the connection is closed");
        let backend = self.target.upgrade().ok_or_else(closed)?.connection.backend().await?;
        program::ask(&*backend, &[action, &self.root, &self.name], input).await
    }

    pub(crate) async fn write(&self, data: &[u8]) -> Result<(), Failure> {
        match self.ask("write", data).await? {
            Input::Written => Ok(()),
            Input::Full(written) => Err(Failure::InputFull(written)),
            Input::Closed(written) => Err(Failure::InputClosed(written)),
        }
    }

    pub(crate) async fn close_input(&self) -> Result<()> {
        self.ask("close", b"").await
    }

    /// Returns once its tree is dead.
    pub(crate) async fn kill(&self) -> Result<()> {
        self.ask("kill", b"").await
    }

    /// Lets the record go soon.
    pub(crate) fn note_as_seen(&self) {
        let Some(target) = self.target.upgrade() else { return };
        let Some(backend) = target.connection.open_backend() else { return };
        let request = WriteRequest::new(format!("{}/{}/seen", self.root, self.name), 0);
        // Without the note, the record only stays longer.
        target.tasks.spawn(async move {
            tokio::time::timeout(NOTE_TIMEOUT, backend.write(request, Box::pin(tokio::io::empty())))
                .await
        });
    }

    /// Returns once the job is known as it is now, or one more try has failed.
    pub(crate) async fn catch_up(&self) {
        let is_behind = self.contact.send_if_modified(|contact| match contact {
            JobVisibility::Failed(_) => {
                *contact = JobVisibility::Seeking;
                true
            }
            _ => false,
        });
        if is_behind {
            self.wanted.notify_one();
        }
        // The sender is its own, so it cannot go away.
        drop(self.contact.subscribe().wait_for(|contact| *contact != JobVisibility::Seeking).await);
    }

    /// Why the job is not known as it is now, if so.
    pub(crate) fn trouble(&self) -> Option<String> {
        match &*self.contact.borrow() {
            JobVisibility::Failed(why) => Some(why.clone()),
            _ => None,
        }
    }
}
