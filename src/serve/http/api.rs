//! E2B's REST API, for sandboxes as a whole and for their snapshots.

mod listing;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::IntoResponse;
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use self::listing::{access, details, snapshot_info};
use super::network::{Network, asks};
use super::records::{Record, Saved};
use super::refusal::{Answer, Refusal, query, read, to_the_end};
use super::registry::Registry;
use super::sandbox::Sandbox;

const MAX_FORKS: usize = 20;
/// The most bytes of a sandbox's metadata and variables together.
const MAX_TEXT: usize = 256 << 10;

/// The fields of every request that this API takes.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(alias = "duration")]
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    megabytes: Option<u32>,
    auto_pause: Option<bool>,
    auto_resume: Value,
    /// Whether a pause or a snapshot keeps the processes.
    #[serde(alias = "autoPauseMemory")]
    memory: Option<bool>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    mcp: Value,
    iam: Value,
    volume_mounts: Value,
    count: Option<usize>,
    name: Option<String>,
}

pub async fn serve(registry: Arc<Registry>, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let parts = Vec::from_iter(path.strip_prefix("/v2").unwrap_or(path).split('/').skip(1));
    match (&head.method, &parts[..]) {
        (&Method::POST, ["sandboxes"]) => create(&registry, &head.headers, read(body).await?).await,
        (&Method::GET, ["sandboxes"]) => {
            listing::sandboxes(&registry, query(&head.uri)?, path.starts_with("/v2"))
        }
        (&Method::GET, ["snapshots"]) => listing::snapshots(&registry, query(&head.uri)?),
        (&Method::DELETE, ["templates", id]) if *id != "tags" => {
            delete_snapshot(registry, id).await
        }
        (method, ["sandboxes", id, rest @ ..]) => {
            let missing = || Refusal::missing(format!("the sandbox {id:.40} was not found"));
            let (sandbox, action) = (registry.find(id).ok_or_else(missing)?, rest.join("/"));
            match (method, &*action) {
                (&Method::GET, "") => Ok(Json(details(&registry, &sandbox)).into_response()),
                (&Method::GET, "metrics") => {
                    listing::metrics(&registry, &sandbox, query(&head.uri)?).await
                }
                (&Method::DELETE, "") => {
                    registry.kill(sandbox).await.map(|()| StatusCode::NO_CONTENT.into_response())
                }
                (&Method::PUT, "network") => update_network(sandbox, read(body).await?).await,
                (&Method::POST | &Method::PUT, _) => {
                    let gone = sandbox.gone.clone();
                    let acted = to_the_end(act(registry, sandbox, action, read(body).await?)).await;
                    acted.map_err(|why| if gone.is_cancelled() { missing() } else { why })
                }
                _ => Err(Refusal::unsupported(
                    &format!("{method} {path:.100}"),
                    "leave that call out",
                )),
            }
        }
        (_, [.., "templates"] | ["templates", ..] | [_, "templates", ..]) => {
            Err(Refusal::unsupported(
                "building templates",
                "name an image or a Dockerfile in the server's `targets`",
            ))
        }
        (_, ["secrets", ..]) => {
            Err(Refusal::unsupported("stored secrets", "use the server's egress.secrets"))
        }
        (_, ["volumes" | "volumecontent", ..]) => {
            Err(Refusal::unsupported("volumes", "upload the files, or start from a snapshot"))
        }
        _ => Err(Refusal::missing(format!("there is no route {path:.100}"))),
    }
}

async fn create(registry: &Arc<Registry>, headers: &HeaderMap, order: Fields) -> Answer {
    let extras = [
        ("E2B's MCP gateway", !order.mcp.is_null()),
        ("iam", asks(&order.iam)),
        ("volumes", asks(&order.volume_mounts)),
    ];
    if let Some((what, _)) = extras.iter().find(|it| it.1) {
        return Err(Refusal::unsupported(what, "leave that out"));
    }
    needs_memory(order.memory)?;
    let (mut network, is_public) =
        (order.network.unwrap_or_default(), registry.options.public_ports);
    if *network.allow_public_traffic.get_or_insert(is_public) && !is_public {
        let why = "this server has no public ports: send the traffic token, or start it with --public-ports";
        return Err(Refusal::invalid(why));
    }
    let mut record = Record {
        template: order.template,
        idempotency_key: headers
            .get("idempotency-key")
            .map(|it| String::from_utf8_lossy(it.as_bytes()).into()),
        metadata: order.metadata.unwrap_or_default(),
        env: order.env_vars.unwrap_or_default(),
        cores: order.cpu_count,
        megabytes: order.megabytes,
        network,
        allows_internet: order.allows_internet,
        timeout: registry.timeout(order.timeout)?,
        pauses_itself: order.auto_pause == Some(true),
        resumes_itself: order.auto_resume["enabled"] == true,
        paused_seconds: retention(registry, order.paused_retention_seconds)?,
        ..Record::default()
    };
    if record.metadata.iter().chain(&record.env).map(|it| it.0.len() + it.1.len()).sum::<usize>()
        > MAX_TEXT
    {
        return Err(Refusal::too_large(MAX_TEXT as u64));
    }
    let mut trial = errand::backend::ExecRequest::new(["true"]);
    trial.env = record.env.clone().into_iter().collect();
    trial.validate()?;
    let _snapshot_stays = registry.choose_template(&mut record)?;
    let sandbox = registry.create(record).await?;
    Ok((StatusCode::CREATED, Json(access(registry, &sandbox))).into_response())
}

fn retention(registry: &Registry, seconds: Option<u32>) -> Answer<Option<u32>> {
    seconds.map(|it| registry.timeout(Some(it))).transpose()
}

fn needs_memory(memory: Option<bool>) -> Answer<()> {
    let refusal = || {
        Refusal::unsupported(
            "a reboot, or a pause of the files alone",
            "its pause keeps the processes",
        )
    };
    if memory == Some(false) { Err(refusal()) } else { Ok(()) }
}

async fn act(
    registry: Arc<Registry>,
    sandbox: Arc<Sandbox>,
    action: String,
    order: Fields,
) -> Answer {
    let timeout = registry.timeout(order.timeout)?;
    match &*action {
        "timeout" if order.timeout.is_some() => sandbox.change(|it| it.set_timeout(timeout))?,
        "paused-retention" => {
            let seconds = retention(&registry, order.paused_retention_seconds)?;
            sandbox.change(|it| it.paused_seconds = seconds)?;
        }
        "pause" => {
            needs_memory(order.memory)?;
            if !sandbox.pause().await? {
                return Err(Refusal::new(StatusCode::CONFLICT, "the sandbox is paused already"));
            }
        }
        "connect" | "resume" => {
            needs_memory(order.memory)?;
            if order.cpu_count.or(order.megabytes).is_some() {
                return Err(Refusal::unsupported(
                    "resizing a sandbox",
                    "start another from a snapshot",
                ));
            }
            let was_paused = sandbox.resume(timeout).await?;
            sandbox.open().await?;
            let status =
                if was_paused || action == "resume" { StatusCode::CREATED } else { StatusCode::OK };
            return Ok((status, Json(access(&registry, &sandbox))).into_response());
        }
        "snapshots" | "fork" if order.memory == Some(true) => {
            return Err(Refusal::unsupported(
                "snapshots of memory",
                "its snapshots have only the files",
            ));
        }
        "snapshots" => {
            if order
                .name
                .as_ref()
                .is_some_and(|it| it.len() > 200 || registry.templates.target(it).is_some())
            {
                return Err(Refusal::invalid(
                    "that name is a template's, or is over 200 bytes: choose another",
                ));
            }
            let saved = registry.take_snapshot(&sandbox, order.name, true).await?;
            return Ok((StatusCode::CREATED, Json(snapshot_info(&saved))).into_response());
        }
        "fork" => return fork(&registry, &sandbox, order.count.unwrap_or(1), timeout).await,
        _ => {
            return Err(Refusal::unsupported(
                &format!("this request for {action:.40}"),
                "check its fields",
            ));
        }
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn fork(registry: &Arc<Registry>, parent: &Sandbox, count: usize, timeout: u32) -> Answer {
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Refusal::invalid(format!("ask for 1 to {MAX_FORKS} forks")));
    }
    let saved = registry.take_snapshot(parent, None, false).await?;
    let mut record =
        Record { timeout, snapshot: Some(saved.id.clone()), ..parent.record.lock().clone() };
    (record.idempotency_key, record.mcp_name, record.paused) = (None, None, None);
    let forks = join_all((0..count).map(|_| registry.create(record.clone()))).await;
    drop(saved);
    registry.sweep_snapshots().await;
    let describe = |fork: Answer<Arc<Sandbox>>| match fork {
        Ok(sandbox) => json!({"sandbox": access(registry, &sandbox)}),
        Err(why) => json!({"error": why.json()}),
    };
    Ok((StatusCode::CREATED, Json(Vec::from_iter(forks.into_iter().map(describe)))).into_response())
}

/// The lists are replaced, and the rules for ports stay.
async fn update_network(sandbox: Arc<Sandbox>, mut new: Network) -> Answer {
    let allows_internet = new.others.remove("allow_internet_access").and_then(|it| it.as_bool());
    to_the_end(async move {
        let _turn = sandbox.turn.lock().await;
        new.apply(allows_internet, &sandbox.session).await?;
        sandbox.change(|it| {
            (it.network.allow_out, it.network.deny_out) = (new.allow_out, new.deny_out);
            it.allows_internet = allows_internet;
        })?;
        Ok(StatusCode::NO_CONTENT.into_response())
    })
    .await
}

/// Its files go with the last sandbox that has started from it.
async fn delete_snapshot(registry: Arc<Registry>, id: &str) -> Answer {
    let id = String::from_iter(url::form_urlencoded::parse(id.as_bytes()).map(|it| it.0));
    let saved = registry
        .snapshot(&id)
        .ok_or_else(|| Refusal::missing(format!("there is no snapshot {id:.80}")))?;
    registry.save_snapshot(Saved { is_kept: false, ..Arc::unwrap_or_clone(saved) })?;
    to_the_end(async move {
        registry.sweep_snapshots().await;
        Ok(StatusCode::NO_CONTENT.into_response())
    })
    .await
}
