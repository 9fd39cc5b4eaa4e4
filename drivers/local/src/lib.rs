//! The errand driver that runs commands on this machine.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: local`.
pub const DRIVER: Driver = Driver::new("local", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the local driver is not built"))
});
