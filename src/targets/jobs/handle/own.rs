//! The handle of a job whose process belongs to this session.

use std::sync::Arc;
use std::time::Duration;

use errand_core::{Control, Process, Writer};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use crate::targets::Failure;

/// How long a job may leave its input unread before a write gives up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// The stdin and the process handle of a job that ends with the session.
pub(crate) struct Own {
    stdin: tokio::sync::Mutex<Option<Writer>>,
    control: Mutex<Option<Arc<dyn Control>>>,
}

impl Own {
    pub(crate) fn new(process: &mut Process) -> Self {
        Self {
            stdin: process.stdin.take().into(),
            control: Mutex::new(Some(process.control.clone())),
        }
    }

    /// Starts killing the whole process tree, and does not wait.
    pub(crate) fn kill(&self) {
        self.control.lock().iter().for_each(|control| control.kill_tree());
    }

    pub(crate) async fn close_input(&self) {
        self.stdin.lock().await.take();
    }

    pub(crate) async fn write(&self, data: &[u8]) -> Result<(), Failure> {
        let mut stdin = self.stdin.lock().await;
        let stdin = stdin.as_mut().ok_or(Failure::InputClosed(None))?;
        let mut written = 0;
        while written < data.len() {
            match tokio::time::timeout(WRITE_TIMEOUT, stdin.write(&data[written..])).await {
                Ok(Ok(count @ 1..)) => written += count,
                Ok(_) => return Err(Failure::InputClosed(Some(written))),
                Err(_) => return Err(Failure::InputFull(written)),
            }
        }
        // The accepted bytes are delivered even if this flush times out.
        let _ = tokio::time::timeout(WRITE_TIMEOUT, stdin.flush()).await;
        Ok(())
    }

    /// Drops the handle of a process that has ended.
    pub(crate) fn forget_process(&self) {
        self.control.lock().take();
    }
}
