//! A provider whose sandboxes start in a copy of the project.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use errand_autorun::files::real;
use errand_core::disk::Disk;
use errand_core::{
    Backend, Error, ErrorKind, Mount, OpenRequest, ProjectCopy, Provider, Removal, Result,
    SandboxInfo, Settings, keys,
};
use tokio::sync::{Mutex, watch};

use super::super::copy_record::{Kind, WorkspaceLocation, WorkspaceRecord};
use super::super::mapped::Mapped;
use super::super::site::Site;
use super::super::turn::{CopyOwner, State};
use super::super::work::SessionCache;
use super::machine::{Machine, files_in, layers_in};
use super::opening::Opening;
use super::project::Project;
use crate::targets::paths::absolute;
use crate::targets::{Context, Egress, Failure, Report, Secrets};

/// The directory that holds the copies on a target. It is inside the one where sessions would
/// otherwise start.
const ON_A_TARGET: &str = "errand-workspaces";

/// Wraps a provider, and prepares the copy whenever a sandbox is opened.
#[derive(Clone)]
pub(super) struct Copying {
    inner: Arc<dyn Provider>,
    driver: &'static str,
    kind: Kind,
    project: Project,
    name: String,
    /// The directory that holds the copy. On a target it may be relative.
    dir: String,
    egress: Option<Arc<Egress>>,
    site: Arc<OnceLock<Site>>,
    memory: Arc<Mutex<SessionCache>>,
    disk: Option<Mapped>,
}

impl Copying {
    /// Changes `settings` so that sessions start in the copy, and `state` so that they take
    /// checkpoints of it.
    pub(super) fn new(
        (driver, inner): (&'static str, Arc<dyn Provider>),
        project: Project,
        egress: Option<Arc<Egress>>,
        settings: &mut Settings,
        state: &mut State,
    ) -> Result<Self> {
        let (name, top) = (OpenRequest::new(settings)?.sandbox, Path::new(&project.top));
        let overlaps = |it: &&Mount| {
            let source = real(it.source.as_ref());
            source.is_absolute() && (source.starts_with(top) || top.starts_with(source))
        };
        if let Some(mount) = inner.mounts().iter().flatten().find(overlaps) {
            let why = format!(
                "the mount of {} would let the sandbox change the project itself: remove it, or make it read-only",
                mount.source
            );
            return Err(settings.invalid(&super::keys::WORKSPACE, why));
        }
        let (id, start) = (project.id_of(&name), settings.get::<String>(&keys::CWD)?);
        let on_the_host = project.copies.join(&id).to_string_lossy().into_owned();
        let (kind, dir) = match () {
            () if inner.shows_copies() => (Kind::Shown, on_the_host),
            () if driver == errand_local::DRIVER.name => (Kind::Host, on_the_host),
            () if matches!(&*start, "auto" | "cwd") => (Kind::Sent, format!("{ON_A_TARGET}/{id}")),
            () => (Kind::Sent, format!("{start}/{ON_A_TARGET}/{id}")),
        };
        let files = files_in(&dir, &project.top);
        if kind != Kind::Shown {
            let below = project.start.strip_prefix(top).unwrap_or("".as_ref());
            settings.set(
                keys::CWD.name,
                format!("{files}/{}", below.display()),
                "terminal.workspace",
            );
            // Each project's copy gets a container of its own, so that it cannot read another's.
            settings.set(keys::SANDBOX.name, id, "terminal.workspace");
        }
        let shown = if kind == Kind::Shown { &project.top } else { &files };
        let disk = (kind != Kind::Sent).then(|| Mapped::new(shown.as_bytes(), files.as_bytes()));
        state.copy = Some(CopyOwner {
            project: project.top.clone(),
            name: name.clone(),
            disk: disk.clone(),
        });
        let (site, memory) = (state.site.clone(), state.memory.clone());
        Ok(Self { inner, driver, kind, project, name, dir, egress, site, memory, disk })
    }

    /// `written` gets the copy's record as soon as its files are there.
    async fn prepare(
        &self,
        request: &OpenRequest,
        machine: Machine,
        written: watch::Sender<Option<WorkspaceRecord>>,
    ) -> Result<()> {
        let (dir, endpoint) = match &machine {
            Machine::Host => (self.dir.clone(), String::new()),
            Machine::Sandbox(it) => (
                absolute(&self.dir, &it.facts().cwd, &it.facts().home),
                self.inner.endpoint().await?,
            ),
        };
        let named = if self.kind == Kind::Shown {
            self.project.top.clone()
        } else {
            files_in(&dir, &self.project.top)
        };
        let ends_with_the_session = !request.persistent && self.inner.mounts().is_some();
        let boundary = &self.project.settings.boundary;
        let place = WorkspaceLocation {
            driver: self.driver.into(),
            kind: self.kind,
            endpoint,
            throwaway: ends_with_the_session.then(|| request.owner.clone()),
            dir,
            root: named.clone().into(),
            boundary: (boundary.egress.clone(), boundary.secrets.clone()),
        };
        let (this, mut memory) = (self.clone(), self.memory.clone().lock_owned().await);
        let context = Context::new(request.closing.child_token(), Secrets::Shown);
        let opening = self.project.turn(&context, move |turn| {
            let (disk, root): (Box<dyn Disk>, _) = match (&machine, this.disk) {
                (Machine::Sandbox(backend), _) => {
                    let disk = backend.disk(turn.context.cancel.clone())?;
                    let root = disk.real_path(&named)?;
                    (disk, root)
                }
                (Machine::Host, disk) => (Box::new(disk.ok_or_else(closed)?), place.root.clone()),
            };
            let opening = Opening {
                turn,
                name: &this.name,
                place: WorkspaceLocation { root, ..place },
                named: &named,
                machine,
                disk: &*disk,
                is_again: this.site.get().is_some(),
                hidden_paths: &|| this.inner.hidden_paths(),
                egress: this.egress.as_deref(),
                when_written: &|about| drop(written.send(Some(about.clone()))),
            };
            let (about, site) = opening.run(&mut memory)?;
            let _ = this.site.set(site);
            written.send_replace(Some(about));
            Ok(())
        });
        let opened = opening.await;
        context.notices.lock().drain(..).map(Report::Notice).for_each(&*self.project.report);
        opened.map_err(|why| if let Failure::Backend(why) = why { why } else { closed() })
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the session closed")
}

fn to_show(WorkspaceRecord { project, place, lent, objects, .. }: WorkspaceRecord) -> ProjectCopy {
    let (mut copy, path) =
        (ProjectCopy::default(), |it: &[u8]| PathBuf::from(OsStr::from_bytes(it)));
    (copy.files, copy.layers) =
        (files_in(&place.dir, &project).into(), layers_in(&place.dir).into());
    (copy.top, copy.lent) = (project.into(), lent.iter().map(|it| path(&it.0)).collect());
    // git-lfs looks for its own objects beside those that git borrows.
    let parts = objects.iter().flat_map(|(dir, inside)| {
        ["objects", "lfs/objects"].map(|part| (path(dir).join(part), Path::new(inside).join(part)))
    });
    copy.objects = parts.collect();
    copy
}

#[async_trait]
impl Provider for Copying {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let (written, mut record) = watch::channel(None);
        let (prepared, backend) = if self.kind == Kind::Sent {
            let backend = self.inner.open(request).await?;
            (self.prepare(request, Machine::Sandbox(backend.clone()), written).await, Ok(backend))
        } else {
            // The sandbox starts while the copy's first checkpoint is taken.
            tokio::join!(self.prepare(request, Machine::Host, written), async {
                let about = record.wait_for(Option::is_some).await.map_err(|_| closed())?.clone();
                let mut request = request.clone();
                request.copy = about.filter(|_| self.kind == Kind::Shown).map(to_show);
                self.inner.open(&request).await
            })
        };
        if let (Err(_), Ok(backend)) = (&prepared, &backend) {
            let _ = backend.close().await;
        }
        prepared.and(backend)
    }

    async fn endpoint(&self) -> Result<String> {
        self.inner.endpoint().await
    }

    fn description(&self) -> Option<String> {
        let place = self.inner.description().unwrap_or_default();
        Some(format!(
            "You work in a copy of the project, which the user reviews and applies. {place}"
        ))
    }

    fn caveat(&self) -> Option<String> {
        self.inner.caveat()
    }

    fn can_close_network(&self) -> bool {
        self.inner.can_close_network()
    }

    fn keeps_processes(&self, persistent: bool) -> bool {
        self.inner.keeps_processes(persistent)
    }

    fn shares_sandboxes(&self, persistent: bool) -> bool {
        self.inner.shares_sandboxes(persistent)
    }

    async fn close(&self) -> Result<()> {
        self.inner.close().await
    }

    async fn has_sandbox(&self, name: &str) -> Result<bool> {
        self.inner.has_sandbox(name).await
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        self.inner.mounts()
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.inner.list().await
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        self.inner.destroy(sandbox, removal).await
    }
}
