//! Keeps long work off the async threads, where it would hold up every other call.

use std::sync::Arc;

use errand_core::Result;
use errand_core::host::blocking;

use super::stop::Stop;

/// About how many times the file tools go over each byte.
const PASSES: usize = 4;

/// Runs `work` on another thread. Dropping the future tells it to stop.
pub(super) async fn offload<T: Send + 'static>(
    work: impl FnOnce(Stop) -> T + Send + 'static,
) -> Result<T> {
    let caller = Arc::new(());
    let watch = Arc::downgrade(&caller);
    blocking(move || Ok(work(&|| watch.strong_count() == 0))).await
}

/// Runs `work`, whose cost is proportional to `bytes`. Unless that is small, it runs on another
/// thread.
pub(super) async fn offload_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    crate::targets::offload::offload(bytes.saturating_mul(PASSES), work).await
}
