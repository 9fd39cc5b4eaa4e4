//! Runs many scripts from one process, each in a session and a sandbox of its own.
//!
//!     cargo run --example fleet -- [-j SESSIONS] SCRIPT.py...
//!
//! It uses the configured backend, which for hundreds of scripts is `kubernetes`, and prints one
//! line of JSON for each script. Ctrl-C interrupts what runs and removes its sandboxes.

use std::process::ExitCode;

use errand::{CancellationToken, Config, Session};
use futures::{Stream, StreamExt};
use indicatif::ProgressBar;
use serde_json::{Value, json};

/// A script, and the name under which its result is reported.
pub struct Task {
    /// Any text.
    pub name: String,
    /// Python.
    pub code: String,
}

/// Runs up to `sessions` tasks at once, and gives each result as it comes. Once `stop` fires, no
/// more start, and the stream ends when the sandboxes of the others have been released.
pub fn run(
    config: Config,
    tasks: Vec<Task>,
    sessions: usize,
    stop: CancellationToken,
) -> impl Stream<Item = Value> {
    // A sandbox that is not persistent is one session's alone, and ends with it.
    let config = config.set("terminal.container_persistent", false);
    futures::stream::iter(tasks)
        .take_until(stop.clone().cancelled_owned())
        .map(move |task| run_one(config.clone(), task, stop.clone()))
        .buffer_unordered(sessions)
}

async fn run_one(config: Config, task: Task, stop: CancellationToken) -> Value {
    let session = match Session::new(config) {
        Ok(session) => session,
        Err(error) => return json!({"task": task.name, "result": {"error": error.to_string()}}),
    };
    let result = session.call("execute_code", json!({"code": task.code})).cancel_on(&stop).await;
    if let Err(error) = session.close().await {
        eprintln!("{}: {error}", task.name);
    }
    json!({"task": task.name, "result": result})
}

#[tokio::main]
async fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let usage = "usage: fleet [-j SESSIONS] SCRIPT.py...";
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (sessions, paths) = match &arguments[..] {
        [flag, count, paths @ ..] if flag == "-j" => (count.parse().map_err(|_| usage)?, paths),
        paths => (30, paths),
    };
    if sessions == 0 || paths.is_empty() {
        return Err(usage.into());
    }
    let mut tasks = Vec::new();
    for name in paths {
        let code = std::fs::read_to_string(name).map_err(|why| format!("{name}: {why}"))?;
        tasks.push(Task { name: name.clone(), code });
    }

    let stop = CancellationToken::new();
    let interrupted = stop.clone();
    tokio::spawn(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            interrupted.cancel();
        }
    });

    let bar = ProgressBar::new(tasks.len() as u64);
    let mut succeeded = 0;
    let mut results = std::pin::pin!(run(Config::discover()?, tasks, sessions, stop));
    while let Some(line) = results.next().await {
        succeeded += usize::from(line["result"]["status"] == "success");
        bar.suspend(|| println!("{line}"));
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(if succeeded == paths.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
