//! Changes the mounts of a sandbox that runs, from the host.
#![allow(unsafe_code, reason = "only a process with one thread can enter a namespace")]

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use errand_core::host::within_namespace;
use libc::c_long;
use rustix::fs::{AtFlags, FileType, StatxAttributes, StatxFlags, statx};

use crate::layout::{Access, Step};

// From the kernel's linux/mount.h.
const OPEN_TREE_CLONE: c_long = 1;
const MOVE_MOUNT_F_EMPTY_PATH: c_long = 4;
const MOUNT_ATTR_RDONLY_AND_NODEV: u64 = 1 | 4;

pub struct Mounts {
    root: File,
    namespace: File,
}

/// A step with its strings ready, since nothing may be allocated after the fork.
enum Ready {
    Bind(CString, CString, Access),
    Mount { kind: &'static CStr, target: CString, options: CString, or_unmount: bool },
    Unmount(CString),
}

impl Mounts {
    /// Opens the mounts of the sandbox that contains this process.
    pub fn of(pid: i32) -> io::Result<Self> {
        let open = |name: &str| File::open(format!("/proc/{pid}/{name}"));
        Ok(Self { root: open("root")?, namespace: open("ns/mnt")? })
    }

    /// Returns whether the path is a directory, or `None` if it is missing, a mount point or a
    /// link.
    pub fn uncovered(&self, path: &Path) -> Option<bool> {
        let path = path.strip_prefix("/").ok()?;
        let found = statx(&self.root, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE).ok()?;
        let kind = FileType::from_raw_mode(found.stx_mode.into());
        let is_bare = !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        (is_bare && kind != FileType::Symlink).then_some(kind == FileType::Directory)
    }

    /// Takes the steps in order. It stops at a bind that fails, unless its path has gone.
    pub fn change(&self, steps: &[Step]) -> io::Result<()> {
        let text = |text: &OsStr| CString::new(text.as_bytes());
        let ready = |step: &Step| {
            Ok(match step {
                Step::Bind { source, target, access } => {
                    Ready::Bind(text(source.as_ref())?, text(target.as_ref())?, *access)
                }
                Step::Mount { kind, target, options, or_unmount } => Ready::Mount {
                    kind,
                    target: text(target.as_ref())?,
                    options: text(options.as_ref())?,
                    or_unmount: *or_unmount,
                },
                Step::Unmount(target) => Ready::Unmount(text(target.as_ref())?),
            })
        };
        let steps: Vec<Ready> = steps.iter().map(ready).collect::<io::Result<_>>()?;
        // SAFETY: after the fork this makes only system calls, on memory that it owns.
        unsafe { within_namespace(&self.namespace, move || steps.iter().try_for_each(take)) }
    }
}

fn take(step: &Ready) -> io::Result<()> {
    // SAFETY: these are plain system calls, on strings that outlive them.
    unsafe {
        match step {
            Ready::Bind(source, target, access) => match bind(source, target, *access) {
                Err(why) if why.kind() != io::ErrorKind::NotFound => return Err(why),
                _ => {}
            },
            Ready::Mount { kind, target, options, or_unmount } => {
                let (kind, target, flags) =
                    (kind.as_ptr(), target.as_ptr(), libc::MS_NOSUID | libc::MS_NODEV);
                let is_done = libc::chdir(target) == 0
                    && libc::mount(kind, target, kind, flags, options.as_ptr().cast()) == 0;
                if !is_done && *or_unmount {
                    libc::umount2(target, libc::MNT_DETACH);
                }
            }
            Ready::Unmount(target) => _ = libc::umount2(target.as_ptr(), libc::MNT_DETACH),
        }
    }
    Ok(())
}

/// It follows no link at the end of either path, so it can mount a link too.
fn bind(source: &CStr, target: &CStr, access: Access) -> io::Result<()> {
    let checked =
        |result: c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let attributes =
        [if access == Access::Read { MOUNT_ATTR_RDONLY_AND_NODEV } else { 0 }, 0, 0, 0];
    let (here, empty) = (c_long::from(libc::AT_FDCWD), c"".as_ptr());
    // SAFETY: these are plain system calls, on memory that outlives them.
    unsafe {
        let flags = OPEN_TREE_CLONE | c_long::from(libc::AT_RECURSIVE | libc::AT_SYMLINK_NOFOLLOW);
        let tree = checked(libc::syscall(libc::SYS_open_tree, here, source.as_ptr(), flags))?;
        let (flags, size) = (c_long::from(libc::AT_EMPTY_PATH), size_of_val(&attributes));
        checked(libc::syscall(
            libc::SYS_mount_setattr,
            tree,
            empty,
            flags,
            attributes.as_ptr(),
            size,
        ))?;
        checked(libc::syscall(
            libc::SYS_move_mount,
            tree,
            empty,
            here,
            target.as_ptr(),
            MOVE_MOUNT_F_EMPTY_PATH,
        ))?;
        libc::close(tree as libc::c_int);
    }
    Ok(())
}
