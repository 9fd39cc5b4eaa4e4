//! A placeholder is an empty directory that reserves a name which commands must not create. It is
//! needed because only an existing path can be mounted over. git does not show empty directories.
//! Sessions share a placeholder under a lock, and the last one removes it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

/// The sticky bit, which tells a placeholder from an empty directory of the owner's.
const MARK: u32 = 0o1000;

pub struct Placeholder {
    path: PathBuf,
    dir: File,
}

impl Placeholder {
    /// Creates or shares the placeholder at `path`. Returns `None` if the owner has something
    /// there, or if the directory cannot be created, in which case commands cannot create it
    /// either.
    pub fn hold(path: &Path) -> Option<Self> {
        for _ in 0..100 {
            let is_new = DirBuilder::new().mode(MARK | 0o777).create(path).is_ok();
            let found = Self::find(path)?;
            // Root must not keep the project's owner out of it.
            if let Some(parent) = path.parent().and_then(|it| it.metadata().ok()).filter(|_| is_new)
            {
                let _ = fchown(&found.dir, Some(parent.uid()), Some(parent.gid()));
            }
            // Another session may hold the exclusive lock, but only while it removes the directory.
            if found.dir.try_lock_shared().is_ok() && found.dir.metadata().ok()?.nlink() > 0 {
                return Some(found);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Self::find(path)
    }

    pub fn find(path: &Path) -> Option<Self> {
        let how = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = File::from(rustix::fs::open(path, how, Mode::empty()).ok()?);
        (dir.metadata().ok()?.mode() & MARK != 0).then(|| Self { path: path.into(), dir })
    }

    /// Removes the placeholder, unless another session holds it. Call this only after the sandbox
    /// has ended, since the removal also drops the mount. If the owner has put a file there
    /// meanwhile, the directory becomes an ordinary one.
    pub fn release(self) {
        // Remove it even if the filesystem cannot lock directories, as on NFS.
        let is_shared = matches!(self.dir.try_lock(), Err(fs::TryLockError::WouldBlock));
        if !is_shared
            && fs::remove_dir(&self.path).is_err()
            && let Ok(about) = self.dir.metadata()
        {
            let _ = self.dir.set_permissions(Permissions::from_mode(about.mode() & 0o7777 & !MARK));
        }
    }
}
