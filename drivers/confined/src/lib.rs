//! The errand driver that runs this machine's own programs, on one project, inside bubblewrap.
//!
//! A session has one sandbox. Its first program is the probe, the shell that starts errand's guest.
//! `layout` decides which paths the sandbox sees, and `errand-autorun` decides which files of the
//! project it may not write.
//!
//! With `terminal.confined_image`, the sandbox runs a container image instead of this machine's
//! programs. See `image`.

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
