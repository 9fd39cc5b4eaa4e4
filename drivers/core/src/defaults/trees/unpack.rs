//! Unpacks a target's archive, which may be hostile, into a new directory.
//!
//! An entry is made only in a directory that this code made, and only under a name that is free.
//! So no path that it opens passes through a link, whatever links the archive holds.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Entry, EntryType};

use super::entries::{self, MAX_NAMES};
use super::{CHUNK, MODE, Meter};
use crate::{Error, Result};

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
    let mut state = Unpacker { tree, dirs: Dirs::new(), buffer: vec![0; CHUNK], names: 0, meter };
    let stage = tree.parent().and_then(Path::file_name).unwrap_or_default();
    entries::each(archive, |entry| {
        let admit = |given: &[u8]| entries::admit(given, stage, |dir| state.dirs.contains_key(dir));
        let (name, source) = entries::names(entry, admit)?;
        state.make(entry, &name, source).map_err(|why| Error::io(shown.join(&name).display(), &why))
    })?;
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
                if self.names > MAX_NAMES {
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

#[cfg(test)]
pub(super) mod tests;
