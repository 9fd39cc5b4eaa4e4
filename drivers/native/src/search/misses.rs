//! Collects what could explain a search that finds nothing, a few examples of each kind.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::glob::name_of;
use super::pattern::Pattern;
use errand_contract::{Miss, SearchRequest};

const EXAMPLES: usize = 3;

/// A rank and a path. The lowest examples are kept, so the result does not depend on the order in
/// which files are visited.
type Example = (usize, Vec<u8>);

/// Example paths for each reason why a search may have found nothing.
#[derive(Default)]
pub(super) struct Misses {
    examples: Mutex<BTreeMap<Miss, Vec<Example>>>,
    globs_have_matched: AtomicBool,
}

impl Misses {
    /// Notes an entry of a directory, by its path below the root. Those near the root come first.
    pub fn entry(&self, miss: Miss, path: &[u8], is_dir: bool) {
        let depth = memchr::memchr_iter(b'/', path).count();
        // A search is rarely meant for git's own files, so rank them last.
        let is_gits = matches!(name_of(path), b".git" | b".gitignore" | b".gitkeep");
        let rank = if is_gits { usize::MAX } else { depth };
        self.keep(miss, (rank, [path, if is_dir { b"/" } else { b"" }].concat()), EXAMPLES);
    }

    /// Records a miss that is due to a file's content. Only the first path is kept, so a target may
    /// stop looking after one.
    pub fn content(&self, miss: Miss, path: &[u8]) {
        self.keep(miss, (0, path.to_vec()), 1);
    }

    pub fn record_clues(&self, signs: MissClues, path: &[u8]) {
        let all = [
            (signs.verbatim, Miss::Verbatim),
            (signs.encoding, Miss::Encoding),
            (signs.long_line, Miss::LongLine),
        ];
        all.into_iter().filter(|(seen, _)| *seen).for_each(|(_, miss)| self.content(miss, path));
    }

    fn keep(&self, miss: Miss, example: Example, most: usize) {
        let mut all = self.examples.lock();
        let kept = all.entry(miss).or_default();
        if let Err(place) = kept.binary_search(&example) {
            kept.insert(place, example);
            kept.truncate(most);
        }
    }

    pub fn has(&self, miss: Miss) -> bool {
        self.examples.lock().contains_key(&miss)
    }

    /// Records that a file matches the globs, so that they are not reported as a reason for no
    /// results.
    pub fn clear_globs(&self) {
        if self.suspects_globs() {
            self.globs_have_matched.store(true, Ordering::Relaxed);
        }
    }

    pub fn suspects_globs(&self) -> bool {
        !self.globs_have_matched.load(Ordering::Relaxed)
    }

    pub fn list(&self) -> Vec<(Miss, String)> {
        let all = self.examples.lock();
        let kinds = all.iter().filter(|(miss, _)| {
            self.suspects_globs() || !matches!(miss, Miss::Glob | Miss::NearGlob)
        });
        let paths = kinds.flat_map(|(miss, kept)| kept.iter().map(|(_, path)| (*miss, path)));
        paths.map(|(miss, path)| (miss, String::from_utf8_lossy(path).into_owned())).collect()
    }
}

/// Signs in one file's content that could explain why it has no match.
#[derive(Clone, Copy, Default)]
pub(super) struct MissClues {
    verbatim: bool,
    pub encoding: bool,
    long_line: bool,
}

impl MissClues {
    /// Looks at one line, or at a block of them.
    pub fn inspect_text(&mut self, pattern: &Pattern, text: &[u8]) {
        self.verbatim = self.verbatim || pattern.is_verbatim_in(text);
        self.encoding |= pattern.needs_encoding && std::str::from_utf8(text).is_err();
        // A block is this large only if it is a single line.
        self.long_line |= text.len() >= SearchRequest::MAX_LINE;
    }
}
