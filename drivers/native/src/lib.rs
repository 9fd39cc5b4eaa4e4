//! The work of a backend, done on the machine where this code runs.
//!
//! The local driver calls it in errand's own process, and the guest calls it on every other
//! target. So all backends share one implementation of [processes](Launcher), [files],
//! [searches](search), [checkpoints' walks](disk), [sockets] and [names](network). What must run in
//! a process of its own, such as the parent of a lasting job, is in [`helper`].

mod archive_links;
mod blocking;
mod cleaner;
mod commit;
mod descriptors;
pub mod disk;
pub mod files;
pub mod frames;
pub mod helper;
#[cfg(target_os = "linux")]
pub mod layers;
mod lineage;
mod lock;
#[cfg(target_os = "macos")]
mod macos;
mod mailbox;
#[cfg(target_os = "linux")]
mod namespaces;
pub mod network;
mod process;
mod pty;
mod relaunch;
pub mod scratch;
pub mod search;
mod setup;
pub mod sockets;
mod streams;
mod supervisor;

pub use archive_links::append_link;
pub use blocking::{blocking, in_parallel, keep_a_thread};
pub use cleaner::{Cleaner, UNDO_DRAFTS, detached};
pub use commit::{Commit, committing, finish_commits};
pub use descriptors::{keep_descriptors_from, original_descriptor_limit, raise_descriptor_limit};
pub use lineage::is_supervised;
pub use lock::BriefLock;
#[cfg(target_os = "linux")]
pub use namespaces::{open_low_ports, within_namespace};
pub use process::Launcher;
pub use relaunch::ThisProgram;
pub use setup::{Environment, Role, Setup};
pub use supervisor::allow_tracing;
