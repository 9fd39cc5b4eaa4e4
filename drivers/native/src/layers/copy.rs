//! Copies a layer, or merges it onto the copy of another.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use parking_lot::Mutex;
use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use super::walk::{Attributes, Entry, at, attributes, is_a_mount, walk};
use crate::scratch::remove_tree;

const MAX_THREADS: usize = 8;
/// How many files wait for a thread. Each may hold a directory open.
const QUEUE: usize = 256;
/// Extended attributes that are not copied. They tie an entry to the mount in which it was made, or
/// to this machine's security policy.
const NOT_COPIED: [&str; 5] = [
    "overlay.origin",
    "overlay.impure",
    "overlay.uuid",
    "fuseoverlayfs.origin",
    "security.selinux",
];

/// The first copy of each file that has several names, by its inode.
type HardLinkCopies = Mutex<HashMap<u64, PathBuf>>;

/// Merges the layer `from` into `to`, with the result that overlayfs would show for `from` over
/// `to`. Nothing else may write to `to` meanwhile. Mounts inside `to` are left alone.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let is_merging = fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_some());
    let (mut directories, linked) = (Vec::new(), HardLinkCopies::default());
    let mut mounts = Vec::<PathBuf>::new();
    let (queue, files) = mpsc::sync_channel::<Entry>(QUEUE);
    let (files, failure) = (Mutex::new(files), Mutex::new(None));
    let work = || {
        while let Ok(entry) = { files.lock().recv() } {
            if let Err(why) = copy_one(&entry, &to.join(&entry.path), is_merging, &linked) {
                failure.lock().get_or_insert(at(&entry.path)(why));
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, |it| it.get().min(MAX_THREADS));
    std::thread::scope(|scope| {
        let queue = queue;
        for _ in 0..threads {
            std::thread::Builder::new().spawn_scoped(scope, work)?;
        }
        walk(from, |entry| {
            failure.lock().take().map_or(Ok(()), Err)?;
            if is_merging && entry.path.parent().is_some() && is_a_mount(CWD, to.join(&entry.path))
            {
                mounts.push(entry.path.clone());
            }
            if mounts.iter().any(|it| entry.path.starts_with(it)) {
                return Ok(());
            } else if entry.kind() != FileType::Directory {
                return queue.send(entry).map_err(|_| io::ErrorKind::BrokenPipe.into());
            }
            let marks = attributes(entry.open()?)?;
            make_directory(&to.join(&entry.path), &marks).map_err(at(&entry.path))?;
            directories.push((entry.path, entry.stat, marks));
            Ok(())
        })
    })?;
    failure.into_inner().map_or(Ok(()), Err)?;
    // Set directories' metadata last: each new entry changes the time, and the mode may forbid new
    // entries.
    let finish = |(path, stat, marks): &(PathBuf, Stat, Attributes)| {
        describe(&to.join(path), stat, marks).map_err(at(path))
    };
    directories.iter().rev().try_for_each(finish)
}

fn make_directory(place: &Path, marks: &Attributes) -> io::Result<()> {
    let make = || DirBuilder::new().mode(0o700).create(place);
    match make() {
        Err(why) if why.kind() == io::ErrorKind::AlreadyExists => {}
        made => return made,
    }
    let is_opaque = marks.iter().any(|(name, value)| name.ends_with(b".opaque") && value == b"y");
    if is_opaque || !place.symlink_metadata()?.is_dir() {
        return remove_tree(place).and_then(|()| make());
    }
    fs::set_permissions(place, Permissions::from_mode(0o700))
}

fn copy_one(
    entry: &Entry,
    place: &Path,
    is_merging: bool,
    linked: &HardLinkCopies,
) -> io::Result<()> {
    let stat = &entry.stat;
    if is_merging {
        remove_tree(place)?;
    }
    match entry.kind() {
        FileType::RegularFile => {}
        FileType::Symlink => {
            symlink(entry.link_target()?, place)?;
            return describe(place, stat, &[]);
        }
        kind => {
            sys::mknodat(CWD, place, kind, Mode::empty(), stat.st_rdev as _)?;
            return describe(place, stat, &[]);
        }
    }
    let mut source = match entry.open() {
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(()),
        source => source?,
    };
    let create = || File::options().write(true).create_new(true).mode(0o600).open(place);
    let mut copy = if stat.st_nlink > 1 {
        let mut linked = linked.lock();
        if let Some(first) = linked.get(&stat.st_ino) {
            return fs::hard_link(first, place);
        }
        linked.insert(stat.st_ino, place.into());
        create()?
    } else {
        create()?
    };
    if (stat.st_blocks as u64).saturating_mul(512) < stat.st_size as u64 {
        copy_around_holes(&mut source, &mut copy, stat.st_size as u64)?;
    } else if stat.st_size > 0 {
        io::copy(&mut (&mut source).take(stat.st_size as u64), &mut copy)?;
    }
    describe(place, stat, &attributes(&source)?)
}

fn copy_around_holes(source: &mut File, copy: &mut File, size: u64) -> io::Result<()> {
    let mut end = 0;
    while end < size {
        let start = match sys::seek(&*source, sys::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = sys::seek(&*source, sys::SeekFrom::Hole(start))?;
        source.seek(SeekFrom::Start(start))?;
        copy.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), copy)?;
    }
    copy.set_len(size)
}

/// Sets the owner, extended attributes, mode and times, in that order. The order matters: a new
/// owner clears a file's capabilities and set-id bits, and a mode may forbid new attributes.
fn describe(place: &Path, stat: &Stat, marks: &[(Vec<u8>, Vec<u8>)]) -> io::Result<()> {
    lchown(place, Some(stat.st_uid), Some(stat.st_gid))?;
    for (name, value) in marks {
        if !NOT_COPIED.iter().any(|it| name.ends_with(it.as_bytes())) {
            sys::lsetxattr(place, &name[..], value, sys::XattrFlags::empty())?;
        }
    }
    if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
        fs::set_permissions(place, Permissions::from_mode(stat.st_mode & 0o7777))?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: stat.st_atime as _, tv_nsec: stat.st_atime_nsec as _ },
        last_modification: Timespec {
            tv_sec: stat.st_mtime as _,
            tv_nsec: stat.st_mtime_nsec as _,
        },
    };
    Ok(sys::utimensat(CWD, place, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
