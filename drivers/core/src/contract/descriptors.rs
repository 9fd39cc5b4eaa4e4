//! The host's limit on open files. Each running process takes several of errand's descriptors.

use std::sync::OnceLock;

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
