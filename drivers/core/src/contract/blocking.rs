//! Work that must not hold up the runtime.

use crate::{Error, ErrorKind, Result};

/// Runs `work` off the runtime's threads. If it panics, it may have done a part of its job.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let broke = |why| Error::new(ErrorKind::Other, format!("the work broke off: {why}"));
    tokio::task::spawn_blocking(work).await.map_err(|why| broke(why).after_start())?
}
