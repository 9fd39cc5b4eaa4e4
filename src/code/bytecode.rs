//! errand's Python modules, as the target's Python last compiled them.
//!
//! Compiling them would add a quarter to each script's start. The host keeps the bytecode, so that
//! nothing stays on the target between scripts, and never looks inside it.

use std::sync::Mutex;

use bytes::Bytes;

use crate::session::locked;

/// Larger bytecode is not kept.
const MAX_BYTECODE: usize = 1 << 20;

/// The stubs that were compiled, and the result.
#[derive(Default)]
pub(super) struct Bytecode(Mutex<(String, Bytes)>);

impl Bytecode {
    /// Nothing, unless it was made of these very stubs.
    pub(super) fn of(&self, stubs: &str) -> Bytes {
        let (compiled, bytecode) = &*locked(&self.0);
        if compiled == stubs { bytecode.clone() } else { Bytes::new() }
    }

    /// A Python that could use what it was given sends nothing back.
    pub(super) fn keep(&self, stubs: &str, bytecode: Bytes) {
        if (1..=MAX_BYTECODE).contains(&bytecode.len()) {
            *locked(&self.0) = (stubs.to_owned(), bytecode);
        }
    }
}
