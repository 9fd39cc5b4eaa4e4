//! Workspaces: private copies of a project, which the owner reviews and applies.
//!
//! A copy is a checkpoint of the project, its [`origin`], which [`fill`] writes to another
//! directory. The copy has its own history, so its work is always stored on the host. [`provider`]
//! and [`opening`] give it to a session. To apply it, [`change_filter`] picks the changes that may
//! reach the project, [`merging`] makes them one step in the project's own history, and [`commits`]
//! fetches the copy's branches.

mod change_filter;
mod commits;
mod fill;
mod git_work;
mod host_git;
mod keys;
mod machine;
mod merging;
mod opening;
mod origin;
mod project;
mod provider;
mod repositories;
mod review;
mod summary;

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;

use errand_core::{Backend, Driver, Error, ErrorKind, OpenRequest, Provider, Result, Settings};

pub(crate) use self::keys::{KEYS, WORKSPACE};
use self::machine::Machine;
use self::merging::Undo;
use self::project::{Project, Turn};
use self::provider::Copying;
use self::review::{CopyAccess, WorkspaceState};
pub use self::summary::{Applied, ApplyOptions, Withheld, Workspace};
use super::copy_record::{self, Kind, WorkspaceRecord};
use super::patch::View;
use super::record::SessionId;
use super::store::{at, private};
use super::summary::Restored;
use super::turn::State;
use crate::targets::{Context, Egress, Failure, Reporter};

pub(crate) fn is_a_copy(settings: &Settings) -> Result<bool> {
    Ok(settings.get::<String>(&WORKSPACE)? == "copy")
}

/// The workspaces of one project.
pub(crate) struct Workspaces {
    project: Project,
    /// The configured backends, through which a copy in a sandbox may be reached.
    ways: Vec<(Driver, Settings)>,
}

impl Workspaces {
    /// `start` is the directory on the host in which the owner works.
    pub(crate) fn new(
        start: PathBuf,
        settings: &Settings,
        (party, report): (SessionId, Reporter),
        ways: Vec<(Driver, Settings)>,
    ) -> Result<Self> {
        Ok(Self { project: Project::new(start, settings, party, report)?, ways })
    }

    /// Wraps `inner` in a provider whose sandbox has the copy that `settings` name. It changes
    /// `settings` so that the shell starts in the copy, and `state` so that checkpoints cover the
    /// copy.
    pub(crate) fn provide(
        self,
        inner: (&'static str, Arc<dyn Provider>),
        egress: Option<Arc<Egress>>,
        settings: &mut Settings,
        state: &mut State,
    ) -> Result<Arc<dyn Provider>> {
        Ok(Arc::new(Copying::new(inner, self.project, egress, settings, state)?))
    }

    /// Reserves a workspace name with a file lock, so that two callers cannot choose the same one.
    /// Returns `None` if another caller has reserved it.
    pub(crate) fn claim(&self, name: &str) -> Result<Option<File>> {
        let path = self.project.lock_file(&format!("{}.claim", self.project.id_of(name)))?;
        let file = private().write(true).open(&path).map_err(at(&path))?;
        match file.try_lock() {
            Err(TryLockError::Error(why)) => Err(at(&path)(why)),
            taken => Ok(taken.ok().and(Some(file))),
        }
    }

    /// Lists the workspaces, oldest first. This opens no sandbox, so a copy that is in one is
    /// described from its last checkpoint.
    pub(crate) async fn list(
        &self,
        context: &Context,
        of_all_projects: bool,
    ) -> Result<Vec<Workspace>, Failure> {
        if !self.project.options.store.exists() {
            return Ok(Vec::new());
        }
        let list = move |turn: &Turn| {
            let mut found = Vec::new();
            for about in WorkspaceRecord::all(turn.store)?
                .iter()
                .filter(|it| of_all_projects || it.project == turn.project.top)
            {
                let _lock = turn.lock(&about.id(turn.store))?;
                let Some(about) =
                    WorkspaceRecord::read(&about.history)?.filter(|it| it.finished.is_none())
                else {
                    continue;
                };
                let reach = match about.place.kind {
                    Kind::Sent => CopyAccess::MaybeStale(String::new()),
                    Kind::Host | Kind::Shown => CopyAccess::On(Machine::Host),
                };
                let turn = Turn { project: &turn.project.at(&about.project), ..*turn };
                found.push(WorkspaceState::new(&turn, about, reach)?.summary()?);
            }
            Ok(found)
        };
        self.project.turn(context, list).await
    }

    pub(crate) async fn describe(
        &self,
        context: &Context,
        name: &str,
    ) -> Result<Workspace, Failure> {
        self.with(context, name, |turn, about, reach| {
            WorkspaceState::new(turn, about, reach)?.summary()
        })
        .await
    }

    pub(crate) async fn diff(
        &self,
        context: &Context,
        name: &str,
        view: View,
    ) -> Result<String, Failure> {
        self.with(context, name, move |turn, about, reach| {
            WorkspaceState::new(turn, about, reach)?.diff(&view)
        })
        .await
    }

    pub(crate) async fn apply(
        &self,
        context: &Context,
        name: &str,
        options: ApplyOptions,
    ) -> Result<Applied, Failure> {
        self.with(context, name, move |turn, about, reach| {
            WorkspaceState::new(turn, about, reach)?.apply(&options)
        })
        .await
    }

    pub(crate) async fn discard(&self, context: &Context, name: &str) -> Result<(), Failure> {
        let discard = |turn: &Turn, about: WorkspaceRecord, reach| {
            if about.is_in_use()? {
                let why =
                    format!("the workspace `{}` is in use: end its sessions first", about.name);
                return Err(Error::new(ErrorKind::Changed, why));
            }
            WorkspaceState::finish(turn, about, &reach)
        };
        self.with(context, name, discard).await
    }

    /// Undoes the apply that the checkpoint `id` ends. Returns `None` if it does not end an apply.
    ///
    /// Without an `id`, it undoes the project's newest call, if that is an apply no older than the
    /// time `after`. Unless `speaks_for_all` is set, this session must have made that apply.
    pub(crate) async fn undo(
        &self,
        context: &Context,
        id: Option<&str>,
        (after, speaks_for_all): (impl Future<Output = Option<u64>>, bool),
    ) -> Result<Option<Restored>, Failure> {
        if !self.project.copies.exists() {
            return Ok(None);
        }
        let which = match id {
            Some(id) => Undo::Step(id.into()),
            None => Undo::Newest {
                after: after.await.unwrap_or(0),
                by: (!speaks_for_all).then(|| self.project.party.run.clone()),
            },
        };
        self.project.turn(context, |turn| merging::undo(turn, which)).await
    }

    /// Runs `operation` with the workspace of this name or id locked.
    async fn with<T: Send + 'static>(
        &self,
        context: &Context,
        name: &str,
        operation: impl FnOnce(&Turn, WorkspaceRecord, CopyAccess) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let (name, missing) = (name.to_owned(), copy_record::missing(name, &self.project.top));
        let find = move |turn: &Turn| {
            let mut all =
                WorkspaceRecord::all(turn.store)?.into_iter().filter(|it| it.finished.is_none());
            let found = all.find(|it| {
                it.project == turn.project.top && it.name == name || it.id(turn.store) == name
            });
            found.map(|it| Ok((it.is_in_use()?, it))).transpose()
        };
        let (was_in_use, found) = self.project.turn(context, find).await?.ok_or(missing.clone())?;
        let project = self.project.at(&found.project);
        let (id, place) = (project.id_of(&found.name), &found.place);
        let reach = match place.kind {
            Kind::Host | Kind::Shown => CopyAccess::On(Machine::Host),
            Kind::Sent if place.throwaway.is_some() => CopyAccess::LastCheckpoint,
            Kind::Sent if was_in_use => CopyAccess::MaybeStale("a session was using it".into()),
            Kind::Sent => match context.unless_cancelled(self.visit(&found, &id)).await? {
                Ok(backend) => backend
                    .map_or(CopyAccess::LastCheckpoint, |it| CopyAccess::On(Machine::Sandbox(it))),
                Err(why) => {
                    context.notice(format!("errand has only the last checkpoint of `{}`, and cannot reach its files in {}: {why}.", found.name, place.dir));
                    CopyAccess::MaybeStale(
                        "its sandbox could not be reached, and may have newer files".into(),
                    )
                }
            },
        };
        let backend = if let CopyAccess::On(Machine::Sandbox(backend)) = &reach {
            Some(backend.clone())
        } else {
            None
        };
        let run = move |turn: &Turn| {
            let _lock = turn.lock(&id)?;
            let about = WorkspaceRecord::read(&found.history)?
                .filter(|it| it.finished.is_none())
                .ok_or(missing)?;
            let reach = if about.place == found.place {
                reach
            } else {
                CopyAccess::MaybeStale("it has just moved".into())
            };
            operation(turn, about, reach)
        };
        let outcome = project.turn(context, run).await;
        if let Some(backend) = backend {
            let _ = backend.close().await;
        }
        outcome
    }

    /// Opens the sandbox that holds a copy. Returns `None` if the sandbox and its files are gone.
    async fn visit(&self, about: &WorkspaceRecord, id: &str) -> Result<Option<Arc<dyn Backend>>> {
        for (driver, settings) in self.ways.iter().filter(|it| it.0.name == about.place.driver) {
            let mut settings = settings.clone();
            (settings.boundary.egress, settings.boundary.secrets) = about.place.boundary.clone();
            settings.boundary.has_a_copy = true;
            let provider = (driver.build)(&settings)?;
            if provider.endpoint().await? != about.place.endpoint {
                continue;
            } else if !provider.has_sandbox(id).await? {
                return Ok(None);
            }
            let mut request = OpenRequest::new(&settings)?;
            (request.sandbox, request.persistent) = (id.into(), true);
            return provider.open(&request).await.map(Some);
        }
        let why = format!(
            "no backend in these settings is {} at {}",
            about.place.driver, about.place.endpoint
        );
        Err(Error::new(ErrorKind::Config, why))
    }
}
