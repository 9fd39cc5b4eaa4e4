//! `targets`: each entry becomes a separate config, with the entry as its `terminal` section.

use errand_core::{Error, ErrorKind, Result, keys};
use serde_json::{Map, Value};

use super::{BACKEND, Config, Written, is_within};

errand_core::define_keys! { KEYS:
    TARGETS = "targets", Tree, "",
        "More machines, by name, which tools choose with `on`. Each entry holds `terminal` keys, and may change `egress`, `checkpoints` and `code_execution` for itself.";
}

/// The name of the target that `terminal` describes.
pub(crate) const DEFAULT: &str = "default";

/// The sections that an entry inherits, and may change key by key.
const SECTIONS: [&str; 3] = ["egress", "checkpoints", "code_execution"];
const MAX_NAME: usize = 32;
const MAX_TARGETS: usize = 64;

impl Config {
    /// Whether there is an entry in `targets`.
    pub fn has_targets(&self) -> bool {
        self.entries().is_ok_and(|entries| !entries.is_empty())
    }

    fn entries(&self) -> Result<Map<String, Value>> {
        self.settings(KEYS).get(&TARGETS)
    }

    /// The name of each entry in `targets`, and a config with that entry as its `terminal` section.
    pub fn targets(&self) -> Result<Vec<(String, Self)>> {
        let entries = self.entries()?;
        if entries.len() > MAX_TARGETS {
            let why = format!("there may be {MAX_TARGETS} at most");
            return Err(self.settings(KEYS).invalid(&TARGETS, why));
        }
        entries
            .into_iter()
            .map(|(name, entry)| Ok((name.clone(), self.of(&name, entry)?)))
            .collect()
    }

    fn of(&self, name: &str, entry: Value) -> Result<Self> {
        let path = format!("{}.{name}", TARGETS.name);
        let refuse = |why: &str| {
            Error::new(ErrorKind::Config, format!("{}: {path:.80}: {why}", self.origin(&path)))
        };
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        if name == DEFAULT {
            return Err(refuse("that is the name of `terminal` itself; choose another"));
        } else if !is_plain || name.len() > MAX_NAME {
            return Err(refuse(&format!(
                "name it with up to {MAX_NAME} letters, digits, '_' and '-'"
            )));
        }
        let Value::Object(entry) = entry else {
            return Err(refuse("expected keys such as `backend: ssh`, indented below it"));
        };
        let mut own = self.without_targets();
        own.put("terminal", Map::new().into(), self.origin(&path));
        own.written.clear();
        // The host's state directory does not depend on the target, so every entry inherits it.
        if let Some(dir) = self.value(keys::SANDBOX_DIR.name) {
            own.put(keys::SANDBOX_DIR.name, dir.clone(), self.origin(keys::SANDBOX_DIR.name));
        }
        for (key, value) in entry.into_iter().filter(|(_, value)| !value.is_null()) {
            let is_inherited = SECTIONS.iter().any(|section| is_within(&key, section));
            let settings = match value {
                Value::Object(section) if SECTIONS.contains(&&*key) => {
                    if own.value(&key).is_none() {
                        own.store(&key, Map::new().into());
                    }
                    section
                        .into_iter()
                        .map(|(leaf, value)| (format!("{key}.{leaf}"), value))
                        .collect()
                }
                value if is_inherited => vec![(key.clone(), value)],
                value => vec![(format!("terminal.{key}"), value)],
            };
            let origin = self.origin(&format!("{path}.{key}"));
            for (name, value) in settings {
                own.put(&name, value, origin);
                own.written.push(Written { name, origin: origin.into() });
            }
        }
        if own.backend().is_none_or(|backend| backend.is_empty()) {
            let leaf = BACKEND.trim_start_matches("terminal.");
            return Err(refuse(&format!("it needs a `{leaf}`, since it inherits none")));
        }
        // Containers and lasting jobs are found by this name, so each target needs its own.
        if own.value(keys::SANDBOX.name).is_none() {
            own.put(keys::SANDBOX.name, name.into(), self.origin(&path));
        }
        Ok(own)
    }

    pub(crate) fn without_targets(&self) -> Self {
        let mut config = self.clone();
        config.put(TARGETS.name, Value::Null, "");
        config
    }
}

/// Rewrites an error or a warning about an entry's config to use the names in the file:
/// `targets.NAME` in place of `terminal`.
pub(crate) fn reword(name: &str, text: &str) -> String {
    let path = format!("{}.{name}", TARGETS.name);
    match text.replace("terminal.", &format!("{path}.")) {
        same if same == text => format!("{path}: {text}"),
        changed => changed,
    }
}
