//! The errand driver that runs commands on this machine.

mod backend;
mod disk;
mod facts;
mod files;
#[cfg(target_os = "macos")]
mod macos;
mod mailbox;
mod process;
mod provider;
mod pty;
mod scratch;
mod sockets;
mod streams;
mod supervisor;

use errand_core::Driver;
#[doc(hidden)]
pub use sockets::listen;

/// The driver for `terminal.backend: local`.
pub const DRIVER: Driver = Driver::new("local", provider::KEYS, provider::build);
