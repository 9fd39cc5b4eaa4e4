//! Work that must not hold up the runtime.

use errand_contract::{Error, ErrorKind, Result};

/// Runs `work` off the runtime's threads. If it panics, it may have done a part of its job.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let broke = |why| Error::new(ErrorKind::Other, format!("the work broke off: {why}"));
    tokio::task::spawn_blocking(work).await.map_err(|why| broke(why).after_start())?
}

/// Keeps one thread for [`blocking`] alive. At a limit on processes no thread can be made, and tokio
/// panics if it then has none. It ends a thread that has been idle for ten seconds.
pub async fn keep_a_thread() {
    while tokio::task::spawn_blocking(|| ()).await.is_ok() {
        tokio::time::sleep(std::time::Duration::from_secs(8)).await;
    }
}
