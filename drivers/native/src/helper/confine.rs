//! `confine RUN_DIR HIDDEN... -- PREFIX... -- IMPORT... -- PYTHON ARGUMENT...`: runs a strict
//! script's Python under Landlock.
//!
//! Python may then write only in its run directory, and read only what it needs to run: parts of
//! the system, of its prefixes and of its import path, less the hidden directories. It gets one
//! more argument, `confined` or `free`, which says whether the kernel could do this.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::usage::misuse;

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let groups = Vec::from_iter(arguments.splitn(4, |word| word == "--"));
    let [[run_dir, hidden @ ..], prefixes, imports, [python, arguments @ ..]] = groups[..] else {
        return Err(misuse());
    };
    #[cfg(target_os = "linux")]
    let is_confined = linux::confine(run_dir.as_ref(), hidden, prefixes, imports);
    #[cfg(not(target_os = "linux"))]
    let (is_confined, _) = (false, (run_dir, hidden, prefixes, imports));
    let verdict = if is_confined { "confined" } else { "free" };
    Err(Command::new(python).args(arguments).arg(verdict).exec())
}

#[cfg(target_os = "linux")]
mod linux;
