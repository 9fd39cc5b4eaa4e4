//! Work inside a sandbox's namespaces, done from the host with the rights of their owner.
#![allow(unsafe_code, reason = "only a process with one thread can enter a namespace")]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};

use crate::lineage::{lineage, processes};

/// From the kernel's linux/nsfs.h.
const NS_GET_USERNS: libc::c_long = 0xb701;

/// Runs `work` in a child that has entered `namespace`, and the user namespace which owns that.
///
/// # Safety
///
/// `work` runs after a fork, so it may only make system calls, on memory that it owns.
pub unsafe fn within_namespace(
    namespace: &File,
    mut work: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    let (namespace, mut child) = (namespace.as_raw_fd(), Command::new("/"));
    // SAFETY: after the fork this makes only system calls, as `work` does, and runs no program.
    unsafe {
        child.stdin(Stdio::null()).pre_exec(move || {
            let owner =
                libc::syscall(libc::SYS_ioctl, libc::c_long::from(namespace), NS_GET_USERNS);
            // This fails if the owner is errand's own user namespace, which need not be entered.
            libc::setns(owner as RawFd, libc::CLONE_NEWUSER);
            if libc::setns(namespace, 0) < 0 {
                return Err(io::Error::last_os_error());
            }
            work()?;
            libc::_exit(0)
        });
    }
    child.status().map(drop)
}

/// Lets every program of a sandbox listen on ports below 1024, as Docker does. It acts on the first
/// network namespace other than errand's own that it finds among `pid` and its descendants.
pub fn open_low_ports(pid: i32) -> io::Result<()> {
    let own = fs::read_link("/proc/self/ns/net")?;
    let descendants = processes().filter(|other| lineage(*other).any(|it| it == pid));
    let mut paths = [pid].into_iter().chain(descendants).map(|it| format!("/proc/{it}/ns/net"));
    let path = paths.find(|path| fs::read_link(path).is_ok_and(|other| other != own));
    let namespace = File::open(path.ok_or(io::ErrorKind::NotFound)?)?;
    if fs::read_link(format!("/proc/self/fd/{}", namespace.as_raw_fd()))? == own {
        return Err(io::ErrorKind::NotFound.into());
    }
    let open = || {
        let setting = c"/proc/sys/net/ipv4/ip_unprivileged_port_start";
        rustix::io::write(rustix::fs::open(setting, OFlags::WRONLY, Mode::empty())?, b"0")?;
        Ok(())
    };
    // SAFETY: it makes three system calls, on constants.
    unsafe { within_namespace(&namespace, open) }
}
