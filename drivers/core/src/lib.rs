//! What a backend is, for those who write one.
//!
//! A [`Driver`] builds a [`Provider`] from [`Settings`]; a provider opens sandboxes; an open
//! sandbox is a [`Backend`], which runs processes and moves files. Most drivers implement only
//! [`Transport`], a plain exec, and hand it to [`connect`], which supplies the rest.

mod backend;
mod bare;
mod command;
#[cfg(feature = "conformance")]
pub mod conformance;
mod connect;
mod error;
mod exec;
mod files;
pub mod mailbox;
mod names;
mod posix;
mod probe;
mod provider;
mod resident;
mod search;
mod settings;
mod transport;
mod trees;

pub use backend::{Backend, Capabilities, Facts, Reader, Writer};
pub use command::Command;
pub use connect::connect;
pub use error::{Error, ErrorKind, Result};
pub use exec::{
    Control, ExecRequest, Exit, Leftovers, Outcome, Process, PtySize, RunDir, Signal, Stderr, Stdin,
};
pub use files::{
    Condition, Download, FileKind, LinesRequest, Links, MAX_NAMES, Page, Pager, ReadRequest, Stat,
    WriteRequest, Written, validate_file_path, validate_path,
};
pub use names::{quote, random_hex};
pub use provider::{Driver, OpenRequest, Progress, ProgressSink, Provider, Removal, SandboxInfo};
pub use search::{
    FoundFile, FoundLine, SearchFilter, SearchMode, SearchRequest, SearchResult, search_host,
};
pub use settings::{Key, KeyKind, Settings, keys};
pub use transport::{Channel, Resize, Transport};
pub use trees::{Copied, TreeRequest};
