//! Opens, lists and destroys sandboxes, each time through a bridge of its own.

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::{Backend, Mount, OpenRequest, Provider, Removal, Result, SandboxInfo};
use serde::Deserialize;
use serde_json::json;

use crate::bridge::Bridge;
use crate::config::Config;
use crate::transport::Attachment;

pub(crate) struct Modal {
    config: Arc<Config>,
}

impl Modal {
    pub fn new(config: Config) -> Self {
        Self { config: Arc::new(config) }
    }
}

#[async_trait]
impl Provider for Modal {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        // If this is dropped, the bridge still finishes the open and then releases the sandbox.
        let opening = Attachment::new(self.config.clone(), request);
        let attachment = errand_core::unless_closed(request, opening).await?;
        let new_id = attachment.new_id().filter(|_| request.persistent);
        let result = errand_core::connect(Arc::new(attachment), request).await;
        // After a failed connect, a throwaway sandbox has ended, but a persistent one has only been
        // saved. Destroy it if it is new.
        if let (Err(_), Some(id)) = (&result, new_id) {
            let mut made = SandboxInfo::default();
            (made.id, made.name, made.has_data) = (id, request.sandbox.clone(), true);
            if let Err(error) = self.destroy(&made, Removal::WithData).await {
                tracing::warn!("the sandbox {} is left to end when idle: {error}", made.id);
            }
        }
        result
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        Some(Vec::new())
    }

    fn description(&self) -> Option<String> {
        Some(self.config.description.clone())
    }

    async fn endpoint(&self) -> Result<String> {
        let server = self.config.variable("MODAL_SERVER_URL").unwrap_or("Modal");
        Ok(format!("{server}, through the SDK of {}", self.config.python.display()))
    }

    fn caveat(&self) -> Option<String> {
        let caveat = "the modal backend is experimental: it has never run against the real \
                      service, only against a stand-in that Modal's SDK accepts";
        Some(caveat.to_owned())
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        #[derive(Deserialize)]
        struct Listed {
            id: String,
            name: String,
            image: String,
            running: bool,
            has_data: bool,
        }
        let request = json!({"op": "list", "plan": self.config.plan});
        let listed: Vec<Listed> = Bridge::start(&self.config).await?.call(request, &[]).await?;
        let describe = |listed: Listed| {
            let mut info = SandboxInfo::default();
            info.id = listed.id;
            info.name = listed.name;
            info.image = listed.image;
            info.state = if listed.running { "running" } else { "data only" }.to_owned();
            // An unused sandbox ends by itself, so any that is running may be in use.
            info.in_use = listed.running;
            info.has_data = listed.has_data;
            info
        };
        Ok(listed.into_iter().map(describe).collect())
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        let request = json!({
            "op": "destroy",
            "plan": self.config.plan,
            "id": sandbox.id,
            "name": sandbox.name,
            "persistent": sandbox.has_data,
            "with_data": removal == Removal::WithData,
        });
        Bridge::start(&self.config).await?.call(request, &[]).await
    }
}
