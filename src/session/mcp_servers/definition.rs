//! One entry of `mcp_servers`, and which of its tools are admitted.

use std::collections::BTreeMap;
use std::time::Duration;

use errand_core::KeyKind::{Choice, Flag, List, Map, Number, Path, Text};
use errand_core::{Key, Result, Settings};
use globset::GlobMatcher;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use url::Url;

use super::{ADMITTED, SERVERS};
use crate::session::deny::wildcard;
use crate::tool::Object;
use crate::tool::stubs::identifier;
use crate::{Config, ToolError};

const COMMAND: Key = Key::new("command", Path, "", "");
const ARGS: Key = Key::new("args", List, "", "");
const ENV: Key = Key::new("env", Map, "", "");
const CWD: Key = Key::new("cwd", Path, "", "");
const URL: Key = Key::new("url", Text, "", "");
const HEADERS: Key = Key::new("headers", Map, "", "");
const TRANSPORT: Key = Key::new("transport", Choice(&["stdio", "http", "streamable-http"]), "", "");
const ENABLED: Key = Key::new("enabled", Flag, "true", "");
const TIMEOUT: Key = Key::new("timeout", Number, "300", "");
const CONNECT_TIMEOUT: Key = Key::new("connect_timeout", Number, "60", "");
const INCLUDE: Key = Key::new("tools.include", List, "", "");
const EXCLUDE: Key = Key::new("tools.exclude", List, "", "");

const FIELDS: &[Key] = &[
    COMMAND,
    ARGS,
    ENV,
    CWD,
    URL,
    HEADERS,
    TRANSPORT,
    ENABLED,
    TIMEOUT,
    CONNECT_TIMEOUT,
    INCLUDE,
    EXCLUDE,
];
/// Hermes's keys for the parts of MCP that scripts do not use.
const UNUSED: &[&str] =
    &["tools", "tools.resources", "tools.prompts", "sampling", "supports_parallel_tool_calls"];
/// What a server inherits of errand's environment, besides `LC_*` and `XDG_*`.
const INHERITED: &[&str] =
    &["PATH", "HOME", "USER", "LOGNAME", "LANG", "TERM", "SHELL", "TMPDIR", "TZ"];

pub(super) struct Definition {
    pub name: String,
    pub place: Endpoint,
    pub timeout: Duration,
    pub connect_timeout: Duration,
    admitted: Vec<GlobMatcher>,
    include: Option<Vec<GlobMatcher>>,
    exclude: Vec<GlobMatcher>,
    /// The values to redact from error messages before a script sees them.
    secrets: Vec<String>,
}

pub(super) enum Endpoint {
    Program { argv: Vec<String>, env: Vec<(String, String)>, cwd: Option<String> },
    Remote { url: Url, headers: HeaderMap },
}

/// A server, or why scripts cannot use it.
type Entry = std::result::Result<Definition, String>;

/// Returns the entry of each server, by name. A definition is parsed only if a pattern in
/// `code_execution.mcp_tools` matches its server.
pub(super) fn entries(
    config: &Config,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<String, Entry>> {
    let servers: Object = settings.get(&SERVERS)?;
    let mut tools: BTreeMap<&str, Vec<GlobMatcher>> = BTreeMap::new();
    for pattern in settings.get::<Vec<String>>(&ADMITTED)? {
        let matcher = |part: &str| wildcard(part).map_err(|why| settings.invalid(&ADMITTED, why));
        let mut used = false;
        for name in servers.keys() {
            // A server's own name may hold dots.
            let own = pattern.strip_prefix(name).and_then(|rest| rest.strip_prefix('.'));
            let (server, tool) = match own {
                _ if pattern == *name => ("*", "*"),
                Some(tool) => ("*", tool),
                None => pattern.split_once('.').unwrap_or((pattern.as_str(), "*")),
            };
            if is_match(&[matcher(server)?], name) {
                tools.entry(name.as_str()).or_default().push(matcher(tool)?);
                used = true;
            }
        }
        if !used {
            let why =
                format!("`{pattern}` matches nothing in {}; write it as SERVER.TOOL", SERVERS.name);
            warnings.push(settings.invalid(&ADMITTED, why).to_string());
        }
    }
    let mut entry = |name: &str, value: &Value| {
        let admitted =
            tools.remove(name).ok_or_else(|| format!("it is not in {}", ADMITTED.name))?;
        let setting = format!("{}.{name}", SERVERS.name);
        let origin = format!("{}: {setting}", config.origin(&setting));
        let fields = fields(value, settings.clone(), &origin, warnings);
        if matches!(fields.get(&ENABLED), Ok(false)) {
            return Err(format!("{setting}.enabled is false"));
        }
        let read = config
            .flaw(&setting)
            .map_or_else(|| Definition::new(name, &fields, admitted, &origin), Err);
        read.map_err(|why| {
            warnings.push(format!("{why}. Scripts cannot use this server"));
            why.to_string()
        })
    };
    Ok(servers.iter().map(|(name, value)| (name.clone(), entry(name, value))).collect())
}

/// Converts an entry's keys to settings, so that they are parsed as leniently as other settings.
fn fields(
    entry: &Value,
    mut fields: Settings,
    origin: &str,
    warnings: &mut Vec<String>,
) -> Settings {
    for (prefix, map) in [("", entry), ("tools.", &entry["tools"])] {
        for (key, value) in map.as_object().into_iter().flatten() {
            let name = format!("{prefix}{key}");
            if !FIELDS.iter().any(|field| field.name == name) && !UNUSED.contains(&name.as_str()) {
                warnings.push(format!("{origin}: {name}: unknown key, ignored"));
            }
            // A bare list can only mean the tools that are wanted.
            let listed = name == "tools" && !value.is_object();
            fields.set(if listed { INCLUDE.name } else { &name }, value.clone(), origin);
        }
    }
    fields
}

/// Whether a pattern matches `name` as the server spells it, or as Python does.
fn is_match(patterns: &[GlobMatcher], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.is_match(name) || pattern.is_match(identifier(name)))
}

impl Definition {
    fn new(
        name: &str,
        fields: &Settings,
        admitted: Vec<GlobMatcher>,
        origin: &str,
    ) -> Result<Self> {
        let patterns = |key: &Key| -> Result<Vec<GlobMatcher>> {
            let matcher =
                |pattern: &String| wildcard(pattern).map_err(|why| fields.invalid(key, why));
            fields.get::<Vec<String>>(key)?.iter().map(matcher).collect()
        };
        fields.get::<bool>(&ENABLED)?;
        fields.get::<Value>(&TRANSPORT)?;
        let (env, headers): (BTreeMap<String, String>, BTreeMap<String, String>) =
            (fields.get(&ENV)?, fields.get(&HEADERS)?);
        let words = env.values().chain(headers.values()).flat_map(|value| value.split_whitespace());
        let mut secrets: Vec<String> =
            words.filter(|word| word.len() >= 8).map(Into::into).collect();
        let place = match (fields.get::<Option<String>>(&URL)?, fields.get(&COMMAND)?) {
            (Some(url), _) => {
                let url =
                    Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
                let url =
                    url.ok_or_else(|| fields.invalid(&URL, "start it with http:// or https://"))?;
                secrets.insert(0, url.to_string());
                let header = |(name, value): (&String, &String)| {
                    let parsed =
                        HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
                    let (name, mut value) = parsed.ok_or_else(|| {
                        fields.invalid(&HEADERS, format!("{name} is not a valid header"))
                    })?;
                    value.set_sensitive(true);
                    Ok((name, value))
                };
                Endpoint::Remote {
                    url,
                    headers: headers.iter().map(header).collect::<Result<_>>()?,
                }
            }
            (None, Some(command)) => {
                let argv = [vec![command], fields.get(&ARGS)?].concat();
                Endpoint::Program {
                    argv,
                    env: inherited().chain(env).collect::<BTreeMap<_, _>>().into_iter().collect(),
                    cwd: fields.get(&CWD)?,
                }
            }
            (None, None) => {
                let why = format!("{origin}: give it a `command` or a `url`");
                return Err(errand_core::Error::new(errand_core::ErrorKind::Config, why));
            }
        };
        Ok(Self {
            name: name.into(),
            place,
            timeout: fields.seconds(&TIMEOUT)?,
            connect_timeout: fields.seconds(&CONNECT_TIMEOUT)?,
            admitted,
            include: Some(patterns(&INCLUDE)?).filter(|include| !include.is_empty()),
            exclude: patterns(&EXCLUDE)?,
            secrets,
        })
    }

    pub fn admits(&self, tool: &str) -> bool {
        let wanted = match &self.include {
            Some(include) => is_match(include, tool),
            None => !is_match(&self.exclude, tool),
        };
        // Never offer `execute_code`: the server may be errand itself, and scripts would nest.
        wanted && tool != "execute_code" && is_match(&self.admitted, tool)
    }

    /// A failure of this server, with its credentials left out of `detail`.
    pub fn error(&self, kind: &'static str, what: &str, detail: &str, advice: &str) -> ToolError {
        let detail = self.redact(detail);
        let detail = if detail.is_empty() { detail } else { format!(" ({detail:.2000})") };
        ToolError::new(kind, format!("The MCP server {} {what}{detail}. {advice}", self.name))
    }

    pub fn redact(&self, text: &str) -> String {
        self.secrets
            .iter()
            .fold(text.trim().to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }
}

fn inherited() -> impl Iterator<Item = (String, String)> {
    let text = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    text.filter(|(name, _)| {
        INHERITED.contains(&name.as_str()) || name.starts_with("LC_") || name.starts_with("XDG_")
    })
}
