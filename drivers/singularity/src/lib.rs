//! The errand driver for Apptainer and Singularity.
//!
//! A sandbox is one long-lived `apptainer exec`, whose main process is a small shell script, the
//! spawner. Sessions ask it for programs through FIFOs in a directory that the container sees
//! read-only. Apptainer's own instances are not used: they need a start script in the image, they
//! fail on some hosts where `exec` works, and joining one costs as much as a start.

mod container;
mod image;
mod keys;
mod launch;
mod options;
mod provider;
mod sif;
mod snapshot;
mod spawner;
mod store;

use std::sync::Arc;

use errand_core::Driver;

/// The driver for `terminal.backend: singularity`.
pub const DRIVER: Driver = Driver::new("singularity", keys::KEYS, |settings| {
    Ok(Arc::new(provider::Singularity::new(options::Options::new(settings)?)))
});
