//! A list of paths with wildcards.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Files, named by patterns. A bare name stands for a file of that name anywhere, and an absolute
/// path for itself and all under it. `*` matches within one name. A pattern after `!` is an
/// exception to those before it. Case is ignored, since some filesystems ignore it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Places(Vec<Vec<u8>>);

impl<P: AsRef<Path>> FromIterator<P> for Places {
    fn from_iter<I: IntoIterator<Item = P>>(patterns: I) -> Self {
        Self(patterns.into_iter().map(|it| it.as_ref().as_os_str().as_bytes().into()).collect())
    }
}

impl Places {
    /// Whether a pattern covers the absolute `path`, in which links are already resolved.
    pub fn covers(&self, path: &Path) -> bool {
        let verdict = |entry: &Vec<u8>| match entry.strip_prefix(b"!") {
            Some(exception) => names(exception, path).then_some(false),
            None => names(entry, path).then_some(true),
        };
        self.0.iter().rev().find_map(verdict).unwrap_or(false)
    }
}

fn names(entry: &[u8], path: &Path) -> bool {
    if !entry.starts_with(b"/") {
        return path.file_name().is_some_and(|name| matches(entry, name.as_bytes()));
    }
    let mut names = path.iter();
    Path::new(OsStr::from_bytes(entry)).iter().all(|pattern| {
        names.next().is_some_and(|name| matches(pattern.as_bytes(), name.as_bytes()))
    })
}

fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let Some(star) = memchr::memchr(b'*', pattern) else {
        return pattern.eq_ignore_ascii_case(name);
    };
    name.get(..star).is_some_and(|start| start.eq_ignore_ascii_case(&pattern[..star]))
        && (star..=name.len()).any(|at| matches(&pattern[star + 1..], &name[at..]))
}
