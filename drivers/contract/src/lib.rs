//! The types that errand and its backends share: requests, results, errors and settings.
//!
//! Nothing here starts a process or touches a file. `errand-core` re-exports all of it, and is the
//! crate that a driver depends on.

mod boundary;
pub mod disk;
mod error;
mod exec;
mod facts;
mod files;
mod inspection;
pub mod mailbox;
mod names;
pub mod network;
mod observer;
mod progress;
mod search;
mod settings;
mod sockets;
mod transport;

pub use boundary::{Boundary, is_secret};
pub use error::{Error, ErrorKind, Result, plain_cause};
pub use exec::{
    Control, DEFAULT_PATH, ExecRequest, Exit, Leftovers, Outcome, Process, ProcessOutput, PtySize,
    Reader, RunDir, Signal, Stderr, Stdin, Writer,
};
pub use facts::{Capabilities, Facts, Limits, Refusal};
pub use files::{
    Condition, Download, FileKind, LinePicker, LinesRequest, Links, MAX_NAMES, Page, Pager,
    ReadRequest, Stat, WriteRequest, Written, validate_file_path, validate_path,
};
pub use inspection::{FileChange, FileEvent, FileInfo, Usage};
pub use names::{quote, quote_into, random_hex};
pub use observer::{Observer, UnderWay};
pub use progress::{NoticeSink, Progress, ProgressSink};
pub use search::{
    FoundFile, FoundLine, Miss, Places, SearchFilter, SearchMode, SearchRequest, SearchResult,
};
pub use settings::{Key, KeyKind, Settings, keys};
pub use sockets::{Duplex, Listener, Socket};
pub use transport::{Channel, Delivery, Resize, Transport};
