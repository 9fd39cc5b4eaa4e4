//! Puts a cover back. When the host replaces a file, as `git config` and editors do, the kernel
//! drops the mount that lay over it in the sandbox.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_core::host::within_namespace;
use libc::c_long;
use rustix::fs::{AtFlags, FileType, StatxAttributes, StatxFlags, statx};
use tokio_util::sync::CancellationToken;

use crate::layout::{EMPTY, Mount};

const PERIOD: Duration = Duration::from_millis(100);

// From the kernel's linux/mount.h.
const OPEN_TREE_CLONE: c_long = 1;
const MOVE_MOUNT_F_EMPTY_PATH: c_long = 4;
const MOUNT_ATTR_RDONLY_AND_NODEV: u64 = 1 | 4;

/// Watches until the sandbox ends, and stops that if a cover cannot be put back.
pub fn start(
    pid: i32,
    covers: BTreeMap<PathBuf, Mount>,
    stop: CancellationToken,
    ended: CancellationToken,
) -> io::Result<()> {
    let open = |name: &str| File::open(format!("/proc/{pid}/{name}"));
    let (root, namespace) = (open("root")?, open("ns/mnt")?);
    let watch = move || {
        while !ended.is_cancelled() {
            for (path, mount) in &covers {
                if let Some(is_dir) = uncovered(&root, path)
                    && let Err(why) = cover(&namespace, path, mount, is_dir)
                    && why.kind() != io::ErrorKind::NotFound
                {
                    tracing::warn!(
                        "cannot protect {} again, so the sandbox ends: {why}",
                        path.display()
                    );
                    return stop.cancel();
                }
            }
            std::thread::sleep(PERIOD);
        }
    };
    std::thread::Builder::new().name("errand-covers".into()).spawn(watch).map(drop)
}

/// If something is there that is no mount point: whether it is a directory.
fn uncovered(root: &File, path: &Path) -> Option<bool> {
    let found =
        statx(root, path.strip_prefix("/").ok()?, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE)
            .ok()?;
    let is_bare = found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT)
        && !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    let kind = FileType::from_raw_mode(found.stx_mode.into());
    (is_bare && kind != FileType::Symlink).then_some(kind == FileType::Directory)
}

#[allow(unsafe_code, reason = "only a process with one thread can enter a namespace")]
fn cover(namespace: &File, path: &Path, mount: &Mount, is_dir: bool) -> io::Result<()> {
    let target = CString::new(path.as_os_str().as_bytes())?;
    let source = match mount {
        Mount::Hidden => CString::new(if is_dir { EMPTY } else { "/dev/null" })?,
        Mount::Elsewhere(copy) => CString::new(copy.as_os_str().as_bytes())?,
        _ => target.clone(),
    };
    let attributes =
        [if *mount == Mount::Writable { 0 } else { MOUNT_ATTR_RDONLY_AND_NODEV }, 0, 0, 0];
    let checked =
        |result: c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    // SAFETY: after the fork this makes only system calls, on memory that it owns.
    unsafe {
        within_namespace(namespace, move || {
            let (here, empty) = (c_long::from(libc::AT_FDCWD), c"".as_ptr());
            let flags =
                OPEN_TREE_CLONE | c_long::from(libc::AT_RECURSIVE | libc::AT_SYMLINK_NOFOLLOW);
            let tree = checked(libc::syscall(libc::SYS_open_tree, here, source.as_ptr(), flags))?;
            let flags = c_long::from(libc::AT_EMPTY_PATH);
            checked(libc::syscall(
                libc::SYS_mount_setattr,
                tree,
                empty,
                flags,
                attributes.as_ptr(),
                size_of_val(&attributes),
            ))?;
            checked(libc::syscall(
                libc::SYS_move_mount,
                tree,
                empty,
                here,
                target.as_ptr(),
                MOVE_MOUNT_F_EMPTY_PATH,
            ))?;
            Ok(())
        })
    }
}
