//! The routes of one sandbox's toolbox, which take the sandbox's token and never the API key.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{PtySize, Result};
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::control::ControlPlane;
use crate::http::{self, Failure};

pub(crate) struct Toolbox {
    client: Client,
    url: Url,
    control: Arc<ControlPlane>,
    sandbox: String,
    token: Mutex<Option<String>>,
}

impl Toolbox {
    pub fn new(url: Url, control: Arc<ControlPlane>, sandbox: String) -> Result<Self> {
        Ok(Self { client: http::client(&url)?, url, control, sandbox, token: Mutex::default() })
    }

    /// Waits for the toolbox, which may come up after its sandbox.
    pub async fn ready(&self) -> Result<(), Failure> {
        self.send_idempotent(Method::GET, &["version"], None).await
    }

    /// Starts a process, at most once, and gives its id.
    pub async fn start(&self, argv: &[String], pty: Option<PtySize>) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Started {
            id: String,
        }
        let tag = format!("errand-{}", errand_core::random_hex(16));
        let mut body =
            json!({"argv": argv, "stdin": "open", "keepLogs": "on_exit_ttl", "tag": tag});
        if let Some(size) = pty {
            body["kind"] = "pty".into();
            body["terminal"] = terminal(size);
        }
        let post = || self.request(Method::POST, &["processes"]).timeout(http::TIMEOUT).json(&body);
        let attempt = || async { http::json::<Started>(self.send(&post).await?).await };
        let started = http::at_most_once(attempt).await;
        if started.as_ref().is_err_and(Failure::is_in_doubt) {
            // It may be running, but we have no id to send it input, so kill it by its tag.
            let _ = self
                .send_idempotent(Method::POST, &["processes:kill"], Some(json!({"tag": tag})))
                .await;
        }
        Ok(started?.id)
    }

    /// Writes to a process, at most once: the route has no offset, so a second write could repeat
    /// the bytes. It has no time limit, since a process may be slow to read.
    pub async fn write(&self, process: &str, data: &[u8]) -> Result<(), Failure> {
        let body = format!(r#"{{"encoding":"base64","data":"{}"}}"#, BASE64_STANDARD.encode(data));
        let body = bytes::Bytes::from(body);
        let post = || {
            let request = self.request(Method::POST, &["processes", process, "stdin"]);
            request.header(reqwest::header::CONTENT_TYPE, "application/json").body(body.clone())
        };
        http::at_most_once(|| self.send(&post)).await.map(drop)
    }

    pub async fn end_input(&self, process: &str) -> Result<(), Failure> {
        let body = json!({"data": "", "eof": true});
        self.send_idempotent(Method::POST, &["processes", process, "stdin"], Some(body)).await
    }

    pub async fn hang_up(&self, process: &str) -> Result<(), Failure> {
        let body = json!({"signal": "SIGHUP"});
        self.send_idempotent(Method::POST, &["processes", process, "signals"], Some(body)).await
    }

    pub async fn resize(&self, process: &str, size: PtySize) -> Result<(), Failure> {
        self.send_idempotent(Method::POST, &["processes", process, "resize"], Some(terminal(size)))
            .await
    }

    /// Drops the record of a finished process, and with it the copy of its output.
    pub async fn forget(&self, process: &str) -> Result<(), Failure> {
        self.send_idempotent(Method::DELETE, &["processes", process], None).await
    }

    /// Opens the stream of a process's output after `cursor`.
    pub async fn follow(&self, process: &str, cursor: Option<&str>) -> Result<Response, Failure> {
        let query = [("follow", Some("true")), ("encoding", Some("base64")), ("cursor", cursor)];
        self.send(|| {
            let request = self.request(Method::GET, &["processes", process, "logs"]);
            request.query(&query).header(reqwest::header::ACCEPT, "text/event-stream")
        })
        .await
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.client.request(method, http::join(&self.url, path))
    }

    /// Sends a request that may be repeated without harm.
    async fn send_idempotent(
        &self,
        method: Method,
        path: &[&str],
        body: Option<Value>,
    ) -> Result<(), Failure> {
        let request = || {
            let request = self.request(method.clone(), path).timeout(http::TIMEOUT);
            body.iter().fold(request, RequestBuilder::json)
        };
        http::retry(|| self.send(&request)).await.map(drop)
    }

    /// Sends a request, and once more with a new token if the old one was turned away.
    async fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response, Failure> {
        let token = self.token(None).await?;
        match http::send(request(), &token).await {
            Err(failure) if failure.status() == Some(401) => {
                http::send(request(), &self.token(Some(&token)).await?).await
            }
            result => result,
        }
    }

    /// Returns a token other than `stale`. Callers that see it expire together share one new token.
    async fn token(&self, stale: Option<&str>) -> Result<String, Failure> {
        let mut held = self.token.lock().await;
        match held.as_deref() {
            Some(token) if Some(token) != stale => Ok(token.to_owned()),
            _ => Ok(held.insert(self.control.mint_token(&self.sandbox).await?).clone()),
        }
    }
}

fn terminal(size: PtySize) -> Value {
    json!({"rows": size.rows.max(1), "cols": size.cols.max(1)})
}
