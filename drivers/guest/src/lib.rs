//! The guest: the small program that serves errand on every target but the local one.
//!
//! errand starts it once for each connection, and sends it all processes, file operations, searches
//! and sockets over its stdin and stdout. The work itself is `errand-native`'s. [`wire`] is the
//! protocol, which the host's side in `errand-core` speaks too.
//!
//! errand embeds a static build for Linux. For another system, build this crate there from the
//! same release, and name the program in `terminal.guest_path`.

#[cfg(target_os = "linux")]
mod init;
mod program;
pub mod sandbox;
mod server;
pub mod wire;

pub use program::main;
