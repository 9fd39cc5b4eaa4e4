//! One session's connection to a running sandbox.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::{Channel, Error, ErrorKind, Facts, OpenRequest, PtySize, Result, Transport};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::control::{ControlPlane, Sandbox, lifecycle};
use crate::streams::RemoteProcess;
use crate::toolbox::Toolbox;

/// The longest time between renewals. Any session's renewal replaces the deadline, so this must be
/// short enough even if another session sets a lifetime of one minute.
const RENEWAL: Duration = Duration::from_secs(20);

/// How long a close waits for its streams to finish.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Attachment {
    control: Arc<ControlPlane>,
    toolbox: Arc<Toolbox>,
    id: String,
    persistent: bool,
    silence_limit: Duration,
    notices: Vec<String>,
    streams: TaskTracker,
    closing: CancellationToken,
    renewals: AbortOnDropHandle<()>,
}

impl Attachment {
    /// Keeps `sandbox` running until `lifetime` seconds after this is closed or dropped.
    pub async fn new(
        control: &Arc<ControlPlane>,
        sandbox: &Sandbox,
        request: &OpenRequest,
        lifetime: u64,
        notices: Vec<String>,
    ) -> Result<Self> {
        let id = sandbox.id.clone();
        let url = sandbox.toolbox_url().ok_or_else(|| {
            let why = format!("Daytona gave the sandbox {id} no https toolbox: ask its operator");
            Error::new(ErrorKind::Unavailable, why)
        })?;
        let toolbox = Arc::new(Toolbox::new(url, control.clone(), id.clone())?);

        let policy = lifecycle(lifetime, request.persistent);
        let renewed = control.renew(&id, &policy).await;
        renewed.map_err(|failure| failure.into_error("set the sandbox's lifetime"))?;
        let period = RENEWAL.min(Duration::from_secs(lifetime) / 3);
        let renewals = tokio::spawn(keep_renewing(control.clone(), id.clone(), policy, period));
        let renewals = AbortOnDropHandle::new(renewals);

        toolbox.ready().await.map_err(|failure| failure.into_error("reach the sandbox"))?;
        Ok(Self {
            control: control.clone(),
            toolbox,
            id,
            persistent: request.persistent,
            silence_limit: request.patience,
            notices,
            streams: TaskTracker::new(),
            closing: CancellationToken::new(),
            renewals,
        })
    }

    async fn start(&self, argv: &[String], pty: Option<PtySize>) -> Result<Channel> {
        let id = self.toolbox.start(argv, pty).await.map_err(|failure| {
            let lost =
                Error::new(ErrorKind::Lost, format!("lost the sandbox {}: {failure}", self.id));
            match failure.status() {
                _ if failure.is_in_doubt() => lost.after_start(),
                None | Some(404 | 409 | 410) => lost,
                _ => failure.into_error("start a process"),
            }
        })?;
        let remote = RemoteProcess {
            toolbox: self.toolbox.clone(),
            id,
            is_pty: pty.is_some(),
            silence_limit: self.silence_limit,
            closing: self.closing.clone(),
        };
        Ok(remote.into_channel(&self.streams))
    }
}

async fn keep_renewing(control: Arc<ControlPlane>, id: String, policy: Value, period: Duration) {
    loop {
        sleep(period).await;
        match control.renew(&id, &policy).await {
            Ok(()) => {}
            Err(failure) if failure.status() == Some(404) || failure.code() == "CONFLICT" => {
                if matches!(control.sandbox(&id).await, Ok(None)) {
                    return;
                }
            }
            Err(failure) => tracing::warn!("cannot extend the lifetime of {id}: {failure}"),
        }
    }
}

#[async_trait]
impl Transport for Attachment {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        self.start(argv, None).await
    }

    fn has_pty(&self) -> bool {
        true
    }

    async fn spawn_on_pty(&self, argv: &[String], size: PtySize) -> Result<Channel> {
        self.start(argv, Some(size)).await
    }

    fn buffers_output(&self) -> bool {
        true
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.id);
        facts.notices.extend_from_slice(&self.notices);
        facts.limits.memory = Some(errand_core::keys::MEMORY.name);
        facts.limits.disk =
            Some("The disk is full: remove some files, or raise terminal.container_disk.");
    }

    /// A persistent sandbox may have other sessions, so it is left to stop when its lifetime ends.
    async fn close(&self) -> Result<()> {
        self.renewals.abort();
        self.closing.cancel();
        if self.persistent {
            self.streams.close();
            let _ = timeout(CLOSE_TIMEOUT, self.streams.wait()).await;
            return Ok(());
        }
        let deleted = self.control.delete(&self.id).await;
        deleted.map_err(|failure| failure.into_error("delete the sandbox before its lifetime ends"))
    }
}
