//! What `errand wrap` knows of an agent. It is data, to which the config can add.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use errand_core::{Result, Settings};
use serde::Deserialize;
use serde_json::{Map, Value};

errand_core::define_keys! { KEYS:
    PROFILES = "wrap.profiles", Tree, "",
        "What `errand wrap` gives each program, by its name: `installed`, `settings`, `keys`, `hosts` and more. A field replaces that of a built-in profile.";
}

/// Its paths start at the home.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Profile {
    /// Where the program may be installed.
    pub installed: Vec<String>,
    /// The user's files and directories of which the sandbox gets copies.
    pub settings: Vec<String>,
    /// The variables that move a directory of those, each with its usual place.
    pub moved_by: BTreeMap<String, String>,
    /// By their variables.
    pub keys: BTreeMap<String, ApiKey>,
    /// A settings file, and the name of its map of variables, which may set keys and addresses.
    pub variables_in: Option<(String, String)>,
    /// The same, for a map of providers, each with a `base_url` and perhaps an `env_key`.
    pub providers_in: Option<(String, String)>,
    /// What it may reach with no key, as to log in.
    pub hosts: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// They go before the user's. One with a `${NAME}` counts only if that address is set.
    pub arguments: Vec<String>,
    /// What a new home gets, each with its content.
    pub files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ApiKey {
    pub hosts: Vec<String>,
    /// The variables that may name another address, to which the key then goes.
    #[serde(default)]
    pub address: Vec<String>,
}

impl Profile {
    pub(super) fn find(name: &str, settings: &Settings) -> Result<Option<Self>> {
        let invalid =
            |why: &dyn std::fmt::Display| settings.invalid(&PROFILES, format!("{name}: {why}"));
        let built_in =
            serde_saphyr::from_str(include_str!("profiles.yaml")).map_err(|why| invalid(&why))?;
        let mut fields = None;
        for mut all in [built_in, settings.get::<Map<String, Value>>(&PROFILES)?] {
            match all.remove(name) {
                Some(Value::Object(own)) => fields.get_or_insert_with(Map::new).extend(own),
                Some(_) => {
                    return Err(invalid(
                        &"expected fields such as `hosts: [...]`, indented below it",
                    ));
                }
                None => {}
            }
        }
        let Some(fields) = fields else { return Ok(None) };
        let mut profile: Self =
            serde_json::from_value(fields.into()).map_err(|why| invalid(&why))?;
        let from_the_home = |path: &String| path.strip_prefix("~/").unwrap_or(path).to_owned();
        profile.installed = profile.installed.iter().map(from_the_home).collect();
        profile.settings = profile.settings.iter().map(from_the_home).collect();
        profile.files =
            profile.files.iter().map(|(path, text)| (from_the_home(path), text.clone())).collect();
        let is_plain = |path: &&String| {
            !path.is_empty()
                && Path::new(path).components().all(|it| matches!(it, Component::Normal(_)))
        };
        match profile.settings.iter().chain(profile.files.keys()).find(|it| !is_plain(it)) {
            Some(path) => Err(invalid(&format!(
                "{path:?} is not below the home: write a path such as ~/.agent/settings.json"
            ))),
            None => Ok(Some(profile)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_profile_has_a_key_and_settings_and_no_login() {
        for name in ["claude", "codex", "gemini", "opencode", "aider", "hermes"] {
            let profile = Profile::find(name, &Settings::default()).unwrap().unwrap();
            assert!(!profile.keys.is_empty() && !profile.settings.is_empty(), "{name}");
            let is_a_login =
                |path: &String| ["auth", "cred", ".env"].iter().any(|it| path.contains(it));
            assert!(!profile.settings.iter().any(is_a_login), "{name}");
        }
    }
}
