//! The errand driver for SSH hosts.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: ssh`.
pub const DRIVER: Driver = Driver::new("ssh", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the ssh driver is not built"))
});
