//! The control plane's routes, which are the only ones that get the API key.
//!
//! Every call here is safe to repeat. A create has an idempotency key for that purpose.

use std::collections::BTreeMap;

use errand_core::Result;
use reqwest::{Client, Method, RequestBuilder, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::private_url;
use crate::http::{self, Failure};

/// The most pages of a listing, of 200 sandboxes each.
const MAX_PAGES: usize = 500;

pub(crate) struct ControlPlane {
    client: Client,
    url: Url,
    api_key: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Sandbox {
    pub id: String,
    pub status: String,
    error: Option<String>,
    /// Why its last start failed.
    last_error: Option<String>,
    /// Whether a start is queued while the sandbox is still stopped or paused.
    pub start_pending: Option<bool>,
    pub persistent: Option<bool>,
    toolbox_proxy_url: Option<String>,
    labels: Option<BTreeMap<String, String>>,
}

impl Sandbox {
    pub fn failure(&self) -> Option<String> {
        [&self.error, &self.last_error].into_iter().flatten().find(|it| !it.is_empty()).cloned()
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.as_ref()?.get(name).map(String::as_str)
    }

    /// The toolbox's URL. Daytona gives either a base to append the id to, or a template.
    pub fn toolbox_url(&self) -> Option<Url> {
        let base = self.toolbox_proxy_url.as_deref()?;
        let filled = base.replace("{sandbox_id}", &self.id).replace("{sandboxId}", &self.id);
        let url = private_url(&filled)?;
        Some(if filled == base { http::join(&url, &[&self.id]) } else { url })
    }

    pub fn is_deleted(&self) -> bool {
        matches!(self.status.as_str(), "deleting" | "deleted")
    }
}

#[derive(Deserialize)]
pub(crate) struct Created {
    pub id: String,
    /// Absent when the create was a replay.
    access_token: Option<String>,
}

impl Created {
    pub fn is_new(&self) -> bool {
        self.access_token.is_some()
    }
}

#[derive(Deserialize)]
pub(crate) struct Image {
    pub id: String,
    pub status: String,
    pub error: Option<String>,
}

/// What Daytona does to a sandbox that errand no longer renews, and how soon.
pub(crate) fn lifecycle(seconds: u64, persistent: bool) -> Value {
    json!({"timeout_seconds": seconds, "on_timeout": if persistent { "stop" } else { "delete" }})
}

impl ControlPlane {
    pub fn new(url: &Url, api_key: &str) -> Result<Self> {
        Ok(Self { client: http::client(url)?, url: url.clone(), api_key: api_key.to_owned() })
    }

    /// Starts to import `reference`. The image has no name, so Daytona drops it once it is idle.
    pub async fn import_image(&self, reference: &str) -> Result<Image, Failure> {
        let body = json!({"source": {"type": "registry", "ref": reference}});
        self.fetch(|| self.request(Method::POST, &["images"]).json(&body)).await
    }

    pub async fn image(&self, id: &str) -> Result<Image, Failure> {
        self.fetch(|| self.request(Method::GET, &["images", id])).await
    }

    /// Makes a sandbox, or gives the one that `key` already made.
    pub async fn create(&self, key: &str, body: &Value) -> Result<Created, Failure> {
        let post = || self.request(Method::POST, &["sandboxes"]);
        self.fetch(|| post().header("Idempotency-Key", key).json(body)).await
    }

    /// The sandbox's current state, or `None` if it is deleted or being deleted.
    pub async fn sandbox(&self, id: &str) -> Result<Option<Sandbox>, Failure> {
        match self.fetch::<Sandbox>(|| self.request(Method::GET, &["sandboxes", id])).await {
            Err(failure) if failure.status() == Some(404) => Ok(None),
            result => result.map(|sandbox| (!sandbox.is_deleted()).then_some(sandbox)),
        }
    }

    /// The sandboxes with this label, newest first. The index behind it may lag.
    pub async fn labelled(&self, label: &str, value: &str) -> Result<Vec<Sandbox>, Failure> {
        let filter = json!({label: value}).to_string();
        let mut found = match self.pages(&["sandboxes", "search"], &[("labels", &filter)]).await {
            // Some deployments have no search.
            Err(failure) if failure.status() == Some(501) => self.pages(&["sandboxes"], &[]).await,
            result => result,
        }?;
        found.retain(|sandbox| sandbox.label(label) == Some(value) && !sandbox.is_deleted());
        Ok(found)
    }

    /// Asks for `start`, `resume` or `stop`. Returns false if the sandbox's state did not allow it.
    pub async fn request_action(&self, id: &str, action: &str) -> Result<bool, Failure> {
        match self
            .send_with_retries(|| self.request(Method::POST, &["sandboxes", id, action]))
            .await
        {
            Err(no) if matches!(no.code(), "CONFLICT" | "SANDBOX_TRANSITION_IN_PROGRESS") => {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub async fn delete(&self, id: &str) -> Result<(), Failure> {
        match self.send_with_retries(|| self.request(Method::DELETE, &["sandboxes", id])).await {
            Err(_) if matches!(self.sandbox(id).await, Ok(None)) => Ok(()),
            result => result,
        }
    }

    /// Restarts the countdown of the sandbox's [`lifecycle`].
    pub async fn renew(&self, id: &str, lifecycle: &Value) -> Result<(), Failure> {
        let path = ["sandboxes", id, "lifecycle-policy"];
        self.send_with_retries(|| self.request(Method::PATCH, &path).json(lifecycle)).await
    }

    /// A token for the sandbox's toolbox and nothing else.
    pub async fn mint_token(&self, id: &str) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct ToolboxToken {
            access_token: String,
        }
        let body = json!({"operations": ["toolbox"], "ports": []});
        let post = || self.request(Method::POST, &["sandboxes", id, "access-token"]).json(&body);
        Ok(self.fetch::<ToolboxToken>(post).await?.access_token)
    }

    async fn pages(&self, path: &[&str], query: &[(&str, &str)]) -> Result<Vec<Sandbox>, Failure> {
        #[derive(Deserialize)]
        struct Page {
            sandboxes: Vec<Sandbox>,
            next_cursor: Option<String>,
        }
        let (mut all, mut cursor) = (Vec::new(), None);
        for _ in 0..MAX_PAGES {
            let paging = [("limit", Some("200")), ("cursor", cursor.as_deref())];
            let get = || self.request(Method::GET, path).query(query).query(&paging);
            let page: Page = self.fetch(get).await?;
            all.extend(page.sandboxes);
            cursor = page.next_cursor.filter(|cursor| !cursor.is_empty());
            if cursor.is_none() {
                return Ok(all);
            }
        }
        Err(Failure::Malformed(format!("the list goes on past {MAX_PAGES} pages")))
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.client.request(method, http::join(&self.url, path)).timeout(http::TIMEOUT)
    }

    async fn fetch<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<T, Failure> {
        http::retry(|| async { http::json(http::send(request(), &self.api_key).await?).await })
            .await
    }

    async fn send_with_retries(&self, request: impl Fn() -> RequestBuilder) -> Result<(), Failure> {
        http::retry(|| http::send(request(), &self.api_key)).await.map(drop)
    }
}
