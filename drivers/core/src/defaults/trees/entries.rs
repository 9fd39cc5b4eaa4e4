//! Reads a target's archive, which may be hostile, entry by entry.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Entry};

use crate::{Error, ErrorKind, Result};

/// The most bytes between one entry's content and the next's, and after the last.
const MAX_HEADERS: u64 = 1 << 20;
/// The most bytes that a reader may spend on the names that it remembers.
pub(super) const MAX_NAMES: usize = 64 << 20;

/// Visits each entry of the archive. It fails if the archive is truncated or has no entries.
pub(super) fn each<R: Read>(
    archive: R,
    mut visit: impl FnMut(&mut Entry<'_, Limited<'_, R>>) -> Result<()>,
) -> Result<()> {
    let (allowance, mut is_empty) = (Cell::new(MAX_HEADERS), true);
    let mut archive = Archive::new(Limited { inner: archive, allowance: &allowance });
    let broken = |why: io::Error| Error::io("the target's archive is broken", &why);
    for entry in archive.entries().map_err(broken)? {
        let mut entry = entry.map_err(broken)?;
        if entry.header().entry_type().is_pax_global_extensions() {
            continue;
        }
        allowance.set(entry.size());
        visit(&mut entry)?;
        allowance.set(MAX_HEADERS);
        is_empty = false;
    }
    // An archive ends with two empty blocks, of which the reader has taken one.
    let trailer = io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(broken)?;
    if trailer < 512 || is_empty {
        return Err(broken(io::ErrorKind::UnexpectedEof.into()));
    }
    Ok(())
}

/// Returns an entry's path and, for a hard link, its source's path. `admit` checks both.
pub(super) fn names(
    entry: &Entry<'_, impl Read>,
    admit: impl Fn(&[u8]) -> Result<PathBuf>,
) -> Result<(PathBuf, Option<PathBuf>)> {
    let source = entry.header().entry_type().is_hard_link();
    let source = source.then(|| admit(&entry.link_name_bytes().unwrap_or_default()));
    Ok((admit(&entry.path_bytes())?, source.transpose()?))
}

/// Checks a name from the archive, and returns it as a relative path. It must be the root or lie in
/// a known directory. An entry named `stage` means that the two sides share a filesystem and that
/// the tree is being copied into itself, which is refused.
pub(super) fn admit(
    given: &[u8],
    stage: &OsStr,
    is_known: impl Fn(&Path) -> bool,
) -> Result<PathBuf> {
    let given = Path::new(OsStr::from_bytes(given));
    let parts = || given.components().filter(|part| *part != Component::CurDir);
    let name: PathBuf = parts().collect();
    if name.file_name() == Some(stage) {
        let why = "a directory cannot be copied into itself: choose another destination";
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    if parts().all(|part| matches!(part, Component::Normal(_)))
        && name.parent().is_none_or(is_known)
    {
        return Ok(name);
    }
    let why = format!("the target sent {given:?}, which is outside the tree: nothing was copied");
    Err(Error::new(ErrorKind::Invalid, why))
}

/// Limits the bytes read for headers, since the tar reader buffers a long name of any size.
pub(super) struct Limited<'a, R> {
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
