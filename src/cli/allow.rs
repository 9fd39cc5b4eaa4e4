//! `errand allow`.

use std::path::Path;
use std::process::ExitCode;

use errand::{Config, EgressChange, Error};

use super::console::warn;
use super::failure::{Failure, Outcome, print};
use crate::serve::allow::{Changed, Client, Request, Target};

const DEFAULT: &str = "default";

#[derive(clap::Args)]
pub struct Options {
    /// Entries as in egress.allow, such as example.com or example.com:22. With none, show the list
    #[arg(value_name = "HOST")]
    hosts: Vec<String>,
    /// Take them off the list, and end their connections
    #[arg(long, requires = "hosts")]
    remove: bool,
    /// Change the config file too, for later sessions
    #[arg(long, requires = "hosts")]
    save: bool,
}

/// With no `name`, this acts on every session of the project that holds the working directory.
pub async fn run(
    options: Options,
    config: impl FnOnce() -> Result<Config, Error>,
    name: Option<&str>,
    on: Option<&str>,
) -> Outcome {
    let (Options { hosts, remove, save }, on) = (options, on.unwrap_or(DEFAULT));
    let kind = if remove { EgressChange::Remove } else { EgressChange::Add };
    let change = kind(hosts.clone());
    change.applied_to(&[])?;
    let (mut clients, here) = (Client::all().await?, Config::default().project());
    let is_meant = |client: &Client| match name {
        Some(name) => client.greeting.name == name,
        None => here.starts_with(&client.greeting.project),
    };
    // If projects are nested, use the innermost.
    let nearest =
        clients.iter().filter(|it| is_meant(it)).map(|it| it.greeting.project.clone()).max();
    let is_meant =
        |client: &Client| is_meant(client) && Some(&client.greeting.project) == nearest.as_ref();
    let chosen = with_their_neighbours(&clients, is_meant, on);
    if chosen.is_empty() {
        let why = not_found_message(&clients, name, on, nearest.is_some());
        if !save {
            return Err(Failure::new(why));
        }
        let config = config()?;
        let (is_saved, file) =
            (config.save_egress(on, &change)?, config.path().unwrap_or("".as_ref()));
        match is_saved {
            true => print(format!("Saved in {}", file.display()))?,
            false if remove => {
                return Err(Failure::new(format!("{} has no such entry", file.display())));
            }
            false => print(format!("{} has that already", file.display()))?,
        }
        keep_joinable(&mut clients, file, |_| !remove).await;
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(absent) = hosts.iter().filter(|_| remove && !save).find(|host| {
        let without = |it: &Choice| kind(vec![(*host).clone()]).applied_to(&it.list).ok();
        chosen.iter().all(|it| without(it).as_ref() == Some(&it.list))
    }) {
        return Err(Failure::new(format!(
            "the list has no entry `{absent}`, so nothing changed. `errand allow` shows its \
             entries; the hosts of egress.secrets are not among them"
        )));
    }
    let (mut code, mut file, mut changed) = (ExitCode::SUCCESS, None, Vec::new());
    for Choice { client: place, target, list, sessions, is_meant } in chosen {
        let request = Request { target, change: change.clone(), sessions, saves: save && is_meant };
        let client = &mut clients[place];
        let reply = match hosts.is_empty() {
            true => Ok(Changed { list, ..Changed::default() }),
            false => client.ask(&request).await,
        };
        let name = &client.greeting.name;
        let faults = match reply {
            Ok(Changed { list, is_saved, overruled }) => {
                print(format!("The session {name} allows [{}]", list.join(", ")))?;
                if let Some(saved) = client.greeting.config.clone().filter(|_| is_saved) {
                    print(format!("Saved in {}", file.insert(saved).display()))?;
                }
                changed.push(place);
                overruled
            }
            Err(why) => vec![why],
        };
        for fault in faults {
            warn(format!("the session {name}: {fault}"));
            code = ExitCode::FAILURE;
        }
    }
    if let Some(file) = file {
        keep_joinable(&mut clients, &file, |place| !remove || changed.contains(&place)).await;
    }
    Ok(code)
}

/// A named session refuses commands whose config differs from its own. This sends sessions an empty
/// change to save, which makes them accept the file as it now is. That is safe for a session that
/// can reach no more than the file allows.
async fn keep_joinable(clients: &mut [Client], file: &Path, is_safe: impl Fn(usize) -> bool) {
    let file = file.canonicalize().ok();
    for (place, client) in clients.iter_mut().enumerate() {
        if client.greeting.config == file && is_safe(place) {
            let change = EgressChange::Add(Vec::new());
            let request =
                Request { target: DEFAULT.into(), change, sessions: usize::MAX, saves: true };
            let _ = client.ask(&request).await;
        }
    }
}

/// One target of one session.
struct Choice {
    /// The session's index in the list of clients.
    client: usize,
    target: String,
    list: Vec<String>,
    /// How many sessions share its sandbox.
    sessions: usize,
    /// False if it was chosen only because it shares a sandbox with a target that the user meant.
    is_meant: bool,
}

/// Chooses the targets to change. Sessions that share a sandbox must have the same list, so all of
/// them are included.
fn with_their_neighbours(
    clients: &[Client],
    is_meant: impl Fn(&Client) -> bool,
    on: &str,
) -> Vec<Choice> {
    let all = clients.iter().enumerate().flat_map(|(place, client)| {
        let is_meant = is_meant(client);
        client.greeting.targets.iter().map(move |it| (place, it, is_meant && it.name == on))
    });
    let all = Vec::from_iter(all);
    let choose = |&(client, target, is_meant): &(usize, &Target, bool)| {
        let shares = |other: &&(usize, &Target, bool)| {
            target.sandbox.is_some() && other.1.sandbox == target.sandbox
        };
        let sessions = all.iter().filter(shares).count().max(1);
        let (name, list) = (target.name.clone(), target.list.clone());
        (is_meant || all.iter().filter(shares).any(|other| other.2)).then_some(Choice {
            client,
            target: name,
            list,
            sessions,
            is_meant,
        })
    };
    all.iter().filter_map(choose).collect()
}

fn not_found_message(clients: &[Client], name: Option<&str>, on: &str, is_found: bool) -> String {
    let what = match name {
        _ if is_found => {
            return format!("the session has no target `{on}` with `egress`: name one with --on");
        }
        Some(name) => format!("no session {name} is running with `egress`"),
        None => "no session with `egress` is running in this directory".into(),
    };
    let other =
        |it: &Client| format!("{} (in {})", it.greeting.name, it.greeting.project.display());
    let others = match Vec::from_iter(clients.iter().take(8).map(other)).join(", ") {
        none if none.is_empty() => none,
        others => format!(", or name one with --session: {others}"),
    };
    format!("{what}. Add --save to change the config for later ones{others}")
}
