//! Sandboxes and snapshots as E2B describes them, one by one and in pages.

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse};
use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::{Value, json};
use url::form_urlencoded;

use crate::serve::http::records::{Record, Saved};
use crate::serve::http::refusal::{Answer, Refusal};
use crate::serve::http::registry::Registry;
use crate::serve::http::sandbox::Sandbox;

/// The version of E2B's daemon whose requests errand answers. The SDKs choose their features by it.
const DAEMON_VERSION: &str = "0.6.4";
const PAGE: usize = 100;

/// Adds the fields that identify a sandbox to the object `more`.
fn identified(record: &Record, mut more: Value) -> Value {
    more["sandboxID"] = json!(record.id);
    more["templateID"] = json!(record.template);
    more["alias"] = json!(record.template);
    more["clientID"] = json!("errand");
    more["envdVersion"] = json!(DAEMON_VERSION);
    more
}

/// What a client needs to use a sandbox.
pub fn access(registry: &Registry, sandbox: &Sandbox) -> Value {
    let record = sandbox.record.lock();
    let access = json!({
        "domain": registry.options.domain,
        "envdAccessToken": record.access_token,
        "trafficAccessToken": record.traffic_token,
    });
    identified(&record, access)
}

/// The cores, the megabytes of memory and those of disk that a sandbox may use.
fn limits(registry: &Registry, record: &Record) -> (u64, u64, u64) {
    let Ok(template) = registry.templates.get(&record.target) else { return Default::default() };
    let all = || std::thread::available_parallelism().map_or(1, |it| it.get() as u64);
    let cores = if template.cores > 0.0 { template.cores.ceil() as u64 } else { all() };
    (
        record.cores.map_or(cores, u64::from),
        record.megabytes.map_or(template.megabytes, u64::from),
        template.disk,
    )
}

fn state(record: &Record) -> &'static str {
    if record.paused.is_some() { "paused" } else { "running" }
}

fn summary(registry: &Registry, record: &Record) -> Value {
    let (cores, megabytes, disk) = limits(registry, record);
    let summary = json!({
        "startedAt": record.started,
        "endAt": record.deadline,
        "cpuCount": cores,
        "memoryMB": megabytes,
        "diskSizeMB": disk,
        "state": state(record),
        "metadata": record.metadata,
        "pausedRetentionSeconds": record.paused_seconds,
        "expiresAt": record.end_of_pause(),
    });
    identified(record, summary)
}

pub fn details(registry: &Registry, sandbox: &Sandbox) -> Value {
    let record = sandbox.record.lock();
    let (mut all, on_timeout) =
        (summary(registry, &record), if record.pauses_itself { "pause" } else { "kill" });
    all["lifecycle"] = json!({"autoResume": record.resumes_itself, "onTimeout": on_timeout});
    (all["network"], all["allowInternetAccess"]) =
        (json!(record.network), json!(record.allows_internet));
    (all["domain"], all["envdAccessToken"]) =
        (json!(registry.options.domain), json!(record.access_token));
    all
}

pub fn snapshot_info(saved: &Saved) -> Value {
    json!({"snapshotID": saved.id, "names": Vec::from_iter(&saved.name)})
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Filter {
    metadata: String,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    order: String,
    next_token: Option<String>,
    limit: Option<usize>,
    state: Option<String>,
    start: Option<i64>,
    end: Option<i64>,
}

/// The token is the key of the last item given, so items that come and go move no other.
fn page(mut items: Vec<(DateTime<Utc>, String, Value)>, filter: &Filter, most: usize) -> Answer {
    let key =
        |it: &(DateTime<Utc>, String, Value)| format!("{:020}{}", it.0.timestamp_micros(), it.1);
    let (is_rising, limit) = (filter.order == "asc", filter.limit.unwrap_or(most).min(most));
    if limit == 0 {
        return Err(Refusal::invalid("a page holds at least one item"));
    }
    items.sort_by_cached_key(key);
    if !is_rising {
        items.reverse();
    }
    if let Some(last) = &filter.next_token {
        items.retain(|it| if is_rising { key(it) > *last } else { key(it) < *last });
    }
    let next = (items.len() > limit).then(|| ("x-next-token", key(&items[limit - 1])));
    Ok((AppendHeaders(next), Json(Vec::from_iter(items.into_iter().take(limit).map(|it| it.2))))
        .into_response())
}

/// The first version of this route has no pages, and only running sandboxes.
pub fn sandboxes(registry: &Registry, filter: Filter, has_pages: bool) -> Answer {
    // The SDKs encode each name and value before they encode the whole.
    let decode =
        |text: &str| String::from_iter(form_urlencoded::parse(text.as_bytes()).map(|it| it.0));
    let wanted = Vec::from_iter(
        form_urlencoded::parse(filter.metadata.as_bytes()).map(|it| (decode(&it.0), decode(&it.1))),
    );
    let states =
        filter.state.as_deref().unwrap_or(if has_pages { "running,paused" } else { "running" });
    let items = registry.all().into_iter().filter_map(|sandbox| {
        let record = sandbox.record.lock();
        let is_wanted = wanted.iter().all(|(name, value)| record.metadata.get(name) == Some(value))
            && states.split(',').any(|it| it == state(&record))
            && filter.template.as_ref().is_none_or(|it| *it == record.template)
            && filter.started_after.is_none_or(|it| record.started >= it);
        is_wanted.then(|| (record.started, record.id.clone(), summary(registry, &record)))
    });
    page(items.collect(), &filter, if has_pages { PAGE } else { usize::MAX })
}

pub fn snapshots(registry: &Registry, filter: Filter) -> Answer {
    let mut all = registry.snapshots();
    all.retain(|it| filter.sandbox.as_ref().is_none_or(|id| *id == it.sandbox));
    all.retain(|it| {
        filter.name.as_ref().is_none_or(|name| *name == it.id || Some(name) == it.name.as_ref())
    });
    page(all.iter().map(|it| (it.time, it.id.clone(), snapshot_info(it))).collect(), &filter, PAGE)
}

/// errand keeps no history, so there is one sample, of now.
pub async fn metrics(registry: &Registry, sandbox: &Sandbox, filter: Filter) -> Answer {
    let now = Utc::now();
    if filter.start.is_some_and(|it| it > now.timestamp())
        || filter.end.is_some_and(|it| it < now.timestamp() - 5)
    {
        return Err(Refusal::unsupported(
            "metrics of another time",
            "it measures a sandbox when it is asked",
        ));
    }
    let usage = sandbox.session.usage().await?;
    let (cores, megabytes, _) = limits(registry, &sandbox.record.lock());
    let sample = json!({
        "timestamp": now,
        "timestampUnix": now.timestamp(),
        "cpuCount": cores,
        "cpuUsedPct": (100.0 * usage.cores / cores.max(1) as f64).min(100.0),
        "memUsed": usage.memory,
        "memTotal": megabytes << 20,
        "memCache": 0,
        "diskUsed": usage.disk_used,
        "diskTotal": usage.disk_total,
    });
    Ok(Json([sample]).into_response())
}
