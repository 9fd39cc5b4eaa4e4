//! Provides errand's helper on a bare target, which is served through `sh` alone.

use futures::future::BoxFuture;
use tokio::sync::Mutex;

use crate::{Channel, Error, Result};

type SendHelper = dyn Fn() -> BoxFuture<'static, Result<(String, Channel)>> + Send + Sync;

/// Whether the guest's program can be used as the helper.
pub(crate) enum Helper {
    /// The program can be used. This function sends it to the target, and returns its path and a
    /// channel. The file stays there while the channel is open.
    Later(Box<SendHelper>),
    /// The program cannot run on the target, for this reason.
    Never(Error),
}

/// A helper that is sent to the target when it is first needed.
pub(super) struct LazyHelper {
    source: Helper,
    sent: Mutex<Option<(String, Channel)>>,
}

impl LazyHelper {
    pub fn new(source: Helper) -> Self {
        Self { source, sent: Mutex::new(None) }
    }

    pub async fn path(&self) -> Result<String> {
        let mut sent = self.sent.lock().await;
        match (&*sent, &self.source) {
            (Some((path, _)), _) => Ok(path.clone()),
            (None, Helper::Later(send)) => Ok(sent.insert(send().await?).0.clone()),
            (None, Helper::Never(why)) => Err(why.clone()),
        }
    }

    /// Ends the guest that keeps the file on the target.
    pub async fn release(&self) {
        self.sent.lock().await.take();
    }
}
