//! `errand --session NAME`.

mod join;
mod relay;
mod remote;
mod server;

use std::time::{Duration, Instant};

use errand::{Config, Error};
use serde::{Deserialize, Serialize};

pub use self::join::join;
pub use self::server::serve;
use super::args::{Args, Command, Source};
use super::failure::{Failure, Outcome};
use super::screen::Screen;
use crate::serve::named::{Address, Client};
use crate::serve::rpc;

/// How long another errand may take to start a server, or a server to close.
const HANDOVER: Duration = Duration::from_secs(120);
const BETWEEN_TRIES: Duration = Duration::from_millis(5);

/// What a client sends.
#[derive(Deserialize, Serialize)]
struct Invocation {
    command: Command,
    on: Option<String>,
    screen: Screen,
    /// Rows and columns.
    size: (u16, u16),
}

/// What the server asks the client's console to do, other than write output.
#[derive(Deserialize, Serialize)]
enum ConsoleRequest {
    ReadInput,
    /// As [`Console::pipes`](super::console::Console::pipes).
    UsePipes,
    RawMode(bool),
    FollowSize,
    Progress(String, u64, Option<u64>),
}

/// The inputs from which the server builds its config.
#[derive(Deserialize, Serialize)]
enum Origin {
    Flags(Source),
    Library(rpc::Source),
}

impl Origin {
    fn config(&self) -> Result<Config, Error> {
        match self {
            Self::Flags(flags) => flags.config(),
            Self::Library(source) => source.config(None),
        }
    }
}

/// Runs a command in the session `name`, and starts that if need be.
pub async fn run(name: &str, mut args: Args, config: &Config) -> Outcome {
    if let Command::Cp(options) = &mut args.command {
        options.make_absolute()?;
    }
    let client = reach(name, &Origin::Flags(args.source), config).await?;
    if args.command.is_about_checkpoints() {
        client.check_project(config)?;
    }
    relay::run(client, args.command, args.on).await
}

async fn reach(name: &str, origin: &Origin, config: &Config) -> Result<Client, Failure> {
    let address = Address::of(name)?;
    let (began, mut starts) = (Instant::now(), 0..3);
    loop {
        if let Some(client) = Client::connect(&address).await? {
            client.check(config)?;
            return Ok(client);
        }
        match address.lock()? {
            Some(lock) if starts.next().is_some() => server::start(&address, lock, origin).await?,
            None if began.elapsed() < HANDOVER => tokio::time::sleep(BETWEEN_TRIES).await,
            _ => {
                return Err(Failure::new(format!(
                    "the session {name} does not start: try another name"
                )));
            }
        }
    }
}
