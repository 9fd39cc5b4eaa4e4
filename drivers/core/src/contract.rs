//! The backend contract: the traits, their requests and results, and the shared logic that makes
//! all backends behave alike. It depends on neither the resident layer nor the bare one.

pub(crate) mod backend;
mod blocking;
pub(crate) mod boundary;
pub(crate) mod cleaner;
pub(crate) mod command;
pub(crate) mod commit;
pub(crate) mod descriptors;
pub mod disk;
pub(crate) mod error;
pub(crate) mod exec;
pub(crate) mod facts;
pub(crate) mod files;
pub(crate) mod images;
pub mod internal;
pub mod mailbox;
pub(crate) mod names;
mod posix;
pub(crate) mod progress;
pub(crate) mod provider;
pub(crate) mod search;
pub(crate) mod settings;
pub(crate) mod sockets;
pub(crate) mod transport;
pub(crate) mod trees;
