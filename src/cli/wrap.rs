//! `errand wrap`.

mod terminal;

use std::io::IsTerminal;

use errand::{ApplyOptions, Config, Session, WrapOptions, Wrapped};

use self::terminal::Foreground;
use super::console::{Console, warn};
use super::exec::{self, FAILED, warn_of};
use super::failure::{Failure, Outcome};
use super::progress;
use super::screen::Screen;
use super::workspace::{WorkspaceCommands, can_ask, word, work_in};

/// The variables by which a program knows what its terminal can do.
const OF_THE_TERMINAL: [&str; 5] =
    ["COLORTERM", "NO_COLOR", "FORCE_COLOR", "TERM_PROGRAM", "TERM_PROGRAM_VERSION"];

#[derive(clap::Args)]
pub struct Options {
    /// The name of its copy and its home; give it again to go on there [default: the program's name]
    #[arg(long)]
    name: Option<String>,
    /// Let it change the project itself, with checkpoints, and make no copy
    #[arg(long)]
    direct: bool,
    /// Let it reach this host too
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Vec<String>,
    /// Use this profile, and not the one of the program's name
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<String>,
}

/// The argument `errand` is the program's name and config flags, for the commands that this
/// suggests.
pub async fn run(config: Config, errand: &str, options: Options) -> Outcome {
    let Options { name, direct, allow, profile, command } = options;
    let (program, is_named, mut wanted) =
        (Screen::line(&command[0]), name.is_some(), WrapOptions::default());
    (wanted.name, wanted.direct, wanted.allow, wanted.profile, wanted.command) =
        (name, direct, allow, profile, command);
    let (wrapped, own) = (Wrapped::new(config, wanted)?, Foreground::new()?);
    let (session, console): (_, &dyn Console) = (Session::new(wrapped.config.clone())?, &own);
    let listening = crate::serve::allow::listen(&session, &wrapped.config);
    session.warnings().iter().for_each(warn);
    progress::show(&session);

    let (mut has_started, interrupt) = (false, console.interruption()?);
    let running = async {
        let mut events = session.events();
        let Some(request) = interrupt.run_until_cancelled(wrapped.prepare(&session)).await else {
            return Ok(130.into());
        };
        let mut request = request
            .map_err(|why| Failure::new(Screen::line(&why.to_string())).with_code(FAILED))?;
        has_started = true;
        access_summary(&program, &wrapped, &session, direct)
            .iter()
            .for_each(|line| console.eprint(format!("errand: {line}")));
        session.take_missed_notices();
        warn_of(&mut events, console);
        let known = OF_THE_TERMINAL
            .into_iter()
            .filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
        request.env.splice(..0, known);
        let has_a_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let terminal =
            has_a_terminal.then(|| std::env::var("TERM").unwrap_or_else(|_| "xterm".into()));
        exec::attend(&session, request, (terminal, None), console).await
    };
    let code = running.await.unwrap_or_else(Failure::report);
    let refused = session.refused_hosts();
    if !refused.is_empty() {
        let hosts = Screen::line(&refused.join(", "));
        console.eprint(format!(
            "errand: These hosts were refused: {hosts}. Next time, `--allow HOST` lets one through."
        ));
    }
    if direct && has_started {
        let flags = match session.names() {
            ("confined", _) if !errand.contains(" --backend ") => " --backend confined".into(),
            (backend, name) if backend != "confined" && is_named => {
                format!(" --set terminal.sandbox={}", word(name))
            }
            _ => String::new(),
        };
        report_direct_changes(&session, &format!("{errand}{flags}"), console).await;
    }
    drop(listening);
    if let Err(error) = session.close().await {
        warn(format!("the backend did not close cleanly: {error}"));
    }
    // Drop the session on another thread, since the kernel is slow to close its file watches.
    tokio::task::spawn_blocking(move || drop(session));
    if !direct && has_started {
        let session = Session::builder(wrapped.config.clone()).brief().build()?;
        progress::show(&session);
        let (commands, name) =
            (WorkspaceCommands { session: &session, console, errand }, &wrapped.name);
        if interrupt.is_cancelled()
            || settle(&commands, name).await.unwrap_or_else(|why| (why.report(), true).1)
        {
            console.eprint("errand: The copy is kept, and the project is as it was. Next:");
            for verb in ["diff", "apply", "discard"] {
                console.eprint(format!("  {errand} workspace {verb} {name}"));
            }
        }
        let _ = session.close().await;
    }
    Ok(code)
}

/// The lines that tell the user what the program can see and reach.
fn access_summary(
    program: &str,
    wrapped: &Wrapped,
    session: &Session,
    is_direct: bool,
) -> Vec<String> {
    let Wrapped { name, hosts, keys, .. } = wrapped;
    let (backend, project) =
        (session.names().0, Screen::line(&wrapped.config.project().to_string_lossy()));
    let place = match (is_direct, backend) {
        (true, "confined") => format!("{project} itself, with checkpoints"),
        (true, _) => "the backend's own directory, with checkpoints".into(),
        (false, _) => format!("`{name}`, a copy of {project}"),
    };
    let sight = match backend {
        "confined" => {
            "It also sees the system and your toolchains, and none of your other files.".into()
        }
        "ssh" => "It runs over SSH, and can use all that the account there has.".into(),
        _ => format!(
            "It runs on {backend}, and sees none of your other files unless the config mounts them."
        ),
    };
    let mut reach = match &hosts[..] {
        _ if !wrapped.is_enforced => "It can reach whatever its machine can.".into(),
        [] => "It has no network.".into(),
        _ => format!("It can reach only {}.", hosts.join(", ")),
    };
    if !keys.is_empty() {
        reach += &format!(
            " {} {} outside.",
            keys.join(" and "),
            if keys.len() > 1 { "stay" } else { "stays" }
        );
    }
    let mut lines = vec![format!("{program} works in {place}. {sight}"), reach];
    if !wrapped.has_a_profile && wrapped.is_enforced {
        lines.push("It has no profile. To add a host, give `--allow HOST`, or run `errand allow HOST` meanwhile.".into());
    }
    lines
}

async fn report_direct_changes(session: &Session, errand: &str, console: &dyn Console) {
    match session.diff_stat(Some("start"), None, &[]).await {
        Ok(stat) if stat.is_empty() => console.eprint("errand: Nothing changed."),
        Ok(stat) => {
            let total = stat.lines().last().unwrap_or_default();
            console.eprint(format!(
                "errand: {total}. Next:\n  {errand} checkpoint diff\n  {errand} undo"
            ));
        }
        Err(why) => console.warn(Screen::line(&why.to_string())),
    }
}

/// Summarises the workspace's changes, and asks what to do with them. Returns whether the user left
/// that undecided.
async fn settle(commands: &WorkspaceCommands<'_>, name: &str) -> Result<bool, Failure> {
    let (console, workspace) = (commands.console, commands.describe(name).await?);
    if !workspace.has_work() {
        console.eprint("errand: Nothing changed.");
        return if workspace.in_use || !workspace.is_current {
            Ok(false)
        } else {
            commands.discard(name).await.map(|()| false)
        };
    }
    console.eprint(format!("errand: In the copy: {}", work_in(&workspace)));
    for (what, all) in [("Protected", &workspace.protected), ("Stays in the copy", &workspace.left)]
    {
        all.iter()
            .take(20)
            .for_each(|it| console.eprint(Screen::line(&format!("errand: {what}: {it}"))));
    }
    while can_ask() {
        let done = match commands
            .ask("Apply it, look at it, keep it or discard it? [a/l/k/d] ")
            .await?
            .as_deref()
        {
            Some("a" | "apply") => {
                commands.apply(name, ApplyOptions::default()).await.map(|_| true)
            }
            Some("l" | "look") => commands.diff(name, false, &[]).await.map(|()| false),
            Some("k" | "keep") | None => break,
            Some("d" | "discard") => {
                match commands.ask("Discard it for good? [y/N] ").await?.as_deref() {
                    Some("y" | "yes") => commands.discard(name).await.map(|()| true),
                    Some(_) => Ok(false),
                    None => break,
                }
            }
            Some(_) => Ok(false),
        };
        match done {
            Ok(true) => return Ok(false),
            Ok(false) => {}
            Err(why) if console.interruption()?.is_cancelled() => return Err(why),
            Err(why) => drop(why.report()),
        }
    }
    Ok(true)
}
