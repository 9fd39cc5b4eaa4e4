//! What bubblewrap would pass on from errand, and must not.

use std::os::unix::process::CommandExt;
use std::process::Command;

const KEYCTL_JOIN_SESSION_KEYRING: libc::c_long = 1;

/// Leaves out the descriptors that errand's own parent left open, and the login's keyring.
#[allow(unsafe_code, reason = "both must happen between the fork and the exec")]
pub fn nothing(command: &mut Command) {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open = Vec::from_iter(
        names.filter_map(|it| it.file_name().to_str()?.parse().ok()).filter(|fd| *fd > 2),
    );
    // SAFETY: these are plain system calls, and a descriptor that has closed only makes one fail.
    unsafe {
        command.pre_exec(move || {
            for &fd in &open {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            libc::syscall(libc::SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>());
            Ok(())
        });
    }
}
