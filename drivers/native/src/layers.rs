//! Directories that are layers of a sandbox's filesystem: an image's, a snapshot's, or the one that
//! takes a sandbox's writes.
//!
//! A layer keeps owners, modes, times, hard links and extended attributes. It records a deletion as
//! overlayfs does: as a character device 0:0, or as a directory that is marked opaque.

mod archive;
mod copy;
mod walk;

pub use self::archive::{Owners, pack, unpack};
pub use self::copy::copy;
pub use self::walk::{empty, fingerprint};
