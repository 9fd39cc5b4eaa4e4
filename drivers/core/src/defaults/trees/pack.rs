//! Writes a tree as an archive for `trees.sh`: `tree/…`, and last the file `whole`.
//!
//! `whole` is a script that restores the modes of directories that their owner cannot write to.
//! BusyBox tar sets a directory's mode as it creates it, and could then not fill such a directory.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::{MODE, Meter};
use crate::{Error, ErrorKind, Result, quote_into};
use errand_native::Commit;

/// The permission bits that a directory's owner needs to create entries in it.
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

/// Writes the tree at `root` to `archive`. It fails with `Lost` if the target stops reading.
pub(super) fn pack(
    root: &Path,
    stage: &str,
    archive: impl Write,
    meter: &mut Meter,
    commit: &Commit,
) -> Result<()> {
    let mut packer = Packer::new(archive, meter);
    walk(root, stage, |path, about| {
        let name = path.strip_prefix(root).unwrap_or(path);
        append(&mut packer, path, name, about).map_err(|why| failure(path, &why))
    })?;
    packer.finish(commit).map_err(|why| failure(root, &why))
}

pub(super) fn failure(path: &Path, why: &io::Error) -> Error {
    match why.kind() {
        io::ErrorKind::BrokenPipe => Error::new(ErrorKind::Lost, "the target stopped reading"),
        _ => Error::io(path.display(), why),
    }
}

fn append(
    packer: &mut Packer<'_, impl Write>,
    path: &Path,
    name: &Path,
    about: &Metadata,
) -> io::Result<()> {
    let (mode, modified) = (about.mode() & MODE, u64::try_from(about.mtime()).unwrap_or(0));
    if about.is_dir() {
        packer.directory(name, mode, modified)
    } else if about.is_file() {
        packer.file(name, mode, modified, about.len(), File::open(path)?)
    } else if about.is_symlink() {
        packer.symlink(name, modified, fs::read_link(path)?.as_os_str().as_bytes())
    } else {
        packer.meter.copied.skipped += u64::from(!about.file_type().is_socket());
        Ok(())
    }
}

/// Builds the archive. Entries are added by relative name, each directory before its contents.
pub(super) struct Packer<'a, W: Write> {
    builder: Builder<W>,
    /// The lines of `whole`, in reverse order.
    sealed: Vec<Vec<u8>>,
    pub meter: &'a mut Meter,
}

impl<'a, W: Write> Packer<'a, W> {
    pub fn new(archive: W, meter: &'a mut Meter) -> Self {
        Self { builder: Builder::new(archive), sealed: Vec::new(), meter }
    }

    pub fn directory(&mut self, name: &Path, mode: u32, modified: u64) -> io::Result<()> {
        if mode & OPEN != OPEN {
            let mut quoted = Vec::new();
            quote_into(&mut quoted, in_tree(name).as_os_str().as_bytes());
            // Skip links: on a case-insensitive filesystem, one may have replaced an empty
            // directory.
            let chmod = format!(" ] || chmod {mode:o} ");
            self.sealed
                .push([&b"[ -L "[..], &quoted, chmod.as_bytes(), &quoted, b" || exit\n"].concat());
        }
        let mut header = header(EntryType::Directory, 0, mode | OPEN, modified);
        self.builder.append_data(&mut header, in_tree(name), io::empty())
    }

    pub fn file(
        &mut self,
        name: &Path,
        mode: u32,
        modified: u64,
        size: u64,
        data: impl Read,
    ) -> io::Result<()> {
        self.meter.copied.files += 1;
        let content = Content { file: data.take(size), meter: self.meter };
        self.builder.append_data(
            &mut header(EntryType::Regular, size, mode, modified),
            in_tree(name),
            content,
        )
    }

    pub fn symlink(&mut self, name: &Path, modified: u64, text: &[u8]) -> io::Result<()> {
        self.link(header(EntryType::Symlink, 0, 0o777, modified), name, text)
    }

    pub fn hard_link(
        &mut self,
        name: &Path,
        mode: u32,
        modified: u64,
        source: &Path,
    ) -> io::Result<()> {
        self.link(
            header(EntryType::Link, 0, mode, modified),
            name,
            in_tree(source).as_os_str().as_bytes(),
        )
    }

    fn link(&mut self, own: Header, name: &Path, text: &[u8]) -> io::Result<()> {
        self.meter.copied.files += 1;
        errand_native::append_link(&mut self.builder, own, &in_tree(name), text)
    }

    pub fn finish(mut self, commit: &Commit) -> io::Result<()> {
        if !commit.begin() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.sealed.reverse();
        let script = self.sealed.concat();
        let mut header = header(EntryType::Regular, script.len() as u64, 0o600, 1);
        self.builder.append_data(&mut header, "whole", script.as_slice())?;
        self.builder.finish()?;
        self.builder.get_mut().flush()
    }
}

fn in_tree(name: &Path) -> PathBuf {
    Path::new("tree").join(name)
}

fn header(kind: EntryType, size: u64, mode: u32, modified: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(modified);
    header
}

/// A reader of a file that gives exactly the size in its header, or fails.
struct Content<'a, R> {
    file: io::Take<R>,
    meter: &'a mut Meter,
}

impl<R: Read> Read for Content<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.file.read(buffer)?;
        if size == 0 && !buffer.is_empty() && self.file.limit() > 0 {
            return Err(io::Error::other("the file shrank while it was copied: try again"));
        }
        self.meter.advance(size);
        Ok(size)
    }
}
