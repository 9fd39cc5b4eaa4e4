//! The request and the result of a search, which has one answer on every backend.

mod places;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::places::Places;

/// Says whether to leave out a file, given its absolute path with no symlink in it.
pub type SearchFilter = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// A search of one file, or of the regular files under a directory.
///
/// Below `path` it skips symlinks, files that ignore files name, and hidden names, unless a glob
/// asks for those with their leading dot. It does not match lines in files that hold a NUL. `path`
/// itself is always searched.
#[derive(Clone, Deserialize, Serialize)]
#[non_exhaustive]
pub struct SearchRequest {
    /// The file or directory.
    pub path: String,
    /// A regular expression for one line, as ripgrep reads it; for [`SearchMode::Names`], a glob.
    pub pattern: String,
    /// What to find.
    pub mode: SearchMode,
    /// Only files that match this; with a leading `!`, only those that do not. A glob with a `/`
    /// is for the path below `path`, and any other for the file's name.
    pub glob: Option<String>,
    /// How many results to pass over.
    pub offset: u64,
    /// The most results to give. A page also ends once it holds [`Self::MAX_PAGE`] bytes.
    pub limit: u64,
    /// More files to leave out.
    pub excluded: Places,
    /// A test for yet more files to leave out. It runs on the host, so on any other target it makes
    /// the search much slower than `excluded` does.
    #[serde(skip)]
    pub skip: Option<SearchFilter>,
    /// After this long the search gives what it has.
    pub timeout: Duration,
}

impl SearchRequest {
    /// The most bytes of a pattern or a glob.
    pub const MAX_PATTERN: usize = 64 << 10;
    /// The most lines of context on each side of a match.
    pub const MAX_CONTEXT: usize = 1000;
    /// How many bytes of one line are searched.
    pub const MAX_LINE: usize = 16 << 20;
    /// How many characters of one line are given.
    pub const MAX_SHOWN: usize = 500;
    /// About how many bytes one page holds.
    pub const MAX_PAGE: usize = 4 << 20;

    /// A request for every result, with a minute to find them.
    pub fn new(path: impl Into<String>, pattern: impl Into<String>, mode: SearchMode) -> Self {
        Self {
            path: path.into(),
            pattern: pattern.into(),
            mode,
            glob: None,
            offset: 0,
            limit: u64::MAX,
            excluded: Places::default(),
            skip: None,
            timeout: Duration::from_secs(60),
        }
    }
}

/// What a search finds, and so what `offset` and `limit` count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum SearchMode {
    /// Lines that match.
    Lines {
        /// How many lines to add on each side of one.
        context: usize,
    },
    /// Files that hold a line that matches.
    Files,
    /// Files whose name ends as the pattern does, or whose path matches it if it has a `/`.
    Names,
}

/// One page of a search, with the totals of the whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct SearchResult {
    /// The page, in the byte order of the paths.
    pub files: Vec<FoundFile>,
    /// How many files match.
    pub total_files: u64,
    /// How many lines match.
    pub total_lines: u64,
    /// How many files and directories could not be read.
    pub unreadable: u64,
    /// Whether time ran out, so that the page and the totals cover only a part of the tree.
    pub timed_out: bool,
    /// If nothing matches, the possible reasons, with up to three example paths for each. The paths
    /// are relative to the request's path, and a directory's ends with a slash.
    pub misses: Vec<(Miss, String)>,
}

/// Why a search may have found nothing at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Miss {
    /// An ignore file names it.
    Ignored,
    /// Its name starts with a dot.
    Hidden,
    /// It is a symlink, a FIFO, a socket or a device.
    NotRegular,
    /// It holds a NUL.
    Binary,
    /// [`SearchRequest::excluded`] or [`SearchRequest::skip`] left it out.
    Filtered,
    /// It has a line of over [`SearchRequest::MAX_LINE`] bytes.
    LongLine,
    /// It is not UTF-8, and the pattern may not match it for that reason.
    Encoding,
    /// It contains the pattern's literal text, but that text means something else as a regular
    /// expression.
    Verbatim,
    /// The globs match no file, here or elsewhere.
    Glob,
    /// The globs match no file, but this name resembles them.
    NearGlob,
}

/// A file that matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct FoundFile {
    /// Its path below the request's; empty if the request named the file itself.
    pub path: String,
    /// How many of its lines match, on this page or another.
    pub count: u64,
    /// Its lines on this page, for [`SearchMode::Lines`].
    pub lines: Vec<FoundLine>,
}

/// A line that matches, or one near it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct FoundLine {
    /// Its number, from 1.
    pub number: u64,
    /// Its text, with no line end.
    pub text: String,
    /// Whether it is there only as context.
    pub is_context: bool,
    /// Whether `text` is only [`SearchRequest::MAX_SHOWN`] characters of it.
    pub is_cut: bool,
    /// Whether `text` leaves out the start of the line, in order to show the match.
    pub starts_late: bool,
    /// Whether `text` leaves out the end of the line.
    pub ends_early: bool,
}
