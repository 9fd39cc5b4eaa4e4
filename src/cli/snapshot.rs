//! `errand snapshot`.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use errand::{Session, Snapshot};

use super::console::Console;
use super::failure::Outcome;
use super::screen::{Screen, table};

#[derive(clap::Subcommand, serde::Deserialize, serde::Serialize)]
pub enum Action {
    /// Save the sandbox's whole filesystem, and print the id that terminal.snapshot takes
    Create {
        /// A note to know it by
        label: Option<String>,
    },
    /// List the snapshots of the backend, newest first
    #[command(alias = "ls")]
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove snapshots
    Rm {
        /// As `errand snapshot list` shows them
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

pub async fn run(session: &Session, action: Action, console: &dyn Console) -> Outcome {
    match action {
        Action::Create { label } => {
            console.print(session.snapshot(&label.unwrap_or_default()).await?.id)?
        }
        Action::List { json: true } => {
            console.print(serde_json::json!(session.snapshots().await?))?
        }
        Action::List { json: false } => {
            let mut rows = vec![["ID", "TAKEN", "SANDBOX", "LABEL"].map(String::from)];
            for Snapshot { id, time, sandbox, label, .. } in session.snapshots().await? {
                let time = SystemTime::UNIX_EPOCH
                    + Duration::from_secs((time as u64).min(u32::MAX.into()));
                rows.push([
                    id,
                    humantime::format_rfc3339_seconds(time).to_string(),
                    sandbox,
                    Screen::line(&label),
                ]);
            }
            console.print(table(&rows))?;
        }
        Action::Rm { ids } => {
            for id in ids {
                session.remove_snapshot(&id).await?;
                console.print(format!("removed {id}"))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
