//! The built-in tools. They hold their settings, and whatever changes is held by the target.

mod execute_code;
mod files;
mod limits;
mod process;
mod search;
mod terminal;
pub(crate) mod web;

use std::path::Path;
use std::sync::Arc;

use errand_core::{Key, Result, Settings};

use self::files::guard::Guard;
use crate::Tool;

pub(crate) const KEYS: &[&[&Key]] = &[
    terminal::KEYS,
    execute_code::settings::KEYS,
    files::KEYS,
    files::guard::KEYS,
    search::KEYS,
    web::KEYS,
];

pub(crate) fn built_in(settings: &Settings, config_file: Option<&Path>) -> Result<Vec<Tool>> {
    let mut tools = terminal::tools(settings)?;
    tools.push(execute_code::tool(settings)?);
    let guard = Arc::new(Guard::new(settings, config_file)?);
    tools.extend(files::tools(settings, guard.clone())?);
    tools.push(search::tool(settings, guard)?);
    Ok(tools.into_iter().map(limits::named_by).chain(web::tools(settings)?).collect())
}
