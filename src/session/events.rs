//! What a session has to tell, apart from the results of calls.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use errand_core::Progress;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde_json::Value;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::CancellationToken;

use super::locked;

/// How many events a slow reader, or the next result, may have waiting.
const BACKLOG: usize = 128;

/// Something that happened in a session.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A background job ended or matched a pattern. The object is the one that the next result's
    /// `notifications` holds, with `type`, `session_id` and `command`.
    Job(Value),
    /// A step of slow work, such as pulling an image.
    Progress(Progress),
}

/// A piece of a running command's or script's output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// From standard output, or from a command's merged streams.
    Stdout(Bytes),
    /// From a script's standard error.
    Stderr(Bytes),
}

#[derive(Clone)]
pub(crate) struct Events {
    sender: broadcast::Sender<Event>,
    undelivered: Arc<Mutex<Undelivered>>,
}

/// What the next direct call's result will carry.
#[derive(Default)]
pub(crate) struct Undelivered {
    pub notices: Vec<String>,
    pub notifications: VecDeque<Value>,
    dropped: usize,
}

impl Events {
    pub(super) fn new() -> Self {
        Self { sender: broadcast::channel(BACKLOG).0, undelivered: Arc::default() }
    }

    pub(crate) fn send(&self, event: Event) {
        if let Event::Job(notification) = &event {
            let mut undelivered = locked(&self.undelivered);
            if undelivered.notifications.len() == BACKLOG {
                undelivered.notifications.pop_front();
                undelivered.dropped += 1;
            }
            undelivered.notifications.push_back(notification.clone());
        }
        // Nobody need be listening.
        let _ = self.sender.send(event);
    }

    /// Tells the next direct call of a change that it did not ask for.
    pub(crate) fn notice(&self, text: String) {
        let mut undelivered = locked(&self.undelivered);
        if !undelivered.notices.contains(&text) {
            undelivered.notices.push(text);
        }
    }

    /// Takes back the notifications that a result has made stale.
    pub(crate) fn withdraw(&self, stale: impl Fn(&Value) -> bool) {
        locked(&self.undelivered).notifications.retain(|notification| !stale(notification));
    }

    pub(super) fn take_undelivered(&self) -> Undelivered {
        let mut taken = std::mem::take(&mut *locked(&self.undelivered));
        if taken.dropped > 0 {
            taken.notices.push(format!("{} older job notifications were dropped.", taken.dropped));
        }
        taken
    }

    pub(super) fn subscribe(&self, closing: CancellationToken) -> BoxStream<'static, Event> {
        let next = |mut receiver: broadcast::Receiver<Event>| async move {
            loop {
                match receiver.recv().await {
                    Ok(event) => return Some((event, receiver)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        };
        futures::stream::unfold(self.sender.subscribe(), next)
            .take_until(closing.cancelled_owned())
            .boxed()
    }
}
