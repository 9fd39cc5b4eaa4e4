//! Digests of a config. A command that joins a running session uses them to tell whether its config
//! differs from the session's.

use std::collections::BTreeMap;
use std::path::PathBuf;

use errand_core::{Result, keys};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::builder::all_keys;
use crate::Config;
use crate::targets::{checkpoints, drivers};

/// For each backend, the variables that choose its machine.
const PLACES: &[(&str, &[&str])] = &[
    ("docker", &["DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST"]),
    ("kubernetes", &["KUBECONFIG"]),
    ("daytona", &["DAYTONA_API_URL", "DAYTONA_TARGET"]),
    ("modal", &["MODAL_SERVER_URL", "MODAL_PROFILE", "MODAL_ENVIRONMENT"]),
];

impl Config {
    /// The project directory on the host. On the local backend, and on the confined backend with no
    /// image, it is the session's starting directory. Otherwise it is the directory in which errand
    /// was started.
    pub fn project(&self) -> PathBuf {
        let here = std::env::current_dir().unwrap_or_default();
        let images = ["terminal.confined_image", keys::BUILD.name, keys::SNAPSHOT.name];
        let has_an_image = images.iter().any(|name| self.value(name).is_some_and(|it| it != ""));
        let is_on_the_host = self
            .backend()
            .is_none_or(|name| name == "local" || name == "confined" && !has_an_image);
        let start = self.value(keys::CWD.name).and_then(Value::as_str).filter(|_| is_on_the_host);
        let dir = match start.map(|it| it.strip_prefix('~').ok_or(it)) {
            Some(Ok(rest)) => {
                std::env::home_dir().unwrap_or_default().join(rest.trim_start_matches('/'))
            }
            Some(Err(path)) => here.join(path),
            None => here,
        };
        dir.canonicalize().unwrap_or(dir)
    }

    /// A digest of everything that determines which files the checkpoints hold.
    pub(super) fn place(&self) -> Option<String> {
        let mut identity = self.identity().ok()?;
        let is_variable = |name: &str| name.starts_with(|c: char| c.is_ascii_uppercase());
        identity.retain(|name, _| {
            name.starts_with("terminal.") || name == checkpoints::PATHS.name || is_variable(name)
        });
        let text = format!("{identity:?} {:?} {:?}", self.project(), std::env::home_dir());
        Some(hex::encode(&Sha256::digest(text)[..16]))
    }

    /// A digest of the value of each setting, and of each variable that chooses a target's machine.
    pub fn identity(&self) -> Result<BTreeMap<String, String>> {
        let keys = all_keys(drivers::BUILT_IN);
        let (settings, _) = self.check(&keys, drivers::OPTIONAL)?;
        let mut values = vec![("egress", self.has_egress().into())];
        values.extend(keys.iter().map(|key| (key.name, settings.get(key).unwrap_or(Value::Null))));
        let others = self.targets()?;
        for backend in
            [self].into_iter().chain(others.iter().map(|it| &it.1)).flat_map(Self::backend)
        {
            let names = PLACES.iter().filter(|it| it.0 == backend).flat_map(|it| it.1);
            values.extend(names.map(|name| (*name, settings.variable(name).into())));
        }
        let digest = |mut value: Value| {
            value.sort_all_objects();
            hex::encode(&Sha256::digest(value.to_string())[..8])
        };
        values.retain(|(_, value)| !value.is_null());
        Ok(values.into_iter().map(|(name, value)| (name.into(), digest(value))).collect())
    }
}
