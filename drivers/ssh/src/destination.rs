//! The host that the settings name, and how they say to log in to it.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use errand_core::{Result, Settings};

use crate::keys::{CONFIG, HOST, HOST_KEY_CHECKING, KEY, KNOWN_HOSTS, PORT, USER};

/// A host as a person writes it: `[ssh://][user@]host[:port]`.
#[derive(Debug, PartialEq)]
pub(crate) struct Address {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl Address {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("ssh://").unwrap_or(text);
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(a, b)| (Some(a), b));
        let (host, port) = match (rest.strip_prefix('['), rest.split_once(':')) {
            (Some(rest), _) => match rest.split_once(']')? {
                (host, "") => (host, None),
                (host, port) => (host, Some(port.strip_prefix(':')?)),
            },
            (None, Some((host, port))) if !port.contains(':') => (host, Some(port)),
            _ => (rest, None),
        };
        let port = port.map(str::parse).transpose().ok().filter(|port| *port != Some(0))?;
        let valid = is_plain(host, "._-:%+/") && user.is_none_or(is_user);
        valid.then(|| Self { user: user.map(str::to_owned), host: host.to_owned(), port })
    }
}

/// What a model is told of where its commands run.
pub(crate) fn describe(host: &str) -> String {
    format!(
        "Commands run on the host {host}, over SSH, with all the rights of that account and no sandbox."
    )
}

/// Whether `name` is safe unquoted in the shell commands of `ProxyCommand` and `Match exec`.
fn is_plain(name: &str, marks: &str) -> bool {
    let plain = name.chars().all(|c| c.is_alphanumeric() || marks.contains(c));
    plain && !name.is_empty() && !name.starts_with('-')
}

fn is_user(name: &str) -> bool {
    is_plain(name, "._-@+:%=,/\\") && !name.ends_with('\\')
}

/// The validated settings. They take precedence over the SSH config.
pub(crate) struct Destination {
    pub settings: Settings,
    pub home: PathBuf,
    pub config: Option<PathBuf>,
    pub address: Address,
    pub key: Option<PathBuf>,
    pub known_hosts: Option<PathBuf>,
    pub strict: Option<bool>,
}

impl Destination {
    pub fn new(settings: &Settings) -> Result<Self> {
        let address =
            Address::parse(settings.get::<Option<String>>(&HOST)?.unwrap_or_default().trim());
        let why = "give an alias from ~/.ssh/config, or [user@]host[:port]";
        let mut address = address.ok_or_else(|| settings.invalid(&HOST, why))?;
        if let Some(user) = settings.get::<Option<String>>(&USER)? {
            if !is_user(&user) {
                return Err(settings.invalid(&USER, "give a name with no spaces or shell syntax"));
            }
            address.user.get_or_insert(user);
        }
        if let Some(port) = settings.get::<Option<u64>>(&PORT)? {
            let port = u16::try_from(port).ok().filter(|&port| port > 0);
            let why = "give a port from 1 to 65535";
            address.port.get_or_insert(port.ok_or_else(|| settings.invalid(&PORT, why))?);
        }
        let existing = |key| match settings.get::<Option<PathBuf>>(key)? {
            Some(path) if !path.exists() || path.is_dir() => {
                Err(settings.invalid(key, format!("{} is not a file: name one", path.display())))
            }
            path => Ok(path),
        };
        Ok(Self {
            settings: settings.clone(),
            home: settings.variable("HOME").unwrap_or_else(|| "/".into()).into(),
            config: existing(&CONFIG)?,
            address,
            key: existing(&KEY)?,
            known_hosts: settings.get(&KNOWN_HOSTS)?,
            strict: settings.get::<Option<String>>(&HOST_KEY_CHECKING)?.map(|how| how == "strict"),
        })
    }

    pub fn local_user(&self) -> String {
        let ask = || {
            let output = Command::new("id").arg("-un").stdin(Stdio::null()).output().ok()?;
            Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
        };
        let named = self.settings.variable("USER").or_else(|| self.settings.variable("LOGNAME"));
        named.or_else(ask).unwrap_or_default()
    }
}
