//! `errand sandbox`. A provider lists only what errand labelled, so nothing else can be removed.

use std::process::ExitCode;

use errand::backend::{Provider, Removal, SandboxInfo};
use errand::{ErrorKind, Session};
use serde_json::{Value, json};

use super::failure::{Failure, Outcome, print};

/// The state of an entry that is nothing but persistent data.
const DATA_ONLY: &str = "data only";

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the sandboxes and the persistent data that errand made on the backend
    #[command(alias = "ls")]
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove sandboxes; their persistent data stays unless you give --data
    Rm {
        /// Names or ids, as `errand sandbox list` shows them
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Also remove their persistent data, for good
        #[arg(long)]
        data: bool,
        /// Remove them even if they are in use
        #[arg(long)]
        force: bool,
    },
    /// Remove the sandboxes that nothing uses; their persistent data stays unless you give --data
    Prune {
        /// Only those with these names or ids
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// Also remove their persistent data, for good
        #[arg(long)]
        data: bool,
        /// Say what would be removed, and remove nothing
        #[arg(long)]
        dry_run: bool,
    },
}

pub async fn run(session: &Session, action: Action) -> Outcome {
    let provider = session.provider();
    let all = provider.list().await?;
    match action {
        Action::List { json: true } => print(Value::from_iter(all.iter().map(as_json)))?,
        Action::List { json: false } => print(table(&all))?,
        Action::Rm { names, data, force } => {
            let to_remove = named(&all, &names)?;
            to_remove.iter().try_for_each(|sandbox| check(sandbox, data, force))?;
            return remove(&*provider, &to_remove, data).await;
        }
        Action::Prune { names, data, dry_run } => {
            let mut to_remove =
                if names.is_empty() { all.iter().collect() } else { named(&all, &names)? };
            to_remove.retain(|sandbox| is_prunable(sandbox, &all, data));
            if !dry_run {
                return remove(&*provider, &to_remove, data).await;
            }
            for sandbox in to_remove {
                print(format!("would remove {}", describe(sandbox, data)))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn named<'a>(all: &'a [SandboxInfo], names: &[String]) -> Result<Vec<&'a SandboxInfo>, Failure> {
    let is = |sandbox: &SandboxInfo, name: &String| *name == sandbox.id || *name == sandbox.name;
    if let Some(name) = names.iter().find(|name| !all.iter().any(|sandbox| is(sandbox, name))) {
        let why = format!("errand has no sandbox {name:?} here: `errand sandbox list` shows them");
        return Err(Failure::new(why));
    }
    Ok(all.iter().filter(|sandbox| names.iter().any(|name| is(sandbox, name))).collect())
}

fn check(sandbox: &SandboxInfo, data: bool, force: bool) -> Result<(), Failure> {
    let why = if sandbox.in_use && !force {
        "is in use: end its sessions, or add --force"
    } else if sandbox.state == DATA_ONLY && !data {
        "is only persistent data: add --data to remove that for good"
    } else {
        return Ok(());
    };
    Err(Failure::new(format!("{} {why}", sandbox.id)))
}

/// Sandboxes with one name share their data, so it is kept while any of them is in use.
fn is_prunable(sandbox: &SandboxInfo, all: &[SandboxInfo], data: bool) -> bool {
    let holds_data =
        |other: &SandboxInfo| other.in_use && other.has_data && other.name == sandbox.name;
    let loses_used_data = data && sandbox.has_data && all.iter().any(holds_data);
    check(sandbox, data, false).is_ok() && !loses_used_data
}

/// Removes each sandbox, and carries on with the rest if one fails.
async fn remove(provider: &dyn Provider, to_remove: &[&SandboxInfo], data: bool) -> Outcome {
    let removal = if data { Removal::WithData } else { Removal::KeepData };
    let mut code = ExitCode::SUCCESS;
    for sandbox in to_remove {
        match provider.destroy(sandbox, removal).await {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                code = Failure::new(format!("{} stays: {error}", sandbox.id)).report();
            }
            _ => print(format!("removed {}", describe(sandbox, data)))?,
        }
    }
    Ok(code)
}

fn describe(sandbox: &SandboxInfo, data: bool) -> String {
    let fate = match (sandbox.has_data, data) {
        (false, _) => "",
        (true, true) => " and its data",
        (true, false) => ", but not its data",
    };
    format!("{}{fate}", sandbox.id)
}

fn as_json(sandbox: &SandboxInfo) -> Value {
    let SandboxInfo { id, name, state, image, in_use, has_data, .. } = sandbox;
    json!({"name": name, "id": id, "state": state, "in_use": in_use, "has_data": has_data, "image": image})
}

fn table(all: &[SandboxInfo]) -> String {
    let word = |yes| if yes { "yes" } else { "no" };
    let mut rows = vec![["NAME", "ID", "STATE", "IN USE", "DATA", "IMAGE"]];
    for sandbox in all {
        let SandboxInfo { id, name, state, image, .. } = sandbox;
        rows.push([name, id, state, word(sandbox.in_use), word(sandbox.has_data), image]);
    }
    super::screen::table(&rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_spares_data_that_another_sandbox_uses() {
        let mut idle = SandboxInfo::default();
        (idle.name, idle.has_data) = ("shared".into(), true);
        let mut busy = idle.clone();
        busy.in_use = true;
        let all = [idle.clone(), busy.clone()];
        assert!(is_prunable(&idle, &all, false) && !is_prunable(&idle, &all, true));
        assert!(!is_prunable(&busy, &all, false) && is_prunable(&idle, &all[..1], true));
    }
}
