//! What errand needs to know of a Compose file, as Compose itself has resolved it.

use std::collections::BTreeMap;

use errand_core::keys::{COMPOSE, CPU, MEMORY};
use errand_core::{Mount, Result, Settings};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::keys::{COMPOSE_SERVICE, PIDS};

/// The output of `compose config --format json`.
#[derive(Deserialize)]
pub struct File {
    #[serde(default)]
    pub services: BTreeMap<String, Value>,
    #[serde(default)]
    networks: BTreeMap<String, Value>,
    /// The service that is the default target.
    #[serde(skip)]
    pub main: String,
}

impl File {
    /// `marked` is the service with `x-default: true`.
    pub fn choose_main(&mut self, settings: &Settings, marked: Option<String>) -> Result<()> {
        let names = Vec::from_iter(self.services.keys().map(String::as_str));
        let usual = ["default", "main"].into_iter().find(|it| names.contains(it));
        let chosen = settings.get::<Option<String>>(&COMPOSE_SERVICE)?.or(marked);
        let main = chosen.as_deref().or(usual).or(names.first().copied());
        let main = main.ok_or_else(|| settings.invalid(&COMPOSE, "it has no service"))?;
        let why = if !names.contains(&main) {
            format!("there is no service {main:.64}: use one of {}", names.join(", "))
        } else if main != "default" && names.contains(&"default") {
            "the service that is named `default` is always the default target: rename it".into()
        } else {
            self.main = main.into();
            return Ok(());
        };
        Err(settings.invalid(&COMPOSE_SERVICE, why))
    }

    /// The names by which the services reach each other.
    pub fn host_names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.services.keys().cloned());
        for service in self.services.values() {
            let networks = service["networks"].as_object().into_iter().flat_map(Map::values);
            let aliases = networks.filter_map(|it| it["aliases"].as_array()).flatten();
            let all = aliases.chain([&service["hostname"], &service["container_name"]]);
            names.extend(all.filter_map(Value::as_str).map(String::from));
        }
        names
    }

    /// The host's paths that a service can write.
    pub fn mounts(&self, service: &str) -> Vec<Mount> {
        let volumes = self.services.get(service).and_then(|it| it["volumes"].as_array());
        let binds = volumes
            .into_iter()
            .flatten()
            .filter(|it| it["type"] == "bind" && it["read_only"] != true);
        let mount = |it: &Value| {
            Some(Mount {
                source: it["source"].as_str()?.into(),
                target: it["target"].as_str()?.into(),
            })
        };
        binds.filter_map(mount).collect()
    }

    /// Builds an extra Compose file, with the limits that the settings give and the user's file
    /// lacks. If `is_closed` is set, it also restricts the services to a network among themselves.
    pub fn amendments(&self, settings: &Settings, is_closed: bool) -> Result<Value> {
        let mut all = json!({"services": {}, "networks": {}});
        let limits = [
            (&CPU, "cpus", "cpus", 1),
            (&MEMORY, "mem_limit", "memory", 1 << 20),
            (&PIDS, "pids_limit", "pids", 1),
        ];
        for (name, service) in &self.services {
            let own = &mut all["services"][name];
            *own = json!({});
            for (key, field, deployed, unit) in
                limits.into_iter().filter(|it| settings.is_set(it.0))
            {
                let has_one = !service[field].is_null()
                    || !service["deploy"]["resources"]["limits"][deployed].is_null();
                match settings.get::<f64>(key)? * f64::from(unit) {
                    amount if amount == 0.0 || has_one => {}
                    amount if field == "cpus" => own[field] = amount.into(),
                    amount => own[field] = (amount as u64).into(),
                }
            }
            let mode = service["network_mode"].as_str().unwrap_or_default();
            if !is_closed || mode.starts_with("service:") {
                continue;
            } else if !["", "none"].contains(&mode) || !service["dns"].is_null() {
                return Err(left_open(
                    settings,
                    &format!("the service {name} has network_mode or dns"),
                ));
            }
            // The engine resolves the services' names, and would forward any other name to the
            // host's DNS servers. So give it an address at which nothing listens.
            (own["dns"], own["dns_search"]) = (json!(["127.0.0.2"]), json!(["."]));
            own["sysctls"] = json!({"net.ipv4.ip_unprivileged_port_start": "0"});
        }
        for (name, network) in self.networks.iter().filter(|_| is_closed) {
            let is_a_bridge = network["driver"].as_str().is_none_or(|it| it == "bridge");
            if network["external"] == true || network["enable_ipv6"] == true || !is_a_bridge {
                return Err(left_open(
                    settings,
                    &format!("the network {name} is no plain bridge of the project's own"),
                ));
            }
            // An internal network still reaches the host, unless the host has no address in it.
            let options = json!({"com.docker.network.bridge.inhibit_ipv4": "true"});
            all["networks"][name] = json!({"internal": true, "driver_opts": options});
        }
        Ok(all)
    }
}

fn left_open(settings: &Settings, what: &str) -> errand_core::Error {
    let why = format!("the settings take the network away, and {what}, which errand cannot close");
    settings.invalid(&COMPOSE, why)
}
