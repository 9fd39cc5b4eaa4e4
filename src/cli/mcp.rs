//! `errand mcp`.

use std::process::ExitCode;

use errand::{Config, Session};

use super::failure::{Failure, Outcome, warn};
use crate::serve::mcp::{Rendering, serve};

/// Clients strip the environment, so a server may not find the config that its owner meant.
const UNSANDBOXED: &str = "No config chose a backend, so commands run unsandboxed on this machine, \
    as its user. To choose one, start the server as `errand --config FILE mcp`.";

#[derive(clap::Args)]
pub struct Options {
    /// Send results as plain text made for a model, in place of JSON
    #[arg(long)]
    compact: bool,
}

pub async fn run(session: &Session, config: &Config, options: Options) -> Outcome {
    tokio::spawn(super::keep_a_thread());
    let mut instructions = session.instructions();
    if !config.chooses_a_backend() {
        warn(UNSANDBOXED);
        instructions = format!("{UNSANDBOXED} {instructions}");
    }
    let rendering = if options.compact { Rendering::Compact } else { Rendering::Json };
    serve(session, instructions, rendering, super::interruption()?).await.map_err(Failure::new)?;
    Ok(ExitCode::SUCCESS)
}
