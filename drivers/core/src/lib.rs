//! What a backend is, for those who write one.
//!
//! A [`Driver`] builds a [`Provider`] from [`Settings`]; a provider opens sandboxes; an open
//! sandbox is a [`Backend`], which runs processes and moves files. Most drivers implement only
//! [`Transport`], a plain exec, and hand it to [`connect`], which supplies the rest.

mod bare;
#[cfg(feature = "conformance")]
pub mod conformance;
mod connect;
mod contract;
mod resident;

pub use connect::connect;
#[doc(hidden)]
pub use connect::{User, attach};
pub use contract::backend::Backend;
pub use contract::command::Command;
pub use contract::error::{Error, ErrorKind, Result};
pub use contract::exec::{
    Control, ExecRequest, Exit, Leftovers, Outcome, Process, ProcessOutput, PtySize, Reader,
    RunDir, Signal, Stderr, Stdin, Writer,
};
pub use contract::facts::{Capabilities, Facts};
pub use contract::files::{
    Condition, Download, FileKind, LinesRequest, Links, MAX_NAMES, Page, Pager, ReadRequest, Stat,
    WriteRequest, Written, validate_file_path, validate_path,
};
#[doc(hidden)]
pub use contract::internal;
pub use contract::mailbox;
pub use contract::names::{quote, random_hex};
pub use contract::progress::{Progress, ProgressSink};
pub use contract::provider::{Driver, OpenRequest, Provider, Removal, SandboxInfo};
pub use contract::search::{
    FoundFile, FoundLine, Miss, SearchFilter, SearchMode, SearchRequest, SearchResult, search_host,
};
pub use contract::settings::{Key, KeyKind, Settings, keys};
pub use contract::transport::{Channel, Resize, Transport};
pub use contract::trees::{Copied, TreeRequest};
#[doc(hidden)]
pub use resident::sources::SUPERVISOR_MODULES;
