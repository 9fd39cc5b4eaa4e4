//! Sorts the files that a search finds by modification time.

use std::cmp::Reverse;

use errand_core::{Backend, Links, Result, SearchRequest, SearchResult};
use futures::StreamExt;
use tokio::time::{Instant, sleep_until};

use crate::Call;

/// The most files to `stat`, and how many of them to `stat` at once.
const MAX_FILES: u64 = 20_000;
const PARALLEL: usize = 16;

/// Runs the search, and gives its page with the newest files first. Ties are in path order.
pub(super) async fn search(
    call: &Call,
    backend: &dyn Backend,
    mut request: SearchRequest,
) -> Result<SearchResult> {
    let (root, deadline) = (request.path.clone(), Instant::now() + request.timeout);
    let (offset, limit) = (request.offset, request.limit);
    (request.offset, request.limit) = (0, MAX_FILES);
    let mut found = backend.search(request).await?;
    let files = std::mem::take(&mut found.files);
    let (listed, root) = (files.len(), &root);
    let mut dated: Vec<_> = futures::stream::iter(files)
        .map(|file| async move {
            let path =
                if file.path.is_empty() { root.clone() } else { format!("{root}/{}", file.path) };
            (backend.stat(&path, Links::Follow).await.map(|stat| stat.modified), file)
        })
        .buffered(PARALLEL)
        // Allow at least a second, so that a search that timed out still has its files sorted.
        .take_until(sleep_until(deadline.max(Instant::now() + std::time::Duration::from_secs(1))))
        .collect()
        .await;
    if let Some(lost) =
        dated.iter().find_map(|(time, _)| time.as_ref().err().filter(|_| backend.is_lost()))
    {
        return Err(lost.clone());
    }
    found.timed_out |= dated.len() < listed;
    if (dated.len() as u64) < found.total_files {
        call.notice(format!(
            "Only the first {} of {} files, by path, were put in order and can be listed. Narrow `path` or the glob.",
            dated.len(),
            found.total_files
        ));
    }
    dated.sort_by_key(|(time, _)| Reverse(time.as_ref().ok().copied()));
    let size = |count| usize::try_from(count).unwrap_or(usize::MAX);
    found.files =
        dated.into_iter().map(|(_, file)| file).skip(size(offset)).take(size(limit)).collect();
    Ok(found)
}
