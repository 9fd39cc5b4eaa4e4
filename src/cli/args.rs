//! The command line.

use std::path::PathBuf;

use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use errand::Config;
use errand::backend::quote;
use serde::{Deserialize, Serialize};

use super::{
    allow, call, checkpoint, cp, exec, forward, log, mcp, run, sandbox, session, snapshot, tools,
    workspace, wrap,
};

/// The execution runtime for AI agents: a terminal, scripts that call tools, and file and web
/// tools, on the backend that you configure.
#[derive(Parser)]
#[command(name = "errand", version)]
pub struct Args {
    #[command(flatten)]
    pub source: Source,
    /// Run the command in the background session of this name, which the first such command starts
    #[arg(long, global = true, value_name = "NAME")]
    pub session: Option<String>,
    /// Act on this one of the config's `targets`
    #[arg(long, global = true, value_name = "TARGET")]
    pub on: Option<String>,
    /// Log each call and its time to stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
    #[command(subcommand)]
    pub command: Command,
}

// The flags that make the config.
#[derive(clap::Args, Deserialize, Serialize)]
pub struct Source {
    /// The config file [default: $ERRAND_CONFIG, ~/.config/errand/config.yaml, ~/.hermes/config.yaml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where commands run: local, confined, docker, ssh, singularity, kubernetes, daytona or modal
    #[arg(long, global = true, value_name = "NAME")]
    backend: Option<String>,
    /// Set one config key, such as terminal.timeout=60
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Offer only these toolsets
    #[arg(long, global = true, value_name = "A,B", value_delimiter = ',')]
    toolsets: Option<Vec<String>>,
}

#[derive(clap::Args)]
pub struct Serve {
    #[cfg(feature = "http")]
    #[command(flatten)]
    pub service: crate::serve::http::Options,
    #[arg(hide = true)]
    pub protocol: Option<u32>,
    /// The named session to hold.
    #[arg(hide = true)]
    pub name: Option<String>,
    /// Connects the client to the named session instead.
    #[arg(long, hide = true)]
    pub join: bool,
}

// The commands marked `serde(skip)` do not run in a named session.
#[derive(Subcommand, Deserialize, Serialize)]
pub enum Command {
    /// Run an agent, or any program, in a sandbox and a copy of the project; then review and apply its work
    #[serde(skip)]
    Wrap(wrap::Options),
    /// List, review, apply and discard the copies of the project
    #[command(subcommand)]
    #[serde(skip)]
    Workspace(workspace::Action),
    /// Run a Python script that calls tools; print its output and exit with its code
    Run(run::Options),
    /// Run one program, passing its streams and exit code through
    Exec(exec::Options),
    /// Call any tool; print its JSON result, and exit with 1 if it failed
    Call(call::Options),
    /// Copy a file or a tree to or from the backend; a leading ':' marks the backend's side
    Cp(cp::Options),
    /// Make a port of the backend reachable here, until Ctrl-C; print the address to connect to
    Forward(forward::Options),
    /// Let a running session reach more hosts, or fewer
    #[serde(skip)]
    Allow(allow::Options),
    /// List, compare and restore the checkpoints of the project's files
    #[command(subcommand)]
    Checkpoint(checkpoint::Action),
    /// Revert the last call that changed files, and keep what has changed since
    Undo {
        /// Revert the step that this checkpoint ends instead, as `errand checkpoint list` shows it
        id: Option<String>,
    },
    /// Save a sandbox's whole filesystem, for others to start from
    #[command(subcommand)]
    Snapshot(snapshot::Action),
    /// Show the audit log as a timeline
    #[serde(skip)]
    Log(log::Options),
    /// List the toolsets and tools, print their schemas, or switch one on or off
    #[serde(skip)]
    Tools(tools::Options),
    /// Serve the tools over MCP on stdin and stdout
    Mcp(mcp::Options),
    /// Try the configured backend for real, and say what to mend
    #[serde(skip)]
    Doctor,
    /// List and remove the sandboxes that errand made
    #[command(subcommand)]
    #[serde(skip)]
    Sandbox(sandbox::Action),
    /// List and close the named sessions
    #[command(subcommand)]
    #[serde(skip)]
    Session(session::Action),
    /// Serve sandboxes over HTTP, to E2B's SDKs and to MCP clients
    #[serde(skip)]
    Serve(Serve),
    /// Print a completion script
    #[serde(skip)]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

impl Args {
    /// Parses the command line. For compatibility, `--session` and `--on` after the script's name
    /// in `errand run` go to the script, which may have flags of those names. They are errand's
    /// only if the command line also uses one earlier, or if the config has `targets`.
    pub fn read() -> Self {
        let is_new =
            |word: &str| ["--session", "--on"].contains(&word.split('=').next().unwrap_or(word));
        let older = || {
            let command = Self::command()
                .mut_arg("session", |it| it.long("\0"))
                .mut_arg("on", |it| it.long("\0\0"));
            let args = Self::from_arg_matches(&command.try_get_matches().ok()?).ok()?;
            let has_targets = || args.source.config().is_ok_and(|it| it.has_targets());
            (matches!(args.command, Command::Run(_)) && !has_targets()).then_some(args)
        };
        let words = || std::env::args_os().filter_map(|word| word.into_string().ok());
        let is_in_doubt = words().skip_while(|word| word != "run").any(|word| is_new(&word));
        is_in_doubt.then(older).flatten().unwrap_or_else(Self::parse)
    }
}

impl Command {
    pub fn runs_in_a_session(&self) -> bool {
        use Command::*;
        matches!(
            self,
            Run(_)
                | Exec(_)
                | Call(_)
                | Cp(_)
                | Forward(_)
                | Checkpoint(_)
                | Undo { .. }
                | Snapshot(_)
                | Mcp(_)
        )
    }

    pub fn is_about_checkpoints(&self) -> bool {
        matches!(self, Self::Checkpoint(_) | Self::Undo { .. })
    }

    /// The exit code for a failure of errand itself.
    pub fn failure_code(&self) -> u8 {
        if matches!(self, Self::Exec(_)) { exec::FAILED } else { 1 }
    }
}

impl Source {
    /// The command that allows a host in later sessions, if the config came from a file.
    pub fn command_to_save(&self, config: &Config) -> Option<String> {
        let path = std::path::absolute(config.path()?).ok()?;
        let flag =
            self.config.as_ref().map(|_| format!(" --config {}", quote(&path.to_string_lossy())));
        Some(format!("errand{} allow --save", flag.unwrap_or_default()))
    }

    /// `errand` and its config flags, as the start of a command to suggest to the user.
    pub fn command(&self) -> String {
        let config = self.config.iter().map(|it| ("config", it.to_string_lossy().into_owned()));
        let set = self.set.iter().map(|(name, value)| ("set", format!("{name}={value}")));
        let flags = config.chain(self.backend.iter().map(|it| ("backend", it.clone()))).chain(set);
        flags.fold("errand".into(), |words, (flag, value)| {
            format!("{words} --{flag} {}", workspace::word(&value))
        })
    }

    /// Loads the config file, and applies the flags over it.
    pub fn config(&self) -> Result<Config, errand::Error> {
        let mut config = match &self.config {
            Some(path) => Config::load(path)?,
            None => Config::discover()?,
        };
        for (name, value) in &self.set {
            config = config.set(name, value.as_str());
        }
        if let Some(backend) = &self.backend {
            config = config.set("terminal.backend", backend.as_str());
        }
        if let Some(toolsets) = &self.toolsets {
            config = config.set("toolsets", toolsets.clone());
        }
        Ok(config)
    }
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) =
        text.split_once('=').ok_or("write it as KEY=VALUE, such as terminal.timeout=60")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A line for each way to spell a command or an argument, and for what the argument takes.
    fn spellings(command: &clap::Command, path: &str, lines: &mut Vec<String>) {
        let required = command.get_arguments().filter(|argument| argument.is_required_set());
        lines.push(format!("{path} requires {} arguments", required.count()));
        for argument in command.get_arguments().filter(|it| !it.is_hide_set()) {
            let longs = argument.get_long().into_iter();
            let longs = longs.chain(argument.get_all_aliases().unwrap_or_default());
            let mut names: Vec<_> = longs.map(|long| format!("--{long}")).collect();
            names.extend(argument.get_short().map(|short| format!("-{short}")));
            names.extend(argument.get_index().map(|index| format!("#{index}")));
            for name in names {
                let (action, count) = (argument.get_action(), argument.get_num_args());
                let count = count.unwrap_or_default();
                let mut facts = vec![format!("{action:?}, {count} values")];
                facts
                    .extend(argument.get_value_delimiter().map(|mark| format!("splits at {mark}")));
                facts.extend(
                    argument.get_default_values().iter().map(|it| format!("default {it:?}")),
                );
                let choices = argument.get_possible_values();
                facts.extend(choices.iter().map(|choice| format!("takes {}", choice.get_name())));
                lines.extend(facts.iter().map(|fact| format!("{path} {name}: {fact}")));
            }
        }
        for inner in command
            .get_subcommands()
            .filter(|inner| inner.get_name() != "help" && !inner.is_hide_set())
        {
            for name in inner.get_all_aliases().chain([inner.get_name()]) {
                spellings(inner, &format!("{path} {name}"), lines);
            }
        }
    }

    #[test]
    #[cfg_attr(not(feature = "default"), ignore = "the help describes every driver")]
    fn the_help_names_every_backend() {
        let refusal = errand::Session::new(Config::default().set("terminal.backend", "none"));
        let refusal = refusal.err().unwrap().to_string();
        let help = Args::command().render_help().to_string().replace(" or ", ", ");
        assert!(help.contains(refusal.split_once("one of ").unwrap().1), "{refusal}");
    }

    #[test]
    fn released_flags_stay() {
        let (mut command, mut lines) = (Args::command(), Vec::new());
        command.build();
        spellings(&command, "errand", &mut lines);
        errand_fixtures::assert_released("cli", lines);
    }
}
