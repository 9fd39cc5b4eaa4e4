//! The stage of a download, and its move into place.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::io::ErrorKind::{AlreadyExists, DirectoryNotEmpty};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::unpack::Dirs;
use crate::{Error, ErrorKind, Result, random_hex};
use errand_native::Cleaner;

pub(super) fn stage_name() -> String {
    format!(".errand-{}.tmp", random_hex(12))
}

/// The error for a name that is a directory on only one side of the copy.
pub(super) fn clash(path: impl Display) -> Error {
    let why = "only one side has a directory there, so nothing was copied: move it away";
    Error::new(ErrorKind::AlreadyExists, format!("{path}: {why}"))
}

/// A private directory in the destination or its nearest parent, and so on the same filesystem.
pub(super) struct Stage {
    path: PathBuf,
    destination: PathBuf,
    _if_errand_dies: Cleaner,
}

impl Stage {
    pub fn new(destination: &Path) -> Result<Self> {
        let failed = |why| Error::io(destination.display(), &why);
        let destination: PathBuf =
            std::path::absolute(destination).map_err(failed)?.components().collect();
        let near = destination.ancestors().find(|path| path.symlink_metadata().is_ok());
        let near = near.filter(|near| near.is_dir());
        let near = near.ok_or_else(|| failed(rustix::io::Errno::NOTDIR.into()))?;
        let path = near.join(stage_name());
        let cleaner = Cleaner::start(&path).map_err(failed)?;
        DirBuilder::new().mode(0o700).create(&path).map_err(failed)?;
        Ok(Self { path, destination, _if_errand_dies: cleaner })
    }

    /// Where to unpack.
    pub fn tree(&self) -> PathBuf {
        self.path.join("tree")
    }

    /// Moves the tree into place. Directories that were there keep their own modes.
    pub fn commit(self, dirs: &Dirs) -> Result<()> {
        let (tree, root) = (self.tree(), &self.destination);
        root.parent().map_or(Ok(()), fs::create_dir_all).map_err(at(root))?;
        let (mut shared, mut left) = (BTreeSet::new(), vec![PathBuf::new()]);
        if root.is_dir() {
            shared = self.shared_dirs(Path::new(""))?;
        }
        while let Some(name) = left.pop() {
            let to = root.join(&name);
            if !shared.contains(&name) {
                match fs::rename(tree.join(&name), &to) {
                    Ok(()) => continue,
                    // Another copy has made this directory meanwhile.
                    Err(why) if matches!(why.kind(), DirectoryNotEmpty | AlreadyExists) => {
                        shared.append(&mut self.shared_dirs(&name).map_err(Error::after_start)?);
                    }
                    Err(why) if shared.is_empty() => return Err(at(root)(why)),
                    Err(why) => return Err(at(&to)(why).after_start()),
                }
            }
            left.extend(names(&tree, &name)?);
        }
        for (dir, attributes) in dirs.iter().rev().filter(|(dir, _)| !shared.contains(*dir)) {
            let path = root.join(dir);
            File::open(&path).and_then(|dir| attributes.apply(&dir)).map_err(at(&path))?;
        }
        Ok(())
    }

    /// Returns the directories that exist both in the stage and at the destination, from `top`
    /// down. A symlink never counts as a directory.
    fn shared_dirs(&self, top: &Path) -> Result<BTreeSet<PathBuf>> {
        let is_dir = |path: &Path| path.symlink_metadata().ok().map(|about| about.is_dir());
        let (tree, mut shared, mut left) = (self.tree(), BTreeSet::new(), vec![top.to_owned()]);
        while let Some(dir) = left.pop() {
            for name in names(&tree, &dir)? {
                let old = self.destination.join(&name);
                match is_dir(&old).map(|old| (old, is_dir(&tree.join(&name)) == Some(true))) {
                    Some((true, true)) => left.push(name),
                    Some((false, false)) | None => {}
                    Some(_) => return Err(clash(old.display())),
                }
            }
            shared.insert(dir);
        }
        Ok(shared)
    }
}

impl Drop for Stage {
    /// Retries, since a cancelled copy may still be creating its last few entries.
    fn drop(&mut self) {
        let is_busy = |why: io::Error| why.kind() == DirectoryNotEmpty;
        let _ = (0..100).find(|_| !fs::remove_dir_all(&self.path).is_err_and(is_busy));
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |why| Error::io(path.display(), &why)
}

/// What `dir` of `tree` holds, as paths relative to `tree`.
fn names(tree: &Path, dir: &Path) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    let path = tree.join(dir);
    let entries = fs::read_dir(&path).map_err(at(&path))?;
    let names = entries.map(|entry| entry.map(|entry| dir.join(entry.file_name())));
    Ok(names.collect::<io::Result<Vec<_>>>().map_err(at(&path))?.into_iter())
}
