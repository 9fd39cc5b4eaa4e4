//! One session's connection to a running sandbox.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::{Channel, Error, ErrorKind, Facts, OpenRequest, Progress, Result, Transport};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::bridge::{Bridge, pair};
use crate::config::Config;

/// An open that takes this long is probably importing the image.
const SLOW: Duration = Duration::from_secs(5);

pub(crate) struct Attachment {
    config: Arc<Config>,
    /// `close` takes the bridge out, so that it exits even if this value is not dropped.
    bridge: Mutex<Option<Arc<Bridge>>>,
    /// The request that releases the sandbox. Any bridge can serve it.
    release: Value,
    opened: Opened,
}

#[derive(Deserialize)]
struct Opened {
    id: String,
    notices: Vec<String>,
    is_new: bool,
}

impl Attachment {
    pub async fn new(config: Arc<Config>, request: &OpenRequest) -> Result<Self> {
        let bridge = Bridge::start(&config).await?;
        let mut call = json!({
            "op": "open",
            "plan": config.plan,
            "name": request.sandbox,
            "persistent": request.persistent,
        });
        let report = |total| {
            let task = format!("Starting a sandbox of {}", config.plan.image);
            (request.progress)(Progress::new(task, 0, total));
        };
        let opened: Opened = {
            let mut opening = std::pin::pin!(bridge.call(call.clone(), &[]));
            match tokio::time::timeout(SLOW, &mut opening).await {
                Ok(opened) => opened,
                Err(_) => {
                    report(None);
                    let opened = opening.await;
                    report(Some(0));
                    opened
                }
            }?
        };
        call["op"] = "release".into();
        call["id"] = opened.id.as_str().into();
        Ok(Self { config, bridge: Mutex::new(Some(Arc::new(bridge))), release: call, opened })
    }

    /// The sandbox's id, if it holds nothing from before this session.
    pub fn new_id(&self) -> Option<String> {
        self.opened.is_new.then(|| self.opened.id.clone())
    }
}

#[async_trait]
impl Transport for Attachment {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        let bridge = self.bridge.lock().clone();
        let bridge = bridge.ok_or_else(|| Error::new(ErrorKind::Lost, "the sandbox is closed"))?;
        let ((stdin, fd0), (stdout, fd1), (stderr, fd2)) = (pair()?, pair()?, pair()?);
        let started =
            bridge.call::<()>(json!({"op": "exec", "argv": argv}), &[fd0, fd1, fd2]).await;
        // The SDK does not say whether a start that failed took effect.
        started.map_err(Error::after_start)?;
        Ok(Channel::new(Box::pin(stdin), Box::pin(stdout), Box::pin(stderr)))
    }

    fn buffers_output(&self) -> bool {
        true
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.opened.id);
        facts.notices.extend(self.config.notices.iter().chain(&self.opened.notices).cloned());
        facts.limits.memory = Some(errand_core::keys::MEMORY.name);
    }

    async fn close(&self) -> Result<()> {
        let bridge = self.bridge.lock().take();
        let Some(bridge) = bridge else { return Ok(()) };
        match bridge.call(self.release.clone(), &[]).await {
            Err(_) if bridge.is_dead() => {
                Bridge::start(&self.config).await?.call(self.release.clone(), &[]).await
            }
            result => result,
        }
    }
}
