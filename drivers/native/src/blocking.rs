//! Work that must not hold up the runtime.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use errand_contract::{Error, ErrorKind, Result};

/// Runs `work` off the runtime's threads. If it panics, it may have done a part of its job.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let broke = |why| Error::new(ErrorKind::Other, format!("the work broke off: {why}"));
    tokio::task::spawn_blocking(work).await.map_err(|why| broke(why).after_start())?
}

/// Keeps one thread for [`blocking`] alive, since tokio ends a thread that has been idle for ten
/// seconds. At the limit on processes no new thread can start, and tokio panics if it has none.
pub async fn keep_a_thread() {
    while tokio::task::spawn_blocking(|| ()).await.is_ok() {
        tokio::time::sleep(std::time::Duration::from_secs(8)).await;
    }
}

/// The most threads that [`in_parallel`] uses.
pub const MAX_THREADS: usize = 8;

/// Maps `items` in parallel and keeps their order. It uses one thread for every `for_a_thread`
/// items. The results end before the first item for which `work` returns `None`.
pub fn in_parallel<T: Sync, R: Send + Sync>(
    items: &[T],
    for_a_thread: usize,
    work: impl Fn(&T) -> Option<R> + Sync,
) -> Vec<R> {
    let (next, results) =
        (AtomicUsize::new(0), Vec::from_iter(items.iter().map(|_| OnceLock::new())));
    let take_turns = || {
        while let index = next.fetch_add(1, Relaxed)
            && let Some(result) = items.get(index).and_then(&work)
        {
            results[index].get_or_init(|| result);
        }
    };
    let threads = match MAX_THREADS.min(items.len() / for_a_thread) {
        few @ ..2 => few,
        many => many.min(std::thread::available_parallelism().map_or(1, usize::from)),
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread cannot be started, the work still gets done, only more slowly.
            let _ = std::thread::Builder::new().spawn_scoped(scope, take_turns);
        }
        take_turns();
    });
    results.into_iter().map_while(OnceLock::into_inner).collect()
}
