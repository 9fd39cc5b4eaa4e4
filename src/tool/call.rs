//! A handler's view of the call that it serves.

use std::sync::Arc;

use errand_core::{Backend, ErrorKind};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Tool, ToolError, ToolResult};
use crate::parser::{Image, Parser};
use crate::targets::checkpoints::Watched;
use crate::targets::shell::MAX_PATH;
use crate::targets::{Context, Target};

/// The most pictures in one result.
const MAX_IMAGES: usize = 10;

/// Who made a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The model, or the program that holds the session.
    Direct,
    /// A script that `execute_code` runs.
    Script,
}

/// A tool's view of the session's other tools. The session implements it.
pub(crate) trait Registry: Send + Sync {
    fn offered(&self) -> Vec<&Tool>;

    /// Python source that adds the MCP servers to `hermes_tools`; empty if there is none.
    fn server_stubs(&self) -> String;

    /// What `execute_code`'s description says of the MCP servers; empty if there is none.
    fn describe_servers(&self) -> String;

    /// Serves one request of a script that runs on `target` as the call `id`, until `stop` fires.
    fn serve_script(
        self: Arc<Self>,
        target: &str,
        id: String,
        name: &str,
        arguments: Value,
        stop: &CancellationToken,
    ) -> BoxFuture<'static, ToolResult>;
}

/// The call that a handler serves.
#[derive(Clone)]
pub struct Call {
    pub(crate) id: Arc<str>,
    pub(crate) origin: Origin,
    pub(crate) context: Context,
    pub(crate) target: Arc<Target>,
    /// The other targets that the call reads from.
    pub(crate) others: Vec<Arc<Target>>,
    /// Whether a script on the same target made this call. If so, the script's checkpoints already
    /// cover it.
    pub(crate) is_inner: bool,
    /// Set if the call has checkpoints of its own and its tool claims the files that it changes.
    pub(crate) watched: Option<Watched>,
    pub(crate) registry: Arc<dyn Registry>,
    pub(crate) parser: Parser,
    pub(crate) images: Arc<Mutex<Vec<Image>>>,
}

impl Call {
    /// Its id, as [`CallRequest::id`](crate::CallRequest::id) gives it.
    pub fn id(&self) -> &str {
        &self.id
    }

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

    /// Adds a PNG, JPEG, GIF or WebP to the result, scaled down if need be. If a script made the
    /// call, the picture comes with the script's result. A result holds up to ten.
    pub async fn show_image(&self, data: &[u8]) -> Result<(), ToolError> {
        room_in(&self.images.lock())?;
        let image = self.parser.picture(data).await;
        self.attach(
            image
                .map_err(|why| ToolError::invalid(format!("The picture was not shown: {why}.")))?,
        )
    }

    /// Says that the call is about to change the file at this absolute path.
    pub(crate) fn claim(&self, path: &str) {
        if let Some(Err(why)) = self.watched.as_ref().map(|it| it.claim(path)) {
            self.context
                .notice_once(format!("`undo` will not know that this call changed {path}: {why}."));
        }
    }

    pub(crate) fn attach(&self, image: Image) -> Result<(), ToolError> {
        let mut images = self.images.lock();
        room_in(&images).map(|()| images.push(image))
    }

    /// The session's backend, which the first use opens. For a script's call, it is where the script runs.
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

fn room_in(images: &[Image]) -> Result<(), ToolError> {
    if images.len() < MAX_IMAGES {
        return Ok(());
    }
    let why =
        format!("Only the first {MAX_IMAGES} pictures are shown. Get the rest in another call.");
    Err(ToolError::new(ErrorKind::TooLarge.as_str(), why))
}
