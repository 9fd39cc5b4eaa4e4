//! `errand run`.

use std::process::ExitCode;

use errand::{CancellationToken, Output, Session, ToolResult};
use serde_json::json;
use tokio::sync::mpsc;

use super::console::{Console, Stream};
use super::failure::{Failure, Outcome, exit_code};

#[derive(clap::Args, serde::Deserialize, serde::Serialize)]
pub struct Options {
    /// The script's file on this machine, or - for stdin
    script: String,
    /// The script's arguments; put -- before them if errand has an option of the same name
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
    /// Print the result that a model would get, in place of the live output
    #[arg(long)]
    json: bool,
    #[arg(skip)]
    code: String,
}

impl Options {
    pub fn read_input(&mut self) -> Result<(), Failure> {
        self.code = super::call::read_text(&self.script)?;
        Ok(())
    }
}

pub async fn run(session: &Session, options: Options, console: &dyn Console) -> Outcome {
    let interrupt = console.interruption()?;
    let call = session
        .call("execute_code", json!({"code": options.code, "argv": options.arguments}))
        .cancel_on(&interrupt);
    if options.json {
        let result = call.await;
        console.print(&result)?;
        super::call::after_printing(session, &result, console);
        return Ok(code_of(&result));
    }
    let (sender, receiver) = mpsc::channel(4);
    let (result, shown) =
        tokio::join!(call.stream_to(sender).into_future(), show(receiver, &interrupt, console));
    session.tell_later(Vec::new(), super::call::notifications(&result));
    shown?;
    super::call::warn_of_images(&result, console);
    result["notice"].as_str().into_iter().for_each(|it| console.warn(it));
    if let (Some(calls), Some(saved)) =
        (result["tool_calls_made"].as_u64(), result["tool_bytes_saved"].as_u64())
    {
        tracing::info!("{calls} tool calls; {saved} bytes of their results were never printed");
    }
    // A failed script has already printed its own error.
    if let Some(error) =
        result["error"].as_str().filter(|_| result["error_kind"] != "script_failed")
    {
        console.eprint(format!("errand: {error}"));
    }
    Ok(code_of(&result))
}

async fn show(
    mut receiver: mpsc::Receiver<Output>,
    interrupt: &CancellationToken,
    console: &dyn Console,
) -> std::io::Result<()> {
    while let Some(output) = receiver.recv().await {
        let written = match output {
            Output::Stderr(bytes) => console.write_chunk(Stream::Errors, bytes).await,
            Output::Stdout(bytes) => console.write_chunk(Stream::Out, bytes).await,
            _ => Ok(()),
        };
        written.inspect_err(|_| interrupt.cancel())?;
    }
    Ok(())
}

fn code_of(result: &ToolResult) -> ExitCode {
    match (result["status"].as_str(), result["exit_code"].as_i64()) {
        (Some("timeout"), _) => 124.into(),
        (Some("interrupted"), _) => 130.into(),
        (_, Some(code)) if result["error_kind"] != "backend_lost" => exit_code(code),
        _ => ExitCode::FAILURE,
    }
}
