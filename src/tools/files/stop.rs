//! How long work on a file's text learns that it is no longer wanted.

/// Whether nobody waits for the result any more. Once that holds, it always does, and the work may
/// return anything.
pub(super) type Stop<'a> = &'a dyn Fn() -> bool;
