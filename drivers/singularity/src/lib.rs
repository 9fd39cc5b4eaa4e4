//! The errand driver for Apptainer and Singularity.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: singularity`.
pub const DRIVER: Driver = Driver::new("singularity", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the singularity driver is not built"))
});
