//! Manages errand's file descriptors on the host. It raises their limit, since each running process
//! takes several, and keeps inherited ones from reaching child processes.

use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// macOS refuses more than 10,240, whatever the hard limit.
const WANTED: u64 = if cfg!(target_os = "linux") { 1 << 16 } else { 10_240 };

static ORIGINAL: OnceLock<Option<u64>> = OnceLock::new();

/// Raises this process's soft limit, once.
pub fn raise_descriptor_limit() {
    ORIGINAL.get_or_init(|| {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = maximum.unwrap_or(WANTED).min(WANTED);
        let original = current.filter(|current| *current < wanted)?;
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).ok()?;
        Some(original)
    });
}

/// The soft limit that commands are to have, if errand has raised its own.
pub fn original_descriptor_limit() -> Option<u64> {
    ORIGINAL.get().copied().flatten()
}

/// Prevents `command` from inheriting the descriptors that errand's own parent left open.
#[allow(unsafe_code, reason = "it must happen between the fork and the exec")]
pub fn keep_descriptors_from(command: &mut Command) {
    let listing = if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" };
    let names = std::fs::read_dir(listing).into_iter().flatten().flatten();
    let open = Vec::from_iter(
        names.filter_map(|it| it.file_name().to_str()?.parse().ok()).filter(|fd| *fd > 2),
    );
    // SAFETY: this is a plain system call, and a descriptor that has closed only makes it fail.
    unsafe {
        command.pre_exec(move || {
            for &fd in &open {
                let _ = fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::CLOEXEC);
            }
            Ok(())
        });
    }
}
