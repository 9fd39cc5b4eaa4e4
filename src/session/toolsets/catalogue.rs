//! What each toolset's name means.

use std::collections::{BTreeMap, HashSet};

use errand_core::{Result, Settings};
use serde_json::{Map, Value};

use super::{CUSTOM, Listed, names};
use crate::config::check::nearest;
use crate::{Config, Tool};

const WEB: &[&str] = &["web_search", "web_extract"];
const TERMINAL: &[&str] = &["terminal", "process"];
const FILE: &[&str] = &["read_file", "write_file", "search_files", "patch"];
/// Only a session with `targets` has this tool.
const COPY: &[&str] = &["copy_files"];
const CODE: &[&str] = &["execute_code"];

const SETS: &[(&str, &[&[&str]])] = &[
    ("web", &[WEB]),
    ("search", &[&["web_search"]]),
    ("terminal", &[TERMINAL]),
    ("file", &[FILE, COPY]),
    ("code_execution", &[CODE]),
    ("safe", &[WEB]),
    ("debugging", &[WEB, TERMINAL, FILE, COPY]),
    ("coding", &[WEB, TERMINAL, FILE, COPY, CODE]),
];

/// The names that Hermes's configs list for tools that errand does not have.
const FOREIGN: &str = "x_search vision video image_gen video_gen computer_use skills cronjob tts \
    todo memory context_engine session_search project clarify delegation homeassistant kanban \
    discord discord_admin yuanbao feishu_doc feishu_drive spotify browser-cdp messaging moa rl no_mcp";

/// The set that one of Hermes's names stands for.
fn canonical(name: &str) -> &str {
    match name {
        "browser" => "search",
        "process_manage" => "process",
        "hermes-webhook" => "safe",
        "*" => "all",
        _ if name.starts_with("hermes-") => "all",
        _ => name,
    }
}

fn built_in(name: &str) -> Option<&'static [&'static [&'static str]]> {
    SETS.iter().find(|(set, _)| *set == name).map(|(_, groups)| *groups)
}

pub(super) struct Catalogue {
    custom: BTreeMap<String, Definition>,
    /// Hermes lists MCP servers among its toolsets.
    servers: Vec<String>,
}

struct Definition {
    tools: Listed,
    includes: Listed,
}

impl Catalogue {
    pub fn new(config: &Config, settings: &Settings) -> Result<Self> {
        let mut custom = BTreeMap::new();
        for (name, value) in settings.get::<Map<String, Value>>(&CUSTOM)? {
            let refuse = |why: String| Err(settings.invalid(&CUSTOM, format!("{name}: {why}")));
            let key = name.trim().to_lowercase();
            if canonical(&key) == "all" || built_in(canonical(&key)).is_some() {
                return refuse("that name is built in; choose another".into());
            }
            let parts = ["tools", "includes", "description"];
            let mut given = value.as_object().into_iter().flat_map(Map::keys);
            if let Some(part) = given.find(|part| !parts.contains(&part.as_str())) {
                return refuse(format!("unknown key `{part}`; use {}", parts.join(", ")));
            }
            let setting = format!("{}.{name}", CUSTOM.name);
            let list =
                |list| names(settings, &CUSTOM, list).map(|n| Listed::new(config, &setting, n));
            let includes = if value.is_object() { &value["includes"] } else { &value };
            custom.insert(
                key,
                Definition { tools: list(&value["tools"])?, includes: list(includes)? },
            );
        }
        let servers = config.value("mcp_servers").and_then(Value::as_object);
        let servers = servers.into_iter().flat_map(Map::keys).map(|name| name.to_lowercase());
        Ok(Self { custom, servers: servers.collect() })
    }

    /// Whether `name` covers `tool`. It is read as a toolset's name first, and otherwise as a
    /// tool's.
    pub fn holds(&self, name: &str, tool: &Tool) -> bool {
        self.covers(name, &tool.spec.name, &tool.toolset, tool.spec.read_only)
    }

    /// Whether `name` covers the MCP server `server`, which is alone in the set `mcp-SERVER`.
    pub fn holds_server(&self, name: &str, server: &str) -> bool {
        let own = format!("mcp-{server}").to_lowercase();
        // The server's bare name works too, unless a built-in set or tool has that name.
        let mut taken = SETS.iter().flat_map(|(_, groups)| groups.iter().copied().flatten());
        let is_free = !taken.any(|tool| tool.eq_ignore_ascii_case(server));
        self.covers(name, if is_free { server } else { &own }, &own, false)
    }

    fn covers(&self, name: &str, tool: &str, toolset: &str, read_only: bool) -> bool {
        let is_tool = |name: &str| tool.eq_ignore_ascii_case(name);
        let (mut pending, mut seen) = (vec![name], HashSet::new());
        while let Some(name) = pending.pop().map(canonical) {
            let joined = toolset.eq_ignore_ascii_case(name) && (name != "safe" || read_only);
            let listed = match (built_in(name), self.custom.get(name)) {
                (Some(groups), _) => groups.iter().any(|group| group.contains(&tool)),
                (None, Some(set)) if seen.insert(name) => {
                    pending.extend(set.includes.names.iter().map(String::as_str));
                    set.tools.names.iter().any(|name| is_tool(name))
                }
                (None, _) => name == "all" || is_tool(name),
            };
            if joined || listed {
                return true;
            }
        }
        false
    }

    /// The names of the sets: built in, then an embedding program's, then the owner's.
    pub fn sets(&self, tools: &[Tool]) -> Vec<String> {
        let built_in = SETS.iter().map(|(name, _)| *name).chain(["all"]).map(str::to_owned);
        let of_tools = tools.iter().map(|tool| tool.toolset.to_lowercase());
        let mut seen = HashSet::new();
        let all = built_in.chain(of_tools).chain(self.custom.keys().cloned());
        all.filter(|name| seen.insert(name.clone())).collect()
    }

    pub fn lists(&self) -> impl Iterator<Item = &Listed> {
        self.custom.values().flat_map(|set| [&set.tools, &set.includes])
    }

    /// An error message for `name`, if it is neither a toolset nor a tool.
    pub fn unknown(&self, name: &str, tools: &[Tool]) -> Option<String> {
        let mut known = self.sets(tools);
        known.extend(tools.iter().map(|tool| tool.spec.name.to_lowercase()));
        let server = name.strip_prefix("mcp-").unwrap_or(name);
        if known.iter().any(|known| known == canonical(name))
            || self.servers.iter().any(|known| known == server || known == name)
            || FOREIGN.split_whitespace().any(|foreign| foreign == name)
        {
            return None;
        }
        Some(match nearest(name, known.iter().map(String::as_str)) {
            Some(meant) => format!("there is no toolset `{name}`; did you mean `{meant}`?"),
            None => format!("there is no toolset `{name}`; `errand tools` lists them"),
        })
    }
}
