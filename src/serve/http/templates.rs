//! The config's targets as templates, and the session that each sandbox gets of one.

use std::collections::BTreeMap;

use errand::backend::{Key, KeyKind, keys};
use errand::{Config, Error, ErrorKind, Session};
use serde_json::{Value, json};

use super::options::Options;
use super::records::Record;
use super::refusal::{Answer, Refusal};

pub const KEY_VARIABLE: &str = "ERRAND_API_KEY";
pub const DEFAULT: &str = "default";
/// What the SDKs ask for when their caller names no template.
const ALIASES: [&str; 2] = ["base", "code-interpreter-v1"];
const CLAIM: Key = Key::new("terminal.kubernetes_volume_size", KeyKind::Text, "", "");
const WORKSPACE: Key = Key::new("terminal.workspace", KeyKind::Text, "direct", "");

pub struct Template {
    config: Config,
    /// A session that is never opened. It reaches the backend's snapshots.
    pub idle: Session,
    pub is_persistent: bool,
    /// The limits of each sandbox, with 0 for none.
    pub cores: f64,
    pub megabytes: u64,
    pub disk: u64,
}

impl Template {
    fn new(name: &str, config: Config, options: &Options) -> Result<Self, Error> {
        let mut config =
            config.set("targets", Value::Null).set("terminal.script_targets", json!([]));
        // A claim covers the image's directories, so only a hardened pod can have one.
        if !config.settings(&[&CLAIM]).is_set(&CLAIM) {
            config = config.set_default(keys::MODE.name, "run");
        }
        let provider = Session::new(config.clone())?.provider();
        // With a network of its own, a sandbox could reach this machine and the other sandboxes.
        if provider.can_close_network() && !config.has_egress() {
            let has_network = Key::new("terminal.docker_network", KeyKind::Flag, "true", "");
            let allow = if config.settings(&[&has_network]).get(&has_network)? {
                json!(["*"])
            } else {
                json!([])
            };
            config = config.set("egress.allow", allow).set("terminal.docker_network", Value::Null);
        }
        let settings = config.settings(&[keys::ALL, &[&WORKSPACE]].concat());
        let idle = Session::new(config.clone())?;
        let exposure = match provider.mounts().as_deref() {
            None => Some("runs commands among this machine's or an account's own files".into()),
            Some([mount, ..]) => Some(format!("lets every sandbox change {}", mount.source)),
            _ if settings.get::<String>(&WORKSPACE)? != WORKSPACE.default => {
                Some("gives every sandbox a copy of the project".into())
            }
            _ => None,
        };
        let refuse =
            |why: String| Err(Error::new(ErrorKind::Config, format!("the target `{name}` {why}")));
        if let Some(exposure) = exposure.filter(|_| !options.share_host) {
            return refuse(format!(
                "{exposure}. Serve an image, with docker, kubernetes or terminal.confined_image, or \
                 give --share-host if you trust every client"
            ));
        } else if !idle.withholds_variable(KEY_VARIABLE) {
            return refuse(format!(
                "would give sandboxes the key: take {KEY_VARIABLE} out of terminal.env_passthrough"
            ));
        }
        // The confined backend limits the processor only if that is set.
        let cores: f64 = settings.get(&keys::CPU)?;
        Ok(Self {
            is_persistent: settings.get(&keys::PERSISTENT)?,
            megabytes: settings.get(&keys::MEMORY)?,
            disk: settings.get(&keys::DISK)?,
            cores: if idle.names().0 == "confined" && !settings.is_set(&keys::CPU) {
                0.0
            } else {
                cores
            },
            config,
            idle,
        })
    }

    /// `name` is the sandbox's at the backend.
    pub fn session(&self, name: &str, record: &Record) -> Answer<Session> {
        let mut config = self.config.clone().set(keys::SANDBOX.name, name);
        let asked = [
            (&keys::CPU, record.cores, self.cores),
            (&keys::MEMORY, record.megabytes, self.megabytes as f64),
        ];
        for (key, amount, most) in asked.into_iter().filter(|_| !record.is_killed) {
            let Some(amount) = amount else { continue };
            if amount == 0 || most > 0.0 && f64::from(amount) > most {
                let why = format!("{amount} is not from 1 to the server's {}, {most}", key.name);
                return Err(Refusal::invalid(why));
            }
            config = config.set(key.name, amount);
        }
        if let Some(id) = record.snapshot.as_ref().filter(|_| !record.is_killed) {
            config = config.set(keys::SNAPSHOT.name, &**id);
        }
        if record.mcp_name.is_none() {
            // The SDK's commands read the login files themselves. Its cells get no tool of the host's.
            config = config
                .set("terminal.auto_source_bashrc", false)
                .set("toolsets", json!(["code_execution"]))
                .set("mcp_servers", Value::Null)
                .set("code_execution.mode", "project")
                .set("code_execution.persistent", true)
                .set("code_execution.timeout", (record.last_moment - record.started).num_seconds());
        }
        Ok(Session::builder(config).name(name).build()?)
    }
}

pub struct Templates(pub BTreeMap<String, Template>);

impl Templates {
    pub fn new(config: &Config, options: &Options) -> Result<Self, Error> {
        let all = [(DEFAULT.to_owned(), config.clone())].into_iter().chain(config.targets()?);
        let all =
            all.map(|(name, config)| Ok((name.clone(), Template::new(&name, config, options)?)));
        all.collect::<Result<_, Error>>().map(Self)
    }

    /// The target that a template's name stands for, if it is no snapshot's.
    pub fn target<'a>(&self, template: &'a str) -> Option<&'a str> {
        match self.0.contains_key(template) {
            true => Some(template),
            false => ALIASES.contains(&template).then_some(DEFAULT),
        }
    }

    pub fn get(&self, target: &str) -> Answer<&Template> {
        self.0.get(target).ok_or_else(|| {
            let names = Vec::from_iter(self.0.keys().map(String::as_str)).join(", ");
            Refusal::missing(format!(
                "there is no template {target:.80}: use a snapshot, or one of {names}"
            ))
        })
    }
}
