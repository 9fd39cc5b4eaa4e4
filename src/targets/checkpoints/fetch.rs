//! Copies files from the target into the store, several at a time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use errand_core::disk::{Disk, Fetched};
use errand_core::{Error, ErrorKind, Progress, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::hold::Candidate;
use super::index::Content;
use super::store::Store;
use crate::targets::{Report, Reporter};

/// The number of concurrent requests, followed by the limits on files and bytes per request.
const LANES: usize = 4;
const BATCH_FILES: usize = 256;
const BATCH_BYTES: u64 = 16 << 20;
/// Work that takes longer than this shows its progress.
const QUIET: Duration = Duration::from_secs(1);
const BETWEEN_REPORTS: Duration = Duration::from_millis(100);

pub(super) struct Fetcher<'a> {
    pub store: &'a Store,
    pub disk: &'a dyn Disk,
    pub report: &'a Reporter,
    pub abandoned: &'a CancellationToken,
}

impl Fetcher<'_> {
    /// Passes the outcome for each fetched file to `keep`, even if other files fail.
    pub(super) fn fetch(
        &self,
        files: &[Candidate],
        mut keep: impl FnMut(&[u8], Content),
    ) -> Result<()> {
        let (batches, total) =
            (batches(files), files.iter().fold(0, |sum, it| it.size.saturating_add(sum)));
        let (next, done, has_failed) =
            (AtomicUsize::new(0), AtomicU64::new(0), AtomicBool::new(false));
        let (began, fetched) = (Instant::now(), Mutex::new(Vec::new()));
        let report = |done| {
            (self.report)(Report::Progress(Progress::new("taking a checkpoint", done, Some(total))))
        };
        let next_report = Mutex::new(began + QUIET);
        let advance = |bytes| {
            let (done, mut due) = (done.fetch_add(bytes, Relaxed), next_report.lock());
            if Instant::now() > *due && done < total {
                *due = Instant::now() + BETWEEN_REPORTS;
                report(done);
            }
            match self.abandoned.is_cancelled() {
                true => Err(Error::new(ErrorKind::Other, "the checkpoint was abandoned")),
                false => Ok(()),
            }
        };
        let lane = || {
            while let Some(batch) =
                batches.get(next.fetch_add(1, Relaxed)).filter(|_| !has_failed.load(Relaxed))
            {
                let contents = self
                    .fetch_batch(batch, &advance)
                    .inspect_err(|_| has_failed.store(true, Relaxed))?;
                fetched.lock().extend(batch.iter().zip(contents));
            }
            Ok(())
        };
        let outcome = std::thread::scope(|scope| {
            // If a thread cannot be spawned, the remaining ones do its share.
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, lane).ok();
            let others = Vec::from_iter((1..LANES.min(batches.len())).filter_map(spawn));
            let died = |_| Err(Error::new(ErrorKind::Other, "a thread of the checkpoint failed"));
            others
                .into_iter()
                .fold(lane(), |all: Result<()>, it| all.and(it.join().unwrap_or_else(died)))
        });
        if began.elapsed() > QUIET {
            report(total);
        }
        fetched.into_inner().into_iter().for_each(|(file, content)| keep(&file.path, content));
        outcome
    }

    fn fetch_batch(
        &self,
        batch: &[Candidate],
        advance: &dyn Fn(u64) -> Result<()>,
    ) -> Result<Vec<Content>> {
        let (paths, mut contents) =
            (Vec::from_iter(batch.iter().map(|it| it.path.clone())), Vec::new());
        // A file may have grown since its stat. If so, the next scan fetches it again.
        let most = batch.iter().map(|it| it.size).max().unwrap_or(0).saturating_add(BATCH_BYTES);
        self.disk.fetch(&paths, most, &mut |fetched| {
            let size = batch.get(contents.len()).map_or(0, |it| it.size);
            contents.push(match fetched {
                Fetched::Gone => Content::Gone,
                Fetched::Unreadable => Content::Unreadable,
                Fetched::Content(data) => {
                    let (hash, size) = self.store.put_data(data, size, advance)?;
                    Content::Held(hash, size)
                }
            });
            Ok(())
        })?;
        Ok(contents)
    }
}

fn batches(mut files: &[Candidate]) -> Vec<&[Candidate]> {
    let mut batches = Vec::new();
    while !files.is_empty() {
        let mut bytes = 0_u64;
        let fits = |file: &&Candidate| {
            bytes = bytes.saturating_add(file.size);
            bytes <= BATCH_BYTES
        };
        let count = files.iter().take(BATCH_FILES).take_while(fits).count();
        batches.extend(files.split_off(..count.max(1)));
    }
    batches
}
