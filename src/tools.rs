//! The built-in tools. A tool holds only its settings; mutable state belongs to the target.

mod checkpoint;
mod compact;
mod copy;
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
use crate::targets::checkpoints;
use crate::tool::Routing;

pub(crate) const KEYS: &[&[&Key]] = &[
    terminal::KEYS,
    execute_code::settings::KEYS,
    files::KEYS,
    files::guard::KEYS,
    search::KEYS,
    web::KEYS,
];

/// The tools that act on a target. `place` tells the model where commands run.
pub(crate) fn on_a_target(
    settings: &Settings,
    config_file: Option<&Path>,
    place: &str,
    has_others: bool,
) -> Result<Vec<Tool>> {
    let mut tools = terminal::tools(settings, place)?;
    tools.push(execute_code::tool(settings, place)?);
    let guard = Arc::new(Guard::new(settings, config_file)?);
    tools.extend(files::tools(settings, guard.clone())?);
    tools.push(search::tool(settings, guard.clone())?);
    tools.extend(has_others.then(|| copy::tool(guard.clone())));
    if settings.get(&checkpoints::ENABLED)? {
        tools.push(checkpoint::tool(settings, guard)?);
    }
    let aimed = |tool: Tool| match tool.routing {
        Routing::Nowhere => Tool { routing: Routing::One, ..tool },
        _ => tool,
    };
    Ok(tools.into_iter().map(limits::explaining).map(aimed).collect())
}
