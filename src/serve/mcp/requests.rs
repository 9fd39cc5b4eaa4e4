//! Tracks unanswered requests. It limits how many there are, and carries the notices of a cancelled
//! call over to the next result.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use errand::Session;
use parking_lot::Mutex;
use rmcp::model::RequestId;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The limit on the total bytes of unanswered requests. Each counts for at least [`LEAST_SIZE`].
const ROOM: usize = 64 << 20;
const LEAST_SIZE: usize = 16 << 10;
/// How many calls of one tool may be running or have an unsent reply. Read-only tools get fewer, as
/// they are quick and their replies are large. Others get more, as one command may be waiting for
/// another.
const TURNS_TO_READ: usize = 32;
const TURNS: usize = 256;
/// A cancellation that arrives this soon after the reply may have been sent before the client saw
/// the reply. The client then ignores the reply.
const CROSSING: Duration = Duration::from_secs(2);
/// The most notices, and the most notifications, that are queued for the next result.
const MAX_CARRIED: usize = 128;

pub struct Requests {
    session: Session,
    room: Arc<Semaphore>,
    /// For each tool, whether it is read-only, and the semaphore that limits its calls.
    tools: HashMap<String, (bool, Arc<Semaphore>)>,
    /// Limits the calls by any other name, such as a tool's alias.
    other_turns: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: HashMap<RequestId, (Vec<OwnedSemaphorePermit>, PendingNotices)>,
    just_sent: VecDeque<(Instant, RequestId, PendingNotices)>,
    /// What is queued for the next result.
    carried: PendingNotices,
    /// What was sent after the client had closed its end, and so may not have been read.
    for_the_next_client: PendingNotices,
    /// Whether the client has closed its end, and so may read no more.
    has_left: bool,
}

/// The notices and notifications that the model must get even if it never sees their reply.
#[derive(Default)]
struct PendingNotices {
    notices: Vec<String>,
    notifications: Vec<Value>,
}

impl PendingNotices {
    fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.notifications.is_empty()
    }

    /// Adds a notice unless it is a duplicate. A result's `notice` joins several into one text, so
    /// this compares substrings.
    fn add_notice(&mut self, notice: String) {
        if !self.notices.iter().any(|earlier| earlier.contains(&notice)) {
            self.notices.retain(|earlier| !notice.contains(earlier));
            self.notices.push(notice);
        }
    }

    fn add(&mut self, more: Self) {
        more.notices.into_iter().for_each(|notice| self.add_notice(notice));
        self.notifications.extend(more.notifications);
        self.notices.drain(..self.notices.len().saturating_sub(MAX_CARRIED));
        self.notifications.drain(..self.notifications.len().saturating_sub(MAX_CARRIED));
    }
}

impl Requests {
    pub fn new(session: Session) -> Self {
        let tools = session.tools().into_iter().map(|tool| {
            let turns = Semaphore::new(if tool.read_only { TURNS_TO_READ } else { TURNS });
            (tool.name, (tool.read_only, Arc::new(turns)))
        });
        Self {
            session,
            room: Semaphore::new(ROOM).into(),
            tools: tools.collect(),
            other_turns: Semaphore::new(TURNS).into(),
            state: Mutex::default(),
        }
    }

    /// Waits until there is room for a request of this many bytes.
    pub async fn admit(&self, id: &RequestId, size: usize) {
        let room = self.room.clone().acquire_many_owned(size.clamp(LEAST_SIZE, ROOM) as u32).await;
        self.state
            .lock()
            .open
            .insert(id.clone(), (Vec::from_iter(room), PendingNotices::default()));
    }

    /// Waits until a call of `tool` may start.
    pub async fn take_turn(&self, id: &RequestId, tool: &str) {
        let turns = self.tools.get(tool).map_or(&self.other_turns, |(_, turns)| turns);
        let turn = turns.clone().acquire_owned().await;
        if let Some((held, _)) = self.state.lock().open.get_mut(id) {
            held.extend(turn);
        }
    }

    /// Adds the notices that cancelled calls left pending to `result`. Also remembers the result's
    /// notices, in case this call is cancelled too.
    pub fn finish(&self, id: &RequestId, tool: &str, result: &mut Value) {
        let Some(result) = result.as_object_mut() else { return };
        let mut state = self.state.lock();
        let mut news = take(&mut state.carried);
        let of_cancelled_calls = news.notices.clone();
        if let Some(notice) = result.get("notice").and_then(Value::as_str) {
            news.add_notice(notice.into());
        }
        let own = result.get("notifications").and_then(Value::as_array);
        news.notifications.extend(own.into_iter().flatten().cloned());
        if !news.notifications.is_empty() {
            result.insert("notifications".into(), news.notifications.clone().into());
        }
        if !news.notices.is_empty() {
            result.insert("notice".into(), news.notices.join(" ").into());
        }
        if self.tools.get(tool).is_none_or(|(only_reads, _)| !only_reads) {
            news.notices.extend(too_late(tool, result));
        }
        if state.has_left && state.open.contains_key(id) {
            let mut notifications = take(&mut news.notifications);
            notifications.extend(completion(tool, result));
            state
                .for_the_next_client
                .add(PendingNotices { notices: of_cancelled_calls, notifications });
        }
        match state.open.get_mut(id) {
            Some((_, pending)) => *pending = news,
            None => state.carried.add(news),
        }
    }

    /// Called just before a reply is written. Dropping the returned permits frees the request's
    /// share of the limits.
    pub fn reply(&self, id: RequestId) -> Option<Vec<OwnedSemaphorePermit>> {
        let mut state = self.state.lock();
        state.forget_old_replies();
        let (held, news) = state.open.remove(&id)?;
        if !news.is_empty() {
            state.just_sent.push_back((Instant::now(), id, news));
        }
        Some(held)
    }

    pub fn cancel(&self, id: &RequestId) {
        let mut state = self.state.lock();
        state.forget_old_replies();
        let news = state.open.remove(id).map(|(_, news)| news).or_else(|| {
            let place = state.just_sent.iter().rposition(|(_, sent, _)| sent == id)?;
            Some(state.just_sent.remove(place)?.2)
        });
        state.carried.add(news.unwrap_or_default());
    }

    /// The client has closed its end, and is taken to have read the replies so far.
    pub fn end_of_input(&self) {
        let mut state = self.state.lock();
        state.just_sent.clear();
        state.has_left = true;
    }
}

/// Hands the notices that this client may have missed back to the session, for its next client.
impl Drop for Requests {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        state.forget_old_replies();
        let mut news = take(&mut state.for_the_next_client);
        news.add(take(&mut state.carried));
        // These replies may have been read, so their calls are not reported as cancelled.
        state
            .just_sent
            .drain(..)
            .for_each(|(_, _, sent)| news.add(PendingNotices { notices: Vec::new(), ..sent }));
        state.open.drain().for_each(|(_, (_, pending))| news.add(pending));
        self.session.tell_later(news.notices, news.notifications);
    }
}

impl State {
    fn forget_old_replies(&mut self) {
        let old = self.just_sent.partition_point(|(sent, ..)| sent.elapsed() > CROSSING);
        self.just_sent.drain(..old);
    }
}

/// The notice to send if the client cancels a call that had already finished with `result`. `None`
/// if the call was in fact interrupted.
fn too_late(tool: &str, result: &Map<String, Value>) -> Option<String> {
    let says = |key| result.get(key).is_some_and(|value| value == "interrupted");
    if says("error_kind")
        || says("status")
        || result.get("exit_code").is_some_and(|code| code == 130)
    {
        return None;
    }
    let is_short = |value: &Value| match value {
        Value::String(text) => text.len() <= 100,
        value => value.is_number() || value.is_boolean(),
    };
    let short = result.iter().filter(|(key, value)| *key != "notice" && is_short(value));
    let short: Value = short.map(|(key, value)| (key.clone(), value.clone())).collect();
    Some(format!("A `{tool}` call that was cancelled had already finished, with {short}."))
}

/// If `result` reports a job's end, rebuilds the completion event that it replaced.
fn completion(tool: &str, result: &Map<String, Value>) -> Option<Value> {
    let is_process = matches!(tool, "process" | "process_manage");
    result
        .get("exit_code")
        .filter(|_| is_process && result.get("status").is_some_and(|it| it == "exited"))?;
    let keys =
        ["session_id", "command", "exit_code", "completion_reason", "termination_source", "output"];
    let known = keys.into_iter().filter_map(|key| Some((key, result.get(key)?.clone())));
    Some([("type", "completion".into())].into_iter().chain(known).collect())
}
