//! The backend's private directory, and the run directories in it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, PipeWriter};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use errand_core::internal::Cleaner;
use errand_core::{Error, ErrorKind, Result, RunDir, random_hex};
use parking_lot::Mutex;

/// While a tree is removed, a directory whose path is this much longer than the root's is moved up.
const MAX_DESCENT: usize = 256;

/// A directory that a cleaner process removes when this value is dropped, or errand dies.
pub(crate) struct Scratch {
    path: String,
    cleaner: Mutex<Option<Cleaner>>,
}

impl Scratch {
    pub(crate) fn create(temp_dir: Option<&str>) -> Result<Self> {
        let name = format!("errand-{}", random_hex(12));
        let make = |base: &str| {
            let path = format!("{}/{name}", base.trim_end_matches('/'));
            make_private(&path).map(|()| path)
        };
        let preferred = temp_dir.filter(|dir| dir.starts_with('/')).and_then(|dir| make(dir).ok());
        let path = preferred.map_or_else(|| make("/tmp"), Ok).map_err(|why| {
            let remedy = "set TMPDIR to a directory that you can write";
            Error::new(ErrorKind::Unavailable, format!("cannot write in /tmp ({why}): {remedy}"))
        })?;
        match Cleaner::start(path.as_ref()) {
            Ok(cleaner) => Ok(Self { path, cleaner: Mutex::new(Some(cleaner)) }),
            Err(why) => {
                let _ = fs::remove_dir(&path);
                Err(Error::new(ErrorKind::Unavailable, format!("cannot start /bin/sh: {why}")))
            }
        }
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// The pipe that keeps the cleaner waiting while any process has it open. `None` once closed.
    pub(crate) fn hold(&self) -> Option<Arc<PipeWriter>> {
        let cleaner = self.cleaner.lock();
        cleaner.as_ref().map(|cleaner| cleaner.hold.clone())
    }

    pub(crate) fn make_run_dir(&self, request: &RunDir) -> Result<MadeDir> {
        request.validate(&self.path)?;
        make_private(&request.path)
            .or_else(|why| match why.kind() {
                // A command, or the system's temp file cleanup, removed the scratch directory.
                io::ErrorKind::NotFound => {
                    let _ = make_private(&self.path);
                    make_private(&request.path)
                }
                _ => Err(why),
            })
            .map_err(|why| Error::io(&request.path, &why))?;
        let made = MadeDir(PathBuf::from(&request.path));
        for (name, content) in &request.files {
            let path = made.0.join(name);
            fs::write(&path, content).map_err(|why| Error::io(path.display(), &why))?;
        }
        Ok(made)
    }

    pub(crate) async fn remove(&self) -> Result<()> {
        let cleaner = self.cleaner.lock().take();
        let Some(cleaner) = cleaner else { return Ok(()) };
        let path = PathBuf::from(&self.path);
        let removed = tokio::task::spawn_blocking(move || remove_tree(&path)).await;
        cleaner.dismiss().await;
        removed.unwrap_or_else(|why| Err(why.into())).map_err(|why| Error::io(&self.path, &why))
    }
}

/// A run directory. Dropping it removes it.
pub(crate) struct MadeDir(PathBuf);

impl Drop for MadeDir {
    fn drop(&mut self) {
        if let Err(why) = remove_tree(&self.0) {
            tracing::warn!("cannot remove {}: {why}", self.0.display());
        }
    }
}

fn make_private(path: &str) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

fn remove_tree(path: &Path) -> io::Result<()> {
    let remove = || {
        make_removable(path)?;
        fs::remove_dir_all(path)
    };
    // A process that is still writing can refill a directory, hence the second try.
    match remove().or_else(|_| remove()) {
        Err(why) if why.kind() == io::ErrorKind::NotFound && !path.exists() => Ok(()),
        other => other,
    }
}

/// Prepares a tree for removal: makes its directories accessible, and moves deep ones up to the
/// root, since `remove_dir_all` recurses and would overflow the stack.
fn make_removable(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(mut dir) = pending.pop() {
        let found = fs::symlink_metadata(&dir)?;
        if !found.is_dir() {
            continue;
        }
        if found.permissions().mode() & 0o700 != 0o700 {
            fs::set_permissions(&dir, Permissions::from_mode(0o700))?;
        }
        if dir.as_os_str().len() > root.as_os_str().len() + MAX_DESCENT {
            let deep = std::mem::replace(&mut dir, root.join(random_hex(16)));
            fs::rename(deep, &dir)?;
        }
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    Ok(())
}
