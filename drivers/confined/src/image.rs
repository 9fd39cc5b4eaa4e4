//! `terminal.confined_image`: a sandbox whose root is an image, under a writable layer.
//!
//! `source` finds the image, and `unpack` makes its layers in the `store`. `plan` describes the
//! sandbox, errand's guest builds and runs it, and `monitor` is the connection to that. `tools`
//! starts the guest's programs with the users that the sandbox has.

mod archive;
mod monitor;
mod plan;
mod registry;
mod snapshot;
mod source;
mod store;
mod tools;
mod unpack;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::container::await_entrypoint;
use errand_core::host::blocking;
use errand_core::images::describe_sandbox;
use errand_core::keys::{BUILD, RESIDENT, SNAPSHOT};
use errand_core::{
    Backend, Error, ErrorKind, Key, Mount, OpenRequest, Provider, Removal, Result, SandboxInfo,
    Settings, connect, unless_closed,
};
use errand_guest::sandbox::{LOCK, Message};

use self::monitor::{Monitor, Sandbox};
use self::plan::PlannedSandbox;
use self::source::Source;
use self::store::SandboxRecord;
pub use self::store::Store;
use crate::cgroup::{self, Groups, Limit};
use crate::options::{DEVICES, HIDDEN, IMAGE, READABLE, WRITABLE};
use crate::preparation::unavailable;

/// How long another errand may take to start or to end a sandbox of the same name.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);

struct Images {
    settings: Settings,
    source: Source,
    limits: Vec<Limit>,
}

pub fn provider(settings: &Settings) -> Result<Arc<dyn Provider>> {
    if !settings.get::<bool>(&RESIDENT)? {
        return Err(settings.invalid(&RESIDENT, "the confined backend needs it: turn it on"));
    }
    for key in [&WRITABLE, &READABLE, &HIDDEN, &DEVICES] {
        if !settings.get::<Vec<String>>(key)?.is_empty() {
            let why = format!(
                "a sandbox of {} shows nothing of this machine: drop this, and copy files with `errand cp`",
                IMAGE.name
            );
            return Err(settings.invalid(key, why));
        }
    }
    let (source, limits) = (Source::of(settings)?, cgroup::limits(settings)?);
    Ok(Arc::new(Images { settings: settings.clone(), source, limits }))
}

impl Images {
    /// Joins the sandbox that runs, or else starts it.
    async fn reach(
        &self,
        store: &Store,
        planned: &PlannedSandbox,
    ) -> Result<(Monitor, Option<Groups>)> {
        let began = tokio::time::Instant::now();
        while began.elapsed() < SETTLE_TIMEOUT {
            let running = match planned.is_persistent {
                true => Monitor::join(&planned.directory).await,
                false => None,
            };
            match running {
                Some(monitor) if monitor.fingerprint == planned.fingerprint => {
                    return Ok((monitor, None));
                }
                Some(monitor) if monitor.ask(Message::Retire).await.is_some() => {
                    return Err(unavailable(format!(
                        "the sandbox {0} is in use with other settings: choose another \
                         terminal.sandbox, or stop it with `errand sandbox rm --force {0}`",
                        planned.id
                    )));
                }
                _ => {}
            }
            let groups = Groups::new(&self.limits);
            match Monitor::start(&store.tools, planned.plan(store, &groups, &self.limits), &groups)
                .await
            {
                Ok(Some(monitor)) => return Ok((monitor, Some(groups))),
                Ok(None) => tokio::time::sleep(Duration::from_millis(5)).await,
                Err(why) => {
                    groups.remove();
                    return Err(why);
                }
            }
        }
        Err(unavailable(format!(
            "another errand holds {}, and does not answer",
            planned.directory.display()
        )))
    }
}

async fn describe(store: &Store, id: &str, about: &SandboxRecord) -> SandboxInfo {
    let mut info = SandboxInfo::default();
    (info.state, info.in_use) = match Monitor::join(&store.sandbox(id)).await {
        Some(it) => {
            ("running".into(), !matches!(it.ask(Message::Ask).await, Some(Message::Idle(_))))
        }
        None => (if about.is_persistent { "data only" } else { "stopped" }.into(), false),
    };
    (info.id, info.name, info.image) = (id.into(), about.name.clone(), about.image.name.clone());
    info.has_data = about.is_persistent;
    info
}

#[async_trait]
impl Provider for Images {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let (settings, store) = (&self.settings, Store::new(&self.settings)?);
        let layers_stay = unless_closed(request, store.keep_layers()).await?;
        let image = unless_closed(request, self.source.obtain(&store, settings, request)).await?;
        let planned = PlannedSandbox::new(settings, request, &store, image)?;
        let mut notices = planned.notices.clone();
        if planned.is_persistent && !planned.directory.exists() {
            notices.extend(store.other_image_notice(&request.sandbox));
        }
        let (monitor, groups) = unless_closed(request, self.reach(&store, &planned)).await?;
        drop(layers_stay);
        let applied = match &groups {
            Some(groups) => groups.applied(monitor.first_process),
            None => self.limits.iter().map(|it| it.key.name).collect(),
        };
        if let Err(why) = cgroup::check(&self.limits, &applied, settings) {
            monitor.ask(Message::Stop).await;
            return Err(why);
        }
        let monitor = Arc::new(monitor);
        let sandbox = Sandbox::new(monitor.clone(), &planned, applied, notices);
        let opened = async {
            let backend = connect(Arc::new(sandbox), request).await?;
            if planned.has_entrypoint() && groups.is_some() {
                unless_closed(request, await_entrypoint(&*backend, settings)).await?;
            }
            Ok(backend)
        };
        match opened.await {
            Err(why) if !request.closing.is_cancelled() => {
                Err(monitor.exit_error().await.unwrap_or(why))
            }
            opened => opened,
        }
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(format!(
            "this machine, with its images in {}",
            store::directory(&self.settings)?.display()
        ))
    }

    fn description(&self) -> Option<String> {
        let text =
            describe_sandbox(&self.settings, "a sandbox", &self.source.to_string(), false).ok()?;
        let is_offline = self.settings.boundary.egress.is_none();
        let network =
            if is_offline { " It has no network, so nothing can be downloaded." } else { "" };
        Some(format!("{text}{network} The user's own files are not in it."))
    }

    fn caveat(&self) -> Option<String> {
        let has_one_user = Store::new(&self.settings).is_ok_and(|it| !it.tools.ids.are_several());
        cgroup::caveat(&self.limits).or(has_one_user.then(|| plan::ONE_USER.into()))
    }

    fn can_close_network(&self) -> bool {
        true
    }

    fn keeps_processes(&self, persistent: bool) -> bool {
        persistent
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        Some(Vec::new())
    }

    fn takes(&self, key: &Key) -> bool {
        [BUILD.name, SNAPSHOT.name].contains(&key.name)
    }

    async fn snapshot(&self, backend: &dyn Backend, id: &str) -> Result<()> {
        snapshot::save(&Store::new(&self.settings)?, backend, id).await
    }

    async fn remove_snapshot(&self, id: &str) -> Result<()> {
        Store::new(&self.settings)?.remove_snapshot(id).await
    }

    async fn has_sandbox(&self, name: &str) -> Result<bool> {
        Ok(Store::new(&self.settings)?.sandboxes().any(|it| it.1.name == name))
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let (store, mut all) = (Store::new(&self.settings)?, Vec::new());
        let sandboxes = Vec::from_iter(store.sandboxes());
        for (id, about) in &sandboxes {
            all.push(describe(&store, id, about).await);
        }
        all.sort_by(|one, other| one.id.cmp(&other.id));
        for (id, image) in store.images() {
            let mut info = SandboxInfo::default();
            info.in_use = sandboxes.iter().any(|it| it.1.image.layers.starts_with(&image.layers));
            (info.id, info.name, info.image) = (id, store::IMAGE_NAME.into(), image.name);
            info.state = errand_core::images::UNPACKED.into();
            all.push(info);
        }
        Ok(all)
    }

    async fn list_named(&self, name: &str) -> Result<Vec<SandboxInfo>> {
        let (store, mut all) = (Store::new(&self.settings)?, Vec::new());
        for (id, about) in Vec::from_iter(store.sandboxes().filter(|it| it.1.name == name)) {
            all.push(describe(&store, &id, &about).await);
        }
        Ok(all)
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        let store = Store::new(&self.settings)?;
        if sandbox.name == store::IMAGE_NAME {
            return store.remove_record(&sandbox.id).await;
        }
        let found = store.sandboxes().find(|it| it.0 == sandbox.id);
        let gone =
            || Error::new(ErrorKind::NotFound, format!("there is no sandbox {}", sandbox.id));
        let ((id, about), directory) = (found.ok_or_else(gone)?, store.sandbox(&sandbox.id));
        let began = tokio::time::Instant::now();
        let _held = loop {
            if let Some(monitor) = Monitor::join(&directory).await {
                monitor.ask(Message::Stop).await;
            }
            let path = directory.join(LOCK);
            let take = move || Ok(std::fs::File::open(path).map(|it| it.try_lock().map(|()| it)));
            match blocking(take).await? {
                Ok(Err(_)) if began.elapsed() > SETTLE_TIMEOUT => {
                    return Err(unavailable(format!("the sandbox {id} does not stop")));
                }
                Ok(Err(_)) => tokio::time::sleep(Duration::from_millis(5)).await,
                held => break held,
            }
        };
        if removal == Removal::WithData || !about.is_persistent {
            store.discard(&directory).await?;
        }
        Ok(())
    }
}
