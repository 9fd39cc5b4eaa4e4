//! The suite that defines a backend.

/// The cases of a module, from its `async fn name(site: &Site)` checks.
macro_rules! cases {
    ($group:literal: $($check:ident),+ $(,)?) => {
        pub(super) const CASES: &[super::Case] = &[$(super::Case {
            name: concat!($group, "::", stringify!($check)),
            run: |backend| {
                Box::pin(async move {
                    let site = super::site::Site::new(backend).await;
                    $check(&site).await;
                    site.remove().await;
                })
            },
        }),+];
    };
}

mod ending;
mod exec;
mod files;
mod mailbox;
mod search;
mod site;
mod streams;
mod trees;
mod writes;

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::Backend;
#[doc(hidden)]
pub use crate::resident::accepts_frames;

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
    [
        exec::CASES,
        streams::CASES,
        ending::CASES,
        mailbox::CASES,
        files::CASES,
        writes::CASES,
        search::CASES,
        trees::CASES,
    ]
    .concat()
}
