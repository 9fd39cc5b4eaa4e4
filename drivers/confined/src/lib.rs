//! The errand driver that runs this machine's own programs, on one project, inside bubblewrap.
//!
//! A session has one sandbox, whose first program is the probe. `layout` decides what that sees,
//! and `errand-autorun` which files of the project it may not write.
//!
//! With `terminal.confined_image`, the sandbox has an image in place of all that. See `image`.

mod cgroup;
mod copy;
mod covers;
mod environment;
mod git;
mod git_config;
mod hints;
mod home;
mod image;
#[cfg_attr(not(target_os = "linux"), path = "no_kernel.rs")]
mod kernel;
mod layout;
mod network;
mod options;
mod patterns;
mod preparation;
mod provider;
mod sandbox;
mod store;
mod system;
mod tool_settings;
mod toolchains;

use errand_core::Driver;

/// The driver for `terminal.backend: confined`.
pub const DRIVER: Driver = Driver::new("confined", options::KEYS, provider::build);
