//! The client for the API server, which all sessions of a process share, and the conversion of its
//! errors.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use errand_core::streams::causes;
use errand_core::{Error, ErrorKind, Result, random_hex};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::{self, Handle};
use tokio::sync::Semaphore;

use crate::credentials::Source;

/// However many sessions start together, the server sees no more requests than this at once.
const MAX_REQUESTS: usize = 16;
/// The time limit for one request, including its retries.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Credentials are read again this often, since certificates and tokens rotate.
const CLIENT_AGE: Duration = Duration::from_secs(300);
const PAGE: u32 = 500;
const MAX_CONFLICTS: u32 = 20;

/// The shared clients, by Tokio runtime, since a client works only on the runtime that made it.
static CLUSTERS: Mutex<Vec<(runtime::Id, Weak<Cluster>)>> = Mutex::new(Vec::new());

pub(crate) struct Cluster {
    source: Source,
    current: tokio::sync::Mutex<Current>,
    requests: Semaphore,
    visited: Mutex<HashSet<String>>,
}

#[derive(Default)]
struct Current {
    /// The server's address. It is fixed once known, so that a change to the kubeconfig cannot move
    /// live sessions to another cluster.
    server: Option<String>,
    default_namespace: String,
    client: Option<(Client, Instant)>,
}

impl Cluster {
    pub fn shared(source: &Source) -> Arc<Self> {
        let runtime = Handle::current().id();
        let mut clusters = CLUSTERS.lock();
        clusters.retain(|(_, cluster)| cluster.strong_count() > 0);
        let ours = clusters.iter().filter(|(id, _)| *id == runtime);
        let found = ours.filter_map(|(_, weak)| weak.upgrade()).find(|it| it.source == *source);
        found.unwrap_or_else(|| {
            let cluster = Arc::new(Self {
                source: source.clone(),
                current: tokio::sync::Mutex::default(),
                requests: Semaphore::new(MAX_REQUESTS),
                visited: Mutex::default(),
            });
            clusters.push((runtime, Arc::downgrade(&cluster)));
            cluster
        })
    }

    pub async fn namespace(self: &Arc<Self>, name: Option<&str>) -> Result<Namespace> {
        self.client().await?;
        let current = self.current.lock().await;
        let name = name.unwrap_or(&current.default_namespace).to_owned();
        if !is_namespace(&name) {
            let why = format!("{name:?} is no namespace's name: set terminal.kubernetes_namespace");
            return Err(Error::new(ErrorKind::Config, why));
        }
        Ok(Namespace {
            cluster: self.clone(),
            server: current.server.clone().unwrap_or_default(),
            name,
        })
    }

    async fn client(&self) -> Result<Client> {
        let mut current = self.current.lock().await;
        if let Some((client, _)) =
            current.client.as_ref().filter(|(_, made)| made.elapsed() < CLIENT_AGE)
        {
            return Ok(client.clone());
        }
        let late = |_| {
            let why =
                "the kubeconfig's credential plugin did not answer: log in with kubectl first";
            Err(Error::new(ErrorKind::Unavailable, why))
        };
        let made =
            tokio::time::timeout(REQUEST_TIMEOUT, self.source.client()).await.unwrap_or_else(late);
        let client = match (made, current.client.take()) {
            (Ok((client, server)), _)
                if current.server.as_ref().is_none_or(|ours| *ours == server) =>
            {
                if current.server.replace(server).is_none() {
                    current.default_namespace = client.default_namespace().to_owned();
                }
                client
            }
            (_, Some((old, _))) => old,
            (made, None) => made?.0,
        };
        Ok(current.client.insert((client, Instant::now())).0.clone())
    }
}

pub(crate) fn is_namespace(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&name.len()) && name.chars().all(plain)
}

/// The kinds of object that the driver handles.
pub(crate) trait Object:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + fmt::Debug
{
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + DeserializeOwned
        + fmt::Debug
{
}

/// Where the sandboxes are.
#[derive(Clone)]
pub(crate) struct Namespace {
    cluster: Arc<Cluster>,
    server: String,
    pub name: String,
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "namespace {} of {}", self.name, self.server)
    }
}

impl Namespace {
    /// Returns true only on the first call for each namespace, for as long as the client is shared.
    pub fn first_visit(&self) -> bool {
        self.cluster.visited.lock().insert(self.name.clone())
    }

    /// Makes one request. `action` follows "cannot" in an error.
    pub async fn call<T, F>(&self, action: &str, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let client = self.cluster.client().await?;
        let _turn = self.cluster.requests.acquire().await;
        let reach = "Check that the cluster is up and that kubectl reaches it";
        let (kind, why) = match tokio::time::timeout(REQUEST_TIMEOUT, request(client)).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(kube::Error::Api(status))) => {
                let (kind, remedy) = match status.code {
                    400 | 422 => (ErrorKind::Config, "Mend the terminal.kubernetes_* settings"),
                    401 => (ErrorKind::Permission, "Renew the kubeconfig's credentials"),
                    403 => (
                        ErrorKind::Permission,
                        "It takes errand's Role, room in the namespace's quota, and a pod that its policies admit",
                    ),
                    404 => (ErrorKind::NotFound, "Check terminal.kubernetes_namespace"),
                    409 if status.reason == "AlreadyExists" => {
                        (ErrorKind::AlreadyExists, "Try again")
                    }
                    409 => (ErrorKind::Changed, "Try again"),
                    _ => (ErrorKind::Unavailable, "Try again later"),
                };
                (kind, format!("{}. {remedy}", status.message.trim().trim_end_matches('.')))
            }
            Ok(Err(other)) => (ErrorKind::Unavailable, format!("{}. {reach}", causes(&other))),
            Err(_) => (ErrorKind::Unavailable, format!("no answer in 60 s. {reach}")),
        };
        Err(Error::new(kind, format!("cannot {action} in {self}: {why}")))
    }

    pub async fn get<K: Object>(&self, name: &str) -> Result<Option<K>> {
        let get =
            |client| async move { Api::<K>::namespaced(client, &self.name).get_opt(name).await };
        self.call(&format!("look for {name}"), get).await
    }

    /// Gives `None` if the name is taken. The server checks `manifest`, and refuses a stray field.
    pub async fn create<K: Object>(&self, manifest: &Value) -> Result<Option<K>> {
        self.post(manifest, "").await
    }

    /// Gives what [`create`](Self::create) would give, with the cluster's defaults, but makes nothing.
    pub async fn dry_run<K: Object>(&self, manifest: &Value) -> Result<Option<K>> {
        self.post(manifest, "&dryRun=All").await
    }

    async fn post<K: Object>(&self, manifest: &Value, query: &str) -> Result<Option<K>> {
        let path = format!("{}?fieldValidation=Strict{query}", K::url_path(&(), Some(&self.name)));
        let mut conflicts = 0..MAX_CONFLICTS;
        loop {
            let request = http::Request::post(&path).header("content-type", "application/json");
            let create = |client: Client| async move {
                let request = request.body(manifest.to_string().into_bytes());
                client.request(request.map_err(kube::Error::HttpError)?).await
            };
            match self.call(&format!("create a {}", K::kind(&())), create).await {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
                // Creates that update one ResourceQuota at once conflict, and nothing was made.
                Err(error) if error.kind() == ErrorKind::Changed => {
                    let round = conflicts.next().ok_or(error)?;
                    let jitter = u32::from_str_radix(&random_hex(2), 16).unwrap_or(0);
                    tokio::time::sleep(Duration::from_millis(jitter.into()) * (round + 1) / 4)
                        .await;
                }
                created => return created.map(Some),
            }
        }
    }

    pub async fn list<K: Object>(&self, params: ListParams) -> Result<Vec<K>> {
        let (mut all, mut params) = (Vec::new(), params.limit(PAGE));
        loop {
            let page = &params;
            let list =
                |client| async move { Api::<K>::namespaced(client, &self.name).list(page).await };
            let page = self.call(&format!("list {}", K::plural(&())), list).await?;
            all.extend(page.items);
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(all),
            }
        }
    }

    /// Deletes exactly this object, by its uid, and not a later one with the same name.
    pub async fn delete<K: Object>(&self, object: &K) -> Result<()> {
        self.delete_named::<K>(&object.name_any(), object.uid()).await
    }

    pub async fn delete_named<K: Object>(&self, name: &str, uid: Option<String>) -> Result<()> {
        let params =
            DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
        let delete = |client| async move {
            Api::<K>::namespaced(client, &self.name).delete(name, &params).await
        };
        match self.call(&format!("delete {name}"), delete).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Changed) => {
                Ok(())
            }
            deleted => deleted.map(drop),
        }
    }
}
