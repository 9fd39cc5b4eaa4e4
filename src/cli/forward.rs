//! `errand forward`.

use std::process::ExitCode;

use errand::Session;
use tokio::io::AsyncWriteExt;

use super::console::Console;
use super::exec;
use super::failure::Outcome;

#[derive(clap::Args, serde::Deserialize, serde::Serialize)]
pub struct Options {
    /// The port on the backend's loopback
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// A server to run in the same session, as `errand exec` would. The port closes when it ends
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

pub async fn run(
    session: &Session,
    Options { port, command }: Options,
    console: &dyn Console,
) -> Outcome {
    let interrupted = console.interruption()?;
    let Some(forward) = interrupted.run_until_cancelled(session.forward(port)).await else {
        return Ok(130.into());
    };
    let forward = forward?;
    console.print(forward.address())?;
    if !command.is_empty() {
        return exec::run(session, exec::Options::of(command), console).await;
    }
    let backend = session.backend().await?;
    backend.facts().notices.iter().for_each(|it| console.warn(it));
    match backend.dial(port).await {
        // Shut the connection down. Dropping it would reset it, which some servers log as an error.
        Ok(mut trial) => drop(trial.shutdown().await),
        Err(why) => console.warn(format!(
            "{why} in {} yet. If no other session shares that, start the server here: errand forward {port} -- CMD",
            backend.facts().id
        )),
    }
    interrupted.cancelled().await;
    Ok(ExitCode::SUCCESS)
}
