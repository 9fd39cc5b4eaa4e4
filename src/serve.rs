//! The ways in which other programs reach a session.

pub mod allow;
#[cfg(feature = "http")]
pub mod http;
pub mod mcp;
pub mod named;
pub mod rpc;
pub mod schemas;
mod sockets;
