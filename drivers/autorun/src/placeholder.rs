//! An empty directory that stands where a command must not make one, since only what exists can be
//! mounted over. git shows no empty directory. Sessions share it under a lock, and the last one
//! removes it.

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
    /// `None` if something of the owner's is there, or if none can be made, which binds commands too.
    pub fn hold(path: &Path) -> Option<Self> {
        for _ in 0..100 {
            let is_new = DirBuilder::new().mode(MARK | 0o777).create(path).is_ok();
            let found = Self::find(path)?;
            // Root must not keep the project's owner out of it.
            if let Some(parent) = path.parent().and_then(|it| it.metadata().ok()).filter(|_| is_new)
            {
                let _ = fchown(&found.dir, Some(parent.uid()), Some(parent.gid()));
            }
            // Another session holds it alone for as long as a removal takes.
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

    /// Only once the sandbox has ended, since a removal also lifts the mount. If the owner has put a
    /// file there meanwhile, the directory becomes an ordinary one.
    pub fn release(self) {
        // A disk that has no locks for directories, as NFS has none, must not keep it for ever.
        let is_shared = matches!(self.dir.try_lock(), Err(fs::TryLockError::WouldBlock));
        if !is_shared
            && fs::remove_dir(&self.path).is_err()
            && let Ok(about) = self.dir.metadata()
        {
            let _ = self.dir.set_permissions(Permissions::from_mode(about.mode() & 0o7777 & !MARK));
        }
    }
}
