//! The experimental errand driver for Modal.
//!
//! Modal promises nothing of its wire protocol, so the driver works through a bridge: a Python
//! process on the public API of Modal's SDK. It has never run against the real service.

mod bridge;
mod config;
mod provider;
mod transport;

use std::sync::Arc;

use errand_core::Driver;

/// The driver for `terminal.backend: modal`.
pub const DRIVER: Driver = Driver::new("modal", config::KEYS, |settings| {
    Ok(Arc::new(provider::Modal::new(config::Config::read(settings)?)))
});
