//! A project on the host, and the operations on its histories that happen outside any session's
//! call.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use errand_autorun::files::real;
use errand_core::disk::Disk;
use errand_core::host::{Commit, blocking};
use errand_core::{Error, ErrorKind, Result, Settings, random_hex};

use super::super::copy_record::id_of;
use super::super::options::Options;
use super::super::record::SessionId;
use super::super::site::{Location, Site};
use super::super::store::{Lock, Store, make_dir};
use super::super::turn::{dir_of, find_site, lock_history};
use super::super::work::{SessionCache, Work};
use super::super::{history::History, migrate, sweep};
use crate::targets::{Context, Failure, Reporter, Secrets};

#[derive(Clone)]
pub(super) struct Project {
    /// The top of its repository, or else the directory in which sessions start.
    pub top: String,
    /// The directory in which sessions start.
    pub start: PathBuf,
    /// The directory of errand's state that holds the copies on the host.
    pub copies: PathBuf,
    pub options: Arc<Options>,
    pub settings: Settings,
    pub party: SessionId,
    pub report: Reporter,
}

/// The store, open for one operation on a project's workspaces.
pub(super) struct Turn<'a> {
    pub store: &'a Store,
    pub project: &'a Project,
    pub context: &'a Context,
    pub commit: &'a Commit,
}

impl Project {
    pub(super) fn new(
        start: PathBuf,
        settings: &Settings,
        party: SessionId,
        report: Reporter,
    ) -> Result<Self> {
        let (options, home) = (Options::new(settings)?, home_of(settings));
        // A repository at the home directory, such as one for dotfiles, does not count as a
        // project.
        let mut above = start.ancestors().take_while(|it| !home.starts_with(it));
        let top = above.find(|it| it.join(".git/HEAD").exists() || it.join(".git").is_file());
        let top = top.unwrap_or(&start).to_str().ok_or_else(|| {
            Error::new(
                ErrorKind::Invalid,
                "the project's path is not UTF-8, so it cannot have a copy: rename it",
            )
        })?;
        let (top, copies) = (top.into(), real(&options.store.with_file_name("workspaces")));
        Ok(Self {
            top,
            start,
            copies,
            options: options.into(),
            settings: settings.clone(),
            party,
            report,
        })
    }

    pub(super) fn home(&self) -> PathBuf {
        home_of(&self.settings)
    }

    /// Another project, with the same settings.
    pub(super) fn at(&self, top: &str) -> Self {
        Self { top: top.into(), start: top.into(), ..self.clone() }
    }

    pub(super) fn id_of(&self, name: &str) -> String {
        id_of(name, &self.top, &self.options.store)
    }

    pub(super) fn lock_file(&self, name: &str) -> Result<PathBuf> {
        let dir = self.copies.join(".locks");
        make_dir(&dir).map(|()| dir.join(name))
    }

    /// A site that serves only to resolve and display paths. It has no history.
    pub(super) fn names(&self) -> Site {
        Site::standalone("", "", self.top.as_bytes(), &self.top)
    }

    /// Runs `operation` on a thread. A cancellation stops it only before its commit.
    pub(super) async fn turn<T: Send + 'static>(
        &self,
        context: &Context,
        operation: impl FnOnce(&Turn) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let (commit, own) =
            (Commit::default(), Context { cancel: Default::default(), ..context.clone() });
        let _abandon_on_drop = own.cancel.clone().drop_guard();
        let (project, begun) = (self.clone(), commit.clone());
        let turn = blocking(move || {
            let store =
                Store::open(&project.options.store, || !own.cancel.is_cancelled(), migrate::run)?;
            let outcome = operation(&Turn {
                store: &store,
                project: &project,
                context: &own,
                commit: &begun,
            });
            let has_grown = store.has_grown();
            drop(store);
            if has_grown && let Err(why) = sweep::if_due(&project.options, Path::new("")) {
                own.notice(format!("Old checkpoints could not be removed: {why}."));
            }
            outcome
        });
        Ok(commit.unless_stopped(&context.cancel, turn).await.ok_or(Failure::Interrupted)??)
    }
}

fn home_of(settings: &Settings) -> PathBuf {
    real(
        &settings
            .variable("HOME")
            .map(PathBuf::from)
            .or_else(std::env::home_dir)
            .unwrap_or_else(|| "/".into()),
    )
}

impl Turn<'_> {
    /// Locks the workspace with this id. Hold the lock to create, apply or remove the workspace.
    pub(super) fn lock(&self, id: &str) -> Result<Lock> {
        Lock::wait(&self.project.lock_file(id)?, File::try_lock, || {
            !self.context.cancel.is_cancelled()
        })
    }

    /// Fresh state with a new session id, so that the operation does not move the requester's
    /// `start`.
    pub(super) fn memory(&self) -> SessionCache {
        SessionCache::new(SessionId { run: random_hex(8), ..self.project.party.clone() })
    }

    /// The project's site, as a session on `driver` would see it if it started at the project's
    /// top.
    pub(super) fn on_the_host(
        &self,
        driver: &str,
        disk: &dyn Disk,
        memory: &mut SessionCache,
    ) -> Result<Site> {
        let Project { top, options, .. } = self.project;
        if !Path::new(top).is_dir() {
            let why = format!("the project, {top}, is gone: move it back there");
            return Err(Error::new(ErrorKind::NotFound, why));
        }
        let location =
            Location::on_the_host(driver, top, self.project.home().to_string_lossy().into());
        find_site(self.store, Site::new(location, options, disk)?, memory)
    }

    /// Runs `operation` with the site's history locked. Notices meant for a model are discarded.
    pub(super) fn at<T>(
        &self,
        (site, disk): (&Site, &dyn Disk),
        memory: &mut SessionCache,
        operation: impl FnOnce(&mut Work) -> Result<T>,
    ) -> Result<T> {
        let Self { store, project, context, commit } = *self;
        if memory.history.dir != dir_of(store, site) {
            memory.history = History::new(dir_of(store, site));
        }
        let _lock =
            lock_history(store, &mut memory.history, context, || !context.cancel.is_cancelled())?;
        operation(&mut Work {
            store,
            site,
            options: &project.options,
            disk,
            memory,
            shell: &Vec::new,
            has_job: false,
            has_stale_news: false,
            context: &Context::new(context.cancel.clone(), Secrets::Shown),
            report: &project.report,
            commit,
            abandoned: &context.cancel,
            added: Vec::new(),
        })
    }
}
