//! Keeps long computations off the async threads, of which the binary has only one.

/// Work on fewer bytes than this takes well under a millisecond, and is not worth a thread.
const SMALL: usize = 128 << 10;

/// Runs `work` on a blocking thread, unless `size`, the number of bytes that it processes, is
/// small. The work runs to its end even if this future is dropped.
pub(crate) async fn offload<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if size < SMALL {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|why| why.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn other_tasks_run_during_large_work() {
        let (sender, receiver) = std::sync::mpsc::channel();
        let (received, sent) =
            tokio::join!(biased; offload(SMALL, move || receiver.recv()), async { sender.send(7) });
        assert_eq!((received, sent), (Ok(7), Ok(())));
    }
}
