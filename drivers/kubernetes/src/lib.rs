//! The errand driver for Kubernetes, with one pod for each sandbox.
//!
//! `manifest` turns the settings into a pod, to which `preparation` adds the image's own files.
//! `pods` starts and removes it, and `exec` carries a program's streams. `cluster` holds the one
//! API client that a process's sessions share.

mod cluster;
mod credentials;
mod exec;
mod inventory;
mod keys;
mod manifest;
mod pods;
mod preparation;
mod startup;

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::container::await_entrypoint;
use errand_core::images::describe_sandbox;
use errand_core::{
    Backend, Driver, Mount, OpenRequest, Provider, Removal, Result, SandboxInfo, Settings,
    unless_closed,
};
use tokio::sync::OnceCell;

use crate::cluster::{Cluster, Namespace};
use crate::credentials::Source;
use crate::manifest::PodSettings;

/// The driver for `terminal.backend: kubernetes`.
pub const DRIVER: Driver =
    Driver::new("kubernetes", keys::ALL, |settings| Ok(Arc::new(Kubernetes::new(settings)?)));

struct Kubernetes {
    settings: Settings,
    source: Source,
    namespace: Option<String>,
    pod_settings: PodSettings,
    description: String,
    cluster: OnceCell<Arc<Cluster>>,
}

impl Kubernetes {
    fn new(settings: &Settings) -> Result<Self> {
        let namespace: Option<String> = settings.get(&keys::NAMESPACE)?;
        if namespace.as_deref().is_some_and(|name| !cluster::is_namespace(name)) {
            let why = "use up to 63 lower-case letters, digits and '-'";
            return Err(settings.invalid(&keys::NAMESPACE, why));
        }
        let (source, pod_settings) = (Source::new(settings)?, PodSettings::new(settings)?);
        let image: String = settings.get(&keys::IMAGE)?;
        let is_read_only = pod_settings.mode.has_read_only_root(settings, &keys::READ_ONLY_ROOT)?;
        let description = describe_sandbox(settings, "a Kubernetes pod", &image, is_read_only)?;
        Ok(Self {
            settings: settings.clone(),
            source,
            namespace,
            pod_settings,
            description,
            cluster: OnceCell::new(),
        })
    }

    async fn namespace(&self) -> Result<Namespace> {
        let cluster = self.cluster.get_or_init(|| async { Cluster::shared(&self.source) }).await;
        cluster.namespace(self.namespace.as_deref()).await
    }
}

#[async_trait]
impl Provider for Kubernetes {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let namespace = self.namespace().await?;
        if namespace.first_visit() {
            inventory::sweep(&namespace).await;
        }
        let mut may_retry = request.persistent;
        loop {
            let pod = pods::start(&namespace, &self.pod_settings, request).await?;
            let reused = pod.was_reused();
            match errand_core::connect(Arc::new(pod), request).await {
                // A shared pod may end, for being idle, just as a session finds it.
                Err(error) if reused && std::mem::take(&mut may_retry) => {
                    tracing::debug!(%error, "a pod that was running did not answer");
                    tokio::time::sleep(pods::STATUS_LAG).await;
                }
                Ok(backend) if self.pod_settings.is_run && !reused => {
                    let started = await_entrypoint(&*backend, &self.settings);
                    return unless_closed(request, started).await.map(|()| backend);
                }
                outcome => return outcome,
            }
        }
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        Some(self.pod_settings.mounts())
    }

    fn description(&self) -> Option<String> {
        Some(self.description.clone())
    }

    fn keeps_processes(&self, persistent: bool) -> bool {
        persistent
    }

    async fn has_sandbox(&self, name: &str) -> Result<bool> {
        let (pods, claims) =
            inventory::find(&self.namespace().await?, &manifest::selector(name)).await?;
        Ok(!pods.iter().all(startup::has_ended) || !claims.is_empty())
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(self.namespace().await?.to_string())
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        inventory::list(&self.namespace().await?).await
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        inventory::destroy(&self.namespace().await?, sandbox, removal).await
    }
}
