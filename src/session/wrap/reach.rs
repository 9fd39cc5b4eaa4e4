//! The hosts that a wrapped program may reach, and the API keys that are sent to them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use errand_autorun::files::read_through_links;
use errand_core::{Error, ErrorKind, Result, Settings};
use serde_json::{Map, Value, json};
use url::Url;

use super::super::profiles::Profile;
use crate::network::{ALLOW, PRIVATE_HOSTS, SECRETS};

/// The config's own lists, with what the profile adds.
pub(super) struct ProfileAccess {
    pub allow: Vec<String>,
    pub secrets: Map<String, Value>,
    pub private: Vec<String>,
    /// The variables that the sandbox is to have: mostly the addresses of APIs.
    pub env: BTreeMap<String, String>,
    /// The values of the secrets, which may have come from the agent's own settings.
    pub values: BTreeMap<String, String>,
}

impl ProfileAccess {
    /// `on_the_host` maps a path in the profile to its location on the host.
    pub(super) fn of(
        profile: &Profile,
        settings: &Settings,
        on_the_host: &dyn Fn(&String) -> PathBuf,
    ) -> Result<Self> {
        let map_in = |place: &Option<(String, String)>| {
            let (file, name) = place.as_ref()?;
            let text = String::from_utf8(read_through_links(&on_the_host(file), 4 << 20)?).ok()?;
            let text = text.trim_start_matches('\u{feff}');
            // Ignore a file that does not parse. The agent cannot read it either, and will report
            // why.
            let all: Value = if file.ends_with(".toml") {
                toml::from_str(text).ok()
            } else {
                serde_json::from_str(text).ok()
            }?;
            all.get(name)?.as_object().cloned()
        };
        let own = map_in(&profile.variables_in).unwrap_or_default();
        let variable = |name: &str| {
            let given = own.get(name).and_then(Value::as_str).filter(|it| !it.is_empty());
            given.map(String::from).or_else(|| settings.variable(name))
        };
        let mut reach = Self {
            allow: [settings.get(&ALLOW)?, profile.hosts.clone()].concat(),
            secrets: settings.get(&SECRETS)?,
            private: settings.get(&PRIVATE_HOSTS)?,
            env: BTreeMap::new(),
            values: BTreeMap::new(),
        };
        let mut keys = BTreeMap::<String, Vec<String>>::new();
        for provider in map_in(&profile.providers_in).unwrap_or_default().values() {
            let Some(Ok((host, _))) =
                provider["base_url"].as_str().map(|it| reach.admit("base_url", it))
            else {
                continue;
            };
            provider["env_key"]
                .as_str()
                .into_iter()
                .for_each(|it| keys.entry(it.into()).or_default().push(host.clone()));
        }
        for (name, key) in &profile.keys {
            let hosts = keys.entry(name.clone()).or_default();
            let addresses =
                Vec::from_iter(key.address.iter().filter_map(|it| Some((it, variable(it)?))));
            hosts.extend(key.hosts.iter().filter(|_| addresses.is_empty()).cloned());
            for (name, text) in addresses {
                let (host, url) = reach.admit(name, &text)?;
                hosts.push(host);
                reach.env.insert(name.clone(), url);
            }
        }
        keys.retain(|name, _| !reach.secrets.contains_key(name));
        for (name, hosts) in keys {
            match variable(&name) {
                // A key this short is a dummy value, for a server that does not check keys.
                Some(value) if value.len() < 8 => drop(reach.env.insert(name, value)),
                Some(value) => {
                    reach.secrets.insert(name.clone(), json!({"hosts": hosts}));
                    reach.values.insert(name, value);
                }
                None => {}
            }
        }
        Ok(reach)
    }

    /// Allows the host of an API's address. Returns that host, and the address for the sandbox.
    fn admit(&mut self, name: &str, text: &str) -> Result<(String, String)> {
        let url = Url::parse(text).ok().filter(|it| {
            it.has_host() && it.password().is_none() && it.scheme().starts_with("http")
        });
        let mut url = url.ok_or_else(|| {
            Error::new(
                ErrorKind::Config,
                format!(
                    "{name} must be an http or https URL with no password: mend it, or unset it"
                ),
            )
        })?;
        // The sandbox has its own loopback. Only the name `localhost` leads to the host's.
        if matches!(url.host_str(), Some("127.0.0.1" | "[::1]" | "0.0.0.0")) {
            let _ = url.set_host(Some("localhost"));
        }
        let host = url.host_str().unwrap_or_default();
        let entry = format!("{host}:{}", url.port_or_known_default().unwrap_or(443));
        self.private.extend((host != "localhost").then(|| host.into()));
        self.allow.push(entry.clone());
        Ok((
            entry,
            if text.ends_with('/') { url.as_str() } else { url.as_str().trim_end_matches('/') }
                .into(),
        ))
    }
}
