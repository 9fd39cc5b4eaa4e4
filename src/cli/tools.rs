//! `errand tools`.

use std::process::ExitCode;

use errand::{Config, Session};
use serde_json::Value;

use super::console::warn;
use super::failure::{Failure, Outcome, print};
use crate::serve::schemas::{Format, schema};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    /// Print the schemas of the tools that are on, as this API takes them
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// With --format openai: give schemas for strict function calling
    #[arg(long, requires = "format")]
    strict: bool,
    #[command(subcommand)]
    switch: Option<Switch>,
}

#[derive(clap::Subcommand)]
enum Switch {
    /// Turn a toolset or a tool on, in the config file
    Enable {
        /// Its name, as `errand tools` lists it
        name: String,
    },
    /// Turn a toolset or a tool off, in the config file
    Disable {
        /// Its name, as `errand tools` lists it
        name: String,
    },
}

pub fn run(session: &Session, config: &Config, options: Options) -> Outcome {
    match (options.switch, options.format) {
        (Some(Switch::Enable { name }), _) => save(config, &name, true)?,
        (Some(Switch::Disable { name }), _) => save(config, &name, false)?,
        (None, Some(format)) if options.strict && format != Format::Openai => {
            return Err(Failure::new("--strict is for --format openai; leave it out").with_code(2));
        }
        (None, Some(format)) => {
            let schemas: Value = session
                .tools()
                .into_iter()
                .map(|tool| schema(tool, format, options.strict))
                .collect();
            print(format_args!("{schemas:#}"))?;
        }
        (None, None) => print(listing(session))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn save(config: &Config, name: &str, on: bool) -> Result<(), Failure> {
    let name = name.trim().to_lowercase();
    let path = config.save_toolset(&name, on)?;
    print(format_args!("{name} is {} in {}", if on { "on" } else { "off" }, path.display()))?;
    if !on {
        return Ok(());
    }
    let saved = Session::new(Config::load(path)?)?;
    let set = saved.toolsets().into_iter().find(|set| set.name == name);
    let every = every_tool(&saved);
    let tools = set.map_or_else(|| vec![name.clone()], |set| set.tools);
    let tools = tools.into_iter().filter(|tool| every.contains(tool));
    let tools = tools.map(|tool| (saved.why_not_offered(&tool), tool));
    let servers = servers(&saved).into_iter().filter(|(set, _)| *set == name);
    for (why, name) in tools.chain(servers.map(|(set, why)| (why, set))) {
        if let Some(why) = why {
            warn(format!("{name} is still not offered: {why}"));
        }
    }
    Ok(())
}

fn every_tool(session: &Session) -> Vec<String> {
    let all = session.toolsets().into_iter().find(|set| set.name == "all");
    all.map(|set| set.tools).unwrap_or_default()
}

/// Each MCP server's name as `errand tools enable` takes it, and the reason if it is off.
fn servers(session: &Session) -> Vec<(String, Option<String>)> {
    let servers = session.mcp_servers().into_iter();
    servers.map(|server| (format!("mcp-{}", server.name.to_lowercase()), server.why_off)).collect()
}

fn listing(session: &Session) -> String {
    let (toolsets, every, servers) = (session.toolsets(), every_tool(session), servers(session));
    let names = toolsets.iter().map(|set| &set.name).chain(&every);
    let names = names.chain(servers.iter().map(|(name, _)| name));
    let width = names.map(|name| name.chars().count()).max().unwrap_or_default();
    let row = |name: &str, state: &str, rest: &str| {
        format!("{name:width$}  {state:6}  {rest}").trim_end().to_owned()
    };
    let mut rows = vec![row("TOOLSET", "STATE", "TOOLS")];
    for set in &toolsets {
        let state =
            match set.tools.iter().filter(|tool| session.why_not_offered(tool).is_none()).count() {
                0 => "off",
                on if on == set.tools.len() => "on",
                _ => "partly",
            };
        let tools = if set.tools == every { "every tool".into() } else { set.tools.join(", ") };
        rows.push(row(&set.name, state, &tools));
    }
    let tools: Vec<_> =
        every.iter().map(|tool| (tool.clone(), session.why_not_offered(tool))).collect();
    for (title, members) in [("TOOL", &tools), ("MCP SERVER", &servers)] {
        if !members.is_empty() {
            rows.extend([String::new(), row(title, "STATE", "REASON")]);
        }
        rows.extend(members.iter().map(|(name, why)| match why {
            Some(why) => row(name, "off", why),
            None => row(name, "on", ""),
        }));
    }
    rows.join("\n")
}
