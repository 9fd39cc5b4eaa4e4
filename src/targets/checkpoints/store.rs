//! The directory on the host that holds all checkpoints. `docs/checkpoints.md` has its layout.
//!
//! An object is named by the hash of its content, and is verified whenever it is read. Readers and
//! writers hold a shared lock on the file `lock`. Only a sweep, which holds it exclusively, removes
//! an undamaged object.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use errand_core::disk::Data;
use errand_core::{Error, ErrorKind, Result, random_hex};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

const FORMAT: &str = "2";
/// The older format, which [`Store::open`] migrates.
const OLD_FORMAT: &str = "1";

/// A larger file is streamed rather than read into memory.
const SMALL_FILE: u64 = 1 << 20;
/// How much of a large file is copied at once.
const PIECE: u64 = 4 << 20;
/// Up to this many files are synced one by one, to avoid waiting for the whole filesystem.
#[cfg(target_os = "linux")]
const FEW: usize = 32;

pub(super) type Hash = [u8; 32];

/// The store, locked.
pub(super) struct Store {
    pub dir: PathBuf,
    /// The bytes that have been added and not yet noted in the file `added`.
    added: AtomicU64,
    _lock: Lock,
}

impl Store {
    /// Opens the store with a shared lock. It waits for a running sweep as long as `waits` returns
    /// true. A store in the old format is passed to `migrate` first.
    pub(super) fn open(
        dir: &Path,
        waits: impl Fn() -> bool,
        migrate: fn(&Self) -> Result<Vec<PathBuf>>,
    ) -> Result<Self> {
        let format = dir.join("format");
        if !format.exists() {
            make_dir(&dir.join("drafts"))?;
            place(draft(dir, b"0\n")?, &dir.join("size"))?;
            write_format(dir)?;
        }
        let about = fs::metadata(dir).map_err(at(dir))?;
        if about.uid() != rustix::process::geteuid().as_raw() {
            let why = "belongs to another user: set terminal.sandbox_dir to a directory of yours";
            return Err(Error::new(ErrorKind::Permission, format!("{} {why}", dir.display())));
        } else if about.mode() & 0o077 != 0 {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o700)).map_err(at(dir))?;
        }
        let read_format = || fs::read_to_string(&format).map_err(at(&format));
        let found = read_format()?;
        if found.trim() == OLD_FORMAT {
            let store = Self::open_exclusive(dir, &waits)?;
            if read_format()?.trim() == OLD_FORMAT {
                let spent = migrate(&store)?;
                write_format(dir)?;
                spent.iter().for_each(|path| drop(fs::remove_file(path)));
            }
        } else if found.trim() != FORMAT {
            let why = format!(
                "the checkpoints in {} have format {:.20}, and this errand knows format {FORMAT}: \
                 upgrade errand, or move that directory away",
                dir.display(),
                found.trim()
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        let lock = Lock::wait(&dir.join("lock"), File::try_lock_shared, waits)?;
        Ok(Self { dir: dir.into(), added: 0.into(), _lock: lock })
    }

    /// Opens the store with an exclusive lock, for a sweep or a migration.
    pub(super) fn open_exclusive(dir: &Path, waits: impl Fn() -> bool) -> Result<Self> {
        let lock = Lock::wait(&dir.join("lock"), File::try_lock, waits)?;
        Ok(Self { dir: dir.into(), added: 0.into(), _lock: lock })
    }

    pub(super) fn path_of(&self, hash: &Hash) -> PathBuf {
        let name = hex::encode(hash);
        self.dir.join("objects").join(&name[..2]).join(&name[2..])
    }

    /// Counts added bytes. The total decides when the next sweep is due.
    pub(super) fn count(&self, bytes: u64) {
        self.added.fetch_add(bytes, Relaxed);
    }

    pub(super) fn has_grown(&self) -> bool {
        self.added.load(Relaxed) > 0
    }

    pub(super) fn free_bytes(&self) -> u64 {
        let about = rustix::fs::statvfs(&self.dir);
        about.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize))
    }

    /// Stores an object. It is written in place, which takes half as long as writing and renaming.
    /// An object that a killed errand left incomplete has the wrong length, and is replaced.
    pub(super) fn put(&self, content: &[u8]) -> Result<Hash> {
        let (hash, size) = (Sha256::digest(content).into(), content.len() as u64);
        let path = self.path_of(&hash);
        match private().write(true).create_new(true).open(&path) {
            Ok(mut file) => file.write_all(content).map_err(at(&path))?,
            Err(_) if fs::metadata(&path).is_ok_and(|it| it.len() == size) => return Ok(hash),
            Err(_) => drop(place(draft(&self.dir, content)?, &path)?),
        }
        self.count(size);
        Ok(hash)
    }

    /// Stores a file that is expected to have `size` bytes, and returns its hash and its real size.
    /// `advance` is called for each piece, and can stop the copy by returning an error.
    pub(super) fn put_data(
        &self,
        mut data: Data,
        size: u64,
        advance: &dyn Fn(u64) -> Result<()>,
    ) -> Result<(Hash, u64)> {
        let mut start = Vec::new();
        if size < SMALL_FILE {
            start.reserve(size as usize + 1);
            let read = data.by_ref().take(SMALL_FILE).read_to_end(&mut start);
            let size = read.map_err(|why| Error::io("a file of the project", &why))? as u64;
            if size < SMALL_FILE {
                return advance(size).and_then(|()| Ok((self.put(&start)?, size)));
            }
        }
        let (mut copy, failed) = (draft(&self.dir, &start)?, at(&self.dir));
        let (reader, (grown, growth)) = (copy.reopen().map_err(&failed)?, mpsc::channel());
        let (hash, size) = std::thread::scope(|scope| {
            let hashing = std::thread::Builder::new()
                .spawn_scoped(scope, || hash_while_written(&reader, growth));
            let (hashing, mut count) = (hashing.map_err(&failed)?, start.len() as u64);
            loop {
                let _ = grown.send(count);
                advance(count)?;
                count = data.copy_to(copy.as_file_mut(), PIECE).map_err(&failed)?;
                if count == 0 {
                    drop(grown);
                    return hashing.join().map_err(|_| damaged(&self.dir))?.map_err(&failed);
                }
            }
        })?;
        let path = self.path_of(&hash);
        if !fs::metadata(&path).is_ok_and(|it| it.len() == size) {
            place(copy, &path)?;
            self.count(size);
        }
        Ok((hash, size))
    }

    pub(super) fn get(&self, hash: &Hash) -> Result<Vec<u8>> {
        let path = self.path_of(hash);
        match fs::read(&path) {
            Ok(content) if Sha256::digest(&content)[..] == *hash => Ok(content),
            read => Err(self.discard(&path, read.err())),
        }
    }

    /// Verifies an object's hash without loading the object into memory.
    pub(super) fn check(&self, hash: &Hash) -> Result<()> {
        let path = self.path_of(hash);
        match File::open(&path).and_then(hash_of) {
            Ok(found) if found == *hash => Ok(()),
            read => Err(self.discard(&path, read.err())),
        }
    }

    /// Opens an object without verifying it. The caller must have checked it already.
    pub(super) fn data(&self, hash: &Hash) -> Result<Data<'static>> {
        let path = self.path_of(hash);
        File::open(&path).map(|file| Data::File(file.take(u64::MAX))).map_err(at(&path))
    }

    /// Removes a damaged object, so that the next checkpoint fetches its content again.
    fn discard(&self, path: &Path, why: Option<io::Error>) -> Error {
        if let Some(why) = why.filter(|why| why.kind() != io::ErrorKind::NotFound) {
            return at(path)(why);
        }
        let begun = self.begin_generation().map(|()| fs::remove_file(path));
        begun.err().unwrap_or_else(|| damaged(path))
    }

    /// Returns once these files and their directory entries would survive a power cut.
    pub(super) fn sync(&self, files: &[PathBuf]) -> Result<()> {
        #[cfg(target_os = "linux")]
        if files.len() > FEW {
            let synced = File::open(&self.dir).and_then(|dir| Ok(rustix::fs::syncfs(dir)?));
            return synced.map_err(at(&self.dir));
        }
        let all = files.iter().flat_map(|file| file.ancestors().take(3));
        let mut all = std::collections::BTreeSet::from_iter(all).into_iter().rev();
        all.try_for_each(|path| File::open(path).and_then(|it| it.sync_all()).map_err(at(path)))
    }

    /// A token that changes before any object is removed.
    pub(super) fn generation(&self) -> Vec<u8> {
        fs::read(self.dir.join("era")).unwrap_or_default()
    }

    pub(super) fn begin_generation(&self) -> Result<()> {
        place(draft(&self.dir, random_hex(16).as_bytes())?, &self.dir.join("era")).map(drop)
    }

    /// Records the store's size after a sweep, and resets the count of added bytes.
    pub(super) fn note_size(&self, bytes: u64) -> Result<()> {
        place(draft(&self.dir, b"")?, &self.dir.join("added"))?;
        place(draft(&self.dir, format!("{bytes}\n").as_bytes())?, &self.dir.join("size")).map(drop)
    }

    /// Replaces a file atomically, even if the power is cut.
    pub(super) fn replace(&self, path: &Path, content: &[u8]) -> Result<()> {
        let draft = draft(&self.dir, content)?;
        draft.as_file().sync_all().map_err(at(path))?;
        place(draft, path).map(drop)
    }

    /// Writes a file other than an object, with its checksum on the first line.
    pub(super) fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        let sealed = [hex::encode(Sha256::digest(content)).as_bytes(), b"\n", content].concat();
        self.count(sealed.len() as u64);
        place(draft(&self.dir, &sealed)?, path).map(drop)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Errors are ignored, since the next sweep corrects the count.
        if let added @ 1.. = self.added.load(Relaxed)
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

fn write_format(dir: &Path) -> Result<()> {
    let format = dir.join("format");
    place(draft(dir, format!("{FORMAT}\n").as_bytes())?, &format)?.sync_all().map_err(at(&format))
}

fn hash_of(mut file: impl Read) -> io::Result<Hash> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().into()),
            count => hasher.update(&buffer[..count]),
        }
    }
}

/// Hashes `file` while it is written. Each message says how many more bytes it has.
fn hash_while_written(file: &File, growth: mpsc::Receiver<u64>) -> io::Result<(Hash, u64)> {
    let (mut hasher, mut buffer, mut done) = (Sha256::new(), vec![0; 256 << 10], 0);
    for more in growth {
        let end = done + more;
        while done < end {
            let count = buffer.len().min((end - done) as usize);
            file.read_exact_at(&mut buffer[..count], done)?;
            hasher.update(&buffer[..count]);
            done += count as u64;
        }
    }
    Ok((hasher.finalize().into(), done))
}

pub(super) fn private() -> OpenOptions {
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

/// A lock on a file. It is released on drop, or when the process ends.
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
                Err(_) if waits() => std::thread::sleep(Duration::from_millis(1)),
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
