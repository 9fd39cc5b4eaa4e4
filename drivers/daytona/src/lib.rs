//! The experimental errand driver for Daytona.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: daytona`.
pub const DRIVER: Driver = Driver::new("daytona", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the daytona driver is not built"))
});
