//! `errand session`.

use std::process::ExitCode;

use super::console::warn;
use super::failure::{Failure, Outcome, print};
use super::screen::{Screen, table};
use crate::serve::named::{Address, Client, SessionInfo};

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

pub async fn run(action: Action) -> Outcome {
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

/// Connects to the session if it is running. Otherwise, removes the socket and the lock that a
/// killed server left.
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
    let all =
        Vec::from_iter(clients.map(|it| SessionInfo { identity: Default::default(), ..it.about }));
    if json {
        print(serde_json::json!(all))?;
        return Ok(ExitCode::SUCCESS);
    }
    let row = |SessionInfo {
                   name,
                   backend,
                   pid,
                   clients,
                   jobs,
                   started,
                   directory,
                   config,
                   ..
               }: SessionInfo| {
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
