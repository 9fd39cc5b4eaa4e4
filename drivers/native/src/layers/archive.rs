//! Layers as tar archives, in the form that container engines use.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{Archive, Builder, EntryType, Header};

use super::walk::{at, walk};
use crate::append_link;
use crate::scratch::remove_tree;

/// An entry of this name hides all that lower layers have in its directory.
const OPAQUE: &[u8] = b".wh..wh..opq";
/// An entry whose name has this prefix deletes the file that the rest of the name gives.
const DELETED: &[u8] = b".wh.";

/// Whether unpacked files get the owners that the archive names.
#[derive(Clone, Copy, PartialEq)]
pub enum Owners {
    /// Files get the owners that the archive names.
    Kept,
    /// All files belong to the user who unpacks them.
    Dropped,
}

/// Unpacks a layer into `/`. The caller must have made an empty directory its root, with `chroot`:
/// that is what keeps the archive's links from leading anywhere else.
pub fn unpack(archive: impl Read, owners: Owners) -> io::Result<()> {
    let (mut archive, mut directories) = (Archive::new(archive), Vec::new());
    archive.set_preserve_mtime(false);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let is_a_name =
            |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
        let relative = PathBuf::from_iter(entry.path()?.components().filter(is_a_name));
        let path = Path::new("/").join(&relative);
        let time = Timespec { tv_sec: entry.header().mtime().unwrap_or(0) as _, tv_nsec: 0 };
        if place(&mut entry, &path).map_err(at(&relative))? {
            describe(&mut entry, &path, owners).map_err(at(&relative))?;
            match entry.header().entry_type() {
                EntryType::Directory => directories.push((path, time)),
                _ => set_time(&path, time)?,
            }
        }
    }
    // Ignore failures, since a later entry may have replaced a directory.
    directories.into_iter().for_each(|(path, time)| _ = set_time(&path, time));
    Ok(())
}

/// Creates the entry at `path`. Returns whether its owner, mode and time must still be set.
fn place(entry: &mut tar::Entry<impl Read>, path: &Path) -> io::Result<bool> {
    let kind = entry.header().entry_type();
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Ok(kind.is_dir());
    };
    // A sandbox has its own /dev, and cannot use any other device.
    if matches!(kind, EntryType::Char | EntryType::Block | EntryType::XGlobalHeader) {
        return Ok(false);
    }
    if !parent.is_dir() {
        DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    }
    if name.as_bytes() == OPAQUE {
        sys::setxattr(parent, "user.overlay.opaque", b"y", XattrFlags::empty())?;
        return Ok(false);
    } else if let Some(deleted) = name.as_bytes().strip_prefix(DELETED) {
        let path = parent.join(std::ffi::OsStr::from_bytes(deleted));
        // A deletion applies only to lower layers, so keep a file that this layer has created.
        if path.symlink_metadata().is_err() {
            sys::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?;
        }
        return Ok(false);
    }
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() && kind.is_dir() => return Ok(true),
        Ok(_) => remove_tree(path)?,
        Err(_) => {}
    }
    match kind {
        EntryType::Fifo => sys::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
        _ => drop(entry.unpack(path)?),
    }
    Ok(kind != EntryType::Link)
}

fn describe(entry: &mut tar::Entry<impl Read>, path: &Path, owners: Owners) -> io::Result<()> {
    let header = entry.header().clone();
    if owners == Owners::Kept {
        let [user, group] = [header.uid()?, header.gid()?].map(|id| id.min(u32::MAX.into()) as u32);
        lchown(path, Some(user), Some(group)).map_err(|why| match why.kind() {
            io::ErrorKind::InvalidInput => io::Error::other(format!(
                "its owner, {user}:{group}, is past your ranges in /etc/subuid and /etc/subgid"
            )),
            _ => why,
        })?;
    }
    if header.entry_type() == EntryType::Symlink {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))?;
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let name = extension.key().ok().and_then(|key| key.strip_prefix("SCHILY.xattr."));
        if let Some(name) = name.filter(|name| !name.contains(".overlay.")) {
            // Skip attributes that the filesystem refuses, as container engines do.
            let _ = sys::lsetxattr(path, name, extension.value_bytes(), XattrFlags::empty());
        }
    }
    Ok(())
}

fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(sys::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Writes an archive that has each of `directories` under `prefix`, which is relative.
pub fn pack(output: impl Write, prefix: &Path, directories: &[&Path]) -> io::Result<()> {
    let mut archive = Builder::new(output);
    for directory in directories {
        let top = prefix.join(directory.strip_prefix("/").unwrap_or(directory));
        let mut linked = HashMap::<_, PathBuf>::new();
        walk(directory, |entry| {
            let (stat, path, mut header) = (&entry.stat, top.join(&entry.path), Header::new_gnu());
            header.set_mode(stat.st_mode & 0o7777);
            header.set_uid(stat.st_uid.into());
            header.set_gid(stat.st_gid.into());
            header.set_mtime(u64::try_from(stat.st_mtime).unwrap_or(0));
            header.set_size(0);
            let first = linked.get(&(stat.st_dev, stat.st_ino));
            header.set_entry_type(match entry.kind() {
                FileType::RegularFile if first.is_some() => EntryType::Link,
                FileType::RegularFile => EntryType::Regular,
                FileType::Directory => EntryType::Directory,
                FileType::Symlink => EntryType::Symlink,
                FileType::Fifo => EntryType::Fifo,
                _ => return Ok(()),
            });
            match (header.entry_type(), first) {
                (_, Some(first)) => archive.append_link(&mut header, &path, first),
                (EntryType::Symlink, _) => append_link(
                    &mut archive,
                    header,
                    &path,
                    entry.link_target()?.as_os_str().as_bytes(),
                ),
                (EntryType::Regular, _) => {
                    if stat.st_nlink > 1 {
                        linked.insert((stat.st_dev, stat.st_ino), path.clone());
                    }
                    header.set_size(stat.st_size as u64);
                    // Write exactly the size in the header, padding with zeros if the file shrinks
                    // meanwhile.
                    let content = entry.open()?.chain(io::repeat(0)).take(stat.st_size as u64);
                    archive.append_data(&mut header, &path, content)
                }
                _ => archive.append_data(&mut header, &path, io::empty()),
            }
        })?;
    }
    archive.into_inner()?.flush()
}
