//! The errand driver for Kubernetes.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: kubernetes`.
pub const DRIVER: Driver = Driver::new("kubernetes", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the kubernetes driver is not built"))
});
