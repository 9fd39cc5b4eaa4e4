//! System calls that only macOS has. A supervisor uses some after its fork, so none allocates.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The most descendants that one walk finds. A later walk finds more as these die.
const MAX_PROCESSES: usize = 4096;

/// Calls `visit` with the process group of each descendant of `root`, except `root`'s own group.
pub(crate) fn each_group(root: c_int, mut visit: impl FnMut(c_int)) {
    let mut pids = [0; MAX_PROCESSES];
    pids[0] = root;
    let (mut next, mut found) = (0, 1);
    while let Some(&pid) = pids[..found].get(next) {
        next += 1;
        // SAFETY: it touches no memory.
        let group = unsafe { libc::getpgid(pid) };
        if group > 1 && group != root {
            visit(group);
        }
        let room = &mut pids[found..];
        if !room.is_empty() {
            let bytes = size_of_val(room) as c_int;
            // SAFETY: it writes at most `bytes` to `room`. It returns a count of pids.
            let count = unsafe { libc::proc_listchildpids(pid, room.as_mut_ptr().cast(), bytes) };
            found += usize::try_from(count).unwrap_or(0).min(room.len());
        }
    }
}

/// A number above every open descriptor, and far below the limit.
pub(crate) fn descriptor_table_size() -> Option<c_int> {
    let (pid, size) = (rustix::process::getpid().as_raw_pid(), size_of::<libc::proc_bsdinfo>());
    // SAFETY: all-zero is a valid value of the struct, and the call writes at most its size.
    unsafe {
        let mut info: libc::proc_bsdinfo = std::mem::zeroed();
        let place = (&raw mut info).cast();
        let written = libc::proc_pidinfo(pid, libc::PROC_PIDTBSDINFO, 0, place, size as c_int);
        (written == size as c_int).then_some(info.pbi_nfiles as c_int)
    }
}

/// Copies a file's access list. On macOS it is not one of the extended attributes.
pub(crate) fn copy_access_list(from: &File, to: &File) -> io::Result<()> {
    let no_state = std::ptr::null_mut();
    // SAFETY: both descriptors are open, and the call needs no state.
    match unsafe { libc::fcopyfile(from.as_raw_fd(), to.as_raw_fd(), no_state, libc::COPYFILE_ACL) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
