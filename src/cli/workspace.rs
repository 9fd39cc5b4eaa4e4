//! `errand workspace`.

use std::io::IsTerminal;
use std::process::ExitCode;

use errand::backend::quote;
use errand::{Applied, ApplyOptions, Session, Withheld, Workspace};

use super::checkpoint::{borrowed, see_through, show};
use super::console::{Console, Stream};
use super::failure::{Failure, Outcome};
use super::screen::{Screen, table};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List this project's copies, and the work in each
    #[command(alias = "ls")]
    List {
        /// List those of all projects
        #[arg(long)]
        all: bool,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a patch of a copy's work
    Diff {
        /// As `errand workspace list` shows it
        name: String,
        /// Print a line for each file, in place of the patch
        #[arg(long)]
        stat: bool,
        /// Only these files and directories, from the top of the project
        #[arg(value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Merge a copy's work into the project, and bring its commits as a branch
    Apply {
        /// As `errand workspace list` shows it
        name: String,
        /// Write a conflict between markers; by default it stops the apply
        #[arg(long)]
        markers: bool,
        /// Only these files and directories, and no commits; to name a protected file confirms it
        #[arg(value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Remove copies, and their work, for good
    Discard {
        /// As `errand workspace list` shows them
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

/// Runs the user's commands on a project's workspaces.
pub struct WorkspaceCommands<'a> {
    pub session: &'a Session,
    pub console: &'a dyn Console,
    /// `errand` and its config flags, as the start of the commands that are suggested to the user.
    pub errand: &'a str,
}

pub fn can_ask() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

impl WorkspaceCommands<'_> {
    pub async fn run(&self, action: Action) -> Outcome {
        let Self { session, console, .. } = *self;
        match action {
            Action::List { all, json } => {
                let found = if all {
                    session.all_workspaces().await?
                } else {
                    session.workspaces().await?
                };
                match &found[..] {
                    _ if json => console.print(serde_json::json!(found))?,
                    [] if all => console.eprint("There is no workspace."),
                    [] => console.eprint(
                        "This project has no workspace. `--all` lists those of other projects too.",
                    ),
                    found => console.print(listing(found, all))?,
                }
            }
            Action::Diff { name, stat, paths } => self.diff(&name, stat, &paths).await?,
            Action::Apply { name, markers, paths } => {
                let mut options = ApplyOptions::default();
                (options.paths, options.markers) = (paths, markers);
                return Ok(if self.apply(&name, options).await? {
                    ExitCode::SUCCESS
                } else {
                    ExitCode::FAILURE
                });
            }
            Action::Discard { names } => {
                for name in names {
                    self.discard(&name).await?;
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    pub async fn diff(&self, name: &str, is_stat: bool, paths: &[String]) -> Result<(), Failure> {
        let (console, paths) = (self.console, &borrowed(paths));
        let diff = |it: Session| async move {
            if is_stat {
                it.workspace_stat(name, paths).await
            } else {
                it.workspace_diff(name, paths).await
            }
        };
        let text = see_through(self.session, console, diff).await?;
        match is_stat {
            true => text.lines().try_for_each(|line| console.print(Screen::line(line)))?,
            false => show(&text, console)?,
        }
        Ok(())
    }

    pub async fn describe(&self, name: &str) -> Result<Workspace, Failure> {
        see_through(self.session, self.console, |it| async move { it.workspace(name).await }).await
    }

    pub async fn discard(&self, name: &str) -> Result<(), Failure> {
        see_through(
            self.session,
            self.console,
            |it| async move { it.discard_workspace(name).await },
        )
        .await
    }

    /// Applies a workspace, and returns whether all that was requested was applied. On a terminal
    /// it asks the user to confirm protected files.
    pub async fn apply(&self, name: &str, mut options: ApplyOptions) -> Result<bool, Failure> {
        let console = self.console;
        if options.paths.is_empty() && can_ask() {
            let protected = self.describe(name).await?.protected;
            if !protected.is_empty() {
                console.eprint("These come only if you confirm them:");
                protected.iter().for_each(|it| console.eprint(Screen::line(&format!("  {it}"))));
                match self.ask("Apply them too? [y/N] ").await?.as_deref() {
                    Some("y" | "yes") => {
                        options.confirmed = protected.into_iter().map(|it| it.path).collect()
                    }
                    Some(_) => {}
                    None => return Err(Failure::new("nothing was applied").with_code(130)),
                }
            }
        }
        let applying = |it: Session| async move { it.apply_workspace(name, options).await };
        let Applied {
            complete,
            changes,
            branches,
            conflicts,
            protected,
            left,
            warnings,
            step,
            kept,
            ..
        } = see_through(self.session, console, applying).await?;
        let say = |line: String| console.print(Screen::line(&line));
        say(format!("Applied `{name}`{}: {changes}", if complete { "" } else { " in part" }))?;
        branches.iter().try_for_each(|it| say(format!("Its commits are on the branch {it}.")))?;
        conflicts.iter().try_for_each(|it| {
            say(format!("Conflict: mend the lines between the markers in {it}."))
        })?;
        protected.iter().chain(&left).try_for_each(|it| say(format!("Not applied: {it}")))?;
        if !protected.is_empty() {
            let paths =
                Vec::from_iter(protected.iter().take(20).map(|Withheld { path, .. }| word(path)));
            say(format!(
                "To bring those too: {} workspace apply {name} -- {}",
                self.errand,
                paths.join(" ")
            ))?;
        }
        warnings.iter().for_each(|it| console.warn(Screen::line(it)));
        kept.iter().try_for_each(|why| say(format!("The copy stays, since {why}.")))?;
        step.iter()
            .try_for_each(|id| say(format!("To take that back: {} undo {id}", self.errand)))?;
        Ok(complete)
    }

    /// The answer in lower case. `None` after Ctrl-C or Ctrl-D.
    pub async fn ask(&self, question: &str) -> Result<Option<String>, Failure> {
        // Discard pending input. Keys typed for the program, or bytes that it made the terminal
        // send, must not count as the answer.
        let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
        self.console.write(Stream::Errors, question.as_bytes())?;
        let reading = tokio::task::spawn_blocking(|| std::io::stdin().lines().next());
        let line = self.console.interruption()?.run_until_cancelled(reading).await;
        let answer = line.and_then(|it| it.ok()??.ok()).map(|it| it.trim().to_lowercase());
        if answer.is_none() {
            self.console.eprint("");
        }
        Ok(answer)
    }
}

/// Quotes `text` for a shell, but only if it needs quotes.
pub fn word(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/=:,@+".contains(c));
    if is_plain { text.into() } else { quote(text) }
}

/// A one-line summary of the work in a workspace.
pub fn work_in(workspace: &Workspace) -> String {
    let Workspace { changes, branches, left, .. } = workspace;
    let mut parts =
        Vec::from_iter((!changes.is_empty() || !workspace.has_work()).then(|| changes.to_string()));
    parts.extend((!branches.is_empty()).then(|| format!("new commits on {}", branches.join(", "))));
    parts.extend((!left.is_empty()).then(|| format!("{} that no apply brings", left.len())));
    Screen::line(&parts.join("; "))
}

fn listing(all: &[Workspace], of_all_projects: bool) -> String {
    let last = if of_all_projects { "PROJECT" } else { "" };
    let mut rows = vec![["NAME", "BACKEND", "MADE", "IN USE", last, "WORK"].map(String::from)];
    for it in all {
        let (name, project) = if of_all_projects {
            (&it.id, Screen::line(&it.project))
        } else {
            (&it.name, String::new())
        };
        let (made, work) = (humantime::format_rfc3339_seconds(it.created).to_string(), work_in(it));
        let work = if work.chars().count() > 100 { format!("{work:.97}...") } else { work };
        rows.push([
            name.clone(),
            it.backend.clone(),
            made,
            if it.in_use { "yes" } else { "no" }.into(),
            project,
            work,
        ]);
    }
    table(&rows)
}
