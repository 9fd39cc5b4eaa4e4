//! The errand driver for Docker and Podman.

use errand_core::{Driver, Error, ErrorKind};

/// The driver for `terminal.backend: docker`.
pub const DRIVER: Driver = Driver::new("docker", &[], |_| {
    Err(Error::new(ErrorKind::Unsupported, "the docker driver is not built"))
});
