//! Stops bubblewrap from passing errand's descriptors and keyring on to the sandbox.

use std::os::unix::process::CommandExt;
use std::process::Command;

const KEYCTL_JOIN_SESSION_KEYRING: libc::c_long = 1;

/// Leaves out the descriptors that errand's own parent left open, and the login's keyring.
#[allow(unsafe_code, reason = "it must happen between the fork and the exec")]
pub fn inherit_nothing(command: &mut Command) {
    errand_core::host::keep_descriptors_from(command);
    // SAFETY: this is a plain system call.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>());
            Ok(())
        });
    }
}
