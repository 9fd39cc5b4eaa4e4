//! Files, searches and trees through the target's `sh`: the defaults of a backend that can only run
//! processes.

pub(crate) mod files;
mod filter;
pub(crate) mod replies;
pub(crate) mod search;
pub(crate) mod trees;

use futures::future::BoxFuture;

use crate::{ExecRequest, Facts, Process, Result};

/// The part of a backend that its defaults are built on.
pub(crate) trait Executor: Sync {
    fn facts(&self) -> &Facts;
    fn exec(&self, request: ExecRequest) -> BoxFuture<'_, Result<Process>>;
}
