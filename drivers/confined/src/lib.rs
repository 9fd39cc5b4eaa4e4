//! The errand driver that runs this machine's own programs, on one project, inside bubblewrap.
//!
//! A session has one sandbox, whose first program is the probe. `layout` decides what that sees.

mod cargo;
mod environment;
mod git;
mod git_config;
mod hints;
#[cfg(target_os = "linux")]
mod inherit;
mod layout;
mod network;
mod options;
mod placeholder;
mod provider;
mod sandbox;
mod toolchains;
#[cfg(target_os = "linux")]
mod watch;

use errand_core::Driver;

/// The driver for `terminal.backend: confined`.
pub const DRIVER: Driver = Driver::new("confined", options::KEYS, provider::build);
