//! A session's events: what it reports besides the results of calls.

use std::collections::VecDeque;
use std::sync::Arc;

use errand_core::Progress;
use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::CancellationToken;

use crate::targets::{Context, Report, Reporter};

/// How many events a slow reader, or the next result, may have waiting.
const BACKLOG: usize = 128;
/// How many of the egress proxy's refusals one result names.
const MAX_REFUSALS: usize = 8;

/// Something that happened in a session.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A background job ended or matched a pattern. The object is the one that the next result's
    /// `notifications` holds, with `type`, `session_id` and `command`.
    Job(Value),
    /// A step of slow work, such as pulling an image.
    Progress(Progress),
    /// The egress proxy refused a connection, or could not make it. The next result says so too.
    Refusal(String),
    /// Something that the owner should know: a file that errand has disarmed, or a remark on the
    /// checkpoints of an `exec`, a copy or a restore. The next call's result says so too.
    Notice(String),
}

#[derive(Clone)]
pub(super) struct Events {
    sender: broadcast::Sender<Event>,
    undelivered: Arc<Mutex<PendingResultExtras>>,
}

/// What the next direct call's result will carry.
#[derive(Default)]
pub(super) struct PendingResultExtras {
    pub notices: Vec<String>,
    pub notifications: VecDeque<Value>,
    dropped: usize,
    refusals: Vec<String>,
    /// The notices that the owner must see even if no further call is made.
    warnings: Vec<String>,
}

impl Events {
    pub(super) fn new() -> Self {
        Self { sender: broadcast::channel(BACKLOG).0, undelivered: Arc::default() }
    }

    /// Returns the callback through which a target reports. `name` is given if the session has
    /// several targets.
    pub(super) fn reporter(&self, name: Option<&str>) -> Reporter {
        let (events, on) =
            (self.clone(), name.map(|it| format!("On `{it}`: ")).unwrap_or_default());
        Arc::new(move |report| match report {
            Report::Notice(text) => events.notice(on.clone() + &text),
            Report::Warning(text) => {
                let text = on.clone() + &text;
                events.notice(text.clone());
                events.send(Event::Notice(text.clone()));
                let warnings = &mut events.undelivered.lock().warnings;
                warnings.extend((warnings.len() < BACKLOG).then_some(text));
            }
            Report::Refusal(text) => {
                let text = on.clone() + &text;
                let refusals = &mut events.undelivered.lock().refusals;
                if refusals.len() <= MAX_REFUSALS && !refusals.contains(&text) {
                    let more = "The egress proxy refused or failed more connections.";
                    let text = if refusals.len() < MAX_REFUSALS { text } else { more.into() };
                    refusals.push(text.clone());
                    events.send(Event::Refusal(text));
                }
            }
            Report::Progress(step) => events.send(Event::Progress(step)),
            Report::Job { id, command, mut event } => {
                event["session_id"] = id.into();
                event["command"] = command.into();
                events.send(Event::Job(event));
            }
            Report::EndSeen(id) => {
                let is_stale =
                    |event: &Value| event["type"] == "completion" && event["session_id"] == id;
                events.undelivered.lock().notifications.retain(|event| !is_stale(event));
            }
        })
    }

    fn send(&self, event: Event) {
        if let Event::Job(notification) = &event {
            let mut undelivered = self.undelivered.lock();
            if undelivered.notifications.len() == BACKLOG {
                undelivered.notifications.pop_front();
                undelivered.dropped += 1;
            }
            undelivered.notifications.push_back(notification.clone());
        }
        // It is fine if there are no subscribers.
        let _ = self.sender.send(event);
    }

    /// Queues a notice for the result of the next direct call.
    pub(super) fn notice(&self, text: String) {
        let mut undelivered = self.undelivered.lock();
        if undelivered.notices.len() < BACKLOG && !undelivered.notices.contains(&text) {
            undelivered.notices.push(text);
        }
    }

    /// Publishes the notices of an owner's operation as events, and queues them for the next call.
    pub(super) fn announce(&self, context: &Context) {
        for text in std::mem::take(&mut *context.notices.lock()) {
            self.send(Event::Notice(text.clone()));
            self.notice(text);
        }
    }

    pub(super) fn put_back(&self, notices: Vec<String>, notifications: Vec<Value>) {
        notices.into_iter().for_each(|notice| self.notice(notice));
        let mut undelivered = self.undelivered.lock();
        for notification in notifications.into_iter().rev() {
            match undelivered.notifications.len() {
                BACKLOG => undelivered.dropped += 1,
                _ => undelivered.notifications.push_front(notification),
            }
        }
    }

    pub(super) fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.undelivered.lock().warnings)
    }

    pub(super) fn take_undelivered(&self) -> PendingResultExtras {
        let mut taken = std::mem::take(&mut *self.undelivered.lock());
        taken.notices.append(&mut taken.refusals);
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
