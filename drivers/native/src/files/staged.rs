//! Atomic writes: the content is written to a temporary file, which then replaces the old content.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use errand_contract::{Condition, Error, WriteRequest, Written, random_hex};
use rustix::fs::{Access, XattrFlags};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::{each_piece, need_regular, open};
use crate::BriefLock;

const MAX_LINKS: usize = 40;

/// The kernel's limit on an extended attribute, and on the list of their names.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// The parent directories that an operation created. Dropping this removes them again.
#[derive(Default)]
pub(super) struct NewDirs(Vec<PathBuf>);

impl NewDirs {
    pub(super) fn above(path: &Path) -> io::Result<Self> {
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|dir| !dir.is_dir()).collect();
        let mut made = Self::default();
        for dir in missing.into_iter().rev() {
            match fs::create_dir(dir) {
                Ok(()) => made.0.push(dir.to_owned()),
                Err(_) if dir.is_dir() => {}
                Err(_) if dir.symlink_metadata().is_ok() => return Err(Errno::NOTDIR.into()),
                Err(error) => return Err(error),
            }
        }
        Ok(made)
    }

    pub(super) fn keep(mut self) -> Written {
        Written::new(std::mem::take(&mut self.0).len())
    }
}

impl Drop for NewDirs {
    fn drop(&mut self) {
        for dir in self.0.iter().rev() {
            let _ = fs::remove_dir(dir);
        }
    }
}

/// A write in progress. Dropping it leaves no trace.
pub(super) struct Staged {
    /// The file to write, with symlinks resolved.
    target: PathBuf,
    old: Option<Metadata>,
    file: File,
    stage: TempPath,
    _draft: Option<TempPath>,
    /// Where to note that the target is being overwritten.
    overwriting: PathBuf,
    dirs: NewDirs,
}

impl Staged {
    pub(super) fn begin(request: &WriteRequest, scratch_dir: &str) -> io::Result<Self> {
        let path = Path::new(&request.path);
        if request.condition == Condition::Absent {
            check(request)?;
        }
        let target = resolve_links(path)?;
        let old = match fs::metadata(&target) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            metadata => Some(metadata?),
        };
        let mut dirs = NewDirs::default();
        if let Some(old) = &old {
            need_regular(&request.path, old)?;
            // A rename would replace even a file that its owner has made read-only.
            rustix::fs::access(&target, Access::WRITE_OK)?;
        } else {
            check(request)?;
            dirs = NewDirs::above(path)?;
        }
        let (unique, scratch_dir) = (random_hex(12), Path::new(scratch_dir));
        let name = format!(".errand-{unique}.tmp");
        let mode = if old.is_some() || request.mode.is_some() { 0o600 } else { 0o666 };
        let start = |stage: PathBuf| {
            let draft = note(scratch_dir.join(format!("draft-x{unique}")), &stage);
            io::Result::Ok((create(stage, mode)?, draft))
        };
        let ((file, stage), _draft) = match start(target.with_file_name(&name)) {
            Err(_) if old.is_some() => start(scratch_dir.join(name)),
            started => started,
        }?;
        let overwriting = scratch_dir.join(format!("overwriting-x{unique}"));
        Ok(Self { target, old, file, stage, _draft, overwriting, dirs })
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    /// Copies the content and modification time of `source`, and its owner if permitted, as `mv`
    /// does. Returns the mode to commit with. That mode keeps a set-id bit only if the user or
    /// group that the bit was for has been kept too.
    pub(super) fn copy_of(&mut self, source: &mut File) -> io::Result<u32> {
        let old = source.metadata()?;
        io::copy(source, &mut self.file)?;
        self.file.set_modified(old.modified()?)?;
        let _ = fchown(&self.file, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(&self.file, None, Some(old.gid())));
        let new = self.file.metadata()?;
        let lost = match (new.uid() == old.uid(), new.gid() == old.gid()) {
            (true, true) => 0,
            (true, false) => 0o2000,
            (false, _) => 0o6000,
        };
        Ok(old.mode() & !lost)
    }

    pub(super) fn commit(mut self, request: &WriteRequest) -> io::Result<Written> {
        let must_hold = matches!(request.condition, Condition::Absent | Condition::Unchanged(_));
        // The lock keeps errand's other writes, in any process, from running between the check and
        // the commit.
        let dir = self.target.parent().filter(|_| must_hold).and_then(|dir| File::open(dir).ok());
        let _lock = dir.as_ref().and_then(BriefLock::on);
        check(request)?;
        let mode = request.mode.or(self.old.as_ref().map(Metadata::mode));
        let mode = mode.map(|mode| Permissions::from_mode(mode & 0o7777));
        match &self.old {
            None => self.rename(mode)?,
            Some(old) => {
                let is_beside = self.stage.parent() == self.target.parent();
                let is_replaced = is_beside
                    && old.nlink() == 1
                    && self.take_identity(old).and_then(|()| self.rename(mode.clone())).is_ok();
                if !is_replaced {
                    self.overwrite(&request.path, mode)?;
                }
            }
        }
        Ok(self.dirs.keep())
    }

    fn rename(&self, mode: Option<Permissions>) -> io::Result<()> {
        mode.map_or(Ok(()), |mode| self.file.set_permissions(mode))?;
        fs::rename(&self.stage, &self.target)
    }

    /// Gives the staged file the old one's owner and extended attributes, access lists included.
    fn take_identity(&self, old: &Metadata) -> io::Result<()> {
        let new = self.file.metadata()?;
        if (new.uid(), new.gid()) != (old.uid(), old.gid()) {
            fchown(&self.file, Some(old.uid()), Some(old.gid()))?;
        }
        let (wanted, present) = (attributes(&self.target)?, attributes(&self.stage)?);
        for (name, _) in present.iter().filter(|(name, _)| wanted.iter().all(|a| a.0 != *name)) {
            rustix::fs::fremovexattr(&self.file, &name[..])?;
        }
        for (name, value) in wanted.iter().filter(|attribute| !present.contains(attribute)) {
            rustix::fs::fsetxattr(&self.file, &name[..], value, XattrFlags::empty())?;
        }
        #[cfg(target_os = "macos")]
        crate::macos::copy_access_list(&File::open(&self.target)?, &self.file)?;
        Ok(())
    }

    fn overwrite(&mut self, path: &str, mode: Option<Permissions>) -> io::Result<()> {
        let mut target = File::options().read(true).write(true).open(&self.target)?;
        let (mut recovery, mut recovery_path) = create(self.stage.with_extension("old"), 0o600)?;
        io::copy(&mut target, &mut recovery)?;
        let _noted = note(self.overwriting.clone(), &self.target);
        if let Err(error) = fill(&mut target, &mut self.file) {
            // Free the staged copy first: restoring the old content may need its space.
            let _ = self.file.set_len(0);
            if fill(&mut target, &mut recovery).is_err() {
                recovery_path.disable_cleanup(true);
                let recovery_path = recovery_path.to_string_lossy();
                return Err(io::Error::other(Error::half_written(path, &recovery_path)));
            }
            return Err(error);
        }
        // Only the owner may chmod. It matters only for a new mode or a cleared set-id bit.
        let _ = mode.map(|mode| target.set_permissions(mode));
        Ok(())
    }
}

/// Copies `source` over `target`. Truncates last, so a full disk cannot take the old blocks.
fn fill(target: &mut File, source: &mut File) -> io::Result<()> {
    source.rewind()?;
    target.rewind()?;
    let length = io::copy(source, target)?;
    target.set_len(length)
}

fn create(path: PathBuf, mode: u32) -> io::Result<(File, TempPath)> {
    let file = File::options().read(true).write(true).create_new(true).mode(mode).open(&path)?;
    Ok((file, TempPath::try_from_path(path)?))
}

/// Tells the cleaner what to undo if errand is killed. `drafts.sh` has the format.
fn note(link: PathBuf, path: &Path) -> Option<TempPath> {
    std::os::unix::fs::symlink(path, &link).and_then(|()| TempPath::try_from_path(link)).ok()
}

/// Follows the symbolic links at `path` and returns the final target, which need not exist.
fn resolve_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(link) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(link);
    }
    Err(Errno::LOOP.into())
}

fn attributes(path: &Path) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = vec![0; MAX_ATTRIBUTE];
    let length = match rustix::fs::listxattr(path, &mut names[..]) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    let read = |name: &[u8]| {
        let mut value = vec![0; MAX_ATTRIBUTE];
        let length = rustix::fs::getxattr(path, name, &mut value[..])?;
        value.truncate(length);
        Ok((name.to_vec(), value))
    };
    names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}

fn check(request: &WriteRequest) -> io::Result<()> {
    let path = &request.path;
    let existing = || match open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(|(file, _)| Some(file)),
    };
    let holds = match request.condition {
        Condition::Absent if fs::symlink_metadata(path).is_ok() => return Err(Errno::EXIST.into()),
        Condition::Unchanged(wanted) => {
            let mut hasher = Sha256::new();
            let hash = |file| {
                each_piece(file, |piece| {
                    hasher.update(piece);
                    true
                })
            };
            existing()?.map(hash).transpose()?.is_some() && hasher.finalize()[..] == wanted
        }
        Condition::Plain => {
            let mut start = Vec::new();
            if let Some(file) = existing()? {
                file.take(Condition::PLAIN_BYTES as u64).read_to_end(&mut start)?;
            }
            Condition::is_plain(&start)
        }
        _ => true,
    };
    if holds { Ok(()) } else { Err(io::Error::other(Error::changed(path))) }
}
