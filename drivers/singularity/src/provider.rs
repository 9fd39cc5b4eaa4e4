//! Opens, lists and destroys sandboxes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_autorun::{Members, Plan, Watch, plan_for_mounts};
use errand_core::images::{Mode, describe_sandbox};
use errand_core::keys::{MODE, SNAPSHOT};
use errand_core::{
    Backend, Error, ErrorKind, Key, Mount, OpenRequest, Provider, Removal, Result, SandboxInfo,
    connect, random_hex,
};
use tokio::time::{Instant, sleep};

use crate::container::{Container, PROTECTED};
use crate::launch::Launch;
use crate::options::Options;
use crate::sif::OciConfig;
use crate::snapshot;
use crate::spawner::Spawner;
use crate::store::{self, Store};

/// How long to wait for a container with other settings to become idle, so it can be replaced.
const HANDOVER: Duration = Duration::from_secs(3);

/// How long to wait for a stopped container's files to be cleaned up.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Singularity(Arc<Options>);

impl Singularity {
    pub fn new(options: Options) -> Self {
        Self(Arc::new(options))
    }

    /// Plans the covers, and returns Apptainer's options for them. A path with a colon, a comma or
    /// a backslash gets no cover, since Apptainer cannot bind it.
    async fn plan(&self) -> Result<(Option<Plan>, Vec<String>)> {
        // Skip mounts whose target is `/`. That value marks an option whose paths are not known.
        let mounts = self.mounts().into_iter().flatten().filter(|it| it.target != "/").collect();
        let Some(mut plan) = plan_for_mounts(&self.0.settings, mounts, PROTECTED).await? else {
            return Ok((None, Vec::new()));
        };
        let binds = plan
            .binds()
            .into_iter()
            .filter(|it| ![&it.1, &it.2].iter().any(|it| it.contains([':', ',', '\\'])));
        let options;
        (plan.covers, options) = binds
            .map(|(cover, source, target)| (cover, format!("--bind={source}:{target}:ro")))
            .unzip();
        Ok((Some(plan), options))
    }

    async fn open_throwaway(
        &self,
        request: &OpenRequest,
        image: &Path,
    ) -> Result<Arc<dyn Backend>> {
        // A sandbox's name cannot contain '+', so this id never collides with a shared sandbox's.
        let store =
            Store::new(&self.0.scratch_dir, &format!("{}+{}", request.sandbox, random_hex(8)));
        let (plan, covers) = self.plan().await?;
        let launch = Launch {
            options: &self.0,
            request,
            store: &store,
            image,
            previous: None,
            covers: &covers,
        };
        let started = launch.start().await;
        if started.is_err() {
            store::remove(&store.dir).await?;
        }
        enter(Arc::new(started?), plan, request).await
    }

    async fn open_shared(&self, request: &OpenRequest, image: &Path) -> Result<Arc<dyn Backend>> {
        let store = Store::new(&self.0.scratch_dir, &request.sandbox);
        // Held until the session's own shell runs inside, which marks the container as in use.
        let _lock = store.lock_exclusively().await?;
        let previous = store.manifest()?;
        if let Some(manifest) = &previous {
            let container = Arc::new(Container::new(store.clone(), manifest.clone(), None));
            if let Some(error) = container.other_machine_error() {
                return Err(error);
            }
            if manifest.fingerprint != self.0.fingerprint(image) {
                retire(&container).await?;
            } else if container.spawner.is_listening() {
                // We cannot tell which of the running container's covers are still in place, so
                // assume none.
                let (mut plan, _) = self.plan().await?;
                plan.iter_mut().for_each(|it| it.covers.clear());
                match enter(container.clone(), plan, request).await {
                    // The container stopped for being idle just as we connected. Start a new one.
                    Err(_) if !container.spawner.is_listening() => {}
                    joined => return joined,
                }
            }
        }
        await_cleanup(&store).await?;

        let is_new = !store.dir.exists();
        let previous = previous.as_ref();
        let (plan, covers) = self.plan().await?;
        let launch =
            Launch { options: &self.0, request, store: &store, image, previous, covers: &covers };
        let opened = async {
            let container = Arc::new(launch.start().await?);
            let backend = enter(container.clone(), plan, request).await;
            if backend.is_err() {
                container.stop().await?;
            }
            backend
        };
        let opened = opened.await;
        if opened.is_err() && is_new {
            store::remove(&store.dir).await?;
        }
        opened
    }
}

/// Connects, with a watch on the project if there is one.
async fn enter(
    container: Arc<Container>,
    plan: Option<Plan>,
    request: &OpenRequest,
) -> Result<Arc<dyn Backend>> {
    let Some(plan) = plan else { return connect(container, request).await };
    let watch = Watch::start(plan, request.notices.clone())?;
    container.watch.get_or_init(|| watch.clone());
    let backend = connect(container.clone(), request).await?;
    watch.attach(Arc::new(Members::Below(container.manifest.wrapper as i32))).await?;
    Ok(backend)
}

/// Stops a container whose settings are no longer wanted, unless it is in use.
async fn retire(container: &Container) -> Result<()> {
    let deadline = Instant::now() + HANDOVER;
    while container.spawner.order("retire").await.is_ok() {
        if Instant::now() > deadline && container.spawner.is_busy().await {
            let id = &container.store.id;
            let why = format!(
                "the sandbox {id} is in use with another image or other settings, and two \
                 containers cannot share an overlay: choose another terminal.sandbox, or stop it \
                 with `errand sandbox rm {id}`"
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

async fn await_cleanup(store: &Store) -> Result<()> {
    let deadline = Instant::now() + CLEANUP_TIMEOUT;
    while store.is_alive() {
        // An errand that died during a start leaves a container that no manifest names.
        for run_dir in store.run_dirs() {
            let _ = Spawner::of(&run_dir).order("stop").await;
        }
        if Instant::now() > deadline {
            let why = format!(
                "an earlier container still holds {}: try again later, or choose another \
                 terminal.sandbox",
                store.dir.display()
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        sleep(store::PAUSE).await;
    }
    store.sweep().await
}

#[async_trait]
impl Provider for Singularity {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        self.0.program()?;
        let image = match &request.snapshot {
            Some(id) => snapshot::image(&self.0, id)?,
            None => crate::image::obtain(&self.0, request).await?,
        };
        let entrypoint = OciConfig::of(&image).and_then(|it| it.entrypoint).unwrap_or_default();
        if Mode::is_run(&self.0.settings)? && !entrypoint.concat().is_empty() {
            let why = "errand runs no entrypoint on Singularity, and this image has one: use docker or \
                terminal.confined_image, or set this to image to do without it";
            return Err(self.0.settings.invalid(&MODE, why));
        }
        // In its own task: a start cancelled halfway would hold the overlay with no manifest.
        let (this, request) = (self.clone(), request.clone());
        let opening = tokio::spawn(async move {
            if request.persistent {
                this.open_shared(&request, &image).await
            } else {
                this.open_throwaway(&request, &image).await
            }
        });
        opening
            .await
            .map_err(|why| Error::new(ErrorKind::Other, format!("the start failed: {why}")))?
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        let (mut words, mut mounts) = (self.0.arguments.iter(), Vec::new());
        while let Some(word) = words.next() {
            let (flag, value) =
                word.split_once('=').map_or((&**word, None), |it| (it.0, Some(it.1)));
            let mut value = || value.or_else(|| Some(words.next()?)).unwrap_or_default();
            match flag {
                "--bind" | "-B" | "--home" | "-H" => {
                    mounts.extend(value().split(',').filter_map(Mount::of_bind))
                }
                // These may reach any path.
                "--mount" | "--overlay" | "-o" | "--fusemount" | "--workdir" | "-W" => {
                    mounts.push(Mount { source: value().into(), target: "/".into() })
                }
                _ => {}
            }
        }
        Some(mounts)
    }

    fn description(&self) -> Option<String> {
        let Options { settings, image, arguments, .. } = &*self.0;
        let text =
            describe_sandbox(settings, "an Apptainer container", &image.to_string(), false).ok()?;
        let binds = arguments.iter().filter_map(|word| word.strip_prefix("--bind="));
        let targets = binds.map(|bind| bind.split_once(':').map_or(bind, |(_, target)| target));
        Some(
            match Vec::from_iter(targets)
                .join(", ")
                .replace(":ro", " (read-only)")
                .replace(":rw", "")
            {
                none if none.is_empty() => text,
                mounts => format!("{text} The user's files are mounted at {mounts}."),
            },
        )
    }

    fn can_close_network(&self) -> bool {
        true
    }

    fn takes(&self, key: &Key) -> bool {
        key.name == SNAPSHOT.name
    }

    async fn snapshot(&self, backend: &dyn Backend, id: &str) -> Result<()> {
        snapshot::save(&self.0, backend, id).await
    }

    async fn remove_snapshot(&self, id: &str) -> Result<()> {
        snapshot::remove(&self.0, id).await
    }

    fn shares_sandboxes(&self, persistent: bool) -> bool {
        persistent
    }

    async fn endpoint(&self) -> Result<String> {
        let (program, data) = (self.0.program()?, self.0.scratch_dir.display());
        Ok(format!("{}, with its data in {data}", program.display()))
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let mut sandboxes = Vec::new();
        for store in Store::all(&self.0.scratch_dir) {
            let mut info = SandboxInfo::default();
            info.id.clone_from(&store.id);
            match store.manifest() {
                Ok(None) => continue,
                Ok(Some(manifest)) => {
                    let container = Container::new(store, manifest.clone(), None);
                    (info.state, info.in_use) = if container.other_machine_error().is_some() {
                        (format!("running on {}", manifest.host), true)
                    } else if container.spawner.is_listening() {
                        ("running".into(), container.spawner.is_busy().await)
                    } else {
                        (if manifest.persistent { "data only" } else { "stopped" }.into(), false)
                    };
                    (info.name, info.image) = (manifest.name, manifest.image);
                    info.has_data = manifest.persistent;
                }
                Err(_) => {
                    (info.state, info.in_use) = ("unknown format".into(), store.is_alive());
                    (info.name, info.has_data) = (store.id, true);
                }
            }
            sandboxes.push(info);
        }
        Ok(sandboxes)
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        let mut stores = Store::all(&self.0.scratch_dir).into_iter();
        let Some(store) = stores.find(|store| store.id == sandbox.id) else {
            let why = format!("there is no sandbox {}", sandbox.id);
            return Err(Error::new(ErrorKind::NotFound, why));
        };
        let throwaway = store.id.contains('+');
        let _lock = if throwaway { None } else { Some(store.lock_exclusively().await?) };
        match store.manifest() {
            Ok(Some(manifest)) => {
                let container = Container::new(store.clone(), manifest, None);
                container.other_machine_error().map_or(Ok(()), Err)?;
                container.stop().await?;
            }
            Err(error) if store.is_alive() => return Err(error),
            _ => {}
        }
        if throwaway || removal == Removal::WithData {
            store::remove(&store.dir).await
        } else {
            store.sweep().await
        }
    }
}
