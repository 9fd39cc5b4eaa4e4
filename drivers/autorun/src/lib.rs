//! Keeps a sandbox from writing the files of a shared project that programs on the host run by
//! themselves: git's config and hooks, and the settings of hook managers, agent clients and
//! editors.
//!
//! A driver describes its [`Project`] and makes a [`Plan`], whose covers it mounts read-only. It
//! then starts the [`Watch`], and attaches its [`Sandbox`] once that runs. The watch sees every
//! other write to such a file. If the sandbox may have made it, the watch disarms the file: it
//! moves the file out of the project, and puts the owner's version back.
//!
//! The *owner* is the user who runs errand. A *cover* is a mount that makes a path read-only.
//!
//! All of this runs on the host, with the owner's rights, on paths that a command controls. So it
//! changes files only through `files`, which follows no link.

mod activity;
mod aside;
mod container;
#[cfg_attr(not(target_os = "linux"), path = "no_events.rs")]
mod events;
pub mod files;
pub mod git_config;
mod harmless;
mod ignored;
mod index;
mod inspector;
mod known;
mod placeholder;
mod plan;
mod project;
mod survey;
mod sweeper;
mod table;
mod watch;

pub use activity::Members;
pub use container::{explain_covers, plan_for_mounts};
pub use errand_native::disk::STAGE;
pub use ignored::ignored_beside;
pub use index::read_index;
pub use known::Cover;
pub use plan::Plan;
pub use project::{Project, Root, Sandbox};
pub use survey::Survey;
pub use watch::Watch;
