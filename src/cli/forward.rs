//! `errand forward`.

use std::process::ExitCode;

use errand::Session;

use super::failure::{Outcome, print, warn};

#[derive(clap::Args)]
pub struct Options {
    /// The port on the backend's loopback
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
}

pub async fn run(session: &Session, Options { port }: Options) -> Outcome {
    let interrupted = super::interruption()?;
    let Some(forward) = interrupted.run_until_cancelled(session.forward(port)).await else {
        return Ok(130.into());
    };
    let forward = forward?;
    print(forward.address())?;
    let backend = session.backend().await?;
    backend.facts().notices.iter().for_each(warn);
    if let Err(why) = backend.dial(port).await {
        warn(format!("{why} in {} yet", backend.facts().id));
    }
    interrupted.cancelled().await;
    Ok(ExitCode::SUCCESS)
}
