//! Reads and changes the host's files at paths that a command controls.
//!
//! A command can swap any directory for a link at any moment. So each function opens the parent one
//! name at a time, follows no link, and works relative to that. Paths are absolute and resolved.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

pub use errand_native::disk::real;
use rustix::fs::{self as sys, AtFlags, FileType, Mode, OFlags, RawMode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The most bytes that are read of a file. No settings file is larger.
const MAX_CONTENT: u64 = 1 << 20;

const PLAINLY: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);
#[cfg(target_os = "linux")]
const DIRECTORY: OFlags = PLAINLY.union(OFlags::DIRECTORY).union(OFlags::PATH);
#[cfg(not(target_os = "linux"))]
const DIRECTORY: OFlags = PLAINLY.union(OFlags::DIRECTORY);

/// What a path holds, if that is no directory.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Content {
    File(Vec<u8>),
    Link(Vec<u8>),
    /// A file that is too large, unreadable or not regular, identified by its inode and ctime.
    Other(u64, i64, i64),
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Version {
    pub content: Content,
    pub mode: u32,
    pub owner: (u32, u32),
}

/// A short name for a path or a content. Stored names are made with it, so it must not change.
pub fn digest(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..8])
}

/// Reads a regular file of up to `most` bytes. This is the only function here that follows links.
pub fn read_through_links(path: &Path, most: u64) -> Option<Vec<u8>> {
    let file = sys::open(path, PLAINLY - OFlags::NOFOLLOW, Mode::empty()).ok()?;
    read_all(file.into(), most)
}

fn read_all(file: File, most: u64) -> Option<Vec<u8>> {
    let size = file.metadata().ok().filter(|it| it.is_file() && it.len() <= most)?.len();
    let mut content = Vec::with_capacity(size as usize + 1);
    file.take(most).read_to_end(&mut content).ok().map(|_| content)
}

/// Opens the parent directory of `path` without following links. Also returns the file name.
fn parent(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let step = |dir, name| sys::openat(dir, name, DIRECTORY, Mode::empty());
    Ok((dir.iter().skip(1).try_fold(sys::open("/", DIRECTORY, Mode::empty())?, step)?, name))
}

/// Reads the file at `path`. Returns `None` if it is missing or is a directory.
#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
pub(crate) fn read(path: &Path) -> Option<Version> {
    let (dir, name) = parent(path).ok()?;
    let about = sys::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    let content = match FileType::from_raw_mode(about.st_mode) {
        FileType::Directory => return None,
        FileType::Symlink => {
            Some(Content::Link(sys::readlinkat(&dir, name, []).ok()?.into_bytes()))
        }
        FileType::RegularFile => match sys::openat(&dir, name, PLAINLY, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => return None,
            file => file.ok().and_then(|it| read_all(it.into(), MAX_CONTENT)).map(Content::File),
        },
        _ => None,
    };
    let other =
        Content::Other(about.st_ino as u64, about.st_ctime as i64, about.st_ctime_nsec as i64);
    let (mode, owner) = (about.st_mode as u32 & 0o777, (about.st_uid, about.st_gid));
    Some(Version { content: content.unwrap_or(other), mode, owner })
}

/// Overwrites a file in place. It keeps its inode, so a mount over it survives.
pub(crate) fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let (dir, name) = parent(path)?;
    let mut file = File::from(sys::openat(dir, name, PLAINLY | OFlags::WRONLY, Mode::empty())?);
    file.write_all(content)?;
    file.set_len(content.len() as u64)
}

/// Makes a file, or replaces whatever is there but a directory.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    put(path, &Version { content: Content::File(content.into()), mode: 0o644, owner })
}

/// Puts a version in place, whole or not at all.
pub(crate) fn put(path: &Path, version: &Version) -> io::Result<()> {
    let ((dir, name), draft) = (parent(path)?, format!(".errand-{}", errand_core::random_hex(12)));
    let made = match &version.content {
        Content::Link(target) => Ok(sys::symlinkat(&target[..], &dir, &draft)?),
        Content::File(content) => {
            let (how, mode) =
                (OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, version.mode as RawMode);
            let mut file = File::from(sys::openat(&dir, &draft, PLAINLY | how, Mode::from(mode))?);
            // Only root can change the owner, and only root needs to.
            let _ = fchown(&file, Some(version.owner.0), Some(version.owner.1));
            file.write_all(content)
        }
        Content::Other(..) => return Ok(()),
    };
    made.and_then(|()| Ok(sys::renameat(&dir, &draft, &dir, name)?))
        .inspect_err(|_| _ = sys::unlinkat(&dir, &draft, AtFlags::empty()))
}

/// Moves a file to `place`, which no command controls. If the rename fails, as it does across
/// filesystems, this removes the file and returns false.
pub(crate) fn move_or_remove(path: &Path, place: &Path) -> io::Result<bool> {
    let (dir, name) = parent(path)?;
    if sys::renameat(&dir, name, sys::CWD, place).is_ok() {
        return Ok(true);
    }
    Ok(sys::unlinkat(&dir, name, AtFlags::empty()).map(|()| false)?)
}

/// Gives the owner full access to a directory or file, in case a command removed the permissions.
pub(crate) fn grant_owner_access(path: &Path) -> io::Result<()> {
    let (dir, name) = parent(path)?;
    let file = File::from(sys::openat(dir, name, DIRECTORY - OFlags::DIRECTORY, Mode::empty())?);
    let about = file.metadata()?;
    let mode = about.mode() & 0o7777 | if about.is_dir() { 0o700 } else { 0o600 };
    let mode = std::os::unix::fs::PermissionsExt::from_mode(mode);
    if about.is_symlink() {
        Ok(())
    } else if cfg!(target_os = "linux") {
        // A descriptor that was opened with `O_PATH` can be changed only through its link.
        fs::set_permissions(
            format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file)),
            mode,
        )
    } else {
        file.set_permissions(mode)
    }
}

/// Makes a directory, or with `is_dir` false an empty file, and the directories on the way from
/// `top`. A link or a file that is in the way is removed.
pub fn make_mount_point(top: &Path, path: &Path, is_dir: bool) -> io::Result<()> {
    let mut names = path.strip_prefix(top).map_err(io::Error::other)?.iter().peekable();
    let mut dir = sys::open(top, DIRECTORY, Mode::empty())?;
    while let Some(name) = names.next() {
        let wants_dir = is_dir || names.peek().is_some();
        let found = sys::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let found = found.map(|it| FileType::from_raw_mode(it.st_mode));
        if found != Some(if wants_dir { FileType::Directory } else { FileType::RegularFile }) {
            let how = if found == Some(FileType::Directory) {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            };
            let _ = sys::unlinkat(&dir, name, how);
            if wants_dir {
                // Another session may have made it meanwhile.
                let _ = sys::mkdirat(&dir, name, Mode::from(0o755));
            } else {
                sys::openat(&dir, name, PLAINLY | OFlags::CREATE, Mode::from(0o644))?;
            }
        }
        if wants_dir {
            dir = sys::openat(&dir, name, DIRECTORY, Mode::empty())?;
        }
    }
    Ok(())
}

/// Makes a link, in the place of whatever is there but a directory.
pub fn link(path: &Path, target: &Path) -> io::Result<()> {
    let content = Content::Link(target.as_os_str().as_encoded_bytes().into());
    put(path, &Version { content, mode: 0o777, owner: (0, 0) })
}
