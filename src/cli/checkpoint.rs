//! `errand checkpoint` and `errand undo`.

use std::io;
use std::process::ExitCode;

use errand::{Checkpoint, Restored, Session};

use super::console::{Console, Stream};
use super::exec::warn_of;
use super::failure::{Failure, Outcome};
use super::screen::{Colour, Screen};

#[derive(clap::Subcommand, serde::Deserialize, serde::Serialize)]
pub enum Action {
    /// List the checkpoints of this project, newest first
    #[command(alias = "ls")]
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Take a checkpoint, and print its id
    Create {
        /// A note to know it by. With one, the checkpoint stays until `errand checkpoint rm`
        label: Option<String>,
    },
    /// Remove checkpoints
    Rm {
        /// As `errand checkpoint list` shows them
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Print a patch that `git apply` takes; by default, that of the last call that changed files
    Diff {
        /// The checkpoint to start from; `start` is the one before the run
        from: Option<String>,
        /// The checkpoint to compare it with [default: the files as they are]
        to: Option<String>,
        /// Print a line for each file, in place of the patch
        #[arg(long)]
        stat: bool,
        /// Only these files and directories
        #[arg(last = true, value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Return the files to a checkpoint, after taking one of them as they are
    Restore {
        /// As `errand checkpoint list` shows it, or `start`
        id: String,
        /// Only these files and directories
        #[arg(last = true, value_name = "PATH")]
        paths: Vec<String>,
    },
}

/// Recreates and enters the working directory if it was deleted, as by `rm -rf "$PWD"`. Otherwise
/// the session would start in the home directory, which is another project.
pub fn enter_the_project() -> Result<(), Failure> {
    if std::env::current_dir().is_ok() {
        return Ok(());
    }
    let dir = std::env::var_os("PWD").unwrap_or_default();
    let entered = std::fs::create_dir_all(&dir).and_then(|()| std::env::set_current_dir(&dir));
    entered
        .map_err(|_| Failure::new("the working directory is gone: make it again, and cd into it"))
}

pub async fn run(session: &Session, action: Action, console: &dyn Console) -> Outcome {
    match action {
        Action::List { json: true } => {
            console.print(serde_json::json!(session.checkpoints().await?))?
        }
        Action::List { json: false } => list(&session.checkpoints().await?, console)?,
        Action::Create { label } => {
            let checkpoint = session.checkpoint(label.as_deref().unwrap_or_default()).await?;
            checkpoint
                .left_out
                .iter()
                .for_each(|it| console.warn(format!("left out: {}", Screen::line(it))));
            console.print(checkpoint.id)?;
        }
        Action::Rm { ids } => {
            for id in ids {
                session.remove_checkpoint(&id).await?;
            }
        }
        Action::Diff { from, to, stat, paths } => {
            let (from, to, paths) = (from.as_deref(), to.as_deref(), borrowed(&paths));
            match stat {
                true => session
                    .diff_stat(from, to, &paths)
                    .await?
                    .lines()
                    .try_for_each(|line| console.print(Screen::line(line)))?,
                false => show(&session.diff_paths(from, to, &paths).await?, console)?,
            }
        }
        Action::Restore { id, paths } => {
            return report(session, console, |it| async move {
                it.restore_paths(&id, &borrowed(&paths)).await
            })
            .await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn borrowed(paths: &[String]) -> Vec<&str> {
    paths.iter().map(String::as_str).collect()
}

pub async fn undo(session: &Session, id: Option<String>, console: &dyn Console) -> Outcome {
    let undo = |session: Session| async move {
        match id {
            Some(id) => session.undo_step(&id).await,
            None => session.undo().await,
        }
    };
    report(session, console, undo).await
}

/// Runs `work`. Ctrl-C stops it if it has changed nothing yet, and otherwise lets it finish.
pub async fn see_through<T, F: Future<Output = Result<T, errand::Error>>>(
    session: &Session,
    console: &dyn Console,
    work: impl FnOnce(Session) -> F,
) -> Result<T, Failure> {
    let (interrupt, mut events) = (console.interruption()?, session.events());
    let (session, stop) = session.stoppable();
    let mut working = std::pin::pin!(work(session));
    let outcome = match interrupt.run_until_cancelled(&mut working).await {
        Some(outcome) => outcome,
        None => tokio::join!(async { stop.cancel() }, working).1,
    };
    warn_of(&mut events, console);
    outcome.map_err(|why| errand::Error::new(why.kind(), Screen::line(&why.to_string())).into())
}

async fn report<F: Future<Output = Result<Restored, errand::Error>>>(
    session: &Session,
    console: &dyn Console,
    restore: impl FnOnce(Session) -> F,
) -> Outcome {
    let Restored { complete, kept, changes, previous, undone, passed, refs, .. } =
        see_through(session, console, restore).await?;
    kept.iter().for_each(|it| console.warn(format!("not restored: {}", Screen::line(it))));
    let was_an_apply = undone.as_ref().is_some_and(|it| it.starts_with("apply "));
    let what = undone.map_or("Restored".into(), |call| format!("Undid `{call}`"));
    let extent = if complete { "" } else { " in part" };
    console.print(Screen::line(&format!("{what}{extent}: {changes}")))?;
    refs.iter().try_for_each(|it| console.print(format!("  {}", Screen::line(it))))?;
    passed.iter().try_for_each(|it| console.print(format!("Left alone: {}", Screen::line(it))))?;
    if was_an_apply {
        console.print("Its workspace has that work again, to apply or to discard.")?;
    } else if !changes.is_empty() {
        console.print(format!("To take that back: errand checkpoint restore {previous}"))?;
    }
    Ok(if complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn list(all: &[Checkpoint], console: &dyn Console) -> io::Result<()> {
    let screen = console.screen();
    let Some(newest) = all.first() else {
        console.eprint("There is no checkpoint of this directory with these settings.");
        return Ok(());
    };
    let width =
        all.iter().flat_map(|it| &it.session).map(|it| it.chars().count()).max().unwrap_or(0);
    for Checkpoint { id, time, label, changes, session, .. } in all {
        let (id, time) =
            (screen.paint(Colour::Yellow, id), humantime::format_rfc3339_seconds(*time));
        let session = Screen::line(session.as_deref().unwrap_or_default());
        console
            .print(format!("{id}  {time}  {session:width$}  {}", Screen::line(label)).trim_end())?;
        if !changes.is_empty() {
            console.print(screen.paint(
                Colour::Faint,
                &format!("{:14}{}", "", Screen::line(&changes.to_string())),
            ))?;
        }
    }
    if !newest.left_out.is_empty() {
        console.eprint(format!("Left out: {}", Screen::line(&newest.left_out.join(", "))));
    }
    Ok(())
}

/// Prints a patch. A terminal gets it in colour with control characters escaped, and a pipe gets it
/// unchanged.
pub fn show(patch: &str, console: &dyn Console) -> io::Result<()> {
    let screen = console.screen();
    if !screen.is_terminal {
        return console.write(Stream::Out, patch.as_bytes());
    }
    let (mut in_hunk, mut is_binary) = (false, false);
    for line in patch.lines() {
        if line.starts_with("diff ") {
            (in_hunk, is_binary) = (false, false);
        }
        in_hunk |= line.starts_with("@@");
        let colour = match line.bytes().next() {
            _ if is_binary => continue,
            _ if !in_hunk => Colour::Bold,
            Some(b'@') => Colour::Cyan,
            Some(b'+') => Colour::Green,
            Some(b'-') => Colour::Red,
            _ => Colour::Plain,
        };
        is_binary = line == "GIT binary patch";
        console.print(screen.paint(colour, &Screen::line(line)))?;
    }
    Ok(())
}
