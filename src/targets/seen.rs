//! Remembers the version of each file that the session last read or wrote, in order to detect later
//! changes.

use std::collections::VecDeque;
use std::ops::Range;

use errand_core::{Condition, LinesRequest, Page};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// Past these numbers, the oldest file or page is forgotten.
const MAX_FILES: usize = 1000;
const MAX_PAGES: usize = 8;

/// What is known of a file's content.
#[derive(Clone)]
pub(crate) enum Version {
    Whole(Fingerprint),
    /// Only these pages, and the totals that came with them.
    Pages(Vec<SeenPage>),
}

/// Identifies the whole content of a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fingerprint {
    /// The write condition that the file still has this content.
    pub unchanged: Condition,
    pub size: usize,
    /// Whether new text can replace it with no conversion.
    pub is_plain: bool,
}

#[derive(Clone)]
pub(crate) struct SeenPage {
    /// The request that reads the same page again.
    pub request: LinesRequest,
    lines: Range<u64>,
    totals: (u64, u64),
    sum: [u8; 32],
}

impl Fingerprint {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let is_plain = Condition::is_plain(&bytes[..bytes.len().min(Condition::PLAIN_BYTES)]);
        Self { unchanged: Condition::unchanged(bytes), size: bytes.len(), is_plain }
    }
}

impl Version {
    pub(crate) fn of_page(request: &LinesRequest, page: &Page) -> Self {
        // The lines of a UTF-16 file are decoded, so they do not start with the file's raw head,
        // and do not count as its whole content.
        let bytes = page.lines.concat();
        if bytes.len() as u64 == page.size && bytes.starts_with(&page.head) {
            return Self::Whole(Fingerprint::of(&bytes));
        }
        Self::Pages(vec![SeenPage {
            request: request.clone(),
            lines: request.skip..request.skip + page.lines.len() as u64,
            totals: (page.size, page.total_lines),
            sum: sum(page),
        }])
    }
}

impl SeenPage {
    pub(crate) fn is(&self, page: &Page) -> bool {
        self.totals == (page.size, page.total_lines) && self.sum == sum(page)
    }

    /// Whether to keep this page after `newer` was read: the totals must match, and the lines must
    /// not overlap.
    fn outlasts(&self, newer: &Self) -> bool {
        let overlaps = self.lines.start < newer.lines.end && newer.lines.start < self.lines.end;
        self.totals == newer.totals && !overlaps
    }
}

fn sum(page: &Page) -> [u8; 32] {
    page.lines.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into()
}

/// The versions that were seen, by absolute path, with the newest last.
#[derive(Default)]
pub(crate) struct Seen(Mutex<VecDeque<(String, Version)>>);

impl Seen {
    pub(crate) fn get(&self, path: &str) -> Option<Version> {
        self.0.lock().iter().rfind(|(known, _)| known == path).map(|(_, version)| version.clone())
    }

    /// Forgets `path`, and gives what was known of it.
    pub(crate) fn take(&self, path: &str) -> Option<Version> {
        take(&mut self.0.lock(), path)
    }

    pub(crate) fn record(&self, path: &str, mut version: Version) {
        let mut files = self.0.lock();
        if let (Some(Version::Pages(older)), Version::Pages(pages)) =
            (take(&mut files, path), &mut version)
        {
            let stays = |old: &SeenPage| pages.iter().all(|new| old.outlasts(new));
            *pages = older.into_iter().filter(stays).chain(pages.iter().cloned()).collect();
            pages.drain(..pages.len().saturating_sub(MAX_PAGES));
        }
        if files.len() == MAX_FILES {
            files.pop_front();
        }
        files.push_back((path.to_owned(), version));
    }
}

fn take(files: &mut VecDeque<(String, Version)>, path: &str) -> Option<Version> {
    let at = files.iter().rposition(|(known, _)| known == path)?;
    files.remove(at).map(|(_, version)| version)
}
