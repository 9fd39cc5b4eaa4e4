//! Searching a tree, with one answer on every backend.
//!
//! `select` picks the files, `pattern` matches their lines, and `page` keeps the part that was asked
//! for. [`search_host`] feeds them from this machine's disk. [`remote`] feeds them from a target
//! that has only a shell, which lists directories and leaves out the lines that lack the pattern's
//! literals. Neither works on the async threads.

mod automaton;
mod glob;
mod host;
mod literals;
mod misses;
mod page;
mod pattern;
pub mod remote;
mod request;
mod sections;
mod select;
mod stop;
mod text;
mod window;

pub use self::host::search_host;
pub use self::pattern::is_legacy;
