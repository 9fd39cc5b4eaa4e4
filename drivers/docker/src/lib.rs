//! The errand driver for Docker and Podman.
//!
//! Settings become `options`; those and an `image` become the `spec` of a container; `container`
//! finds or starts it on the `engine`; and `transport` runs programs in it.

mod container;
mod discovery;
mod engine;
mod image;
mod inventory;
mod keys;
mod labels;
mod limits;
mod options;
mod provider;
mod spec;
mod transport;
mod volumes;

use errand_core::Driver;

/// The driver for `terminal.backend: docker`.
pub const DRIVER: Driver = Driver::new("docker", keys::KEYS, provider::build);
