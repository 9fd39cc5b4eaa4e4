//! A handler's view of the call that it serves.

use std::sync::{Arc, Mutex};

use errand_core::Backend;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::ToolError;
use crate::session::{Shared, locked};
use crate::{Origin, Output};

/// The call that a handler serves.
#[derive(Clone)]
pub struct Call {
    pub(crate) session: Arc<Shared>,
    pub(crate) origin: Origin,
    pub(crate) cancel: CancellationToken,
    pub(crate) live: Option<mpsc::Sender<Output>>,
    pub(crate) notices: Arc<Mutex<Vec<String>>>,
}

impl Call {
    pub(crate) fn new(session: Arc<Shared>, origin: Origin) -> Self {
        let cancel = session.closing.child_token();
        Self { session, origin, cancel, live: None, notices: Arc::default() }
    }

    /// Passes live output on, if the caller asked for it.
    pub(crate) async fn stream(&self, output: impl FnOnce() -> Output) {
        if let Some(live) = &self.live {
            // A receiver that is gone wants no more.
            let _ = self.cancel.run_until_cancelled(live.send(output())).await;
        }
    }

    /// Who made the call.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Fires when the call is interrupted, or its script or session ends.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancel
    }

    /// Adds a sentence to the result's `notice`.
    pub fn notice(&self, text: impl Into<String>) {
        locked(&self.notices).push(text.into());
    }

    /// The session's backend, which the first use opens.
    pub async fn backend(&self) -> Result<Arc<dyn Backend>, ToolError> {
        match self.cancel.run_until_cancelled(self.session.link.backend()).await {
            Some(backend) => Ok(backend?),
            None => Err(ToolError::interrupted()),
        }
    }

    /// The absolute path on the backend for `path`: `~` is the session's home, and a relative
    /// path starts at its working directory. `..` is left for the target to follow.
    pub async fn resolve(&self, path: &str) -> Result<String, ToolError> {
        if path.is_empty() || path.contains('\0') {
            return Err(ToolError::invalid(
                "The path is empty or holds a NUL. Give a file's path.",
            ));
        }
        let backend = self.backend().await?;
        Ok(self.session.shell.resolve(&*backend, path))
    }
}
