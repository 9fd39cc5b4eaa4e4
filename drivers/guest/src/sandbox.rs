//! `sandbox IDS PROGRAM ARGUMENT...`: the guest's programs that run on the host, for a sandbox that is
//! made from an image with no engine.
//!
//! Each first becomes root in a user namespace of its own, which has the users that [`Ids`] names.
//!
//! | Program | Does |
//! |---|---|
//! | `run` | runs one sandbox, as the [`Plan`] on its stdin says |
//! | `unpack DIRECTORY` | makes a layer of the archive on its stdin |
//! | `fingerprint DIRECTORY` | prints a digest that changes when a layer does |
//! | `merge DIRECTORY LAYER...` | copies layers into one, the lowest first |
//! | `remove DIRECTORY...` | removes trees, whoever owns their files |

#[cfg(target_os = "linux")]
mod ids;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod monitor;
#[cfg(target_os = "linux")]
mod programs;
mod protocol;
#[cfg(target_os = "linux")]
mod root;

pub use self::protocol::{ABOUT, GUEST, Ids, LOCK, Launch, Message, OWN, Plan, SOCKET, UPPER};
#[cfg(target_os = "linux")]
pub(crate) use self::{init::run as run_init, programs::run};
