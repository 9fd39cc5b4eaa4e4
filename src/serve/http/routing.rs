//! Decides whether a request may come in, and where it goes.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use chrono::Utc;
use parking_lot::Mutex;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::api;
use super::records::{Record, after};
use super::refusal::{Answer, MAX_BODY, Refusal, query};
use super::registry::Registry;
use super::sandbox::{self, Connection, DAEMON_PORT, INTERPRETER_PORT, Sandbox, Transfer};
use super::templates::DEFAULT;
use super::unread::Unread;

const API_KEY: &str = "x-api-key";
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub struct Router {
    pub registry: Arc<Registry>,
    pub key: String,
    /// The room for more connections.
    pub room: Arc<Semaphore>,
    /// How many responses have had each status.
    pub statuses: Mutex<BTreeMap<u16, u64>>,
}

/// It takes the same time wherever the two differ, and whatever their lengths are.
fn is_same(given: &[u8], secret: &str) -> bool {
    Sha256::digest(given)[..].ct_eq(&Sha256::digest(secret)[..]).into()
}

fn has(headers: &HeaderMap, name: &str, secret: &str) -> bool {
    headers.get(name).is_some_and(|it| is_same(it.as_bytes(), secret))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn unauthorized(why: &str) -> Refusal {
    Refusal::new(StatusCode::UNAUTHORIZED, why)
}

impl Router {
    pub async fn answer(&self, mut request: Request) -> Response {
        // The query may have a signature, which is not for a log.
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        let connection = request.extensions().get::<Arc<Connection>>().cloned();
        let unread = Unread::track(request.body_mut());
        let mut response = self.route(request).await.into_response();
        let is_trusted = connection.is_some_and(|it| it.is_trusted.load(Ordering::Relaxed));
        if !(unread.discard().await && is_trusted) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        *self.statuses.lock().entry(response.status().as_u16()).or_default() += 1;
        tracing::info!(status = response.status().as_u16(), "{method} {path:.200}");
        response
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        has(headers, API_KEY, &self.key)
            | has(headers, AUTHORIZATION.as_str(), &format!("Bearer {}", self.key))
    }

    /// Refuses a name that is not the server's, since a web page can point its own name here. Gives the
    /// port and the sandbox in a name of the form `PORT-ID.DOMAIN`.
    fn check_host(&self, headers: &HeaderMap) -> Answer<Option<(String, String)>> {
        let host_of =
            |text: &str| Some(text.parse::<Authority>().ok()?.host().to_ascii_lowercase());
        let (options, host) = (
            &self.registry.options,
            text(headers, HOST.as_str()).and_then(host_of).unwrap_or_default(),
        );
        let names = options.domain.iter().chain(&options.allow_host).filter_map(|it| host_of(it));
        let names = Vec::from_iter(names.chain(["localhost".into()]));
        if names.contains(&host) || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
            return Ok(None);
        }
        let label =
            host.split_once('.').filter(|it| names.iter().any(|name| name == it.1)).map(|it| it.0);
        match label.map(|it| it.split_once('-').ok_or(it)) {
            Some(Ok((port, id))) => Ok(Some((port.into(), id.into()))),
            Some(Err("api" | "sandbox")) => Ok(None),
            _ => {
                let why = format!(
                    "this server is not named `{host:.100}`: start it with --domain or --allow-host"
                );
                Err(Refusal::new(StatusCode::FORBIDDEN, why))
            }
        }
    }

    /// The last checks of a request for the server itself, which has the right credentials.
    fn let_in(&self, request: &Request, is_signed: bool) -> Answer<()> {
        let headers = request.headers();
        if headers.contains_key(ORIGIN) && !is_signed {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "requests from web pages are refused: call from a server",
            ));
        }
        let limit = match request.uri().path() {
            "/files" | "/process.Process/StreamInput" => self.max_upload(),
            _ => MAX_BODY as u64,
        };
        if text(headers, CONTENT_LENGTH.as_str())
            .and_then(|it| it.parse().ok())
            .is_some_and(|it: u64| it > limit)
        {
            return Err(Refusal::too_large(limit));
        } else if text(headers, CONTENT_TYPE.as_str())
            .is_some_and(|it| it.contains("proto") || it.contains("grpc"))
        {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "errand reads JSON, and no protobuf",
            ));
        }
        trust(request);
        Ok(())
    }

    fn max_upload(&self) -> u64 {
        u64::from(self.registry.options.max_upload) << 20
    }

    async fn route(&self, request: Request) -> Answer {
        let headers = request.headers();
        let named = || {
            let port =
                text(headers, "e2b-sandbox-port").map_or(DAEMON_PORT.to_string(), String::from);
            Some((port, text(headers, "e2b-sandbox-id")?.to_owned()))
        };
        if let Some((port, id)) = self.check_host(headers)?.or_else(named) {
            let port =
                port.parse().map_err(|_| Refusal::invalid("a port is a number from 1 to 65535"))?;
            let sandbox = self.registry.find(&id).ok_or_else(|| Refusal::not_running(&id))?;
            return self.go_inside(sandbox, port, request).await;
        } else if request.uri().path() == "/files" {
            // With one address for all sandboxes, only its signature tells whose a URL is.
            let sandbox = self.registry.all().into_iter().find(|it| is_signed(&request, it));
            let sandbox =
                sandbox.ok_or_else(|| unauthorized("the signature is wrong, or has expired"))?;
            return self.go_inside(sandbox, DAEMON_PORT, request).await;
        } else if !self.has_key(headers) {
            return Err(unauthorized("give the server's key, in X-API-KEY or as a Bearer token"));
        }
        self.let_in(&request, false)?;
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/health") => Ok("ok\n".into_response()),
            (&Method::GET, "/metrics") => {
                Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], self.metrics()).into_response())
            }
            (_, path) if path.starts_with("/mcp") => self.serve_mcp(request).await,
            _ => api::serve(self.registry.clone(), request).await,
        }
    }

    async fn go_inside(&self, sandbox: Arc<Sandbox>, port: u16, mut request: Request) -> Answer {
        let (has_access, has_traffic_token, is_public) = {
            let (record, headers) = (sandbox.record.lock(), request.headers());
            (
                self.has_key(headers) | has(headers, ACCESS_TOKEN, &record.access_token),
                has(headers, TRAFFIC_TOKEN, &record.traffic_token),
                self.registry.options.public_ports
                    && record.network.allow_public_traffic == Some(true),
            )
        };
        let is_signed = port == DAEMON_PORT && is_signed(&request, &sandbox);
        let may_enter = match port {
            DAEMON_PORT => is_signed,
            // For contexts, the SDK sends only this token.
            INTERPRETER_PORT => has_traffic_token && request.uri().path().starts_with("/contexts"),
            _ => has_traffic_token || is_public,
        };
        if !has_access && !may_enter {
            return Err(unauthorized(
                "give this sandbox's token, in X-Access-Token or E2B-Traffic-Access-Token",
            ));
        }
        match port {
            DAEMON_PORT | INTERPRETER_PORT => self.let_in(&request, is_signed)?,
            _ => trust(&request),
        }
        sandbox.enter().await?;
        match port {
            DAEMON_PORT => sandbox.serve_daemon(request, self.max_upload()).await,
            INTERPRETER_PORT => sandbox.serve_interpreter(request).await,
            _ => {
                let headers = request.headers_mut();
                drop([API_KEY, ACCESS_TOKEN, TRAFFIC_TOKEN].map(|name| headers.remove(name)));
                let bearer = format!("Bearer {}", self.key);
                if headers.get_all(AUTHORIZATION).iter().any(|it| is_same(it.as_bytes(), &bearer)) {
                    headers.remove(AUTHORIZATION);
                }
                sandbox::forward(&sandbox, port, request).await
            }
        }
    }

    /// Each name has a sandbox, which is removed once it has been idle for `session_idle_seconds`.
    async fn serve_mcp(&self, request: Request) -> Answer {
        #[derive(Deserialize)]
        struct Choice {
            template: Option<String>,
        }
        let is_plain = |name: &&str| {
            (1..=64).contains(&name.len())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let name = request
            .uri()
            .path()
            .strip_prefix("/mcp/")
            .map(|it| it.trim_end_matches('/'))
            .filter(is_plain);
        let name = name.ok_or_else(|| {
            Refusal::missing("use /mcp/NAME, with up to 64 letters, digits, '.', '_' and '-'")
        })?;
        let known = self
            .registry
            .all()
            .into_iter()
            .find(|it| it.record.lock().mcp_name.as_deref() == Some(name));
        let sandbox = match known {
            Some(sandbox) => sandbox,
            None if !starts_a_session(&request) => {
                return Err(Refusal::missing(format!(
                    "{name} has no sandbox: start a new MCP session"
                )));
            }
            None => {
                let template =
                    query::<Choice>(request.uri())?.template.unwrap_or_else(|| DEFAULT.into());
                let metadata = [("mcp".into(), name.into())].into();
                let mut record =
                    Record { template, metadata, mcp_name: Some(name.into()), ..Record::default() };
                let _snapshot_stays = self.registry.choose_template(&mut record)?;
                let idle = self.registry.templates.get(&record.target)?.idle.idle_limit();
                record.timeout = idle.as_secs().try_into().unwrap_or(u32::MAX);
                self.registry.create(record).await?
            }
        };
        sandbox.enter().await?;
        // To spare the disk, the deadline is saved only when it moves by a second or more.
        let (deadline, timeout) = {
            let record = sandbox.record.lock();
            (record.deadline, record.timeout)
        };
        if after(deadline, 1) < after(Utc::now(), timeout) {
            sandbox.change(|it| it.set_timeout(timeout))?;
        }
        sandbox.serve_mcp(request).await
    }

    /// In the text format of Prometheus.
    fn metrics(&self) -> String {
        let (registry, mut page) = (&self.registry, String::new());
        let mut add = |name: &str, help: &str, samples: &[(String, u64)]| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP errand_{name} {help}\n# TYPE errand_{name} {kind}");
            samples
                .iter()
                .for_each(|(labels, value)| _ = writeln!(page, "errand_{name}{labels} {value}"));
        };
        let (all, one) = (registry.all(), |value: u64| [(String::new(), value)]);
        let paused = all.iter().filter(|it| it.record.lock().paused.is_some()).count() as u64;
        let states = [("running", all.len() as u64 - paused), ("paused", paused)];
        add(
            "sandboxes",
            "Sandboxes now.",
            &states.map(|(state, count)| (format!("{{state=\"{state}\"}}"), count)),
        );
        add("sandboxes_limit", "The most sandboxes.", &one(registry.options.max_sandboxes as u64));
        add(
            "sandboxes_created_total",
            "Sandboxes made.",
            &one(registry.created.load(Ordering::Relaxed)),
        );
        add(
            "sandboxes_expired_total",
            "Sandboxes removed at a deadline.",
            &one(registry.expired.load(Ordering::Relaxed)),
        );
        add("snapshots", "Snapshots now.", &one(registry.snapshots().len() as u64));
        let connections =
            u64::from(registry.options.max_connections) - self.room.available_permits() as u64;
        add("http_connections", "Open connections.", &one(connections));
        let statuses = Vec::from_iter(
            self.statuses.lock().iter().map(|it| (format!("{{status=\"{}\"}}", it.0), *it.1)),
        );
        add("http_responses_total", "Responses, by status.", &statuses);
        page
    }
}

/// Only such a request is worth a new sandbox.
fn starts_a_session(request: &Request) -> bool {
    request.method() == Method::POST
        && !request.headers().contains_key("mcp-session-id")
        && text(request.headers(), CONTENT_TYPE.as_str()).is_some_and(|it| it.contains("json"))
}

fn trust(request: &Request) {
    request
        .extensions()
        .get::<Arc<Connection>>()
        .inspect(|it| it.is_trusted.store(true, Ordering::Relaxed));
}

fn is_signed(request: &Request, sandbox: &Sandbox) -> bool {
    let check = || {
        let transfer: Transfer =
            query(request.uri()).ok().filter(|_| request.uri().path() == "/files")?;
        let operation = if request.method() == Method::GET { "read" } else { "write" };
        let expected = transfer.signed_with(&sandbox.record.lock().access_token, operation)?;
        Some(is_same(transfer.signature?.as_bytes(), &expected))
    };
    check().unwrap_or(false)
}
