//! What the processes of one backend have in common.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::PipeWriter;
use std::sync::Arc;

/// Variables by name. Unlike those in a backend's facts, they need not be UTF-8.
pub type Environment = BTreeMap<OsString, OsString>;

/// What all the processes of one [`Launcher`](crate::Launcher) share.
pub struct Setup {
    /// The variables that a process inherits.
    pub env: Environment,
    /// Where a process starts if its request names no directory.
    pub cwd: String,
    /// The directory that holds the run directories.
    pub scratch_dir: String,
    /// Which program the launcher is in.
    pub role: Role,
}

/// The program that a [`Launcher`](crate::Launcher) is in.
pub enum Role {
    /// The launcher runs in errand itself. A mailbox is a socket.
    Host {
        /// Each supervisor holds this open, so that the [cleaner](crate::Cleaner) waits for it.
        hold: Arc<PipeWriter>,
    },
    /// The launcher runs in the guest. A mailbox is a directory of files.
    Guest {
        /// Whether the sandbox's memory is limited. When that runs out, the kernel is then to kill
        /// commands and not the guest.
        has_memory_limit: bool,
    },
}
