//! Tells whether a file has changed since the session last read or wrote it.

use errand_core::{Backend, ErrorKind, Pager};
use futures::future::join_all;

use super::content::{Content, get};
use super::transaction::Step;
use super::work::offload_large;
use crate::Call;
use crate::targets::seen::{Fingerprint, SeenPage, Version};

/// Asks the backend whether the file differs from `seen`. A file that is gone or unreadable counts
/// as unchanged.
pub(super) async fn has_changed(backend: &dyn Backend, path: &str, seen: &Version) -> bool {
    match seen {
        &Version::Whole(whole) => match get(backend, path, whole.size, true).await {
            Ok(bytes) => offload_large(bytes.len(), move || Fingerprint::of(&bytes) != whole).await,
            Err(error) => error.kind() == ErrorKind::TooLarge,
        },
        Version::Pages(pages) => {
            let differs = async |seen: SeenPage| {
                let mut request = seen.request.clone();
                path.clone_into(&mut request.path);
                let Ok(page) = backend.read_lines(request).await else { return false };
                let bytes = page.lines.iter().map(|line| line.len()).sum();
                offload_large(bytes, move || !seen.is(&page)).await
            };
            join_all(pages.iter().cloned().map(differs)).await.contains(&true)
        }
    }
}

/// Like `has_changed`, for a file whose content has already been read.
async fn differs(content: &Content, seen: Version) -> bool {
    let pages = match seen {
        Version::Whole(whole) => return whole != content.version,
        Version::Pages(pages) => pages,
    };
    let bytes = content.bytes.clone();
    let work = bytes.len() * pages.len();
    let differs = move |seen: &SeenPage| {
        let mut pager = Pager::new(&seen.request);
        bytes.chunks(64 << 10).for_each(|piece| pager.feed(piece));
        !seen.is(&pager.finish())
    };
    offload_large(work, move || pages.iter().any(differs)).await
}

/// The files that `steps` delete, and that have changed since they were seen.
pub(super) async fn unseen_deletions<'a>(
    call: &Call,
    backend: &dyn Backend,
    steps: &'a [Step],
) -> Vec<&'a str> {
    let mut paths = Vec::new();
    for step in steps {
        if let Step::Delete { path } = step
            && let Some(seen) = call.target.seen.get(path)
            && has_changed(backend, path, &seen).await
        {
            paths.push(path.as_str());
        }
    }
    paths
}

/// Records the new versions that `steps` wrote. Returns the edited files that had changed since the
/// session last saw them.
pub(super) async fn record<'a>(call: &Call, steps: &'a [Step]) -> Vec<&'a str> {
    let (seen, mut changed) = (&call.target.seen, Vec::new());
    for step in steps {
        match step {
            Step::Write { path, before, after } => {
                if let (Some(version), Some(before)) = (seen.take(path), before)
                    && differs(before, version).await
                {
                    changed.push(path.as_str());
                }
                seen.record(path, Version::Whole(after.version));
            }
            Step::Rename { from, to } => {
                seen.take(to);
                if let Some(version) = seen.take(from) {
                    seen.record(to, version);
                }
            }
            Step::Delete { path } => drop(seen.take(path)),
        }
    }
    changed
}

/// The notice for files that had changed. `outcome` says what became of the changes.
pub(super) fn notice(paths: &[&str], outcome: &str) -> String {
    const SHOWN: usize = 5;
    let names = paths[..paths.len().min(SHOWN)].join(", ");
    let more = match paths.len().saturating_sub(SHOWN) {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    format!("{names}{more} had changed since last read or written here. {outcome}")
}
