//! The commands: each parses its arguments, calls the library and prints.

mod allow;
mod args;
mod call;
mod checkpoint;
mod console;
mod cp;
mod doctor;
mod exec;
mod failure;
mod forward;
mod log;
mod mcp;
mod named;
mod progress;
mod run;
mod sandbox;
mod screen;
mod serve;
mod session;
mod snapshot;
mod tools;
mod workspace;
mod wrap;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::CommandFactory;
use errand::backend::host::{finish_commits, keep_a_thread};
use errand::{CancellationToken, Config, Session};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::args::{Args, Command};
use self::console::{Console, ProcessConsole, warn};
use self::failure::{Failure, Outcome, print};

pub fn main() -> ExitCode {
    let args = Args::read();
    if args.verbose > 0 {
        let level = if args.verbose == 1 { Level::INFO } else { Level::DEBUG };
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .without_time();
        let lines = lines.with_ansi(std::io::stderr().is_terminal());
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("errand", level))
            .init();
    }
    // One thread has the least latency and memory use, and the backend does the real work.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(start(args));
        // A read of stdin cannot be cancelled, and must not be waited for.
        runtime.shutdown_background();
        finish_commits();
        outcome
    });
    outcome.unwrap_or_else(Failure::report)
}

async fn start(mut args: Args) -> Outcome {
    if let Command::Completions { shell } = args.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Args::command(), "errand", &mut script);
        print(String::from_utf8_lossy(&script).trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }
    let misuse = |why: &str| Err(Failure::new(why).with_code(2));
    if let Command::Log(options) = &mut args.command {
        options.of_session = args.session.take();
    }
    if let Command::Allow(options) = args.command {
        return allow::run(
            options,
            || args.source.config(),
            args.session.as_deref(),
            args.on.as_deref(),
        )
        .await;
    }
    if args.session.is_some() && !args.command.runs_in_a_session() {
        return misuse(
            "--session goes with call, run, exec, cp, forward, allow, checkpoint, undo, snapshot, log and mcp",
        );
    }
    match args.command {
        Command::Mcp(_)
        | Command::Tools(_)
        | Command::Log(_)
        | Command::Serve(_)
        | Command::Session(_)
        | Command::Wrap(_)
        | Command::Workspace(_)
            if args.on.is_some() =>
        {
            return misuse("this command is for all targets: leave out --on");
        }
        #[cfg(feature = "http")]
        Command::Serve(options) if options.service.http.is_some() => {
            return serve::http(args.source.config()?, options.service).await;
        }
        Command::Serve(options) => return serve::run(options).await,
        Command::Session(action) => return session::run(action).await,
        Command::Wrap(options) => {
            return wrap::run(args.source.config()?, &args.source.command(), options).await;
        }
        Command::Doctor => return doctor::run(args.source.config(), args.on.as_deref()).await,
        _ => {}
    }
    let mut config = args.source.config()?;
    match &mut args.command {
        Command::Run(options) => options.read_input()?,
        Command::Call(options) => options.read_input()?,
        _ => {}
    }
    if let Some(name) = args.session.take() {
        return named::run(&name, args, &config).await;
    }
    if args.command.is_about_checkpoints() {
        checkpoint::enter_the_project()?;
        // The agent's errand may have enabled checkpoints with a flag, not in the config.
        config = config.set("checkpoints.enabled", true);
    } else if let Command::Mcp(_) = args.command {
        tokio::spawn(keep_a_thread());
    }
    let session = match args.command {
        // Either command may last for an agent's whole run, so the session is not `brief`.
        Command::Mcp(_) | Command::Exec(_) => Session::new(config.clone())?,
        _ => Session::builder(config.clone()).brief().build()?,
    };
    let _listening = match args.command {
        Command::Mcp(_) | Command::Exec(_) | Command::Forward(_) => {
            crate::serve::allow::listen(&session, &config)
        }
        _ => None,
    };
    // A short session ends before the user reads a refusal, so suggest `allow --save`.
    args.source.command_to_save(&config).inspect(|command| session.name_allow_command(command));
    session.warnings().iter().for_each(warn);
    progress::show(&session);
    let outcome = match args.command {
        Command::Tools(options) => tools::run(&session, &config, options),
        Command::Sandbox(action) => {
            sandbox::run(&on_target(&session, args.on.as_deref())?, action).await
        }
        Command::Log(options) => log::run(&session, options).await,
        Command::Workspace(action) => {
            workspace::WorkspaceCommands {
                session: &session,
                console: &ProcessConsole,
                errand: &args.source.command(),
            }
            .run(action)
            .await
        }
        command => work(&session, &config, args.on.as_deref(), command, &ProcessConsole).await,
    };
    if let Err(error) = session.close().await {
        warn(format!("the backend did not close cleanly: {error}"));
    }
    outcome
}

/// Runs one of the commands that a named session takes.
async fn work(
    session: &Session,
    config: &Config,
    on: Option<&str>,
    command: Command,
    console: &dyn Console,
) -> Outcome {
    let session = &on_target(session, on)?;
    match command {
        Command::Run(options) => run::run(session, options, console).await,
        Command::Exec(options) => exec::run(session, options, console).await,
        Command::Call(options) => call::run(session, options, console).await,
        Command::Mcp(options) => mcp::run(session, config, options, console).await,
        Command::Cp(options) => cp::run(session, options, console).await,
        Command::Forward(options) => forward::run(session, options, console).await,
        Command::Checkpoint(action) => checkpoint::run(session, action, console).await,
        Command::Snapshot(action) => snapshot::run(session, action, console).await,
        Command::Undo { id } => checkpoint::undo(session, id, console).await,
        _ => Err(Failure::new("that command needs no session")),
    }
}

fn on_target(session: &Session, name: Option<&str>) -> Result<Session, Failure> {
    name.map_or_else(|| Ok(session.clone()), |name| session.on(name))
        .map_err(|why| Failure::new(why).with_code(2))
}

/// A token that fires at the first INT, TERM or HUP. A second signal exits errand, which ends its
/// work, as soon as no file of the host is half written.
fn interruption() -> Result<CancellationToken, Failure> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let token = CancellationToken::new();
    for kind in kinds {
        let (mut signals, token) = (signal(kind)?, token.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() && !token.is_cancelled() {
                token.cancel();
            }
            finish_commits();
            std::process::exit(130);
        });
    }
    Ok(token)
}
