//! The built-in tools.

mod files;
mod search;
mod web;

use errand_core::{Key, Result, Settings};

use crate::Tool;

pub(crate) const KEYS: &[&[&Key]] = &[files::KEYS, search::KEYS, web::KEYS];

pub(crate) fn built_in(settings: &Settings) -> Result<Vec<Tool>> {
    let mut tools = Vec::new();
    tools.extend(files::tools(settings)?);
    tools.extend(search::tools(settings)?);
    tools.extend(web::tools(settings)?);
    Ok(tools)
}
