//! The suite that defines a backend.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::Backend;

/// One check. It panics if the backend fails it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Case {
    /// States the behaviour that is checked.
    pub name: &'static str,
    /// Runs the check in a directory of its own. Cases may share a backend, and run in parallel.
    pub run: fn(Arc<dyn Backend>) -> BoxFuture<'static, ()>,
}

/// Every case. Where a backend lacks a capability, its case checks for `Unsupported`.
pub fn cases() -> Vec<Case> {
    Vec::new()
}
