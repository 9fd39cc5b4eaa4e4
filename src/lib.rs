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

mod config;
mod json;
mod named;
mod network;
mod output;
mod parser;
#[cfg(test)]
mod reference;
mod session;
mod targets;
mod tool;
mod tools;

pub use config::Config;
/// The `Backend` trait and all else that a driver needs.
pub use errand_core as backend;
pub use errand_core::{Error, ErrorKind};
pub use json::check_numbers;
pub use named::NamedSession;
pub use parser::Image;
pub use session::{
    AsUser, CallRequest, Decision, EgressChange, Event, McpServer, PendingCall, Session,
    SessionBuilder, Toolset, WrapOptions, Wrapped,
};
pub use targets::checkpoints::workspaces::{Applied, ApplyOptions, Withheld, Workspace};
pub use targets::checkpoints::{Changes, Checkpoint, Restored};
pub use targets::snapshots::Snapshot;
pub use targets::{Forward, Output};
pub use tokio_util::sync::CancellationToken;
pub use tool::{Call, Origin, Tool, ToolError, ToolResult, ToolSpec};
pub use tools::Compact;
