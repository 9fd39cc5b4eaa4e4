//! The built-in tools.

mod execute_code;
mod files;
mod process;
mod search;
mod terminal;
pub(crate) mod web;

use errand_core::{Key, Result, Settings};

use crate::Tool;

pub(crate) const KEYS: &[&[&Key]] =
    &[terminal::KEYS, crate::code::KEYS, files::KEYS, search::KEYS, web::KEYS];

pub(crate) fn built_in(settings: &Settings) -> Result<Vec<Tool>> {
    let mut tools = terminal::tools(settings)?;
    tools.push(execute_code::tool(settings)?);
    tools.extend(files::tools(settings)?);
    tools.extend(search::tools(settings)?);
    tools.extend(web::tools(settings)?);
    Ok(tools)
}
