//! `errand mcp`.

use std::process::ExitCode;

use errand::{Config, Event, Session};
use futures::StreamExt;

use super::console::Console;
use super::failure::{Failure, Outcome};
use super::screen::Screen;
use crate::serve::mcp::{Rendering, serve};

/// The warning for a config with no backend. MCP clients strip the environment, so the server may
/// not have found the config that the user meant.
const UNSANDBOXED: &str = "No config chose a backend, so commands run unsandboxed on this machine, \
    as its user. To choose one, start the server as `errand --config FILE mcp`.";

#[derive(clap::Args, serde::Deserialize, serde::Serialize)]
pub struct Options {
    /// Send results as plain text made for a model, in place of JSON
    #[arg(long)]
    compact: bool,
    /// Open the backend at once, so that the first call need not wait for it
    #[arg(long)]
    warm: bool,
}

pub async fn run(
    session: &Session,
    config: &Config,
    options: Options,
    console: &dyn Console,
) -> Outcome {
    if options.warm {
        session.warm();
    }
    let mut instructions = session.instructions();
    if !config.chooses_a_backend() {
        console.warn(UNSANDBOXED);
        instructions = format!("{UNSANDBOXED} {instructions}");
    }
    let rendering = if options.compact { Rendering::Compact } else { Rendering::Json };
    let serving = serve(session, instructions, rendering, console.pipes(), console.interruption()?);
    // Also print notices to stderr. Clients log that for the user, who may never read a result.
    let warning = session.events().chain(futures::stream::pending()).for_each(async |event| {
        if let Event::Notice(text) = event {
            console.warn(Screen::line(&text));
        }
    });
    tokio::select! {
        served = serving => served.map_err(Failure::new)?,
        () = warning => {}
    }
    Ok(ExitCode::SUCCESS)
}
