//! Cancellation for long-running work on a file's text.

/// Returns true once nobody is waiting for the result, and stays true from then on. The work may
/// then return early with any value.
pub(super) type Stop<'a> = &'a dyn Fn() -> bool;
