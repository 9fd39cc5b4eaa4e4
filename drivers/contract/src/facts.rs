//! What is known of a backend once it is open.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

/// What a backend can do. Code above the trait asks this, never which driver it has.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Capabilities {
    /// Processes run on the host itself, and share its files and environment.
    pub host: bool,
    /// A process can have a terminal.
    pub pty: bool,
    /// The resident guest serves it.
    pub resident: bool,
    /// The service buffers output up to a limit, so a process does not block when nobody reads.
    pub buffers_output: bool,
    /// It is a sandbox that shows some of the host's files at their own paths, and starts from the
    /// host's environment.
    pub mirrors_host: bool,
}

impl Capabilities {
    /// Whether its variables come from the host's, and so must be filtered.
    pub fn has_host_environment(self) -> bool {
        self.host || self.mirrors_host
    }

    /// Whether a path may name the host's file of that name, and so must be guarded.
    pub fn has_host_paths(self) -> bool {
        self.host || self.mirrors_host
    }

    /// Whether it can use any directory of the host, such as a profile's home.
    pub fn has_all_host_files(self) -> bool {
        self.host
    }
}

/// What one probe of the target found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Facts {
    /// The name of the sandbox at its provider. It may change across a restart.
    pub id: String,
    /// The kernel's name, as `uname -s` gives it.
    pub os: String,
    /// The account's home directory.
    pub home: String,
    /// Where a session starts unless `terminal.cwd` says otherwise.
    pub cwd: String,
    /// The path of bash, if the target has it.
    pub bash: Option<String>,
    /// The path of the first `python3` on the target's `PATH`, or that of a lent one.
    pub python: Option<String>,
    /// A private directory of this connection, in the target's `TMPDIR` if that is usable and else
    /// in `/tmp`. It is removed when the backend closes or errand dies.
    pub scratch_dir: String,
    /// The environment that the target gives a process.
    pub env: BTreeMap<String, String>,
    /// What the owner should know of how the sandbox started, such as a limit not applied.
    pub notices: Vec<String>,
    /// A hint to add to read-only filesystem errors, if the driver made the filesystem read-only.
    pub read_only_hint: Option<String>,
    /// The limits that the driver has put on the sandbox.
    pub limits: Limits,
    /// The first words of a command that starts errand's helper on the target, if they are known.
    /// The helper keeps lasting jobs, confines strict scripts and changes users.
    pub helper: Option<Vec<String>>,
    /// Java's trust stores, where the driver has put a writable copy in place of the host's file.
    pub java_stores: Vec<String>,
    /// The names of other machines on the sandbox's private network. Connections to them must
    /// bypass any proxy.
    pub neighbours: Vec<String>,
}

/// The limits that the driver has put on the sandbox, used to explain the errors that they cause.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Limits {
    /// The name of the setting that limits its memory.
    pub memory: Option<&'static str>,
    /// The name of the setting that limits its processes.
    pub processes: Option<&'static str>,
    /// What to say when a write finds no space.
    pub disk: Option<&'static str>,
    /// What to say when a host cannot be reached.
    pub network: Option<&'static str>,
    /// Recognises an error message that the sandbox's restrictions caused, and names the setting
    /// that lifts them.
    pub refusal: Option<Refusal>,
}

/// A function that takes an error message. If the sandbox's restrictions caused the error, it
/// returns a hint that names the setting to change.
#[derive(Clone)]
pub struct Refusal(pub Arc<Explain>);

type Explain = dyn Fn(&str) -> Option<String> + Send + Sync + RefUnwindSafe;

impl fmt::Debug for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Refusal")
    }
}
