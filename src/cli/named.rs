//! `errand --session NAME`.

mod relay;
mod remote;
mod server;

use std::time::{Duration, Instant};

use errand::Config;
use serde::{Deserialize, Serialize};

pub use self::server::serve;
use super::args::{Args, Command};
use super::failure::{Failure, Outcome};
use super::screen::Screen;
use crate::serve::named::{Address, Client};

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
    if args.command.is_about_checkpoints() {
        client.check_project(config)?;
    }
    relay::run(client, args.command, args.on).await
}
