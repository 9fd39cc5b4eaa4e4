//! Opens, lists and destroys the sandboxes on one engine.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use async_trait::async_trait;
use errand_autorun::Plan;
use errand_core::container::await_entrypoint;
use errand_core::images::{Mode, describe_sandbox, plain_user};
use errand_core::keys::{BUILD, COMPOSE, SNAPSHOT};
use errand_core::{
    Backend, Error, ErrorKind, Key, Mount, OpenRequest, Provider, Removal, Result, SandboxInfo,
    Settings, unless_closed,
};
use tokio::io::AsyncReadExt;

use crate::connection::{connect, plan};
use crate::container::Container;
use crate::engine::Engine;
use crate::options::{Options, WORKSPACE};
use crate::spec::Spec;
use crate::transport::Exec;
use crate::{build, compose, discovery, image, inventory, lending, project, snapshot, volumes};

/// How often to try opening. A shared container may stop itself just as a session arrives, and the
/// session then starts it again.
const ATTEMPTS: usize = 3;

struct DockerProvider {
    settings: Settings,
    options: Arc<Options>,
}

pub fn build(settings: &Settings) -> Result<Arc<dyn Provider>> {
    if !settings.get::<Vec<String>>(&COMPOSE)?.is_empty() {
        return compose::provider(settings);
    }
    let options = Arc::new(Options::new(settings)?);
    Ok(Arc::new(DockerProvider { settings: settings.clone(), options }))
}

impl DockerProvider {
    fn engine(&self) -> Result<Engine> {
        Engine::new(discovery::find(&self.settings)?)
    }

    async fn enter(
        &self,
        container: &Arc<Container>,
        request: &OpenRequest,
        plan: Option<Plan>,
    ) -> Result<Arc<dyn Backend>> {
        let exec = Exec::new(container.clone(), self.options.clone(), &self.settings);
        let saved = container.spec.snapshot.as_ref().filter(|_| container.is_new());
        if let Some(saved) = saved {
            saved.refill(container, &exec, &self.options).await?;
        }
        if plain_user(&container.user).is_some() && !self.options.is_run {
            let home = match self.options.mode {
                Mode::Hardened => &container.home,
                Mode::Image => &container.spec.named_home,
            };
            let (script, home) = (include_str!("user.sh"), home.as_deref().unwrap_or_default());
            let command = ["/bin/sh", "-c", script, "sh", &container.user, home].map(String::from);
            let argv = [&command[..], &container.own_dirs].concat();
            let mut channel = exec.start(&argv, "0", false).await?;
            drop((channel.stdin, channel.stdout));
            let mut complaint = String::new();
            let _ = (&mut channel.stderr).take(500).read_to_string(&mut complaint).await;
            if !complaint.is_empty() {
                let (user, complaint) = (&container.user, complaint.trim());
                let why = format!(
                    "cannot give {user} a home: {complaint}; name another user in terminal.docker_extra_args"
                );
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
        }
        let backend = connect(container, exec, request, plan).await?;
        if let Some(saved) = saved {
            saved.remove_scratch(&*backend).await?;
        }
        if container.spec.has_entrypoint && container.started {
            let started = async {
                await_entrypoint(&*backend, &self.settings).await?;
                container.await_health().await
            };
            unless_closed(request, started).await?;
        }
        Ok(backend)
    }

    async fn spec(&self, engine: &Engine, request: &OpenRequest) -> Result<Spec> {
        let Self { settings, options } = self;
        let (platform, progress) = (options.platform.as_ref(), &request.progress);
        let (image, saved) = match (&request.snapshot, &options.build) {
            (Some(id), _) => snapshot::find(engine, id).await.map(|it| (it.0, Some(it.1)))?,
            (None, Some(file)) => (build::build(engine, file, settings, progress).await?, None),
            _ => (image::obtain(engine, &options.image, platform, settings, progress).await?, None),
        };
        let python = lending::prepare(engine, (options, settings), &image, request).await?;
        let mut spec = Spec::new(options, request, image, python);
        spec.snapshot = saved;
        Ok(spec)
    }
}

#[async_trait]
impl Provider for DockerProvider {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let (engine, options) = (self.engine()?, &self.options);
        let spec = unless_closed(request, self.spec(&engine, request)).await?;
        let mut attempts = 1..ATTEMPTS;
        loop {
            let (plan, mut spec) =
                (plan(&engine, &self.settings, self.mounts()).await?, spec.clone());
            plan.iter().for_each(|plan| project::add_covers(&mut spec, options, plan));
            let container =
                Arc::new(Container::start(engine.clone(), spec.clone(), options.clone()).await?);
            tracing::debug!(endpoint = %engine.endpoint, container = spec.name, "entering");
            let error = match self.enter(&container, request, plan).await {
                Ok(backend) => return Ok(backend),
                Err(error) => error,
            };
            if request.closing.is_cancelled() {
                container.discard().await;
                return Err(error);
            }
            let final_output = container.final_output().await;
            if final_output.is_some() && !container.started && attempts.next().is_some() {
                continue;
            }
            container.discard().await;
            if let Some(words) = final_output.as_ref().filter(|_| spec.has_entrypoint) {
                let why = format!(
                    "the entrypoint of {} has ended: {words}. It must run the command that it is given; \
                     to do without it, set terminal.container_mode to image",
                    options.image_name()
                );
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
            let Some(words) = final_output.filter(|words| !words.is_empty()) else {
                return Err(error);
            };
            let why = format!(
                "the image {} cannot start: {words}; set terminal.docker_image to one that has \
                 /bin/sh and is built for the engine's processor",
                options.image_name()
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
    }

    fn description(&self) -> Option<String> {
        let Options { read_only_root, workspace, run, .. } = &*self.options;
        let what = "a Docker container";
        let mut text =
            describe_sandbox(&self.settings, what, &self.options.image_name(), *read_only_root)
                .ok()?;
        if run.host.network_mode.as_deref() == Some("none") && self.options.egress.is_none() {
            text += " It has no network, so nothing can be downloaded.";
        }
        let mounts = run.mounts.iter().filter_map(|(target, bind)| {
            let flags = bind.as_ref()?.split(':').nth(2).unwrap_or_default();
            let is_read_only = flags.split(',').any(|flag| flag == "ro");
            Some(format!("{target}{}", if is_read_only { " (read-only)" } else { "" }))
        });
        let mounts = Vec::from_iter(workspace.iter().map(|_| WORKSPACE.to_owned()).chain(mounts));
        Some(match mounts.join(", ") {
            none if none.is_empty() => text + " The user's own files are not in it.",
            mounts => format!("{text} The user's files are mounted at {mounts}."),
        })
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        let Options { workspace, run, .. } = &*self.options;
        let workspace =
            workspace.iter().map(|dir| Mount { source: dir.clone(), target: WORKSPACE.into() });
        let binds = run.mounts.values().flatten().filter_map(|bind| Mount::of_bind(bind));
        Some(workspace.chain(binds).collect())
    }

    fn can_close_network(&self) -> bool {
        true
    }

    fn takes(&self, key: &Key) -> bool {
        [BUILD.name, COMPOSE.name, SNAPSHOT.name].contains(&key.name)
    }

    async fn snapshot(&self, backend: &dyn Backend, id: &str) -> Result<()> {
        snapshot::save(&self.engine()?, &self.options, backend, id).await
    }

    async fn remove_snapshot(&self, id: &str) -> Result<()> {
        snapshot::remove(&self.engine()?, id).await
    }

    fn keeps_processes(&self, persistent: bool) -> bool {
        persistent && self.options.reuse
    }

    async fn has_sandbox(&self, name: &str) -> Result<bool> {
        let (engine, name) = (self.engine()?, Some(name));
        let (containers, volumes) =
            tokio::try_join!(inventory::containers(&engine, name), volumes::list(&engine, name))?;
        Ok(!containers.is_empty() || !volumes.is_empty())
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(discovery::find(&self.settings)?.to_string())
    }

    fn caveat(&self) -> Option<String> {
        // On a Mac, the engine's file sharing gives new files to the user.
        if self.options.run.user.is_some() || cfg!(target_os = "macos") {
            return None;
        }
        let mut writable = self.options.host_mounts().filter(|(_, flags)| !flags.contains(&"ro"));
        writable.find_map(|(path, _)| {
            let about = std::fs::metadata(path).ok().filter(|about| about.uid() != 0)?;
            Some(format!(
                "{path} belongs to the user {uid}, and what commands write there will belong to \
                 the image's user: set terminal.docker_run_as_host_user, or add --user \
                 {uid}:{gid} to terminal.docker_extra_args",
                uid = about.uid(),
                gid = about.gid()
            ))
        })
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        inventory::list(&self.engine()?).await
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        inventory::destroy(&self.engine()?, sandbox, removal).await
    }
}
