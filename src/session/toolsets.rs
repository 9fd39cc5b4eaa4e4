//! Decides which tools a session offers. It starts from the toolsets that the config chose, removes
//! those that the config disabled, and then applies the changes made while the session runs.

mod catalogue;
mod save;

use errand_core::{Error, ErrorKind, Key, Result, Settings};
use parking_lot::Mutex;
use serde_json::{Map, Value};

use self::catalogue::Catalogue;
use super::Session;
use crate::{Config, Tool};

errand_core::define_keys! { KEYS:
    TOOLSETS = "toolsets", List, "all",
        "The toolsets that are on, unless `platform_toolsets` has an entry for this platform.";
    BY_PLATFORM = "platform_toolsets", Tree, "",
        "A list of toolsets for each platform. The command line and the MCP server are `cli`.";
    DISABLED = "agent.disabled_toolsets", List, "",
        "Toolsets, or single tools, that are off whatever the lists above say.";
    CUSTOM = "custom_toolsets", Tree, "",
        "Your own toolsets, by name: each a list of toolsets and tools, or a map of `tools` and `includes`.";
}

pub(crate) const DEFAULT_PLATFORM: &str = "cli";
/// In a list of toolsets, Hermes's word for no MCP servers.
const NO_MCP: &str = "no_mcp";

/// A named group of tools.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Toolset {
    /// The name by which it is enabled or disabled.
    pub name: String,
    /// The names of its tools, whether they are offered or not.
    pub tools: Vec<String>,
}

pub(crate) struct Toolsets {
    catalogue: Catalogue,
    chosen: Listed,
    disabled: Listed,
    /// The names that were enabled (`true`) or disabled while the session ran, oldest first.
    switches: Mutex<Vec<(String, bool)>>,
}

/// The names that one setting lists.
struct Listed {
    setting: String,
    origin: String,
    names: Vec<String>,
}

impl Listed {
    fn new(config: &Config, setting: &str, names: Vec<String>) -> Self {
        Self { setting: setting.into(), origin: config.origin(setting).into(), names }
    }
}

impl Toolsets {
    pub(crate) fn new(config: &Config, platform: &str) -> Result<Self> {
        let settings = config.settings(KEYS);
        let list = |key: &Key| {
            Ok::<_, Error>(Listed::new(
                config,
                key.name,
                names(&settings, key, &settings.get(key)?)?,
            ))
        };
        let by_platform: Map<String, Value> = settings.get(&BY_PLATFORM)?;
        let setting = format!("{}.{platform}", BY_PLATFORM.name);
        let chosen = match by_platform.get(platform).filter(|list| !list.is_null()) {
            Some(list) if !config.is_overridden(TOOLSETS.name) => {
                Listed::new(config, &setting, names(&settings, &BY_PLATFORM, list)?)
            }
            // An empty `--toolsets` must not mean the default, which is everything.
            _ if config.is_overridden(TOOLSETS.name) && !settings.is_set(&TOOLSETS) => {
                Listed::new(config, TOOLSETS.name, Vec::new())
            }
            _ => list(&TOOLSETS)?,
        };
        let catalogue = Catalogue::new(config, &settings)?;
        Ok(Self { catalogue, chosen, disabled: list(&DISABLED)?, switches: Mutex::default() })
    }

    /// A warning for each listed name that is neither a toolset nor a tool.
    pub(crate) fn warnings(&self, tools: &[Tool]) -> Vec<String> {
        let mut warnings = Vec::new();
        for list in [&self.chosen, &self.disabled].into_iter().chain(self.catalogue.lists()) {
            let unknown = list.names.iter().filter_map(|name| self.catalogue.unknown(name, tools));
            warnings.extend(unknown.map(|why| format!("{}: {}: {why}", list.origin, list.setting)));
        }
        warnings
    }

    /// Why `tool` is switched off, if it is.
    pub(crate) fn why_off(&self, tool: &Tool) -> Option<String> {
        let holds = |name: &String| self.catalogue.holds(name, tool);
        let Listed { setting, names, .. } = &self.chosen;
        self.why_switched_off(holds, || {
            let absent = !names.iter().any(holds);
            absent.then(|| format!("it is not in {setting} [{}]", names.join(", ")))
        })
    }

    /// Why an MCP server is switched off, if it is. A server is on even if no list names it.
    pub(crate) fn why_server_off(&self, server: &str) -> Option<String> {
        let Listed { setting, names, .. } = &self.chosen;
        self.why_switched_off(
            |name| self.catalogue.holds_server(name, server),
            || {
                names
                    .iter()
                    .any(|name| name == NO_MCP)
                    .then(|| format!("`{NO_MCP}` is in {setting}"))
            },
        )
    }

    /// The latest matching switch takes precedence, then `agent.disabled_toolsets`, then
    /// `otherwise`.
    fn why_switched_off(
        &self,
        holds: impl Fn(&String) -> bool,
        otherwise: impl FnOnce() -> Option<String>,
    ) -> Option<String> {
        if let Some((name, on)) = self.switches.lock().iter().rfind(|(name, _)| holds(name)) {
            return (!on).then(|| format!("`{name}` was disabled in this session"));
        }
        let disabled = self.disabled.names.iter().find(|name| holds(name));
        disabled.map(|name| format!("`{name}` is in {}", DISABLED.name)).or_else(otherwise)
    }

    fn known(&self, name: &str, tools: &[Tool]) -> Result<String> {
        let name = name.trim().to_lowercase();
        match self.catalogue.unknown(&name, tools) {
            Some(why) => Err(Error::new(ErrorKind::Invalid, why)),
            None => Ok(name),
        }
    }
}

/// Parses a list of names, or a comma-separated string of them, and converts them to lower case.
fn names(settings: &Settings, key: &Key, list: &Value) -> Result<Vec<String>> {
    let items = match list {
        Value::Array(items) => items.as_slice(),
        Value::Null => &[],
        single => std::slice::from_ref(single),
    };
    let texts: Option<Vec<&str>> = items.iter().map(Value::as_str).collect();
    let wrong = || settings.invalid(key, format!("expected a list of names, found {list}"));
    let names = texts.ok_or_else(wrong)?.into_iter().flat_map(|text| text.split(','));
    Ok(names.map(|name| name.trim().to_lowercase()).filter(|name| !name.is_empty()).collect())
}

impl Session {
    /// Offers a toolset's tools, or one tool, from now on, whatever the config says.
    pub fn enable_toolset(&self, name: &str) -> Result<()> {
        self.switch(name, true)
    }

    /// Withdraws a toolset's tools, or one tool, from the model and from running scripts. Calls
    /// under way finish.
    pub fn disable_toolset(&self, name: &str) -> Result<()> {
        self.switch(name, false)
    }

    fn switch(&self, name: &str, on: bool) -> Result<()> {
        let name = self.shared.toolsets.known(name, &self.shared.tools)?;
        let mut switches = self.shared.toolsets.switches.lock();
        switches.retain(|(earlier, _)| *earlier != name);
        switches.push((name, on));
        Ok(())
    }

    /// The toolsets that this session knows. `all` holds every tool.
    pub fn toolsets(&self) -> Vec<Toolset> {
        let (catalogue, tools) = (&self.shared.toolsets.catalogue, &self.shared.tools);
        let describe = |name: String| {
            let held = tools.iter().filter(|tool| catalogue.holds(&name, tool));
            Toolset { tools: held.map(|tool| tool.spec.name.clone()).collect(), name }
        };
        catalogue.sets(tools).into_iter().map(describe).collect()
    }

    /// Why a tool is not offered: it is switched off, or it cannot work. `None` if it is offered.
    pub fn why_not_offered(&self, tool: &str) -> Option<String> {
        match self.shared.tools.iter().find(|known| known.spec.name == tool) {
            Some(tool) => self.shared.why_withheld(tool),
            None => Some("there is no such tool".into()),
        }
    }
}
