//! The experimental errand driver for Modal.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: modal`.
pub const DRIVER: Driver = Driver::new("modal", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the modal driver is not built"))
});
