//! Makes the running program serve as errand's helper on this machine.
#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use errand_native::ThisProgram;

/// Set in the helper's process.
const VARIABLE: &str = "ERRAND_INTERNAL_HELPER";

/// The loader calls this before `main`, in every program that holds this driver.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static BEFORE_MAIN: extern "C" fn() = serve_if_asked;

/// The first words of a command that starts the helper, if this program can be one.
pub(crate) fn command() -> Option<Vec<String>> {
    let program = ThisProgram::find(&BEFORE_MAIN).ok().filter(|_| !ThisProgram::is_privileged())?;
    let mut words = vec!["/usr/bin/env".to_owned(), format!("{VARIABLE}=1")];
    if let Some(preload) = program.preload {
        words.push(format!("LD_PRELOAD={}", preload.to_str()?));
    }
    words.push(program.path.to_str()?.into());
    Some(words)
}

extern "C" fn serve_if_asked() {
    // The helper runs any program that it is told to, so a set-user-id program must never be one.
    if std::env::var_os(VARIABLE).is_none() || ThisProgram::is_privileged() {
        return;
    }
    // SAFETY: before `main` there is no other thread, and `_exit` ends the process without the exit
    // handlers of a program that never started.
    unsafe {
        [VARIABLE, "LD_PRELOAD"].into_iter().for_each(|name| std::env::remove_var(name));
        libc::_exit(errand_native::helper::run(&arguments()).into());
    }
}

/// The program's arguments. On Linux they come from `/proc`, since the standard library may not
/// know them before `main`.
fn arguments() -> Vec<OsString> {
    if !cfg!(target_os = "linux") {
        return std::env::args_os().skip(1).collect();
    }
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|byte| *byte == 0);
    words.skip(1).map(|word| OsStr::from_bytes(word).into()).collect()
}
