//! The suite that defines a backend.

/// The cases of a module, from its `async fn name(site: &Site)` checks.
macro_rules! cases {
    ($group:literal: $($check:ident),+ $(,)?) => {
        pub(super) const CASES: &[super::Case] = &[$({
            const NAME: &str = concat!($group, "::", stringify!($check));
            super::Case {
                name: NAME,
                run: |backend| {
                    Box::pin(async move {
                        if let Some(why) = Site::visit(backend, $check).await {
                            eprintln!("skipped {NAME}: {why}");
                        }
                    })
                },
                run_or_skip: |backend| Box::pin(Site::visit(backend, $check)),
            }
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
pub use crate::resident::accepts_frames;

/// One check. It panics if the backend fails it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Case {
    /// States the behaviour that is checked.
    pub name: &'static str,
    /// Runs the check in a directory of its own. Cases may share a backend, and run in parallel.
    /// One that does not apply to the backend says so on stderr.
    pub run: fn(Arc<dyn Backend>) -> BoxFuture<'static, ()>,
    /// As [`run`](Self::run), but gives the reason why the case does not apply, if it does not.
    pub run_or_skip: fn(Arc<dyn Backend>) -> BoxFuture<'static, Option<&'static str>>,
}

/// Every case. Where a backend lacks a capability, its case checks for `Unsupported` and is then
/// skipped.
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
