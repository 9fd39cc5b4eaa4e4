//! What a sandbox keeps on the host.
//!
//! ```text
//! sandboxes/ID/manifest.json   what this is, and the version of this layout
//!              alive.lock      locked for as long as a container runs, on any host
//!              overlay/        or else home/ and workspace/
//!              run-XXXX/       the running container's FIFOs and /tmp
//! locks/ID                     locked while a process starts, joins or removes the sandbox
//! ```

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use errand_core::host::original_descriptor_limit;
use errand_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

/// The version of the layout, of the manifest and of the spawner's orders.
pub const FORMAT: u32 = 1;

/// How often a lock or a FIFO is polled.
pub const PAUSE: Duration = Duration::from_millis(10);

/// Where a container's writes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// All writes go to an overlay directory.
    Overlay,
    /// Writes to `/root` and `/workspace` go to bound directories, and the rest to memory.
    Binds,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub name: String,
    pub persistent: bool,
    pub layout: Layout,
    /// The image of the container that ran last. The remaining fields also describe that container.
    pub image: String,
    /// The image's user, unless that is root.
    #[serde(default)]
    pub user: Option<String>,
    /// The path of the SIF file or directory that it ran.
    #[serde(default)]
    pub image_path: Option<PathBuf>,
    pub fingerprint: String,
    pub host: String,
    /// The pid of `wrapper.sh`.
    #[serde(rename = "warden")]
    pub wrapper: u32,
    pub run: String,
    pub notices: Vec<String>,
}

/// One sandbox's directory. It may not exist.
#[derive(Clone)]
pub struct Store {
    pub id: String,
    pub dir: PathBuf,
    lock_file: PathBuf,
}

impl Store {
    pub fn new(scratch_dir: &Path, id: &str) -> Self {
        let (dir, lock_file) = (scratch_dir.join("sandboxes"), scratch_dir.join("locks"));
        Self { id: id.into(), dir: dir.join(id), lock_file: lock_file.join(id) }
    }

    /// The directories that have a manifest, by id.
    pub fn all(scratch_dir: &Path) -> Vec<Self> {
        let entries = fs::read_dir(scratch_dir.join("sandboxes")).into_iter().flatten().flatten();
        let mut ids: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
        ids.sort();
        let stores = ids.iter().map(|id| Self::new(scratch_dir, id));
        stores.filter(|store| store.manifest_path().exists()).collect()
    }

    /// Waits until no other process starts, joins or removes this sandbox.
    pub async fn lock_exclusively(&self) -> Result<File> {
        self.lock_file.parent().map_or(Ok(()), make_dir)?;
        lock(&self.lock_file).await
    }

    fn manifest_path(&self) -> PathBuf {
        self.dir.join("manifest.json")
    }

    pub fn alive_path(&self) -> PathBuf {
        self.dir.join("alive.lock")
    }

    /// Whether a container is running on this data, or is still being cleaned up.
    pub fn is_alive(&self) -> bool {
        File::open(self.alive_path()).is_ok_and(|file| is_locked(&file))
    }

    pub fn manifest(&self) -> Result<Option<Manifest>> {
        let path = self.manifest_path();
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(at(&path))?,
        };
        errand_core::host::parse_record(&text, FORMAT).map(Some).map_err(|why| {
            let why = format!("{} {why}, or choose another terminal.sandbox", path.display());
            Error::new(ErrorKind::Unavailable, why)
        })
    }

    pub fn record(&self, manifest: &Manifest) -> Result<()> {
        let (path, draft) = (self.manifest_path(), self.dir.join("manifest.new"));
        let write = || {
            fs::write(&draft, serde_json::to_vec_pretty(manifest)?)?;
            fs::rename(&draft, &path)
        };
        write().map_err(at(&path))
    }

    pub fn run_dirs(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let runs = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("run-"));
        runs.map(|entry| entry.path()).collect()
    }

    /// Removes the run directories of containers whose wrapper was killed.
    pub async fn sweep(&self) -> Result<()> {
        for run_dir in self.run_dirs() {
            remove(&run_dir).await?;
        }
        Ok(())
    }
}

pub fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::io(path.display(), &error)
}

pub fn make_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Opens a private file to read and to append to, making it if need be.
pub fn create(path: &Path) -> Result<File> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path).map_err(at(path))
}

/// Waits for a lock, which lasts until every copy of the file is closed.
pub async fn lock(path: &Path) -> Result<File> {
    errand_core::host::lock(path, File::try_lock).await.map_err(|why| {
        let why = format!(
            "cannot lock {}: {why}: put terminal.scratch_dir on a filesystem with locks",
            path.display()
        );
        Error::new(ErrorKind::Unavailable, why)
    })
}

pub fn is_locked(file: &File) -> bool {
    let locked = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let _ = file.unlock();
    locked
}

/// A command that runs its further arguments, and then removes `dir`.
pub fn wrapper(dir: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    let limit = original_descriptor_limit().map(|limit| format!("ulimit -S -n {limit}\n"));
    let script = limit.unwrap_or_default() + include_str!("wrapper.sh");
    command.args(["-c", &script, "errand-wrapper"]).arg(dir);
    command
}

/// Removes a tree, whatever its modes.
pub async fn remove(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let output = wrapper(path).arg("true").stdin(Stdio::null()).output().await.map_err(at(path))?;
    if !path.exists() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let why = format!("cannot remove {}: {}", path.display(), said.lines().next().unwrap_or(""));
    Err(Error::new(ErrorKind::Permission, why))
}

/// The end of Apptainer's log, without its INFO lines and its usage text.
pub fn log_tail(log: &mut File) -> String {
    const MOST_BYTES: u64 = 64 << 10;
    const MOST_WORDS: usize = 150;
    let mut tail = Vec::new();
    let start = log.metadata().map_or(0, |found| found.len().saturating_sub(MOST_BYTES));
    let _ = log.seek(SeekFrom::Start(start));
    let _ = log.take(MOST_BYTES).read_to_end(&mut tail);
    let tail = String::from_utf8_lossy(&tail).replace("\x1b[91m", "").replace("\x1b[0m", "");
    let lines = tail.lines().take_while(|line| !line.starts_with("Options for "));
    let lines = lines.filter(|line| !line.starts_with("INFO:"));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
    words[words.len().saturating_sub(MOST_WORDS)..].join(" ").replace(char::is_control, "")
}
