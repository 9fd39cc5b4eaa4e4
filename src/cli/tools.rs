//! `errand tools`.

use std::process::ExitCode;

use errand::{Config, Session, ToolSpec};
use serde_json::{Value, json};

use crate::failure::{Outcome, print, warn};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    /// Print the schemas of the tools that are on, as this API takes them
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(subcommand)]
    switch: Option<Switch>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Mcp,
    Openai,
    Anthropic,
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
        (None, Some(format)) => {
            let schemas: Value = session.tools().into_iter().map(|tool| schema(tool, format)).collect();
            print(format_args!("{schemas:#}"))?;
        }
        (None, None) => print(listing(session))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn save(config: &Config, name: &str, on: bool) -> Result<(), crate::failure::Failure> {
    let path = config.save_toolset(name, on)?;
    print(format_args!("{name} is {} in {}", if on { "on" } else { "off" }, path.display()))?;
    let saved = Session::new(Config::load(path)?)?;
    let set = saved.toolsets().into_iter().find(|set| set.name == name);
    for tool in set.filter(|_| on).map(|set| set.tools).unwrap_or_default() {
        if let Some(why) = saved.why_not_offered(&tool) {
            warn(format!("{tool} is still not offered: {why}"));
        }
    }
    Ok(())
}

fn schema(tool: ToolSpec, format: Format) -> Value {
    match format {
        Format::Mcp => json!(crate::mcp::describe(tool)),
        Format::Openai => json!({
            "type": "function",
            "function": {"name": tool.name, "description": tool.description, "parameters": tool.input_schema},
        }),
        Format::Anthropic => {
            json!({"name": tool.name, "description": tool.description, "input_schema": tool.input_schema})
        }
    }
}

fn listing(session: &Session) -> String {
    let toolsets = session.toolsets();
    let every = toolsets.iter().find(|set| set.name == "all").map_or(&[][..], |set| &set.tools);
    let names = toolsets.iter().map(|set| &set.name).chain(every);
    let width = names.map(|name| name.chars().count()).max().unwrap_or_default();
    let row = |name: &str, state: &str, rest: &str| format!("{name:width$}  {state:6}  {rest}").trim_end().to_owned();
    let mut rows = vec![row("TOOLSET", "STATE", "TOOLS")];
    for set in &toolsets {
        let state = match set.tools.iter().filter(|tool| session.why_not_offered(tool).is_none()).count() {
            0 => "off",
            on if on == set.tools.len() => "on",
            _ => "partly",
        };
        let tools = if set.tools == every { "every tool".into() } else { set.tools.join(", ") };
        rows.push(row(&set.name, state, &tools));
    }
    rows.extend([String::new(), row("TOOL", "STATE", "REASON")]);
    rows.extend(every.iter().map(|tool| match session.why_not_offered(tool) {
        Some(why) => row(tool, "off", &why),
        None => row(tool, "on", ""),
    }));
    rows.join("\n")
}
