//! The built-in tools. They hold their settings, and whatever changes is held by the target.

mod checkpoint;
mod compact;
mod execute_code;
mod exit_codes;
mod files;
mod limits;
mod process;
mod search;
mod terminal;
pub(crate) mod web;

use std::path::Path;
use std::sync::Arc;

use errand_core::{Key, Result, Settings};

pub use self::compact::Compact;
use self::files::guard::Guard;
use crate::Tool;
use crate::network::Rules;
use crate::target::checkpoints;

pub(crate) const KEYS: &[&[&Key]] = &[
    terminal::KEYS,
    execute_code::settings::KEYS,
    files::KEYS,
    files::guard::KEYS,
    search::KEYS,
    web::KEYS,
];

/// `place` says where commands run.
pub(crate) fn built_in(
    settings: &Settings,
    config_file: Option<&Path>,
    place: &str,
    egress: Option<Arc<Rules>>,
) -> Result<Vec<Tool>> {
    let mut tools = terminal::tools(settings, place)?;
    tools.push(execute_code::tool(settings, place)?);
    let guard = Arc::new(Guard::new(settings, config_file)?);
    tools.extend(files::tools(settings, guard.clone())?);
    tools.push(search::tool(settings, guard.clone())?);
    if settings.get(&checkpoints::ENABLED)? {
        tools.push(checkpoint::tool(settings, guard)?);
    }
    Ok(tools.into_iter().map(limits::named_by).chain(web::tools(settings, egress)?).collect())
}
