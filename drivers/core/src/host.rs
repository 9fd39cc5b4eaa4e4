//! What a driver needs for its work on the host: blocking calls, processes that clean up after
//! errand, and changes that must not be left half made.

pub use errand_native::{
    Cleaner, Commit, blocking, detached, finish_commits, keep_a_thread, keep_descriptors_from,
    original_descriptor_limit,
};
