//! Checkpoints: the files of some directories and the shell's state, kept on the host.
//!
//! The target only lists, reads and writes. [`scan`] turns its files into a [`tree`] in the [`store`],
//! [`history`] holds the checkpoints of one [`site`], and [`plan`] turns one tree into another.
//! All of that blocks, so each operation is one turn of [`work`] on a thread.

mod git;
mod history;
mod options;
mod patch;
mod plan;
mod restore;
mod revert;
mod scan;
mod site;
mod store;
mod summary;
mod sweep;
mod tree;
mod work;

use std::fs::{self, File};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use errand_core::host::{Commit, blocking};
use errand_core::{Backend, Error, ErrorKind, Result, Settings};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use self::history::{History, Pending, Record};
use self::options::Options;
pub(crate) use self::options::{ENABLED, KEYS, PATHS, store_dir};
pub(crate) use self::patch::View;
use self::site::{Site, Whereabouts};
use self::store::{Lock, Store};
pub use self::summary::{Changes, Checkpoint, Restored};
pub(crate) use self::work::Asker;
use self::work::{Memory, Work};
use super::connection::Connection;
use super::jobs::Jobs;
use super::shell::Shell;
use super::{Context, Failure, drivers};

/// How long the checkpoint after an interrupted call may hold up its result.
const GRACE: Duration = Duration::from_secs(2);
const MAX_LABEL: usize = 200;

/// What a target holds for its checkpoints.
pub(super) struct State {
    options: Arc<Options>,
    driver: String,
    /// The family of the session that this is a fork of.
    parent: OnceLock<String>,
    site: Arc<OnceLock<Site>>,
    memory: Arc<Mutex<Memory>>,
}

impl State {
    /// `None` if checkpoints are off.
    pub(super) fn new(settings: &Settings) -> Result<Option<Self>> {
        let driver = settings.get::<String>(&drivers::BACKEND)?.trim().to_ascii_lowercase();
        Ok(Options::new(settings)?.map(|options| Self {
            options: Arc::new(options),
            driver,
            parent: OnceLock::new(),
            site: Arc::default(),
            memory: Arc::default(),
        }))
    }
}

/// A target's checkpoints.
pub(crate) struct Checkpoints<'a> {
    pub(super) state: &'a State,
    pub(super) connection: &'a Connection,
    pub(super) shell: &'a Shell,
    pub(super) jobs: &'a Jobs,
}

/// A call between its two checkpoints.
pub(crate) struct Watched {
    pending: Pending,
    began: Instant,
    has_moved: bool,
}

/// What became of the files in a call.
#[derive(Default)]
pub(crate) struct Aftermath {
    /// What changed, the checkpoint before, and the one after.
    pub changed: Option<(Changes, String, String)>,
    pub rollback: Option<Result<Restored>>,
}

impl Checkpoints<'_> {
    pub(crate) async fn create(
        &self,
        context: &Context,
        label: &str,
    ) -> Result<Checkpoint, Failure> {
        let label = label.chars().take(MAX_LABEL).collect();
        self.turn(context, |work| work.create(label)).await
    }

    pub(crate) async fn list(
        &self,
        context: &Context,
        asker: Asker,
    ) -> Result<Vec<Checkpoint>, Failure> {
        self.turn(context, move |work| work.list(asker)).await
    }

    /// From one checkpoint to another, or to now. With neither, of the last call that changed files.
    pub(crate) async fn diff(
        &self,
        context: &Context,
        asker: Asker,
        ids: [Option<&str>; 2],
        view: View,
    ) -> Result<String, Failure> {
        let [from, to] = ids.map(|id| id.map(String::from));
        self.turn(context, move |work| {
            let tree_of =
                |id: &Option<String>| id.as_ref().map(|id| work.find(id, asker).map(|it| it.tree));
            let (from, to) = match (tree_of(&from).transpose()?, tree_of(&to).transpose()?) {
                (Some(from), Some(to)) => (from, to),
                (Some(from), None) => (from, work.scan_at_least(Some(from))?.tree),
                (None, Some(_)) => {
                    return Err(Error::new(
                        ErrorKind::Invalid,
                        "give the checkpoint to start from too",
                    ));
                }
                (None, None) => {
                    if !work.history.pending.is_empty() {
                        work.scan_at_least(None)?;
                    }
                    let last = work.history.last_change(false);
                    let Some((record, call, _)) = last else { return Ok(String::new()) };
                    (call.before, record.tree)
                }
            };
            let only = view.only.as_ref().map(|path| work.disk.real_path(path)).transpose()?;
            patch::write(work.store, work.site, work.differences(from, to)?, &view, only.as_deref())
        })
        .await
    }

    /// `is_inner` says that a script asks.
    pub(crate) async fn restore(
        &self,
        context: &Context,
        asker: Asker,
        id: &str,
        is_inner: bool,
    ) -> Result<Restored, Failure> {
        let id = id.to_owned();
        self.warn_of_jobs(context);
        self.turn(context, move |work| work.restore(&work.find(&id, asker)?, is_inner)).await
    }

    pub(crate) async fn undo(
        &self,
        context: &Context,
        is_inner: bool,
    ) -> Result<Restored, Failure> {
        self.warn_of_jobs(context);
        self.turn(context, move |work| work.undo(is_inner)).await
    }

    fn warn_of_jobs(&self, context: &Context) {
        if self.jobs.ran_since(Instant::now()) {
            context.notice("A background job is still running, and may change the files again.");
        }
    }

    /// The checkpointed directories, once they are known.
    pub(crate) fn paths(&self) -> Vec<String> {
        self.state.site.get().map(Site::paths).unwrap_or_default()
    }

    /// Takes the checkpoint before a call.
    pub(crate) async fn watch(&self, context: &Context, label: String) -> Result<Watched, Failure> {
        let began = Instant::now();
        let backend = context.unless_cancelled(self.connection.backend()).await??;
        let cwd = self.shell.resolve(&*backend, ".");
        let has_left = cwd != self.shell.resolve_from_start(&*backend, ".");
        let watching = self.turn(context, move |work| {
            if has_left && !work.memory.has_warned && !work.site.holds(&cwd) {
                work.memory.has_warned = true;
                let paths = work.site.paths().join(", ");
                work.context.notice(format!("Checkpoints cover only {paths}, and not {cwd}."));
            }
            work.before_call(label)
        });
        let (pending, has_moved) = watching.await?;
        Ok(Watched { pending, began, has_moved })
    }

    /// Takes the checkpoint after a call, even one that was interrupted. A rollback is never cut.
    pub(crate) async fn settle(
        &self,
        context: &Context,
        Watched { pending, began, has_moved }: Watched,
        rolls_back: bool,
    ) -> Result<Aftermath, Failure> {
        if !rolls_back && self.connection.open_backend().is_none_or(|backend| backend.is_lost()) {
            return Err(Error::new(ErrorKind::Lost, "the backend was lost").into());
        }
        let doubt = match self.jobs.ran_since(began) {
            true => Some("a background job ran meanwhile"),
            false => has_moved.then_some("files also changed between calls"),
        };
        let own = Context { cancel: CancellationToken::new(), ..context.clone() };
        let settling = self.turn(&own, move |work| {
            if rolls_back {
                work.commit.begin();
            }
            let call = pending.call.clone();
            let Some((record, scan)) = work.after_call(pending, doubt)? else {
                return Ok(Aftermath::default());
            };
            let rollback = rolls_back.then(|| work.roll_back(scan, &record, &call));
            Ok(Aftermath { changed: Some((record.changes, call.previous.0, record.id)), rollback })
        });
        let impatient = async {
            context.cancel.cancelled().await;
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            settled = settling => settled,
            () = impatient, if !rolls_back => Err(Failure::Interrupted),
        }
    }

    /// Gives `fork` the files and the shell's state of the checkpoint `id`.
    pub(crate) async fn seed(
        &self,
        context: &Context,
        id: &str,
        fork: &Checkpoints<'_>,
    ) -> Result<(), Failure> {
        let id = id.to_owned();
        let find = move |work: &mut Work| {
            let record = work.find(&id, Asker::Owner)?;
            Ok((work.store.get(&record.shell)?, work.site.family.clone(), record))
        };
        let (shell, family, record): (_, _, Record) = self.turn(context, find).await?;
        let _ = fork.state.parent.set(family);
        let from = record.paths.clone();
        let fill = move |work: &mut Work| match &work.site.shared_by {
            Some(why) => Err(no_fork(why)),
            None if work.site.roots.len() != record.paths.len() => Err(Error::new(
                ErrorKind::Invalid,
                "a fork needs as many checkpoints.paths as its parent",
            )),
            None => work.restore(&record, true).map(|_| work.site.paths()),
        };
        let to = fork.turn(context, fill).await?;
        let backend = context.unless_cancelled(fork.connection.backend()).await??;
        fork.shell.take_over(context, &*backend, &shell, from.into_iter().zip(to)).await
    }

    async fn whereabouts(&self, backend: &dyn Backend) -> Result<Whereabouts> {
        let (provider, has_host_paths) =
            (&self.connection.provider, backend.capabilities().has_host_paths());
        let paths = self.state.options.paths.iter();
        Ok(Whereabouts {
            driver: self.state.driver.clone(),
            endpoint: if has_host_paths { String::new() } else { provider.endpoint().await? },
            sandbox: self.connection.sandbox().into(),
            mounts: provider.mounts(),
            has_host_paths,
            throwaway: self.connection.throwaway().map(String::from),
            parent: self.state.parent.get().cloned(),
            paths: paths.map(|path| self.shell.resolve_from_start(backend, path)).collect(),
            home: backend.facts().home.clone(),
        })
    }

    /// Runs `operation` with the history locked. A cancellation stops it only before its commit.
    async fn turn<T: Send + 'static>(
        &self,
        context: &Context,
        operation: impl FnOnce(&mut Work) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let (commit, abandoned) = (Commit::default(), CancellationToken::new());
        let _abandon_on_drop = abandoned.clone().drop_guard();
        let turn = async {
            let backend = self.connection.backend().await?;
            let disk = backend.disk(abandoned.clone())?;
            let mut memory = self.state.memory.clone().lock_owned().await;
            let whereabouts = match self.state.site.get() {
                None => Some(self.whereabouts(&*backend).await?),
                Some(_) => None,
            };
            let (options, site, shell) =
                (self.state.options.clone(), self.state.site.clone(), self.shell.carried());
            let (context, commit, abandoned) = (context.clone(), commit.clone(), abandoned.clone());
            blocking(move || {
                let waits = || !abandoned.is_cancelled();
                let store = Store::open(&options.store, waits)?;
                if let Some(whereabouts) = whereabouts {
                    let _ = site.set(Site::new(whereabouts, &options, &*disk)?);
                }
                let (site, scratch) = (site.wait(), &backend.facts().scratch_dir);
                if memory.scratch.0 != *scratch {
                    memory.has_reconnected = !memory.scratch.0.is_empty();
                    memory.scratch = (scratch.clone(), disk.real_path(scratch)?);
                }
                let dir = store.dir.join("histories").join(&site.name);
                store::make_dir(&dir)?;
                let lock = Lock::wait(&dir.join("lock"), File::try_lock, waits)?;
                let history = History::read(dir.clone())?;
                for path in &history.damaged {
                    context.notice(format!("{} was damaged, and is dropped.", path.display()));
                    let _ = fs::remove_file(path);
                }
                let mut work = Work {
                    store: &store,
                    history,
                    site,
                    options: &options,
                    disk: &*disk,
                    memory: &mut memory,
                    shell: &shell,
                    context: &context,
                    commit: &commit,
                    abandoned: &abandoned,
                    only: None,
                };
                let outcome = operation(&mut work);
                let trimmed = work.history.trim(options.max_snapshots);
                drop((lock, store));
                if let Err(why) =
                    trimmed.and_then(|()| sweep::if_due(&options.store, &dir, options.max_total))
                {
                    context.notice(format!("Old checkpoints could not be removed: {why}."));
                }
                outcome
            })
            .await
        };
        Ok(commit.unless_stopped(&context.cancel, turn).await.ok_or(Failure::Interrupted)??)
    }
}

/// The refusal of a fork whose files would not be its own.
pub(crate) fn no_fork(why: &str) -> Error {
    let why = format!(
        "a fork needs files of its own, and {why}: give it a container backend with no mount there"
    );
    Error::new(ErrorKind::Unsupported, why)
}
