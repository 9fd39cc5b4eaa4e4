//! What a backend does by default, in POSIX sh over its own exec.

pub(crate) mod files;
pub(crate) mod stream;
