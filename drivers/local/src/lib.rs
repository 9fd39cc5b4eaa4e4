//! The errand driver that runs commands on this machine.

mod backend;
mod facts;
mod helper;
mod provider;
mod scratch;

use errand_core::Driver;

/// The driver for `terminal.backend: local`.
pub const DRIVER: Driver = Driver::new("local", provider::KEYS, provider::build);
