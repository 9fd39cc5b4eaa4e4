//! Reads a tree that a sandbox has written, and may still be writing.
//!
//! Each name is opened relative to its directory, and no link is followed. So the sandbox cannot lead
//! the walk to a file outside the tree.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::fs::{
    self as sys, AtFlags, Dir, FileType, Mode, OFlags, Stat, StatxAttributes, StatxFlags,
};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::scratch::is_a_scratch_directory;

/// The kernel stamps files with a clock that may lag by this much.
const TICK: Duration = Duration::from_millis(10);
/// Linux's limit on an extended attribute's value, and on the list of their names.
const MAX_ATTRIBUTE: usize = 64 << 10;

pub(super) type Attributes = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) struct Entry {
    /// The path relative to the top of the tree. It is empty for the top itself.
    pub path: PathBuf,
    pub stat: Stat,
    /// The directory that holds it. For a directory, this is that directory itself.
    directory: Arc<OwnedFd>,
}

impl Entry {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    pub fn open(&self) -> io::Result<File> {
        if self.kind() == FileType::Directory {
            return Ok(self.directory.try_clone()?.into());
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(sys::openat(&*self.directory, self.name(), flags, Mode::empty())?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(Errno::NOENT.into()) }
    }

    pub fn link_target(&self) -> io::Result<PathBuf> {
        let target = sys::readlinkat(&*self.directory, self.name(), Vec::new())?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }
}

pub(super) fn attributes(file: impl AsFd) -> io::Result<Attributes> {
    // Most files have no attributes, so check with a tiny buffer before allocating a large one.
    if matches!(sys::flistxattr(&file, &mut [0u8; 1]), Ok(0) | Err(Errno::NOTSUP)) {
        return Ok(Vec::new());
    }
    let mut buffer = vec![0; MAX_ATTRIBUTE];
    let length = sys::flistxattr(&file, &mut buffer[..])?;
    let names = buffer[..length].to_vec();
    let read = |name: &[u8]| {
        let length = sys::fgetxattr(&file, name, &mut buffer[..])?;
        Ok((name.to_vec(), buffer[..length].to_vec()))
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}

/// Adds the path to an error.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |why| {
        let cause = errand_contract::plain_cause(&why);
        io::Error::new(why.kind(), format!("/{:.300}: {cause}", path.to_string_lossy()))
    }
}

pub(super) fn is_a_mount(directory: impl AsFd, path: impl rustix::path::Arg) -> bool {
    let found = sys::statx(directory, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    found.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Visits each entry under `top`, and each directory before its contents. It skips other mounts. It
/// also skips sockets, since no program would listen on a copy, and errand's scratch directories,
/// which belong to one connection.
pub(super) fn walk(top: &Path, mut visit: impl FnMut(Entry) -> io::Result<()>) -> io::Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut pending = vec![(None::<Arc<OwnedFd>>, PathBuf::new())];
    while let Some((parent, path)) = pending.pop() {
        let opened = match (&parent, path.file_name()) {
            (Some(parent), Some(name)) => sys::openat(&**parent, name, flags, Mode::empty()),
            _ => sys::open(top.join("."), flags, Mode::empty()),
        };
        let directory = match opened {
            Err(Errno::NOENT) if parent.is_some() => continue,
            opened => Arc::new(opened.map_err(|why| at(&path)(why.into()))?),
        };
        let stat = sys::fstat(&*directory)?;
        visit(Entry { path: path.clone(), stat, directory: directory.clone() })?;
        for item in Dir::read_from(&*directory)? {
            let item = item?;
            let name = OsStr::from_bytes(item.file_name().to_bytes());
            if name == "." || name == ".." || is_a_mount(&*directory, name) {
                continue;
            }
            let path = path.join(name);
            let stat = match sys::statat(&*directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => stat.map_err(|why| at(&path)(why.into()))?,
            };
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory if is_a_scratch_directory(name) => {}
                FileType::Directory => pending.push((Some(directory.clone()), path)),
                FileType::Socket => {}
                _ => visit(Entry { path, stat, directory: directory.clone() })?,
            }
        }
    }
    Ok(())
}

/// Removes all that a walk of `top` finds, but for the directories that hold a mount.
pub fn empty(top: &Path) -> io::Result<()> {
    let mut directories = Vec::new();
    walk(top, |entry| match entry.kind() {
        FileType::Directory => {
            directories.push(top.join(entry.path));
            Ok(())
        }
        _ => Ok(sys::unlinkat(&*entry.directory, entry.name(), AtFlags::empty())?),
    })?;
    directories.iter().skip(1).rev().for_each(|it| _ = std::fs::remove_dir(it));
    Ok(())
}

/// Returns a digest of the tree's metadata, without reading any file. It changes whenever the tree
/// does, except for writes through a memory map that was already open.
pub fn fingerprint(top: &Path) -> io::Result<String> {
    let (mut digest, mut newest) = (Sha256::new(), Duration::ZERO);
    walk(top, |Entry { path, stat, .. }| {
        let changed = Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32);
        newest = newest.max(changed);
        digest.update(path.as_os_str().as_bytes());
        digest.update(format!("\0{} {} {changed:?}\0", stat.st_ino, stat.st_size));
        Ok(())
    })?;
    // Wait for the clock's next tick, so that a later change gets a different timestamp.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    std::thread::sleep((newest + TICK).saturating_sub(now).min(TICK));
    Ok(hex::encode(digest.finalize()))
}
