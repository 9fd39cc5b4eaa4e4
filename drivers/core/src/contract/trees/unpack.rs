//! Unpacks a target's archive, which may be hostile, into a new directory.
//!
//! An entry is made only in a directory that this code made, and only under a name that is free.
//! So no path that it opens passes through a link, whatever links the archive holds.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Archive, Entry, EntryType};

use super::{CHUNK, MODE, Meter};
use crate::{Error, ErrorKind, Result};

/// The most bytes between one entry's content and the next's, and after the last.
const MAX_HEADERS: u64 = 1 << 20;
/// The most bytes that the names of all directories may take.
const MAX_DIRS: usize = 64 << 20;

/// The mode and the time of a file or a directory.
#[derive(Clone, Copy)]
pub(super) struct Attributes {
    mode: u32,
    modified: Option<SystemTime>,
}

impl Attributes {
    pub fn apply(self, file: &File) -> io::Result<()> {
        self.modified.map(|time| file.set_modified(time)).transpose()?;
        file.set_permissions(Permissions::from_mode(self.mode))
    }
}

/// The directories by relative path, with the attributes to set once all is in place.
pub(super) type Dirs = BTreeMap<PathBuf, Attributes>;

/// Unpacks `archive` into the new directory `tree`. Errors name `shown` instead of `tree`.
pub(super) fn unpack(
    archive: impl Read,
    tree: &Path,
    shown: &Path,
    meter: &mut Meter,
) -> Result<Dirs> {
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Limited { inner: archive, allowance: &allowance });
    let mut state = Unpacker { tree, dirs: Dirs::new(), buffer: vec![0; CHUNK], names: 0, meter };
    let broken = |why: io::Error| Error::io("the target's archive is broken", &why);
    for entry in archive.entries().map_err(broken)? {
        let mut entry = entry.map_err(broken)?;
        if entry.header().entry_type().is_pax_global_extensions() {
            continue;
        }
        let name = state.admit(&entry.path_bytes())?;
        let source = match entry.header().entry_type() {
            EntryType::Link => Some(state.admit(&entry.link_name_bytes().unwrap_or_default())?),
            _ => None,
        };
        allowance.set(entry.size());
        let made = state.make(&mut entry, &name, source);
        made.map_err(|why| Error::io(shown.join(&name).display(), &why))?;
        allowance.set(MAX_HEADERS);
    }
    // An archive ends with two empty blocks, of which the reader has taken one.
    let trailer = io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(broken)?;
    if trailer < 512 || state.dirs.is_empty() {
        return Err(broken(io::ErrorKind::UnexpectedEof.into()));
    }
    Ok(state.dirs)
}

struct Unpacker<'a> {
    tree: &'a Path,
    dirs: Dirs,
    buffer: Vec<u8>,
    names: usize,
    meter: &'a mut Meter,
}

impl Unpacker<'_> {
    /// The relative path that `given` spells, if it is the root or lies in a directory made here.
    fn admit(&self, given: &[u8]) -> Result<PathBuf> {
        let given = Path::new(OsStr::from_bytes(given));
        let parts = || given.components().filter(|part| *part != Component::CurDir);
        let name: PathBuf = parts().collect();
        // The stage shows in the archive if the two sides share a filesystem.
        if name
            .file_name()
            .is_some_and(|name| self.tree.parent().is_some_and(|s| s.ends_with(name)))
        {
            let why = "a directory cannot be copied into itself: choose another destination";
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        if parts().all(|part| matches!(part, Component::Normal(_)))
            && name.parent().is_none_or(|parent| self.dirs.contains_key(parent))
        {
            return Ok(name);
        }
        let why =
            format!("the target sent {given:?}, which is outside the tree: nothing was copied");
        Err(Error::new(ErrorKind::Invalid, why))
    }

    fn make(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        name: &Path,
        source: Option<PathBuf>,
    ) -> io::Result<()> {
        let (header, path) = (entry.header(), self.tree.join(name));
        let since = header.mtime().ok().map(Duration::from_secs);
        let modified = since.and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since));
        let attributes = Attributes { mode: header.mode()? & MODE, modified };
        match (header.entry_type(), source) {
            (EntryType::Directory, _) => {
                self.names += name.as_os_str().len() + size_of::<(PathBuf, Attributes)>();
                if self.names > MAX_DIRS {
                    return Err(io::Error::other("too many directories: copy the tree in parts"));
                }
                DirBuilder::new().mode(0o700).create(&path)?;
                self.dirs.insert(name.to_owned(), attributes);
                return Ok(());
            }
            _ if name.as_os_str().is_empty() => return Err(io::ErrorKind::NotADirectory.into()),
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, _) => {
                let mut file = File::create_new(&path)?;
                self.fill(&mut file, entry)?;
                attributes.apply(&file)?;
            }
            (EntryType::Symlink, _) => {
                symlink(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()), &path)?;
            }
            // This links a symlink itself, and not what it leads to.
            (_, Some(source)) => fs::hard_link(self.tree.join(source), &path)?,
            _ => {
                self.meter.copied.skipped += 1;
                return Ok(());
            }
        }
        self.meter.copied.files += 1;
        Ok(())
    }

    fn fill(&mut self, file: &mut File, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let mut left = entry.size();
        while left > 0 {
            let size = entry.read(&mut self.buffer)?;
            if size == 0 {
                return Err(io::Error::other(
                    "the target's archive ends in the middle of this file",
                ));
            }
            file.write_all(&self.buffer[..size])?;
            self.meter.advance(size);
            left = left.saturating_sub(size as u64);
        }
        Ok(())
    }
}

/// Limits the bytes read for headers, since the tar reader buffers a long name of any size.
struct Limited<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(size as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(size)
    }
}

#[cfg(test)]
mod tests;
