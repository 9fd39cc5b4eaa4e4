//! A handler's view of the call that it serves.

use std::sync::Arc;

use errand_core::Backend;
use futures::future::BoxFuture;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Tool, ToolError, ToolResult};
use crate::target::shell::MAX_PATH;
use crate::target::{Context, Target};

/// Who made a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The model, or the program that holds the session.
    Direct,
    /// A script that `execute_code` runs.
    Script,
}

/// All that a tool can know of the other tools. The session implements it.
pub(crate) trait Registry: Send + Sync {
    fn offered(&self) -> Vec<&Tool>;

    /// Python source that adds the MCP servers to `hermes_tools`; empty if there is none.
    fn server_stubs(&self) -> String;

    /// What `execute_code`'s description says of the MCP servers; empty if there is none.
    fn describe_servers(&self) -> String;

    /// Serves one request of a script, until `stop` fires.
    fn serve_script(
        self: Arc<Self>,
        name: &str,
        arguments: Value,
        stop: &CancellationToken,
    ) -> BoxFuture<'static, ToolResult>;
}

/// The call that a handler serves.
#[derive(Clone)]
pub struct Call {
    pub(crate) origin: Origin,
    pub(crate) context: Context,
    pub(crate) target: Arc<Target>,
    pub(crate) registry: Arc<dyn Registry>,
}

impl Call {
    /// Who made the call.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Fires when the call is interrupted, or its script or session ends.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.context.cancel
    }

    /// Adds a sentence to the result's `notice`.
    pub fn notice(&self, text: impl Into<String>) {
        self.context.notice(text);
    }

    /// The session's backend, which the first use opens.
    pub async fn backend(&self) -> Result<Arc<dyn Backend>, ToolError> {
        Ok(self.target.backend(&self.context).await?)
    }

    /// The absolute path on the backend for `path`: `~` is the session's home, and a relative
    /// path starts at its working directory. `..` is left for the target to follow.
    pub async fn resolve(&self, path: &str) -> Result<String, ToolError> {
        if path.is_empty() || path.contains('\0') {
            return Err(ToolError::invalid(
                "The path is empty or holds a NUL. Give a file's path.",
            ));
        }
        if path.len() > MAX_PATH {
            return Err(ToolError::invalid(format!(
                "The path is over {MAX_PATH} bytes long. Give a file's path."
            )));
        }
        let backend = self.backend().await?;
        Ok(self.target.shell.resolve(&*backend, path))
    }
}
