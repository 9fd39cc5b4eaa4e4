//! One sandbox, and the requests that go inside it.

mod cells;
mod files;
mod ports;
mod processes;
mod transfers;
mod watches;

use std::sync::{Arc, OnceLock};

use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::Utc;
use errand::backend::container::Pause;
use errand::{AsUser, CancellationToken, Session};
use futures::StreamExt;
use parking_lot::Mutex;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::{Value, json};

pub use self::ports::{Connection, forward};
pub use self::transfers::Transfer;
use super::connect;
use super::records::{Record, SANDBOX, Store};
use super::refusal::{Answer, MAX_BODY, Refusal, read};
use crate::serve::mcp;

const MIN_AWAKE_SECONDS: u32 = 300;
/// The ports at which the SDKs look for E2B's own servers in a sandbox.
pub const DAEMON_PORT: u16 = 49983;
pub const INTERPRETER_PORT: u16 = 49999;

pub struct Sandbox {
    pub id: String,
    pub session: Session,
    pub record: Mutex<Record>,
    /// Fires when its removal begins.
    pub gone: CancellationToken,
    /// Held while it is paused, resumed or removed. It has what keeps the processes stopped.
    pub turn: tokio::sync::Mutex<Option<Pause>>,
    store: Arc<Store>,
    is_persistent: bool,
    /// The backend's id of what was opened first.
    first_opened: OnceLock<String>,
    processes: processes::Processes,
    watchers: watches::Watchers,
    contexts: cells::Contexts,
    mcp: OnceLock<StreamableHttpService<mcp::Server, LocalSessionManager>>,
}

impl Sandbox {
    pub fn new(record: Record, session: Session, store: Arc<Store>, is_persistent: bool) -> Self {
        Self {
            id: record.id.clone(),
            session,
            record: record.into(),
            gone: CancellationToken::new(),
            turn: Default::default(),
            store,
            is_persistent,
            first_opened: OnceLock::new(),
            processes: Default::default(),
            watchers: Default::default(),
            contexts: Default::default(),
            mcp: OnceLock::new(),
        }
    }

    /// Changes its record, unless that cannot be saved.
    pub fn change(&self, edit: impl FnOnce(&mut Record)) -> Answer<()> {
        let mut record = self.record.lock();
        if record.is_killed {
            return Err(Refusal::missing(format!("the sandbox {} has ended", self.id)));
        }
        let mut changed = record.clone();
        edit(&mut changed);
        self.store.save(SANDBOX, &self.id, &changed)?;
        *record = changed;
        Ok(())
    }

    /// From now on it serves nothing, and a restarted server finishes its removal.
    pub fn condemn(&self) {
        // A full disk must not keep a sandbox alive.
        let _ = self.change(|it| it.is_killed = true);
        self.record.lock().is_killed = true;
        self.gone.cancel();
    }

    /// Opens it if need be. A throwaway sandbox that was lost does not come back empty.
    pub async fn open(&self) -> Answer<()> {
        let backend = self.session.backend().await;
        if let Ok(id) = backend.as_ref().map(|it| &it.facts().id)
            && !self.is_persistent
            && self.first_opened.get_or_init(|| id.clone()) != id
        {
            self.condemn();
        }
        if self.gone.is_cancelled() {
            Err(Refusal::not_running(&self.id))
        } else {
            Ok(backend.map(drop)?)
        }
    }

    /// Returns whether it was running.
    pub async fn pause(&self) -> Answer<bool> {
        let mut turn = self.turn.lock().await;
        let was_running = self.record.lock().paused.is_none();
        if turn.is_none() {
            let pause = self.session.pause().await?;
            self.change(|it| it.paused = it.paused.or(Some(Utc::now())))?;
            *turn = Some(pause);
        }
        Ok(was_running)
    }

    /// Returns whether it was paused. A running sandbox's deadline only moves later.
    pub async fn resume(&self, timeout: u32) -> Answer<bool> {
        let (mut turn, mut was_paused) = (self.turn.lock().await, false);
        self.change(|record| {
            let old = record.deadline;
            was_paused = record.paused.take().is_some();
            record.set_timeout(timeout);
            record.deadline = if was_paused { record.deadline } else { record.deadline.max(old) };
        })?;
        if let Some(pause) = turn.take() {
            pause.end().await;
        }
        Ok(was_paused)
    }

    /// Makes it ready for a request that goes inside.
    pub async fn enter(&self) -> Answer<()> {
        let paused = {
            let record = self.record.lock();
            record.paused.map(|_| (record.resumes_itself, record.timeout))
        };
        match paused {
            // As in E2B, a short timeout does not pause the sandbox again under this request.
            Some((true, timeout)) => drop(self.resume(timeout.max(MIN_AWAKE_SECONDS)).await?),
            Some(_) => return Err(Refusal::not_running(&self.id)),
            None => {}
        }
        self.open().await
    }

    /// By default it is the image's user.
    fn user(&self, name: Option<&str>) -> AsUser {
        name.filter(|it| !it.is_empty())
            .map_or_else(|| self.session.as_itself(), |it| self.session.as_user(it))
    }

    /// What has failed because the sandbox was removed is reported as that.
    fn explain(&self, refusal: Refusal) -> Refusal {
        if self.gone.is_cancelled() { Refusal::not_running(&self.id) } else { refusal }
    }

    /// Serves a request for E2B's daemon: processes and files.
    pub async fn serve_daemon(self: Arc<Self>, request: Request, max_upload: u64) -> Answer {
        let path = request.uri().path().to_owned();
        match (request.method(), &*path) {
            (&Method::GET, "/health") => return Ok(StatusCode::NO_CONTENT.into_response()),
            (&Method::GET, "/files") => return transfers::download(&self, request).await,
            (&Method::POST, "/files") => {
                return transfers::upload(&self, request, max_upload).await;
            }
            (&Method::POST, _) => {}
            _ => return Err(Refusal::missing(format!("there is no route {path:.100}"))),
        }
        let user = self.user(basic_user(request.headers()).as_deref());
        let (timeout, body) = (processes::timeout_of(request.headers()), request.into_body());
        let alive = json!({"event": {"keepalive": {}}});
        let (messages, keepalive) = match &*path {
            "/process.Process/Start" => (processes::start(&self, user, body, timeout).await, alive),
            "/process.Process/Connect" => (self.processes.connect(body).await, alive),
            "/process.Process/StreamInput" => {
                (self.processes.stream_input(body).await, Value::Null)
            }
            "/filesystem.Filesystem/WatchDir" => {
                (watches::stream(user, body).await, json!({"keepalive": {}}))
            }
            _ => {
                let answer = self.serve_call(&path, user, body).await;
                return Ok(connect::unary(answer.map_err(|why| self.explain(why))));
            }
        };
        let messages = messages.unwrap_or_else(|why| futures::stream::iter([Err(why)]).boxed());
        let messages = messages.map(move |message| message.map_err(|why| self.explain(why)));
        Ok(connect::stream(messages.boxed(), keepalive))
    }

    async fn serve_call(&self, path: &str, user: AsUser, body: axum::body::Body) -> Answer<Value> {
        match path.trim_start_matches('/').split_once('/').unwrap_or_default() {
            ("process.Process", "List") => Ok(self.processes.list()),
            ("process.Process", method) => self.processes.control(method, read(body).await?).await,
            ("filesystem.Filesystem", method) if method.contains("Watcher") => {
                self.watchers.serve(method, user, read(body).await?).await
            }
            ("filesystem.Filesystem", method) => {
                files::serve(method, &user, read(body).await?).await
            }
            _ => Err(Refusal::unsupported(
                &format!("{path:.100}"),
                "see the manual's page on the service",
            )),
        }
    }

    pub async fn serve_interpreter(self: Arc<Self>, request: Request) -> Answer {
        cells::serve(self, request).await
    }

    pub async fn serve_mcp(&self, request: Request) -> Answer {
        let service = self.mcp.get_or_init(|| {
            // The router has checked the host and the origin.
            let config = StreamableHttpServerConfig::default()
                .disable_allowed_hosts()
                .with_max_request_body_bytes(MAX_BODY)
                .with_cancellation_token(self.gone.child_token());
            let session = self.session.clone();
            StreamableHttpService::new(
                move || Ok(mcp::handler(session.clone())),
                Arc::default(),
                config,
            )
        });
        let is_the_end = request.method() == Method::DELETE;
        let response = service.handle(request).await.into_response();
        // The official SDK takes rmcp's 202 for a failure.
        let has_ended = is_the_end && response.status() == StatusCode::ACCEPTED;
        Ok(if has_ended { StatusCode::NO_CONTENT.into_response() } else { response })
    }
}

/// The SDKs name the user in Basic authorization.
fn basic_user(headers: &HeaderMap) -> Option<String> {
    let encoded = headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let text = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    Some(text.split(':').next()?.into())
}
