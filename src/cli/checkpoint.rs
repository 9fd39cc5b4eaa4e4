//! `errand checkpoint` and `errand undo`.

use std::io;
use std::process::ExitCode;

use errand::{Checkpoint, Restored, Session};

use super::console::{Console, Stream};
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
        /// A note to know it by
        label: Option<String>,
    },
    /// Print a patch that `git apply` takes; by default, that of the last call that changed files
    Diff {
        /// The checkpoint to start from
        from: Option<String>,
        /// The checkpoint to compare it with [default: the files as they are]
        to: Option<String>,
    },
    /// Return the files to a checkpoint, after taking one of them as they are
    Restore {
        /// As `errand checkpoint list` shows it
        id: String,
    },
}

/// After `rm -rf "$PWD"` a session would start in the home directory, which is another project.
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
        Action::Diff { from, to } => {
            show(&session.diff(from.as_deref(), to.as_deref()).await?, console)?
        }
        Action::Restore { id } => return report(session, Some(&id), console).await,
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn undo(session: &Session, console: &dyn Console) -> Outcome {
    report(session, None, console).await
}

/// Restores `id`, or else undoes. Ctrl-C stops a restore that has changed nothing, and lets any other finish.
async fn report(session: &Session, id: Option<&str>, console: &dyn Console) -> Outcome {
    let interrupt = console.interruption()?;
    let (session, stop) = session.stoppable();
    let mut restoring = std::pin::pin!(async {
        match id {
            Some(id) => session.restore(id).await,
            None => session.undo().await,
        }
    });
    let restored = match interrupt.run_until_cancelled(&mut restoring).await {
        Some(restored) => restored,
        None => tokio::join!(async { stop.cancel() }, restoring).1,
    };
    let Restored { changes, previous, kept, undone, .. } = restored.map_err(|why| {
        Failure::from(errand::Error::new(why.kind(), Screen::line(&why.to_string())))
    })?;
    let what = undone.map_or("Restored".into(), |call| format!("Undid `{call}`"));
    console.print(Screen::line(&format!("{what}: {changes}")))?;
    kept.iter().for_each(|it| console.warn(format!("not restored: {}", Screen::line(it))));
    if !changes.is_empty() {
        console.print(format!("To take that back: errand checkpoint restore {previous}"))?;
    }
    Ok(if changes.is_empty() && !kept.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn list(all: &[Checkpoint], console: &dyn Console) -> io::Result<()> {
    let screen = console.screen();
    let Some(newest) = all.first() else {
        console.tell("There is no checkpoint of this directory with these settings.");
        return Ok(());
    };
    for Checkpoint { id, time, label, changes, .. } in all {
        let (id, time) =
            (screen.paint(Colour::Yellow, id), humantime::format_rfc3339_seconds(*time));
        console.print(format!("{id}  {time}  {}", Screen::line(label)).trim_end())?;
        if !changes.is_empty() {
            console.print(screen.paint(
                Colour::Faint,
                &format!("{:14}{}", "", Screen::line(&changes.to_string())),
            ))?;
        }
    }
    if !newest.left_out.is_empty() {
        console.tell(format!("Left out: {}", Screen::line(&newest.left_out.join(", "))));
    }
    Ok(())
}

/// A pipe gets the exact patch.
fn show(patch: &str, console: &dyn Console) -> io::Result<()> {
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
