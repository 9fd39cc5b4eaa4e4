//! The ways in which other programs reach a session.

pub mod allow;
pub mod mcp;
pub mod named;
pub mod rpc;
pub mod schemas;
mod sockets;
