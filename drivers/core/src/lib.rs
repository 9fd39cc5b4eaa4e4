//! What a backend is, for those who write one.
//!
//! A [`Driver`] builds a [`Provider`] from [`Settings`]; a provider opens sandboxes; an open
//! sandbox is a [`Backend`], which runs processes and moves files. Most drivers implement only
//! [`Transport`], a plain exec, and hand it to [`connect`], which supplies the rest: checkpoints and
//! ports too.
//!
//! A backend that is written by hand offers checkpoints through [`disk`], and ports through
//! [`network`] and [`Socket`]. [`images`], [`host`] and [`streams`] hold what drivers often need.

mod backend;
mod bare;
mod command;
#[cfg(feature = "conformance")]
pub mod conformance;
mod connect;
pub mod container;
mod defaults;
mod guest;
pub mod host;
pub mod images;
mod observed;
mod provider;
mod resident;
pub mod streams;

pub use backend::{Backend, copy_tree, no_sockets};
pub use command::Command;
pub use connect::{User, attach, connect};
pub use defaults::trees::{Copied, Sieve, TreeRequest};
pub use errand_contract::*;
pub use guest::Guest;
pub use provider::{
    Driver, Mount, OpenRequest, ProjectCopy, Provider, Removal, SandboxInfo, unless_closed,
};

/// [`Backend::search`] for a backend whose files are the host's.
pub async fn search_host(request: SearchRequest) -> Result<SearchResult> {
    errand_native::search::search_host(request).await
}
