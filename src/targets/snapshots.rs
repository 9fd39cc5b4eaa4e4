//! The host's records of snapshots. The driver keeps the files.
//!
//! Each record is a file in the `snapshots` directory of errand's state. Format 1 is [`Record`].
//! `ID.json` is a permanent snapshot. `ID.tmp` is one that is not yet complete, or that was taken
//! only for forks, and it is removed once nobody holds it. A session holds a shared lock on the
//! file while it takes the snapshot or runs from it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use errand_core::{Error, ErrorKind, Provider, Result, Settings, keys, random_hex};
use serde::{Deserialize, Serialize};

use super::Target;

const FORMAT: u32 = 1;
/// The prefix of a snapshot's id. No checkpoint's id starts with it.
pub(crate) const PREFIX: &str = "snap-";

/// The whole filesystem and the shell state of a sandbox, as they were at one moment.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// What `terminal.snapshot` and [`Session::fork`](crate::Session::fork) take.
    pub id: String,
    /// When it was taken, in seconds since 1970.
    pub time: f64,
    /// The note that it was given.
    pub label: String,
    /// The `terminal.sandbox` that it was taken of.
    pub sandbox: String,
}

#[derive(Deserialize, Serialize)]
struct Record {
    format: u32,
    #[serde(flatten)]
    snapshot: Snapshot,
    backend: String,
    endpoint: String,
    #[serde(with = "hex")]
    shell: Vec<u8>,
}

/// The snapshots of one backend.
#[derive(Clone)]
pub(crate) struct Snapshots {
    directory: PathBuf,
    backend: &'static str,
    provider: Arc<dyn Provider>,
}

/// Keeps a snapshot from being removed.
pub(crate) struct Hold {
    snapshots: Snapshots,
    record: Record,
    lock: File,
}

/// The last snapshot that was taken for forks, and when that began.
pub(crate) type ForkSnapshot = tokio::sync::Mutex<Option<(Instant, String)>>;

impl Hold {
    pub(crate) fn id(&self) -> &str {
        &self.record.snapshot.id
    }

    /// Releases the hold. If the snapshot was only for forks, the last holder removes it.
    pub(crate) async fn release(self) {
        let _ = self.lock.unlock();
        self.snapshots.sweep_one(&self.snapshots.file(self.id(), "tmp")).await;
    }
}

impl Snapshots {
    pub(crate) fn new(
        settings: &Settings,
        backend: &'static str,
        provider: Arc<dyn Provider>,
    ) -> Result<Self> {
        Ok(Self { directory: settings.state_dir()?.join("snapshots"), backend, provider })
    }

    fn file(&self, id: &str, extension: &str) -> PathBuf {
        self.directory.join(format!("{id}.{extension}"))
    }

    fn files(&self, extension: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
        let paths =
            fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|it| it.path());
        paths.filter(move |it| it.extension().is_some_and(|it| it == extension))
    }

    fn open(&self, path: &Path) -> Result<(File, Record)> {
        let id = path.file_stem().unwrap_or_default().to_string_lossy();
        let file = File::open(path).map_err(|_| no_such(&id))?;
        let json = io::read_to_string(&file).unwrap_or_default();
        let why = match errand_core::host::parse_record::<Record>(json.as_bytes(), FORMAT) {
            Ok(record) if record.backend == self.backend => return Ok((file, record)),
            Ok(record) => format!("was taken on the {} backend: use that one", record.backend),
            Err(why) => format!("{why} ({})", path.display()),
        };
        Err(Error::new(ErrorKind::Invalid, format!("the snapshot {id} {why}")))
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        let digits = id
            .strip_prefix(PREFIX)
            .filter(|it| it.len() == 12 && it.bytes().all(|it| it.is_ascii_hexdigit()));
        digits.map(|_| self.file(id, "json")).ok_or_else(|| no_such(id))
    }

    pub(crate) fn hold(&self, id: &str) -> Result<Hold> {
        self.hold_file(&self.path(id)?)
    }

    fn hold_file(&self, path: &Path) -> Result<Hold> {
        let (lock, record) = self.open(path)?;
        // A session that removes a snapshot locks its file exclusively, and then unlinks it.
        if lock.try_lock_shared().is_err() || lock.metadata().is_ok_and(|it| it.nlink() == 0) {
            return Err(no_such(&record.snapshot.id));
        }
        Ok(Hold { snapshots: self.clone(), record, lock })
    }

    /// The newest first.
    pub(crate) async fn list(&self) -> Vec<Snapshot> {
        self.sweep().await;
        let mut all = Vec::from_iter(
            self.files("json").filter_map(|it| Some(self.open(&it).ok()?.1.snapshot)),
        );
        all.sort_by(|one, other| other.time.total_cmp(&one.time));
        all
    }

    pub(crate) async fn remove(&self, id: &str) -> Result<()> {
        self.remove_file(&self.path(id)?).await
    }

    async fn remove_file(&self, path: &Path) -> Result<()> {
        let (lock, Record { snapshot: Snapshot { id, .. }, endpoint, .. }) = self.open(path)?;
        if lock.try_lock().is_err() {
            let why = format!("a session that was started from {id} is still open: close it first");
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        match self.provider.remove_snapshot(&id).await {
            Err(why) if why.kind() != ErrorKind::NotFound => return Err(why),
            Err(_) if self.provider.endpoint().await.is_ok_and(|it| it != endpoint) => {
                let why = format!("the snapshot {id} is not here: use the config for {endpoint}");
                return Err(Error::new(ErrorKind::Invalid, why));
            }
            _ => {}
        }
        fs::remove_file(path).map_err(|why| Error::io(path.display(), &why))
    }

    /// Removes the temporary snapshots that killed errand processes have left behind.
    async fn sweep(&self) {
        for path in self.files("tmp") {
            self.sweep_one(&path).await;
        }
    }

    async fn sweep_one(&self, path: &Path) {
        if let Err(why) = self.remove_file(path).await {
            tracing::debug!("a snapshot for forks stays: {why}");
        }
    }

    /// Takes a snapshot with a `.tmp` record. The record is written first, so that a failure can be
    /// cleaned up.
    async fn take(&self, target: &Target, label: &str) -> Result<Hold> {
        if !self.provider.takes(&keys::SNAPSHOT) {
            return Err(none_here(self.backend));
        }
        self.sweep().await;
        let backend = target.connection.backend().await?;
        target.shell.log_in(&*backend).await?;
        let snapshot = Snapshot {
            id: format!("{PREFIX}{}", random_hex(12)),
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_secs_f64(),
            label: label.into(),
            sandbox: target.connection.sandbox().into(),
        };
        let (path, endpoint) = (self.file(&snapshot.id, "tmp"), self.provider.endpoint().await?);
        let shell = target.shell.carried()();
        let record =
            Record { format: FORMAT, snapshot, backend: self.backend.into(), endpoint, shell };
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            file.lock_shared()?;
            file.write_all(&serde_json::to_vec(&record)?).map(|()| file)
        };
        let lock = write().map_err(|why| Error::io(path.display(), &why))?;
        let hold = Hold { snapshots: self.clone(), record, lock };
        match self.provider.snapshot(&*backend, hold.id()).await {
            Ok(()) => Ok(hold),
            Err(why) => {
                hold.release().await;
                Err(why)
            }
        }
    }

    pub(crate) async fn create(&self, target: &Target, label: &str) -> Result<Snapshot> {
        let _turn = target.for_forks.lock().await;
        let Hold { record: Record { snapshot, .. }, lock: _lock, .. } =
            self.take(target, label).await?;
        let path = self.file(&snapshot.id, "json");
        fs::rename(path.with_extension("tmp"), &path)
            .map_err(|why| Error::io(path.display(), &why))?;
        Ok(snapshot)
    }

    /// A snapshot of the sandbox as it is now. Forks that are asked for together share one.
    pub(crate) async fn for_a_fork(&self, target: &Target) -> Result<Hold> {
        let asked = Instant::now();
        let mut last = target.for_forks.lock().await;
        let recent = last.as_ref().filter(|it| it.0 >= asked);
        if let Some(hold) = recent.and_then(|it| self.hold_file(&self.file(&it.1, "tmp")).ok()) {
            return Ok(hold);
        }
        let began = Instant::now();
        let hold = self.take(target, "").await?;
        *last = Some((began, hold.id().into()));
        Ok(hold)
    }
}

impl Target {
    /// Makes a target that has not been opened start from a snapshot.
    pub(crate) fn start_from(&self, hold: Hold) {
        self.connection.start_from(hold.id());
        self.shell.inherit(&hold.record.shell);
        *self.origin.lock() = Some(hold);
    }
}

fn no_such(id: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no snapshot {id:.60}: `errand snapshot list` shows them"),
    )
}

pub(crate) fn none_here(backend: &str) -> Error {
    let why = format!(
        "this {backend} sandbox has no snapshots: they need Docker or Podman without Compose, \
         Singularity, or terminal.confined_image"
    );
    Error::new(ErrorKind::Unsupported, why)
}
