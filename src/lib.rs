//! The execution runtime for AI agents: a terminal, scripts that call tools, and file and web
//! tools, on a local, container, SSH or cloud backend.
//!
//! ```no_run
//! # async fn demo() -> Result<(), errand::Error> {
//! let session = errand::Session::new(errand::Config::discover()?)?;
//! let schemas = session.tools(); // hand these to the model
//! let result = session.call("terminal", serde_json::json!({"command": "uname"})).await;
//! println!("{result}"); // hand this back
//! session.close().await
//! # }
//! ```

mod code;
mod config;
mod drivers;
#[cfg(test)]
mod generated;
mod json;
mod mcp_servers;
mod output;
mod session;
mod shell;
mod tool;
mod tools;
mod toolsets;

pub use config::Config;
/// The `Backend` trait and all else that a driver needs.
pub use errand_core as backend;
pub use errand_core::{Error, ErrorKind};
pub use mcp_servers::McpServer;
pub use session::{
    CallRequest, Decision, Event, Origin, Output, PendingCall, Session, SessionBuilder,
};
pub use tokio_util::sync::CancellationToken;
pub use tool::{Call, Tool, ToolError, ToolResult, ToolSpec};
pub use toolsets::Toolset;
