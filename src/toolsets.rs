//! Which tools a session offers.

use errand_core::{Key, Result, Settings};

use crate::Tool;

pub(crate) const KEYS: &[&Key] = &[];

/// The sets that are on.
pub(crate) struct Toolsets;

impl Toolsets {
    pub(crate) fn new(_settings: &Settings) -> Result<Self> {
        Ok(Self)
    }

    /// Why `tool` is switched off, if it is.
    pub(crate) fn why_off(&self, _tool: &Tool) -> Option<String> {
        None
    }
}
