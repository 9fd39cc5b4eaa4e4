//! The directory on the host that holds all checkpoints. `docs/checkpoints.md` has its layout.
//!
//! A file appears by a rename, so a killed errand leaves nothing half written. Whoever reads or adds
//! holds `lock` shared, and only a sweep, which holds it alone, removes an object.

use std::cell::Cell;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_core::{Error, ErrorKind, Result, random_hex};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

const FORMAT: &str = "1";

pub(super) type Hash = [u8; 32];

/// The store, locked.
pub(super) struct Store {
    pub dir: PathBuf,
    /// The bytes that have been added and not yet noted in the file `added`.
    added: Cell<u64>,
    _lock: Lock,
}

impl Store {
    /// Waits for a sweep to end, for as long as `waits` says so.
    pub(super) fn open(dir: &Path, waits: impl Fn() -> bool) -> Result<Self> {
        let format = dir.join("format");
        if !format.exists() {
            make_dir(&dir.join("drafts"))?;
            place(draft(dir, format!("{FORMAT}\n").as_bytes())?, &format)?;
        }
        let about = fs::metadata(dir).map_err(at(dir))?;
        if about.uid() != rustix::process::geteuid().as_raw() {
            let why = "belongs to another user: set terminal.sandbox_dir to a directory of yours";
            return Err(Error::new(ErrorKind::Permission, format!("{} {why}", dir.display())));
        } else if about.mode() & 0o077 != 0 {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o700)).map_err(at(dir))?;
        }
        let found = fs::read_to_string(&format).map_err(at(&format))?;
        if found.trim() != FORMAT {
            let why = format!(
                "the checkpoints in {} have format {:.20}, and this errand knows format {FORMAT}: \
                 upgrade errand, or move that directory away",
                dir.display(),
                found.trim()
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        let lock = Lock::wait(&dir.join("lock"), File::try_lock_shared, waits)?;
        Ok(Self { dir: dir.into(), added: Cell::new(0), _lock: lock })
    }

    /// The store for a sweep, once all others have let go of it.
    pub(super) fn alone(dir: &Path, waits: impl Fn() -> bool) -> Result<Self> {
        let lock = Lock::wait(&dir.join("lock"), File::try_lock, waits)?;
        Ok(Self { dir: dir.into(), added: Cell::new(0), _lock: lock })
    }

    pub(super) fn path_of(&self, hash: &Hash) -> PathBuf {
        let name = hex::encode(hash);
        self.dir.join("objects").join(&name[..2]).join(&name[2..])
    }

    pub(super) fn put(&self, content: &[u8]) -> Result<Hash> {
        let hash = Sha256::digest(content).into();
        let path = self.path_of(&hash);
        if !fs::metadata(&path).is_ok_and(|it| it.len() == content.len() as u64) {
            place(draft(&self.dir, content)?, &path)?;
            self.added.set(self.added.get() + content.len() as u64);
        }
        Ok(hash)
    }

    /// A damaged object is removed, so that the next checkpoint fetches its content again.
    pub(super) fn get(&self, hash: &Hash) -> Result<Vec<u8>> {
        let path = self.path_of(hash);
        match fs::read(&path) {
            Ok(content) if Sha256::digest(&content)[..] == *hash => return Ok(content),
            Err(why) if why.kind() != io::ErrorKind::NotFound => return Err(at(&path)(why)),
            _ => {}
        }
        self.begin_era()?;
        let _ = fs::remove_file(&path);
        Err(damaged(&path))
    }

    /// It changes before any object is removed.
    pub(super) fn era(&self) -> Vec<u8> {
        fs::read(self.dir.join("era")).unwrap_or_default()
    }

    pub(super) fn begin_era(&self) -> Result<()> {
        place(draft(&self.dir, random_hex(16).as_bytes())?, &self.dir.join("era")).map(drop)
    }

    /// After a sweep.
    pub(super) fn note_size(&self, bytes: u64) -> Result<()> {
        place(draft(&self.dir, b"")?, &self.dir.join("added"))?;
        place(draft(&self.dir, format!("{bytes}\n").as_bytes())?, &self.dir.join("size")).map(drop)
    }

    /// Writes a file that is no object, with its checksum on the first line.
    pub(super) fn write(&self, path: &Path, content: &[u8]) -> Result<File> {
        let sealed = [hex::encode(Sha256::digest(content)).as_bytes(), b"\n", content].concat();
        self.added.set(self.added.get() + sealed.len() as u64);
        place(draft(&self.dir, &sealed)?, path)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // A sweep corrects what is missed here.
        if let added @ 1.. = self.added.get()
            && let Ok(mut file) = private().append(true).open(self.dir.join("added"))
        {
            let _ = file.write_all(format!("{added}\n").as_bytes());
        }
    }
}

/// What [`Store::write`] wrote. `None` if it is missing or damaged.
pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let sealed = match fs::read(path) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(at(path))?,
    };
    let Some((sum, content)) = sealed.split_at_checked(65) else { return Ok(None) };
    Ok((sum[..64] == *hex::encode(Sha256::digest(content)).as_bytes()).then(|| content.into()))
}

/// The paths in a directory, sorted. A missing directory has none.
pub(super) fn paths_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(at(dir))?,
    };
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(at(dir))?;
    paths.sort();
    Ok(paths)
}

pub(super) fn damaged(path: &Path) -> Error {
    let why = format!("the stored copy {} is damaged: use another checkpoint", path.display());
    Error::new(ErrorKind::Other, why)
}

pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |why| Error::io(format_args!("the checkpoint store, {}", path.display()), &why)
}

pub(super) fn make_dir(dir: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(at(dir))
}

fn private() -> OpenOptions {
    File::options().create(true).mode(0o600).clone()
}

fn draft(store: &Path, content: &[u8]) -> Result<NamedTempFile> {
    let dir = store.join("drafts");
    let mut file = match NamedTempFile::new_in(&dir) {
        Ok(file) => file,
        Err(_) => make_dir(&dir).and_then(|()| NamedTempFile::new_in(&dir).map_err(at(&dir)))?,
    };
    file.as_file_mut().write_all(content).map_err(at(&dir))?;
    Ok(file)
}

fn place(draft: NamedTempFile, path: &Path) -> Result<File> {
    draft.persist(path).or_else(|failed| {
        make_dir(&path.with_file_name(""))?;
        failed.file.persist(path).map_err(|failed| at(path)(failed.error))
    })
}

/// A lock on a file, which ends with the process at the latest.
pub(super) struct Lock(pub File);

impl Lock {
    pub(super) fn wait(
        path: &Path,
        attempt: fn(&File) -> Result<(), TryLockError>,
        waits: impl Fn() -> bool,
    ) -> Result<Self> {
        let file = private().read(true).write(true).open(path).map_err(at(path))?;
        loop {
            match attempt(&file) {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(why)) => return Err(at(path)(why)),
                Err(_) if waits() => std::thread::sleep(Duration::from_millis(3)),
                Err(_) => return Err(at(path)(io::Error::other("another errand holds it"))),
            }
        }
    }
}

impl Drop for Lock {
    /// Closing the file is not enough, since a child that was just forked holds it too.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
