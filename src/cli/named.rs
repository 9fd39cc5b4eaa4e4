//! `errand --session NAME`, and `errand session`.

mod relay;
mod remote;
mod server;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use errand::Config;
use serde::{Deserialize, Serialize};

pub use self::server::serve;
use super::args::{Args, Command};
use super::failure::{Failure, Outcome, print, warn};
use super::screen::{Screen, table};
use crate::serve::named::{About, Address, Client};

/// How long another errand may take to start a server, or a server to close.
const HANDOVER: Duration = Duration::from_secs(120);
const BETWEEN_TRIES: Duration = Duration::from_millis(5);

/// What a client sends.
#[derive(Deserialize, Serialize)]
struct Order {
    command: Command,
    on: Option<String>,
    screen: Screen,
    /// Rows and columns.
    size: (u16, u16),
}

/// What the server sends besides output.
#[derive(Deserialize, Serialize)]
enum Cue {
    ReadInput,
    /// As [`Console::pipes`](super::console::Console::pipes).
    UsePipes,
    RawMode(bool),
    FollowSize,
    Progress(String, u64, Option<u64>),
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the named sessions
    #[command(alias = "ls")]
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// End a session, with its jobs and the commands under way
    Close {
        /// As `errand session list` shows it
        name: String,
    },
}

/// Runs a command in the session `name`, and starts that if need be.
pub async fn run(name: &str, mut args: Args, config: &Config) -> Outcome {
    let address = Address::of(name)?;
    if let Command::Cp(options) = &mut args.command {
        options.make_absolute()?;
    }
    let (began, mut starts) = (Instant::now(), 0..3);
    let client = loop {
        if let Some(client) = Client::connect(&address).await? {
            break client;
        }
        match address.lock()? {
            Some(lock) if starts.next().is_some() => {
                server::start(&address, lock, &args.source).await?
            }
            None if began.elapsed() < HANDOVER => tokio::time::sleep(BETWEEN_TRIES).await,
            _ => {
                return Err(Failure::new(format!(
                    "the session {name} does not start: try another name"
                )));
            }
        }
    };
    client.check(config)?;
    relay::run(client, args.command, args.on).await
}

pub async fn manage(action: Action) -> Outcome {
    match action {
        Action::List { json } => list(json).await,
        Action::Close { name } => {
            let address = Address::of(&name)?;
            let Some(client) = live(&address).await? else {
                return Err(Failure::new(format!(
                    "there is no session {name}; `errand session list` shows them"
                )));
            };
            if let Err(why) = client.close().await {
                warn(format!("the backend did not close cleanly: {why}"));
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// This clears what a killed server has left.
async fn live(address: &Address) -> Result<Option<Client>, errand::Error> {
    let client = Client::connect(address).await?;
    if client.is_none() {
        address.lock()?.into_iter().for_each(|lock| address.clear(lock));
    }
    Ok(client)
}

async fn list(json: bool) -> Outcome {
    let addresses = Address::all()?;
    let found = futures::future::join_all(addresses.iter().map(live)).await;
    let clients = found.into_iter().filter_map(|found| found.inspect_err(|why| warn(why)).ok()?);
    let all = Vec::from_iter(clients.map(|it| About { identity: Default::default(), ..it.about }));
    if json {
        print(serde_json::json!(all))?;
        return Ok(ExitCode::SUCCESS);
    }
    let row =
        |About { name, backend, pid, clients, jobs, started, directory, config, .. }: About| {
            let (directory, config) =
                (Screen::line(&directory), Screen::line(config.as_deref().unwrap_or("none")));
            [
                name,
                backend,
                pid.to_string(),
                clients.to_string(),
                jobs.to_string(),
                started,
                directory,
                config,
            ]
        };
    let head = ["NAME", "BACKEND", "PID", "CLIENTS", "JOBS", "STARTED", "DIRECTORY", "CONFIG"];
    print(table(&Vec::from_iter(
        [head.map(String::from)].into_iter().chain(all.into_iter().map(row)),
    )))?;
    Ok(ExitCode::SUCCESS)
}
