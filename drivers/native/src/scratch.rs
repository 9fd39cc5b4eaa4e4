//! A backend's private directory, and the run directories in it.

use std::ffi::CStr;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use errand_contract::{Error, Result, RunDir, random_hex};

/// While a tree is removed, a directory whose path is this much longer than the root's is moved up.
const MAX_DESCENT: usize = 256;

/// A run directory. Dropping it removes it.
pub(crate) struct MadeDir(PathBuf);

impl MadeDir {
    pub(crate) fn new(scratch_dir: &str, request: &RunDir) -> Result<Self> {
        request.validate(scratch_dir)?;
        make_private(&request.path)
            .or_else(|why| match why.kind() {
                // A command, or the system's temp file cleanup, removed the scratch directory.
                io::ErrorKind::NotFound => {
                    let _ = make_private(scratch_dir);
                    make_private(&request.path)
                }
                _ => Err(why),
            })
            .map_err(|why| Error::io(&request.path, &why))?;
        let made = Self(PathBuf::from(&request.path));
        for (name, content) in &request.files {
            let path = made.0.join(name);
            fs::write(&path, content).map_err(|why| Error::io(path.display(), &why))?;
        }
        Ok(made)
    }
}

impl Drop for MadeDir {
    fn drop(&mut self) {
        if let Err(why) = remove_tree(&self.0) {
            tracing::warn!("cannot remove {}: {why}", self.0.display());
        }
    }
}

/// Makes a directory that only this user can enter.
pub fn make_private(path: &str) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// Makes a FIFO that only this user can open.
#[allow(unsafe_code, reason = "rustix has no such call for macOS")]
pub fn make_fifo(path: &CStr) -> io::Result<()> {
    // SAFETY: it only reads the string.
    match unsafe { libc::mkfifo(path.as_ptr(), 0o600) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Removes a tree, whatever its modes and its depth. It follows no symbolic link.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let remove = || {
        if !fs::symlink_metadata(path)?.is_dir() {
            return fs::remove_file(path);
        }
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

/// Whether this is the name of a connection's scratch directory: `errand-OWNER-RANDOM`.
pub fn is_a_scratch_directory(name: &std::ffi::OsStr) -> bool {
    let is_hex =
        |part: &str, digits| part.len() == digits && part.bytes().all(|it| it.is_ascii_hexdigit());
    let parts = name.to_str().and_then(|it| it.strip_prefix("errand-")?.split_once('-'));
    parts.is_some_and(|(owner, random)| is_hex(owner, 12) && is_hex(random, 8))
}
