//! The handle of a job that outlives errand.

use std::sync::Weak;
use std::time::Duration;

use errand_core::{Error, ErrorKind, Result, WriteRequest};
use errand_native::helper::jobs::Input;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};

use super::program;
use crate::targets::{Failure, Target};

/// How long closing the target waits for a job's `seen` file to be written.
const NOTE_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether errand's view of the job is up to date.
#[derive(Clone, PartialEq)]
pub(crate) enum JobVisibility {
    Connecting,
    Current,
    Failed(String),
}

pub(crate) struct Lasting {
    pub target: Weak<Target>,
    /// The directory that holds all the records, and the name of this job's record in it.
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

    /// Kills the job, and returns once its whole process tree is dead.
    pub(crate) async fn kill(&self) -> Result<()> {
        self.ask("kill", b"").await
    }

    /// Marks the job's end as seen, so that its record can be removed soon.
    pub(crate) fn note_as_seen(&self) {
        let Some(target) = self.target.upgrade() else { return };
        let Some(backend) = target.connection.open_backend() else { return };
        let request = WriteRequest::new(format!("{}/{}/seen", self.root, self.name), 0);
        // If the write fails, the record is only kept for longer.
        target.tasks.spawn(async move {
            tokio::time::timeout(NOTE_TIMEOUT, backend.write(request, Box::pin(tokio::io::empty())))
                .await
        });
    }

    /// Returns once the job's state is up to date, or one more attempt to reach it has failed.
    pub(crate) async fn catch_up(&self) {
        let is_behind = self.contact.send_if_modified(|contact| match contact {
            JobVisibility::Failed(_) => {
                *contact = JobVisibility::Connecting;
                true
            }
            _ => false,
        });
        if is_behind {
            self.wanted.notify_one();
        }
        // `self` owns the sender, so the channel cannot close.
        drop(
            self.contact
                .subscribe()
                .wait_for(|contact| *contact != JobVisibility::Connecting)
                .await,
        );
    }

    /// The reason why the job's state is out of date, if it is.
    pub(crate) fn stale_reason(&self) -> Option<String> {
        match &*self.contact.borrow() {
            JobVisibility::Failed(why) => Some(why.clone()),
            _ => None,
        }
    }
}
