//! The profiles that describe agents to `errand wrap`. They are data, and the config can add more.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use errand_core::{Result, Settings};
use serde::Deserialize;
use serde_json::{Map, Value};

errand_core::define_keys! { KEYS:
    PROFILES = "wrap.profiles", Tree, "",
        "What `errand wrap` gives each program, by its name: `installed`, `settings`, `keys`, `hosts` and more. A field replaces that of a built-in profile.";
}

/// What one agent needs in a sandbox. Paths are relative to the home directory.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Profile {
    /// Where the program may be installed.
    pub installed: Vec<String>,
    /// The user's files and directories of which the sandbox gets copies.
    pub settings: Vec<String>,
    /// The variables that relocate a settings directory, each with that directory's default path.
    pub moved_by: BTreeMap<String, String>,
    /// The API keys, by the name of their variable.
    pub keys: BTreeMap<String, ApiKey>,
    /// A settings file, and the name of its map of variables, which may set keys and addresses.
    pub variables_in: Option<(String, String)>,
    /// A settings file, and the name of its map of providers. Each provider has a `base_url` and
    /// perhaps an `env_key`.
    pub providers_in: Option<(String, String)>,
    /// The hosts that the agent may reach without a key, for example to log in.
    pub hosts: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Arguments that go before the user's. One that contains `${NAME}` is used only if that
    /// address variable is set.
    pub arguments: Vec<String>,
    /// The files to create in a new home directory, with their contents.
    pub files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ApiKey {
    pub hosts: Vec<String>,
    /// The variables that can override the API's address. If one is set, the key is sent to that
    /// address.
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
