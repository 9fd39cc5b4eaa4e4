//! Finds, makes, wakes and ends sandboxes. Their labels are the only record of them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::{
    Backend, Error, ErrorKind, Mount, OpenRequest, Progress, Provider, Removal, Result,
    SandboxInfo, unless_closed,
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::config::Config;
use crate::control::{ControlPlane, Sandbox, lifecycle};
use crate::transport::Attachment;

/// The version of the labels' meaning, and the label that holds it.
const FORMAT: &str = "1";
const FORMAT_LABEL: &str = "errand.format";
const NAME_LABEL: &str = "errand.sandbox";
const IMAGE_LABEL: &str = "errand.image";
const LIMITS_LABEL: &str = "errand.limits";

const IMPORT_TIME: Duration = Duration::from_secs(1800);
const TRANSITION_TIME: Duration = Duration::from_secs(600);

/// How long Daytona's searches and reads may return stale results.
const LAG: Duration = Duration::from_secs(15);

pub(crate) struct Daytona {
    config: Config,
    control: Arc<ControlPlane>,
}

impl Daytona {
    pub fn new(config: Config) -> Result<Self> {
        let control = Arc::new(ControlPlane::new(&config.url, &config.api_key)?);
        Ok(Self { config, control })
    }

    /// The id of the persistent sandbox called `name`.
    async fn find(&self, name: &str) -> Result<Option<String>> {
        let found = self.control.labelled(NAME_LABEL, name).await;
        let found = found.map_err(|failure| failure.into_error("look for the sandbox"))?;
        // If there are two, every session picks the older one.
        for sandbox in found.iter().rev().filter(|sandbox| sandbox.persistent == Some(true)) {
            if self.read(&sandbox.id).await?.is_none() {
                continue;
            }
            if sandbox.label(FORMAT_LABEL) != Some(FORMAT) {
                let why = format!(
                    "another version of errand made the Daytona sandbox {name}: upgrade errand, \
                     or choose another terminal.sandbox"
                );
                return Err(Error::new(ErrorKind::Config, why));
            }
            return Ok(Some(sandbox.id.clone()));
        }
        Ok(None)
    }

    /// Returns the id of the request's sandbox, and whether this call should remove it on failure.
    async fn find_or_create(&self, request: &OpenRequest) -> Result<(String, bool)> {
        let name = &request.sandbox;
        if request.persistent
            && let Some(id) = self.find(name).await?
        {
            return Ok((id, false));
        }
        let owner = if request.persistent { "shared" } else { &request.owner };
        let key = format!("errand/{FORMAT}/{name}/{owner}");
        let mut body = json!(self.config.limits);
        body["labels"] = json!({
            FORMAT_LABEL: FORMAT,
            NAME_LABEL: name,
            IMAGE_LABEL: self.config.image,
            LIMITS_LABEL: self.config.limits.summary(),
        });
        body["name"] = format!("errand-{name}").into();
        body["image"] = unless_closed(request, self.image(request)).await?.into();
        body["persistent"] = request.persistent.into();
        body["lifecycle_policy"] = lifecycle(self.config.lifetime, request.persistent);
        let failure = match self.control.create(&key, &body).await {
            Ok(created) => {
                return Ok((created.id.clone(), created.is_new() || !request.persistent));
            }
            Err(failure) => failure,
        };
        // A session with other settings used the idempotency key, and the search does not show its
        // sandbox yet.
        if request.persistent && matches!(failure.code(), "IDEMPOTENCY_KEY_REUSED" | "CONFLICT") {
            let mut poll = Poll::new(LAG);
            while poll.wait_for_retry().await {
                if let Some(id) = self.find(name).await? {
                    return Ok((id, false));
                }
            }
        }
        Err(failure.into_error("create a sandbox"))
    }

    /// The id of the configured image, once Daytona has it.
    async fn image(&self, request: &OpenRequest) -> Result<String> {
        let reference = &self.config.image;
        if reference.starts_with("img_") && !reference.contains([':', '/']) {
            return Ok(reference.clone());
        }
        let action = format!("import the image {reference}");
        let report = |total| {
            (request.progress)(Progress::new(format!("Importing {reference}"), 0, total));
        };
        let started = self.control.import_image(reference).await;
        let id = started.map_err(|failure| failure.into_error(&action))?.id;
        let mut poll = Poll::new(IMPORT_TIME);
        let why = loop {
            let image = self.control.image(&id).await;
            let image = image.map_err(|failure| failure.into_error(&action))?;
            match image.status.as_str() {
                "ready" => {
                    report(Some(0));
                    return Ok(id);
                }
                "failed" | "error" => break image.error.unwrap_or(image.status),
                _ => report(None),
            }
            if !poll.wait_for_retry().await {
                break format!("it is still {} after {IMPORT_TIME:?}", image.status);
            }
        };
        report(Some(0));
        Err(unavailable(format!("cannot {action}: {why}; check terminal.daytona_image")))
    }

    /// Waits until the sandbox runs, and starts it if it is stopped or paused.
    async fn wake(&self, id: &str) -> Result<Sandbox> {
        let mut poll = Poll::new(TRANSITION_TIME);
        let mut asked: Option<Instant> = None;
        let why = loop {
            let Some(sandbox) = self.read(id).await? else { break "it was deleted".to_owned() };
            match sandbox.status.as_str() {
                "running" => return Ok(sandbox),
                "failed" | "lost" => break sandbox.failure().unwrap_or(sandbox.status),
                "stopped" | "paused" if sandbox.start_pending == Some(true) => {
                    asked = Some(Instant::now())
                }
                rest @ ("stopped" | "paused") if asked.is_none() => {
                    let action = if rest == "paused" { "resume" } else { "start" };
                    let taken = self.control.request_action(id, action).await;
                    let taken = taken.map_err(|failure| failure.into_error("start the sandbox"))?;
                    asked = taken.then(Instant::now);
                }
                "stopped" | "paused" if asked.is_some_and(|when| when.elapsed() > LAG) => {
                    let why =
                        sandbox.failure().unwrap_or_else(|| format!("it stays {}", sandbox.status));
                    return Err(unavailable(format!(
                        "the Daytona sandbox {id} did not start: {why}; its data is kept, so try again later"
                    )));
                }
                _ => {}
            }
            if !poll.wait_for_retry().await {
                break format!("it is still {} after {TRANSITION_TIME:?}", sandbox.status);
            }
        };
        Err(unavailable(format!(
            "the Daytona sandbox {id} did not start: {why}; check terminal.daytona_image, and \
             if `errand sandbox list` still shows it, remove it with `errand sandbox rm --data`"
        )))
    }

    async fn stop(&self, id: &str) -> Result<()> {
        let mut poll = Poll::new(TRANSITION_TIME);
        while let Some(sandbox) = self.read(id).await? {
            match sandbox.status.as_str() {
                "stopped" | "paused" => break,
                status @ ("failed" | "lost") => {
                    return Err(unavailable(format!(
                        "Daytona calls it {status}, and cannot remove it apart from its data: \
                         add --data to remove both"
                    )));
                }
                "running" => {
                    let asked = self.control.request_action(id, "stop").await;
                    asked.map_err(|failure| failure.into_error("stop the sandbox"))?;
                }
                _ => {}
            }
            if !poll.wait_for_retry().await {
                let status = sandbox.status;
                return Err(unavailable(format!("the sandbox {id} is still {status}: try again")));
            }
        }
        Ok(())
    }

    async fn read(&self, id: &str) -> Result<Option<Sandbox>> {
        self.control.sandbox(id).await.map_err(|failure| failure.into_error("read the sandbox"))
    }

    async fn attach(&self, id: &str, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let sandbox = unless_closed(request, self.wake(id)).await?;
        let mut notices = self.config.notices.clone();
        let made_with = [IMAGE_LABEL, LIMITS_LABEL].map(|name| sandbox.label(name).unwrap_or("?"));
        if made_with != [&self.config.image, &self.config.limits.summary()] {
            let [image, limits] = made_with;
            notices.push(format!(
                "the sandbox {} keeps the image and limits that it was made with ({image}; \
                 {limits}): to apply the new ones, remove it and its data with `errand sandbox rm`",
                request.sandbox
            ));
        }
        let lifetime = self.config.lifetime;
        let attachment = Attachment::new(&self.control, &sandbox, request, lifetime, notices);
        let attachment = Arc::new(attachment.await?);
        // The guest is never told that errand died, and another session may keep the sandbox up.
        // Cap the lease, so that commands end when the sandbox would otherwise have stopped.
        let mut request = request.clone();
        request.lease = request.lease.min(Duration::from_secs(lifetime));
        errand_core::connect(attachment, &request).await
    }
}

#[async_trait]
impl Provider for Daytona {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let (id, ours) = self.find_or_create(request).await?;
        let result = self.attach(&id, request).await;
        // Keep a persistent sandbox after a mere cancellation: another session may be using it.
        let is_sound = request.persistent && request.closing.is_cancelled();
        if result.is_err()
            && ours
            && !is_sound
            && let Err(failure) = self.control.delete(&id).await
        {
            tracing::warn!("the sandbox {id} is left to end with its lifetime: {failure}");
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
        Ok(self.config.url.as_str().trim_end_matches('/').to_owned())
    }

    fn caveat(&self) -> Option<String> {
        let caveat = "the daytona backend is experimental: it has never run against the real \
                      service, only against a stand-in that Daytona's SDK accepts";
        Some(caveat.to_owned())
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let found = self.control.labelled(FORMAT_LABEL, FORMAT).await;
        let found = found.map_err(|failure| failure.into_error("list the sandboxes"))?;
        let describe = |sandbox: Sandbox| {
            let mut info = SandboxInfo::default();
            info.name = sandbox.label(NAME_LABEL).unwrap_or_default().to_owned();
            info.image = sandbox.label(IMAGE_LABEL).unwrap_or_default().to_owned();
            // An unused sandbox stops by itself, so any that is still up may be in use.
            info.in_use = !matches!(&*sandbox.status, "stopped" | "paused" | "failed" | "lost");
            info.has_data = sandbox.persistent == Some(true);
            let is_at_rest = matches!(&*sandbox.status, "stopped" | "paused");
            info.state =
                if is_at_rest && info.has_data { "data only".into() } else { sandbox.status };
            info.id = sandbox.id;
            info
        };
        Ok(found.into_iter().map(describe).collect())
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        let id = &sandbox.id;
        let Some(found) = self.read(id).await? else { return Ok(()) };
        if found.label(FORMAT_LABEL) != Some(FORMAT) {
            return Err(Error::new(ErrorKind::NotFound, format!("errand made no sandbox {id}")));
        }
        // A persistent sandbox holds its own data, so to keep the data, only stop it.
        if removal == Removal::KeepData && found.persistent == Some(true) {
            return self.stop(id).await;
        }
        self.control.delete(id).await.map_err(|failure| failure.into_error("delete the sandbox"))
    }
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// Backs off between the polls of a changing state, until a deadline.
struct Poll {
    deadline: Instant,
    pause: Duration,
}

impl Poll {
    fn new(budget: Duration) -> Self {
        Self { deadline: Instant::now() + budget, pause: Duration::from_millis(100) }
    }

    /// Pauses, and says whether there is time for another read.
    async fn wait_for_retry(&mut self) -> bool {
        sleep(self.pause).await;
        self.pause = (self.pause * 3 / 2).min(Duration::from_secs(2));
        Instant::now() < self.deadline
    }
}
