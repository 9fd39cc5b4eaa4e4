//! What a driver needs for its work on the host: blocking calls, processes that clean up after
//! errand, changes that must not be left half made, and a way into a sandbox's namespaces.

pub use errand_native::{
    Cleaner, Commit, blocking, detached, finish_commits, is_supervised, keep_a_thread,
    keep_descriptors_from, original_descriptor_limit,
};
#[cfg(target_os = "linux")]
pub use errand_native::{open_low_ports, within_namespace};
