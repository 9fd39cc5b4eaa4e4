//! Writes a tree of the host as an archive for `trees.sh`: `tree/…`, and last the file `whole`.
//!
//! `whole` is a script that restores the modes of directories that their owner cannot write to.
//! BusyBox tar sets a directory's mode as it creates it, and could then not fill such a directory.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use tar::{Builder, EntryType, Header};

use super::{MODE, Meter};
use crate::contract::commit::Commit;
use crate::contract::names::quote_into;
use crate::{Error, ErrorKind, Result};

/// The most bytes of a link's text that fit in a header.
const SHORT_LINK: usize = 100;
/// The bits that let its owner fill a directory.
const OPEN: u32 = 0o700;

/// Visits `root` and all under it, each directory before what it holds. It leaves out `stage`,
/// which is in the tree when the target is the host and the destination lies in the source.
fn walk(
    root: &Path,
    stage: &str,
    mut visit: impl FnMut(&Path, &Metadata) -> Result<()>,
) -> Result<()> {
    let about = fs::metadata(root).map_err(|why| Error::io(root.display(), &why))?;
    let mut dirs = vec![(root.to_owned(), about)];
    while let Some((dir, about)) = dirs.pop() {
        let failed = |why| Error::io(dir.display(), &why);
        let entries = fs::read_dir(&dir).map_err(failed)?;
        visit(&dir, &about)?;
        for entry in entries {
            let entry = entry.map_err(failed)?;
            let path = entry.path();
            let about = entry.metadata().map_err(|why| Error::io(path.display(), &why))?;
            if !about.is_dir() {
                visit(&path, &about)?;
            } else if entry.file_name() != stage {
                dirs.push((path, about));
            }
        }
    }
    Ok(())
}

/// The bytes of the files under `root`.
pub(super) fn size(root: &Path) -> Result<u64> {
    let mut total = 0;
    walk(root, "", |_, about| {
        total += if about.is_file() { about.len() } else { 0 };
        Ok(())
    })?;
    Ok(total)
}

/// Fails as `Lost` if `archive` takes no more.
pub(super) fn pack(
    root: &Path,
    stage: &str,
    archive: impl Write,
    meter: &mut Meter,
    commit: &Commit,
) -> Result<()> {
    let mut builder = Builder::new(archive);
    let failed = |path: &Path, why: io::Error| match why.kind() {
        io::ErrorKind::BrokenPipe => Error::new(ErrorKind::Lost, "the target stopped reading"),
        _ => Error::io(path.display(), &why),
    };
    let mut sealed = Vec::new();
    walk(root, stage, |path, about| {
        let name = Path::new("tree").join(path.strip_prefix(root).unwrap_or(path));
        if about.is_dir() && about.mode() & OPEN != OPEN {
            let mut chmod = format!("chmod {:o} ", about.mode() & MODE).into_bytes();
            quote_into(&mut chmod, name.as_os_str().as_bytes());
            sealed.push([&chmod[..], b" || exit\n"].concat());
        }
        append(&mut builder, path, &name, about, meter).map_err(|why| failed(path, why))
    })?;
    let mut finish = || {
        if !commit.begin() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        sealed.reverse();
        let script = sealed.concat();
        let mut header = header(EntryType::Regular, script.len() as u64);
        builder.append_data(&mut header, "whole", script.as_slice())?;
        builder.finish()?;
        builder.get_mut().flush()
    };
    finish().map_err(|why| failed(root, why))
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1);
    header
}

fn header_like(about: &Metadata, kind: EntryType, size: u64) -> Header {
    let mut header = header(kind, size);
    header.set_mode(about.mode() & MODE);
    header.set_mtime(u64::try_from(about.mtime()).unwrap_or(0));
    header
}

fn append(
    builder: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    about: &Metadata,
    meter: &mut Meter,
) -> io::Result<()> {
    if about.is_dir() {
        let mut header = header_like(about, EntryType::Directory, 0);
        header.set_mode(about.mode() & MODE | OPEN);
        builder.append_data(&mut header, name, io::empty())
    } else if about.is_file() {
        meter.copied.files += 1;
        let content = Content { file: File::open(path)?.take(about.len()), meter };
        builder.append_data(&mut header_like(about, EntryType::Regular, about.len()), name, content)
    } else if about.is_symlink() {
        meter.copied.files += 1;
        // Set the link by hand, since the builder's own method would normalise its target.
        let link = fs::read_link(path)?;
        let link = link.as_os_str().as_bytes();
        if link.len() > SHORT_LINK {
            let mut long = header(EntryType::GNULongLink, link.len() as u64 + 1);
            builder.append_data(&mut long, "@LongLink", link.chain(&[0][..]))?;
        }
        let mut header = header_like(about, EntryType::Symlink, 0);
        header.set_link_name_literal(&link[..link.len().min(SHORT_LINK)])?;
        builder.append_data(&mut header, name, io::empty())
    } else {
        meter.copied.skipped += u64::from(!about.file_type().is_socket());
        Ok(())
    }
}

/// Exactly as many bytes as the header announced.
struct Content<'a> {
    file: io::Take<File>,
    meter: &'a mut Meter,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.file.read(buffer)?;
        if size == 0 && !buffer.is_empty() && self.file.limit() > 0 {
            return Err(io::Error::other("the file shrank while it was copied: try again"));
        }
        self.meter.advance(size);
        Ok(size)
    }
}
