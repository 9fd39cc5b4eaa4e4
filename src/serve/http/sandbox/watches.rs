//! Watches on directories: as a stream, or as a watcher that its client asks now and then.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use errand::AsUser;
use errand::backend::{FileChange, FileEvent, random_hex};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::files::{entry, or_here};
use crate::serve::http::connect::{self, Messages};
use crate::serve::http::refusal::{Answer, Refusal};

const MAX_WATCHERS: usize = 32;
/// The most events that wait for a watcher's client.
const MAX_EVENTS: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Fields {
    path: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

struct Watcher {
    /// The events that have not been fetched, and what has ended the watch.
    news: Arc<Mutex<(Vec<Value>, Option<Refusal>)>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, Watcher>>);

async fn watch(user: AsUser, order: Fields) -> Answer<Messages> {
    let top = user.locate(or_here(&order.path)).await?.1;
    let events = user.watch(&top, order.recursive).await?;
    let describe = move |FileEvent { name, change }| {
        let (user, path) = (user.clone(), format!("{top}/{name}"));
        let kind = match change {
            FileChange::Create => "EVENT_TYPE_CREATE",
            FileChange::Write => "EVENT_TYPE_WRITE",
            FileChange::Remove => "EVENT_TYPE_REMOVE",
            FileChange::Rename => "EVENT_TYPE_RENAME",
            FileChange::Attributes => "EVENT_TYPE_CHMOD",
        };
        async move {
            let has_entry =
                order.include_entry && ![FileChange::Remove, FileChange::Rename].contains(&change);
            let info = if has_entry { user.describe(&path).await.ok() } else { None };
            Ok(json!({"name": name, "type": kind, "entry": info.as_ref().map(entry)}))
        }
    };
    Ok(events.err_into().and_then(describe).boxed())
}

pub async fn stream(user: AsUser, body: Body) -> Answer<Messages> {
    let events =
        watch(user, connect::first(body).await?).await?.map_ok(|it| json!({"filesystem": it}));
    Ok(futures::stream::iter([Ok(json!({"start": {}}))]).chain(events).boxed())
}

impl Watchers {
    pub async fn serve(&self, method: &str, user: AsUser, order: Fields) -> Answer<Value> {
        let unknown = || Refusal::missing("there is no such watcher");
        match method {
            "CreateWatcher" => self.create(watch(user, order).await?),
            "RemoveWatcher" => {
                self.0.lock().remove(&order.watcher_id).map(|_| json!({})).ok_or_else(unknown)
            }
            "GetWatcherEvents" => {
                let watchers = self.0.lock();
                match &mut *watchers.get(&order.watcher_id).ok_or_else(unknown)?.news.lock() {
                    (events, Some(end)) if events.is_empty() => Err(end.clone()),
                    (events, _) => Ok(json!({"events": std::mem::take(events)})),
                }
            }
            _ => Err(Refusal::unknown_method(method)),
        }
    }

    fn create(&self, mut events: Messages) -> Answer<Value> {
        let too_many = |why: String| Refusal::new(StatusCode::TOO_MANY_REQUESTS, why);
        let (mut watchers, id) = (self.0.lock(), random_hex(16));
        if watchers.len() >= MAX_WATCHERS {
            return Err(too_many(format!("the sandbox has {MAX_WATCHERS} watchers: stop one")));
        }
        let news = Arc::new(Mutex::new((Vec::new(), None)));
        let collected = news.clone();
        let task = tokio::spawn(async move {
            while let Some(event) = events.next().await {
                let (waiting, end) = &mut *collected.lock();
                match event {
                    Ok(event) if waiting.len() < MAX_EVENTS => waiting.push(event),
                    Ok(_) => {
                        *end = Some(too_many(format!(
                            "over {MAX_EVENTS} events were not fetched: watch again"
                        )))
                    }
                    Err(why) => *end = Some(why),
                }
                if end.is_some() {
                    return;
                }
            }
        });
        watchers.insert(id.clone(), Watcher { news, _task: AbortOnDropHandle::new(task) });
        Ok(json!({"watcherId": id}))
    }
}
