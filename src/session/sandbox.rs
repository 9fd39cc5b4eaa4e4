//! What the owner of a session does to its sandbox as a whole.

use errand_core::container::Pause;
use errand_core::{Error, ErrorKind, Removal, Result, Usage};
use futures::TryStreamExt;

use super::Session;
use super::files::{json_lines, start_helper};

impl Session {
    /// Suspends the sandbox's processes, except errand's own, until the returned `Pause` is ended
    /// or dropped. A program that is started in the meantime does run. This fails on a backend that
    /// shares its machine's processes.
    pub async fn pause(&self) -> Result<Pause> {
        let backend = self.backend().await?;
        let transport = backend.transport().filter(|_| self.provider().mounts().is_some());
        let why = format!("the {} backend has no processes of its own to pause", self.own.driver);
        let transport = transport.ok_or_else(|| Error::new(ErrorKind::Unsupported, why))?;
        Pause::begin(&*backend, &*transport.as_user("0").unwrap_or(transport)).await
    }

    /// The current resource usage of the processes that the backend can see. It takes a tenth of a
    /// second, and needs errand's guest on a Linux target.
    pub async fn usage(&self) -> Result<Usage> {
        let process = start_helper(&*self.backend().await?, &["usage"]).await?;
        let usage = json_lines(process, "the sandbox's usage".into()).try_next().await?;
        usage.flatten().ok_or_else(|| Error::new(ErrorKind::Other, "no usage was reported"))
    }

    /// Closes the session, and removes the sandbox named in `terminal.sandbox`, data and all.
    pub async fn destroy(&self) -> Result<()> {
        let provider = self.provider();
        // Remove the sandbox even if it fails to close.
        let _ = self.close().await;
        for sandbox in provider.list_named(self.names().1).await? {
            match provider.destroy(&sandbox, Removal::WithData).await {
                Err(why) if why.kind() != ErrorKind::NotFound => return Err(why),
                _ => {}
            }
        }
        Ok(())
    }
}
