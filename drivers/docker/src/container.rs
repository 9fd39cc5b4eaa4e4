//! Finds or starts the container of a [`Spec`].
//!
//! There is no lock: container names are unique in the engine. When several processes start at
//! once, one creates the container, and the others find it when they check again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bollard::errors::Error as ApiError;
use bollard::models::{
    ContainerInspectResponse, ContainerStateStatusEnum as Status, ContainerUpdateBody, HostConfig,
};
use bollard::query_parameters::AttachContainerOptions;
use errand_autorun::{Cover, Members};
use errand_core::{Error, ErrorKind, Result};
use tokio_util::task::TaskTracker;

use crate::attachment::Attachment;
use crate::channel::Eof;
use crate::engine::{CONFLICT, Engine, Force, engine_message, status};
use crate::options::Options;
use crate::spec::Spec;
use crate::sweeper::Sweeper;
use crate::{creation, guest, inventory, labels, limits, network, project, volumes};

/// How long another process may take to create or remove the container.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(25);

/// How long the engine may take to notice that a container's program has exited.
const EXIT_DELAY: Duration = Duration::from_secs(3);

/// A container that was running when last seen.
pub struct Container {
    pub engine: Engine,
    pub spec: Spec,
    pub id: String,
    /// The user that its programs run as; empty for root.
    pub user: String,
    /// The mount points that this user should own.
    pub own_dirs: Vec<String>,
    /// The value of `HOME` in its configuration.
    pub home: Option<String>,
    pub notices: Vec<String>,
    /// Its limits and mounts, as the engine has them.
    pub host: HostConfig,
    /// Whether this attempt found it stopped, and started it.
    pub started: bool,
    /// The id of its first process, on the engine's machine.
    pub first_process: i64,
    /// The files of a mounted project that were read-only in it when it was made.
    pub covers: Vec<Cover>,
    made: CreatedResources,
    /// Whether to trust the engine's report of the limits that it supports. This is set once an
    /// attempt with more limits has failed.
    believes_engine: bool,
    /// The path of this errand's guest in the container, if it is mounted there.
    pub guest: Option<String>,
    pub attachment: Option<Attachment>,
    /// Removes the container if errand is killed and the container cannot detect that itself.
    pub sweeper: Option<Sweeper>,
}

/// What one attempt made, and so must remove if it fails.
#[derive(Default)]
struct CreatedResources {
    container: bool,
    /// Whether the guest is its first process, and offers a shell on its streams.
    offers_shell: bool,
    volumes: Vec<String>,
    /// What the owner should know of the new container.
    notices: Option<Vec<String>>,
    /// Whether it was given limits that the engine reported as unsupported.
    is_hopeful: bool,
}

impl Container {
    fn new(engine: Engine, spec: Spec) -> Self {
        Self {
            sweeper: None,
            engine,
            spec,
            id: String::new(),
            user: String::new(),
            own_dirs: Vec::new(),
            home: None,
            believes_engine: false,
            notices: Vec::new(),
            host: HostConfig::default(),
            started: false,
            first_process: 0,
            covers: Vec::new(),
            made: CreatedResources::default(),
            guest: None,
            attachment: None,
        }
    }

    /// Wraps a container that Compose has started. `spec` is for its image.
    pub fn of_a_service(engine: Engine, mut spec: Spec, found: ContainerInspectResponse) -> Self {
        let config = found.config.unwrap_or_default();
        let mut env = config.env.iter().flatten();
        spec.named_home = env.find_map(|it| it.strip_prefix("HOME=")).map(String::from);
        spec.name = found.name.unwrap_or_default().trim_start_matches('/').into();
        Self {
            id: found.id.unwrap_or_default(),
            user: config.user.unwrap_or_default(),
            host: found.host_config.unwrap_or_default(),
            ..Self::new(engine, spec)
        }
    }

    pub async fn start(engine: Engine, spec: Spec, options: Arc<Options>) -> Result<Self> {
        let sweeper =
            spec.needs_a_sweeper().then(|| Sweeper::start(&engine, (labels::SWEPT, &spec.name)));
        let mut container = Self { sweeper: sweeper.transpose()?, ..Self::new(engine, spec) };
        // Use a separate task, so that a cancelled caller leaves no half-created container.
        let task = tokio::spawn(async move {
            // Cleanup tasks run while the engine starts the container, which is mostly waiting.
            let chores = TaskTracker::new();
            let settled = container.settle(&options, &chores).await;
            chores.close();
            chores.wait().await;
            match settled {
                Ok(()) => Ok(container),
                Err(error) => {
                    container.discard().await;
                    Err(error)
                }
            }
        });
        task.await
            .map_err(|why| Error::new(ErrorKind::Other, format!("the start failed: {why}")))?
    }

    async fn settle(&mut self, options: &Options, chores: &TaskTracker) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < SETTLE_TIMEOUT {
            let found = match self.engine.api.inspect_container(&self.spec.name, None).await {
                // Podman has transient states that are not in the API, and fail to parse.
                Err(ApiError::JsonDataError { .. }) if began.elapsed() < EXIT_DELAY => {
                    tokio::time::sleep(PAUSE).await;
                    continue;
                }
                answer => self.engine.found("inspect the container", answer)?,
            };
            let is_there = found.is_some();
            let step = match found {
                Some(found) => self.adopt(found, options).await,
                None => self.create(options, chores).await,
            };
            match step {
                Ok(true) if is_there => return Ok(()),
                Ok(true) => continue,
                Ok(false) => {}
                Err(_) if std::mem::take(&mut self.made.is_hopeful) => {
                    self.believes_engine = true;
                    self.engine.remove(&self.spec.name, Force::OnlyIfStopped).await?;
                }
                Err(error) => return Err(error),
            }
            tokio::time::sleep(PAUSE).await;
        }
        let name = &self.spec.name;
        let why = format!("the container {name} is stuck: remove it with `docker rm -f {name}`");
        Err(Error::new(ErrorKind::Unavailable, why))
    }

    /// Uses an existing container. False means that it is going away, so check again.
    async fn adopt(&mut self, found: ContainerInspectResponse, options: &Options) -> Result<bool> {
        let (name, config) = (&self.spec.name, found.config.unwrap_or_default());
        let marks = config.labels.unwrap_or_default();
        labels::check(&format!("the container {name}"), &marks)?;
        self.id = found.id.unwrap_or_default();
        self.user = labels::text(&marks, labels::USER).into();
        self.guest = guest::path(labels::text(&marks, labels::GUEST));
        self.own_dirs = serde_json::from_str(labels::text(&marks, labels::OWN_DIRS))
            .unwrap_or_else(|_| self.spec.mounts.own_dirs.clone());
        let mut env = config.env.iter().flatten();
        self.home = env.find_map(|variable| variable.strip_prefix("HOME=")).map(String::from);
        let unapplied: Vec<_> =
            labels::text(&marks, labels::UNAPPLIED).split_terminator(',').collect();
        self.host = found.host_config.unwrap_or_default();
        let has_quota = self.host.storage_opt.as_ref().is_some_and(|it| it.contains_key("size"));
        self.notices = options.limits.notices(&unapplied, has_quota)?;
        self.notices.extend(self.made.notices.iter().flatten().cloned());
        if found.process_label.is_some_and(|label| !label.is_empty()) {
            self.notices.extend(closed_by_selinux(options));
        }
        let pids_limit = self.spec.body.host_config.as_ref().and_then(|host| host.pids_limit);
        if self.host.pids_limit.zip(pids_limit).is_some_and(|(has, wanted)| has > 0 && has < wanted)
        {
            // It was made with a lower default. If the engine refuses, errors still name the limit.
            let update = ContainerUpdateBody { pids_limit, ..Default::default() };
            let _ = self.engine.api.update_container(&self.id, update).await;
        }

        self.covers = project::covers_of(&marks);
        let has_other_covers = self.covers
            != self.spec.body.labels.as_ref().map(project::covers_of).unwrap_or_default();
        self.first_process = found.state.as_ref().and_then(|state| state.pid).unwrap_or_default();
        match found.state.and_then(|state| state.status) {
            Some(Status::RUNNING) => Ok(true),
            Some(Status::REMOVING | Status::RESTARTING) => Ok(false),
            Some(Status::DEAD) => {
                self.engine.remove(&self.id, Force::EvenIfRunning).await.map(|()| false)
            }
            Some(Status::PAUSED) => Err(self.paused()),
            // Replace it. It holds no files, and its resolver and mounts are fixed at creation.
            Some(Status::EXITED)
                if options.read_only_root
                    && (has_other_covers || network::is_unprepared(&self.host, options)) =>
            {
                self.engine.remove(&self.id, Force::OnlyIfStopped).await.map(|()| false)
            }
            _ => self.run().await,
        }
    }

    /// Whether this attempt made the container.
    pub fn is_new(&self) -> bool {
        self.made.container
    }

    /// Whether this attempt created the storage at `path`, which means that no session has used it.
    pub fn has_new(&self, path: &str) -> bool {
        let mount = self.host.mounts.iter().flatten().find(|it| it.target.as_deref() == Some(path));
        let volume = mount.and_then(|it| it.source.as_ref()).filter(|it| !it.is_empty());
        self.is_new() && volume.is_none_or(|name| self.made.volumes.contains(name))
    }

    /// How the host finds its processes.
    pub async fn members(&self) -> Members {
        let pid = match self.first_process {
            0 => self
                .engine
                .api
                .inspect_container(&self.id, None)
                .await
                .ok()
                .and_then(|it| it.state?.pid),
            pid => Some(pid),
        };
        Members::of_container(pid.unwrap_or_default(), &self.id)
    }

    /// Whether it is still running. A paused container gives an error, since it may be resumed.
    pub async fn runs(&self) -> Result<bool> {
        let answer = self.engine.api.inspect_container(&self.id, None).await;
        let found = self.engine.found("inspect the container", answer)?;
        match found.and_then(|found| found.state?.status) {
            Some(Status::PAUSED) => Err(self.paused()),
            status => Ok(status == Some(Status::RUNNING)),
        }
    }

    pub async fn await_health(&self) -> Result<()> {
        self.engine.await_health(&self.id, "the container").await
    }

    fn paused(&self) -> Error {
        let name = &self.spec.name;
        let why = format!("the container {name} is paused: run `docker unpause {name}`");
        Error::new(ErrorKind::Unavailable, why)
    }

    async fn run(&mut self) -> Result<bool> {
        let api = &self.engine.api;
        // Only the errand that made a container may use its streams, and only in its first run.
        let offers_shell = std::mem::take(&mut self.made.offers_shell);
        if offers_shell || !self.spec.shared {
            let (stream, stdin, stdout, stderr) = (true, !self.spec.has_entrypoint, true, true);
            let all =
                AttachContainerOptions { stream, stdin, stdout, stderr, ..Default::default() };
            let streams = api.attach_container(&self.id, Some(all)).await;
            let streams = streams.map_err(|error| self.refused(&error))?;
            let eof = if self.spec.shared { Eof::Sent } else { Eof::Withheld };
            self.attachment = Some(Attachment::new(streams, eof, offers_shell));
        }
        self.started = true;
        let Err(error) = api.start_container(&self.id, None).await else { return Ok(true) };
        if !self.spec.shared {
            return Err(self.refused(&error));
        }
        // Another process may have started or removed it meanwhile.
        match api.inspect_container(&self.id, None).await.map(|now| now.state?.status) {
            Ok(Some(Status::CREATED | Status::EXITED)) => Err(self.refused(&error)),
            _ => Ok(false),
        }
    }

    /// Creates the container. False means that another process is doing so.
    async fn create(&mut self, options: &Options, chores: &TaskTracker) -> Result<bool> {
        let engine = &self.engine;
        // If `info` fails, request every limit, and let the engine refuse what it must.
        let info = engine.api.info().await.unwrap_or_default();
        let (spec, guest) = tokio::join!(
            creation::complete(engine, &self.spec, options, &info, chores),
            guest::provide(engine, &self.spec, options, &info),
        );
        let mut spec = spec?;
        let offers_shell = guest.is_some_and(|guest| guest::add_to(&mut spec, guest, &info));
        if options.egress.is_some() {
            network::set_resolver(guest, engine, &mut spec, &info).await?;
        }
        if spec.persistent && self.made.notices.is_none() {
            self.made.notices = Some(creation::notices(engine, &spec, options).await?);
        }
        let mut marks = labels::of_sandbox(&spec.sandbox);
        marks.insert(labels::IMAGE.into(), options.image_name());
        marks.insert(labels::IMAGE_ID.into(), spec.body.image.clone().unwrap_or_default());
        for name in &spec.mounts.volumes {
            if volumes::ensure(engine, name, &marks).await? {
                self.made.volumes.push(name.clone());
            }
        }
        let hoped = limits::assume_limits_supported(&info).filter(|_| !self.believes_engine);
        self.made.is_hopeful = hoped.is_some();
        let mut body = spec.body.clone();
        let host = body.host_config.get_or_insert_default();
        let unapplied = limits::fit(host, hoped.as_ref().unwrap_or(&info));
        let marks = body.labels.get_or_insert_default();
        marks.insert(labels::UNAPPLIED.into(), unapplied.join(","));
        let platform = options.platform.as_ref().map(|platform| &*platform.name);
        loop {
            match engine.create(&spec.name, platform, body.clone()).await {
                Ok(()) => break,
                Err(error) if is_name_taken(&error) => return Ok(false),
                // Storage quotas cannot be detected in advance, so retry without the quota.
                Err(_) if body.host_config.get_or_insert_default().storage_opt.take().is_some() => {
                }
                Err(error) => return Err(self.refused(&error)),
            }
        }
        (self.made.container, self.made.offers_shell) = (true, offers_shell);
        if options.reaper {
            let engine = engine.clone();
            chores.spawn(async move { inventory::reap(&engine, &spec).await });
        }
        Ok(true)
    }

    fn refused(&self, error: &ApiError) -> Error {
        let Some(message) = engine_message(error) else {
            return self.engine.failure("start", error);
        };
        let why = format!(
            "the engine cannot start the container: {message}; check the terminal.docker_* and \
             terminal.container_* settings"
        );
        Error::new(ErrorKind::Unavailable, why)
    }

    /// If the container has stopped or is about to, the end of what it printed.
    pub async fn final_output(&self) -> Option<String> {
        let read = async {
            match &self.attachment {
                Some(attachment) => attachment.final_output().await,
                None => self.engine.wait_for_log_tail(&self.id).await,
            }
        };
        Some(tokio::time::timeout(EXIT_DELAY, read).await.ok()?.trim().to_owned())
    }

    /// Removes what a failed attempt made, unless another session has come to use it.
    pub async fn discard(&self) {
        if self.made.container
            && !(self.spec.shared && inventory::is_busy(&self.engine, &self.id).await)
        {
            let _ = self.engine.remove(&self.spec.name, Force::EvenIfRunning).await;
        }
        for name in &self.made.volumes {
            let _ = volumes::remove(&self.engine, name).await;
        }
    }
}

/// A notice for each mount that SELinux will refuse, since it lacks the label for containers.
fn closed_by_selinux(options: &Options) -> impl Iterator<Item = String> {
    let is_labelled = |path: &str| {
        let mut label = [0; 256];
        let length = rustix::fs::getxattr(path, "security.selinux", &mut label[..]).unwrap_or(0);
        String::from_utf8_lossy(&label[..length]).contains(":container_")
    };
    let closed = options.host_mounts().filter(move |(path, flags)| {
        !flags.iter().any(|flag| flag.eq_ignore_ascii_case("z")) && !is_labelled(path)
    });
    closed.map(|(path, _)| {
        format!(
            "SELinux keeps the container out of {path}. Mount it in terminal.docker_volumes with \
             the option z, or label it with `chcon -R -t container_file_t`."
        )
    })
}

/// Docker reports a taken name as 409. Podman has no distinct status, so match its message.
fn is_name_taken(error: &ApiError) -> bool {
    status(error) == Some(CONFLICT)
        || engine_message(error).is_some_and(|message| message.contains("name is already in use"))
}
