//! The errand driver for Docker and Podman.
//!
//! Settings become `options`; those and an `image` become the `spec` of a container; `container`
//! finds or starts it on the `engine`; and `transport` runs programs in it. A new container comes
//! from `creation`, which fits the spec to what a `survey` finds in the image. `lending` gives it a
//! Python from another image. `compose` leaves all of that to the user's Compose, and only enters
//! its containers.

mod attachment;
mod build;
mod channel;
mod cli;
mod compose;
mod connection;
mod container;
mod copies;
mod creation;
mod discovery;
mod engine;
mod guest;
mod image;
pub mod images;
mod inventory;
mod keys;
mod labels;
mod lending;
mod limits;
mod mounts;
mod network;
mod options;
mod project;
mod provider;
mod running;
mod snapshot;
mod snapshot_label;
mod spec;
mod survey;
mod sweeper;
mod transport;
mod volumes;

use errand_core::Driver;

/// The driver for `terminal.backend: docker`.
pub const DRIVER: Driver = Driver::new("docker", keys::KEYS, provider::build);
