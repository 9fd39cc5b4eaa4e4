//! Starts the running program afresh, for work that needs a process of its own.
//!
//! A library has no executable of its own, and a fork of a threaded program may not even allocate.
//! So the caller starts whichever program contains this library, and sets a variable. The caller's
//! constructor function sees that variable, and takes over the new process before `main`.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The way to start the running program with this library loaded.
pub struct ThisProgram {
    /// The program. On Linux it stays right even after an upgrade has replaced the file.
    pub path: PathBuf,
    /// The value that `LD_PRELOAD` needs, if this library is in a plug-in and not in the program.
    pub preload: Option<OsString>,
}

impl ThisProgram {
    /// Finds the program, given the static that holds the caller's constructor. It fails if that
    /// constructor would not run in the new process, since the program's own `main` would run
    /// instead.
    pub fn find(constructor: &'static extern "C" fn()) -> io::Result<Self> {
        let path = if cfg!(target_os = "linux") {
            Path::new("/proc").join(std::fs::read_link("/proc/self")?).join("exe")
        } else {
            std::env::current_exe()?
        };
        let Some(library) = shared_library(constructor) else {
            return Ok(Self { path, preload: None });
        };
        let may_preload = cfg!(target_os = "linux") && !Self::is_privileged();
        if !may_preload || !library.exists() || library.to_string_lossy().contains([' ', ':']) {
            return Err(io::Error::other(format!("{} cannot be preloaded", library.display())));
        }
        let earlier = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        Ok(Self { path, preload: Some([earlier, library.into()].join(OsStr::new(" "))) })
    }

    /// Builds the command for a sweeper: a shell that waits until its stdin ends. If the file
    /// `record` still exists then, the shell runs this program with the file's path in `variable`.
    /// errand holds the other end of stdin, and removes the file once it has done the cleanup
    /// itself.
    pub fn sweeper(&self, variable: &str, record: &Path) -> tokio::process::Command {
        let mut shell = crate::detached("/bin/sh");
        shell.args(["-c", include_str!("sweeper.sh"), "errand-sweeper"]).args([record, &self.path]);
        shell.arg(self.preload.clone().unwrap_or_default()).arg(variable);
        shell
    }

    /// Whether this process has rights that its caller lacks, as a set-user-id program does.
    pub fn is_privileged() -> bool {
        // SAFETY: each only reads what the kernel knows of this process.
        unsafe {
            #[cfg(target_os = "linux")]
            return libc::getauxval(libc::AT_SECURE) != 0;
            #[cfg(not(target_os = "linux"))]
            return libc::issetugid() != 0;
        }
    }
}

/// The file that holds `constructor`, if that is a plug-in or an extension module.
fn shared_library(constructor: &'static extern "C" fn()) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is pointers, for which zero is valid. If `dladdr` sets the name, that is a
    // C string which lives as long as this code is loaded.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(std::ptr::from_ref(constructor).cast(), &raw mut found);
        found.dli_fname.as_ref().map(|start| CStr::from_ptr(start))?
    };
    // For code in the program itself, glibc reports `argv[0]` as the file's name.
    let file = Path::new(OsStr::from_bytes(name.to_bytes()));
    let is_program = std::env::args_os().next().unwrap_or_default() == file
        || std::env::current_exe()
            .and_then(|it| Ok(it.canonicalize()? == file.canonicalize()?))
            .unwrap_or(false);
    (!is_program).then(|| file.to_owned())
}
