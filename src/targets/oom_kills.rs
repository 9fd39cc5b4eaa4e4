//! Whether the kernel has just killed a process of the target for lack of memory.

use std::time::{Duration, Instant};

use errand_core::{Backend, ExecRequest};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;

/// One memory shortage can kill several commands, but only the first to ask sees the count rise. So
/// a rise still counts for this long afterwards.
const SAME_SHORTAGE: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// The kernel's count as last read, and when it was seen to change.
#[derive(Default)]
pub(crate) struct OomKills(Mutex<Option<(u64, Instant)>>);

impl OomKills {
    /// Whether there was a kill since the last time this was asked. `None` if the target does not
    /// say.
    pub(crate) async fn have_risen(&self, backend: &dyn Backend) -> Option<bool> {
        let count = tokio::time::timeout(TIMEOUT, count(backend)).await.ok()??;
        let mut last = self.0.lock();
        last.take_if(|(seen, _)| *seen != count);
        let (_, changed) = last.get_or_insert((count, Instant::now()));
        Some(count > 0 && changed.elapsed() < SAME_SHORTAGE)
    }
}

async fn count(backend: &dyn Backend) -> Option<u64> {
    let mut request = ExecRequest::new(["/bin/sh", "-c", include_str!("oom_kills.sh")]);
    request.cwd = Some("/".into());
    let mut process = backend.exec(request).await.ok()?;
    let mut count = String::new();
    (&mut process.stdout).take(20).read_to_string(&mut count).await.ok()?;
    count.parse().ok()
}
