//! `web_search` and `web_extract`.

use errand_core::{Key, Result, Settings};

use crate::Tool;

pub(super) const KEYS: &[&Key] = &[];

pub(super) fn tools(_settings: &Settings) -> Result<Vec<Tool>> {
    Ok(Vec::new())
}
