//! Runs an operation on a thread, with the store open and the history locked.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use errand_core::disk::Disk;
use errand_core::host::{Commit, blocking};
use errand_core::{Backend, Error, ErrorKind, Result, Settings, random_hex};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::copy_record::{self, WorkspaceRecord};
use super::history::History;
use super::listing::{CheckpointList, Requester};
use super::mapped::Mapped;
use super::options::{ENABLED, Options};
use super::record::SessionId;
use super::site::{Location, Site};
use super::store::{self, Lock, Store};
use super::summary::Checkpoint;
use super::work::{SessionCache, Work};
use super::{migrate, neighbours, sweep};
use crate::targets::connection::Connection;
use crate::targets::jobs::Jobs;
use crate::targets::shell::Shell;
use crate::targets::{Context, Failure, Reporter, drivers};

/// A prefetched change report is requested again if taking the locks took longer than this.
const FRESH: Duration = Duration::from_millis(5);

/// The session whose checkpoints these are.
pub(crate) struct CheckpointOwner {
    pub party: SessionId,
    /// A digest of the settings that choose the files. With it, their history can be found without
    /// opening the backend.
    pub place: Option<String>,
    /// Called for each checkpoint that is taken.
    pub observer: Arc<dyn Fn(&Checkpoint) + Send + Sync>,
}

/// What a target holds for its checkpoints.
pub(crate) struct State {
    options: Arc<Options>,
    driver: String,
    holder: Arc<CheckpointOwner>,
    /// A random prefix that distinguishes this session's calls from others with the same ids.
    pub(super) instance: String,
    /// If this session is a fork, its parent's family.
    pub(super) parent: OnceLock<String>,
    pub(super) site: Arc<OnceLock<Site>>,
    pub(super) memory: Arc<Mutex<SessionCache>>,
    pub(super) copy: Option<CopyOwner>,
}

/// The workspace that these checkpoints belong to. The site is set when its backend opens.
#[derive(Clone)]
pub(super) struct CopyOwner {
    pub project: String,
    pub name: String,
    /// Set if its files are on the host.
    pub disk: Option<Mapped>,
}

impl State {
    /// `None` if checkpoints are off. A copy of the project always has them.
    pub(crate) fn new(
        settings: &Settings,
        holder: impl FnOnce() -> CheckpointOwner,
    ) -> Result<Option<Self>> {
        let driver = settings.get::<String>(&drivers::BACKEND)?.trim().to_ascii_lowercase();
        if !settings.get::<bool>(&ENABLED)? && !settings.boundary.has_a_copy {
            return Ok(None);
        }
        let (options, holder) = (Options::new(settings)?, holder());
        Ok(Some(Self {
            options: Arc::new(options),
            driver,
            instance: random_hex(8),
            parent: OnceLock::new(),
            site: Arc::default(),
            memory: Arc::new(Mutex::new(SessionCache::new(holder.party.clone()))),
            holder: Arc::new(holder),
            copy: None,
        }))
    }

    /// The site, if it is known without opening the backend.
    fn known_site(&self) -> Option<Site> {
        let saved = || serde_json::from_slice(&store::read(&self.place_file()?).ok()??).ok();
        self.site.get().cloned().or_else(saved)
    }

    fn place_file(&self) -> Option<PathBuf> {
        Some(self.options.store.join("places").join(self.holder.place.as_ref()?))
    }
}

/// A target's checkpoints.
pub(crate) struct Checkpoints<'a> {
    pub state: &'a State,
    pub connection: &'a Connection,
    pub shell: &'a Shell,
    pub jobs: &'a Jobs,
    pub report: &'a Reporter,
}

impl Checkpoints<'_> {
    async fn location(&self, backend: &dyn Backend) -> Result<Location> {
        let (provider, has_host_paths) =
            (&self.connection.provider, backend.capabilities().has_host_paths());
        let paths = self.state.options.paths.iter();
        Ok(Location {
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

    /// Runs `operation` on a thread with the history locked. Cancellation stops it only before its
    /// commit.
    pub(super) async fn turn<T: Send + 'static>(
        &self,
        context: &Context,
        operation: impl FnOnce(&mut Work) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let (commit, abandoned) = (Commit::default(), CancellationToken::new());
        let _abandon_on_drop = abandoned.clone().drop_guard();
        let turn = async {
            let backend = self.connection.backend().await?;
            let disk = match self.state.copy.as_ref().and_then(|it| it.disk.clone()) {
                Some(disk) => Box::new(disk),
                None => backend.disk(abandoned.clone())?,
            };
            let mut memory = self.state.memory.clone().lock_owned().await;
            let location = match self.state.site.get() {
                None => Some((self.location(&*backend).await?, self.state.place_file())),
                Some(_) => None,
            };
            // Request the change report now, so that it arrives while the thread takes the locks.
            let asked =
                self.state.site.get().filter(|_| memory.files.index.cursor != 0).map(|site| {
                    disk.expect_news(&site.top_paths(), memory.files.index.cursor);
                    (Instant::now(), memory.history.records.last().map(|it| it.id.clone()))
                });
            let has_job = memory.last_refresh.is_some_and(|moment| self.jobs.ran_since(moment));
            let State { options, site, holder, .. } = self.state;
            let (options, site, holder) = (options.clone(), site.clone(), holder.clone());
            let (shell, report) = (self.shell.carried(), self.report.clone());
            let (context, commit, abandoned) = (context.clone(), commit.clone(), abandoned.clone());
            blocking(move || {
                let waits = || !abandoned.is_cancelled();
                let store = Store::open(&options.store, waits, migrate::run)?;
                if let Some((location, place)) = location {
                    let found =
                        find_site(&store, Site::new(location, &options, &*disk)?, &mut memory)?;
                    let saved = serde_json::to_vec(&found).unwrap_or_default();
                    place.iter().try_for_each(|path| store.write(path, &saved))?;
                    let _ = site.set(found);
                }
                note_connection(&mut memory, &*backend, &*disk)?;
                let lock = lock_history(&store, &mut memory.history, &context, waits)?;
                let has_stale_news = asked.is_some_and(|(moment, last)| {
                    moment.elapsed() > FRESH
                        || last.as_ref() != memory.history.records.last().map(|it| &it.id)
                });
                let mut work = Work {
                    store: &store,
                    site: site.wait(),
                    options: &options,
                    disk: &*disk,
                    memory: &mut memory,
                    shell: &shell,
                    has_job,
                    has_stale_news,
                    context: &context,
                    report: &report,
                    commit: &commit,
                    abandoned: &abandoned,
                    added: Vec::new(),
                };
                let outcome = operation(&mut work);
                work.added.iter().for_each(|it| (holder.observer)(it));
                let (trimmed, has_grown) = (work.trim(), store.has_grown());
                drop((lock, store));
                let swept = || {
                    if has_grown { sweep::if_due(&options, &memory.history.dir) } else { Ok(()) }
                };
                if let Err(why) = trimmed.and_then(|()| swept()) {
                    context.notice(format!("Old checkpoints could not be removed: {why}."));
                }
                outcome
            })
            .await
        };
        Ok(commit.unless_stopped(&context.cancel, turn).await.ok_or(Failure::Interrupted)??)
    }

    /// Runs an operation on the stored checkpoints. The backend is opened only if these settings
    /// have never been used, since only the backend can resolve which files they refer to.
    pub(super) async fn browse<T: Send + 'static>(
        &self,
        context: &Context,
        requester: &Requester,
        operation: impl FnOnce(CheckpointList) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        // A throwaway sandbox has its own history, and a model must not see any other.
        let is_shared = *requester == Requester::Owner || self.connection.throwaway().is_none();
        let site = if is_shared { self.state.known_site() } else { self.state.site.get().cloned() };
        let site = match (site, self.state.copy.clone()) {
            (Some(site), _) => Ok(site),
            (None, Some(copy)) if *requester == Requester::Owner => Err(copy),
            _ => return self.turn(context, |work| operation(work.listing())).await,
        };
        let (options, stop) = (self.state.options.clone(), context.cancel.clone());
        let (mut memory, own) = (self.state.memory.clone().lock_owned().await, context.clone());
        let browsing = blocking(move || {
            let waits = || !stop.is_cancelled();
            let store = Store::open(&options.store, waits, migrate::run)?;
            let site = site.or_else(|CopyOwner { project, name, .. }| {
                let about = WorkspaceRecord::find(&store, &project, &name)?;
                about
                    .map(|it| it.site(&project))
                    .ok_or_else(|| copy_record::missing(&name, &project))
            })?;
            let SessionCache { history, me, .. } = &mut *memory;
            if history.dir != dir_of(&store, &site) {
                *history = History::new(dir_of(&store, &site));
            }
            let _lock = lock_history(&store, history, &own, waits)?;
            operation(CheckpointList { store: &store, site: &site, history, me })
        });
        Ok(context.unless_cancelled(browsing).await??)
    }

    /// When a call or an `exec` last changed the files, if that is known without opening the
    /// backend.
    pub(crate) async fn time_of_the_last_call(&self, context: &Context) -> Option<u64> {
        (self.state.copy.is_some() || self.state.known_site().is_some()).then_some(())?;
        let newest = |listing: CheckpointList| {
            let picked = listing.newest_call(&Requester::Owner, None)?;
            Ok(picked.and_then(|it| Some(it.records.last()?.time)))
        };
        self.browse(context, &Requester::Owner, newest).await.ok()?
    }

    /// Removes a checkpoint. The next sweep deletes its objects, unless another checkpoint holds
    /// them.
    pub(crate) async fn remove(&self, context: &Context, id: &str) -> Result<(), Failure> {
        let id = id.to_owned();
        let remove = move |listing: CheckpointList| {
            let id = listing.find(&id, &Requester::Owner)?.id;
            let mut all = listing.others(&listing.site.family)?;
            all.push(History::read(listing.history.dir.clone())?);
            let Some(history) = all.iter_mut().find(|it| it.find(&id).is_some()) else {
                let why = format!(
                    "the checkpoint {id} is of another backend: remove it with that one's settings"
                );
                return Err(Error::new(ErrorKind::Invalid, why));
            };
            history.remove(listing.store, [&id].into_iter())
        };
        self.browse(context, &Requester::Owner, remove).await
    }
}

pub(super) fn dir_of(store: &Store, site: &Site) -> PathBuf {
    store.dir.join("histories").join(&site.name)
}

/// Opens the site's history. If the project's outer git directory can no longer be found, as when a
/// command has deleted `.git`, its location is taken from the last checkpoint.
pub(super) fn find_site(store: &Store, mut site: Site, memory: &mut SessionCache) -> Result<Site> {
    memory.history = History::read(dir_of(store, &site))?;
    if let Some(last) = memory.history.records.last().filter(|_| site.outer.is_empty()) {
        site.outer = last.outer.clone();
    }
    neighbours::announce(store, &site, &memory.history.dir)?;
    Ok(site)
}

fn note_connection(
    memory: &mut SessionCache,
    backend: &dyn Backend,
    disk: &dyn Disk,
) -> Result<()> {
    let scratch = &backend.facts().scratch_dir;
    if memory.scratch.0 != *scratch {
        memory.has_reconnected = !memory.scratch.0.is_empty();
        memory.scratch = (scratch.clone(), disk.real_path(scratch)?);
    }
    Ok(())
}

/// Locks the history, and reads what other errand processes have added to it.
pub(super) fn lock_history(
    store: &Store,
    history: &mut History,
    context: &Context,
    waits: impl Fn() -> bool,
) -> Result<Lock> {
    let path = history.dir.join("lock");
    if !path.exists() {
        store::make_dir(&history.dir)?;
    }
    let lock = Lock::wait(&path, File::try_lock, waits)?;
    history.refresh()?;
    if history.damaged > 0 {
        let (count, path) = (history.damaged, history.journal());
        context.notice(format!(
            "{} was damaged: {count} of its checkpoints are dropped.",
            path.display()
        ));
        history.compact(store)?;
    }
    Ok(lock)
}
