//! The experimental errand driver for Daytona.
//!
//! It speaks the v2 API as the vendor's SDK describes it, and has never run against the real
//! service. The control plane makes and ends sandboxes; each sandbox's toolbox runs processes.

mod config;
mod control;
mod events;
mod http;
mod provider;
mod streams;
mod toolbox;
mod transport;

use std::sync::Arc;

use errand_core::Driver;

/// The driver for `terminal.backend: daytona`.
pub const DRIVER: Driver = Driver::new("daytona", config::KEYS, |settings| {
    Ok(Arc::new(provider::Daytona::new(config::Config::read(settings)?)?))
});
