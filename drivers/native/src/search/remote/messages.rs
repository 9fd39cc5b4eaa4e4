//! The search requests that the host sends to a target.

use super::super::literals::Literals;

pub(super) enum RemoteRequest {
    Walk(Walk),
    Scan(Scan),
    Survey(Scan),
}

/// A request to list directories.
pub struct Walk {
    /// Whether `dirs` is the root alone, which may be a file or hold symlinks.
    pub is_first: bool,
    /// The directories.
    pub dirs: Vec<Vec<u8>>,
    /// How many entries it may list.
    pub budget: usize,
}

/// A request for the lines of files that may match.
#[derive(Clone)]
pub struct Scan {
    /// The files.
    pub files: Vec<Vec<u8>>,
    /// Whether `files` is the root alone, which is searched even if it holds a NUL.
    pub is_named: bool,
    /// The strings to prefilter lines with. If it is `None`, every line may match.
    pub literals: Option<Literals>,
    /// How many lines of context to add on each side of a line that may match.
    pub context: usize,
    /// What ends each section of the answer.
    pub mark: String,
    /// Whether to report the first binary file, even if it holds no literal.
    pub seeks_binary: bool,
    /// Whether to report the first text file that is not UTF-8, even if it holds no literal.
    pub seeks_encoding: bool,
}
