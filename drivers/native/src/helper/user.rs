//! `become UID GID,GID... PROGRAM ARGUMENT...`: root runs a program as another user. The first
//! group is the main one.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::usage::{misuse, parse};

/// The variables that describe root, and would be wrong for the other user.
const PERSONAL: [&str; 6] = ["HOME", "USER", "LOGNAME", "MAIL", "SHELL", "XDG_RUNTIME_DIR"];

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let [uid, groups, program, arguments @ ..] = arguments else { return Err(misuse()) };
    let groups: Vec<libc::gid_t> =
        groups.to_string_lossy().split(',').map(parse).collect::<io::Result<_>>()?;
    // SAFETY: the pointer and the count describe `groups`, which a split never leaves empty.
    let has_failed = unsafe {
        libc::setgroups(groups.len() as _, groups.as_ptr()) < 0
            || libc::setgid(groups[0]) < 0
            || libc::setuid(parse(uid)?) < 0
    };
    if has_failed {
        return Err(io::Error::last_os_error());
    }
    let mut command = Command::new(program);
    PERSONAL.iter().for_each(|name| _ = command.env_remove(name));
    Err(command.args(arguments).exec())
}
