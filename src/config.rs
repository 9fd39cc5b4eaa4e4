//! Configuration: a YAML file with Hermes Agent's keys. Variables, then the caller, override it.

pub(crate) mod check;
mod edit;
pub(crate) mod hermes;
mod load;
pub(crate) mod targets;
mod text;
mod variables;
mod yaml;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use errand_core::{Error, ErrorKind, Key, Result, Settings, is_secret};
use serde_json::{Map, Value};

pub(crate) use self::edit::ListEdit;

const BACKEND: &str = "terminal.backend";
const OLD_BACKEND: &str = "terminal.env_type";
/// The origin recorded for values from [`Config::set`].
const SET: &str = "--set";
/// How many parts a setting's name can have.
const NAME_DEPTH: usize = 3;

/// The settings of a session.
///
/// The default has no file and ignores `TERMINAL_*` variables: it means the local backend.
///
/// ```
/// let config =
///     errand::Config::default().set("terminal.backend", "docker").set("terminal.timeout", 60);
/// ```
#[derive(Clone, Default)]
pub struct Config {
    path: Option<PathBuf>,
    tree: Map<String, Value>,
    /// For each setting's name, where its current value came from.
    origins: HashMap<String, String>,
    /// Where each entry that is not a scalar is in the file, by `MAP.KEY` or `LIST.INDEX`.
    odd_entries: HashMap<String, String>,
    /// Holds no values, only the variables of the `.env` file.
    variables: Settings,
    written: Vec<Written>,
    flaws: Vec<ConfigFault>,
    warnings: Vec<String>,
}

/// A setting's name as the user wrote it, kept so that it can be checked for typos.
#[derive(Clone)]
struct Written {
    name: String,
    origin: String,
}

/// A fault in the file that matters only if errand uses the value.
#[derive(Clone)]
struct ConfigFault {
    name: String,
    origin: String,
    why: String,
}

impl ConfigFault {
    fn error(&self) -> Error {
        Error::new(ErrorKind::Config, format!("{}: {}: {}", self.origin, self.name, self.why))
    }
}

impl Config {
    /// Reads the file at `path`, the `.env` beside it and the `TERMINAL_*` variables.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let mut config = Self { path: Some(absolute), ..Self::default() };
        let read = config.read_dotenv(&path.with_file_name(".env"));
        read.and_then(|()| config.read_file(path))
            .map_err(|why| Error::new(ErrorKind::Config, why.to_string()))?;
        config.read_environment();
        Ok(config)
    }

    /// Loads the first of `$ERRAND_CONFIG`, `$XDG_CONFIG_HOME/errand/config.yaml` and
    /// `$HERMES_HOME/config.yaml`. With no file, only the `TERMINAL_*` variables count.
    pub fn discover() -> Result<Self> {
        if let Some(path) = load::find()? {
            return Self::load(path);
        }
        let mut config = Self::default();
        config.read_environment();
        Ok(config)
    }

    /// Sets a value, overriding the file and the variables. Text is read as the setting's type,
    /// with lists and maps as JSON.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.put(name, value.into(), SET);
        self.written.push(Written { name: name.to_owned(), origin: SET.into() });
        self
    }

    /// As [`set`](Self::set), unless the setting has a value.
    #[must_use]
    pub fn set_default(self, name: &str, value: impl Into<Value>) -> Self {
        if self.value(name).is_some() { self } else { self.set(name, value) }
    }

    /// Gives errand a variable, such as a provider's API key, as the `.env` file would. Commands
    /// and scripts do not see it.
    #[must_use]
    pub fn set_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.set_variable(name, value);
        self
    }

    /// Describes the file, the overrides and the variables, so that another errand process can
    /// rebuild this config.
    pub(crate) fn recipe(&self) -> Value {
        let is_given = |name: &&String| self.path.is_none() || self.is_overridden(name);
        let mut names = Vec::from_iter(self.origins.keys().filter(is_given));
        // A section comes before its keys.
        names.sort();
        let value = |name: &String| (name.clone(), self.value(name).cloned().unwrap_or_default());
        serde_json::json!({
            "config": self.path.as_ref().map_or(Map::new().into(), |it| Value::from(it.to_string_lossy())),
            "overrides": Map::from_iter(names.into_iter().map(value)),
            "defaults": {},
            "variables": HashMap::<_, _>::from_iter(self.variables.all_variables()),
        })
    }

    /// The file that was read.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Whether a backend is set explicitly. If not, the local backend is the default.
    pub fn chooses_a_backend(&self) -> bool {
        self.backend().is_some()
    }

    /// The values of `keys`, as drivers and tools read them.
    pub fn settings(&self, keys: &[&Key]) -> Settings {
        let mut settings = self.variables.clone();
        for key in keys {
            if let Some(value) = self.value(key.name) {
                settings.set(key.name, value.clone(), self.origin(key.name));
                self.place_entries(&mut settings, key.name);
            }
        }
        if let Some(backend) = self.backend() {
            settings.set(BACKEND, backend, self.origin(BACKEND));
        }
        settings
    }

    /// Records in `settings` where the non-scalar entries of `name` came from, so that an error
    /// about one can name its line.
    fn place_entries(&self, settings: &mut Settings, name: &str) {
        for (entry, origin) in self.odd_entries.iter().filter(|(entry, _)| *entry != name) {
            if is_within(entry, name) {
                settings.set(entry, Value::Null, origin);
            }
        }
    }

    /// The values of the secret-named variables and settings, and of `egress.secrets`.
    pub(crate) fn secrets(&self) -> Vec<String> {
        let listed =
            |name: &str| self.value("egress.secrets").is_some_and(|all| all.get(name).is_some());
        let variables =
            self.variables.all_variables().filter(|(name, _)| is_secret(name) || listed(name));
        let (mut found, mut maps) = (Vec::from_iter(variables.map(|it| it.1)), vec![&self.tree]);
        while let Some(map) = maps.pop() {
            maps.extend(map.values().filter_map(Value::as_object));
            let named = map.iter().filter(|(name, _)| is_secret(name));
            // An Authorization header has a scheme before its secret.
            found.extend(
                named.filter_map(|(_, value)| Some(value.as_str()?.rsplit(' ').next()?.into())),
            );
        }
        found
    }

    pub(crate) fn backend(&self) -> Option<String> {
        Some(self.value(BACKEND)?.as_str()?.trim().to_ascii_lowercase())
    }

    /// Whether `name` has its value from [`set`](Self::set).
    pub(crate) fn is_overridden(&self, name: &str) -> bool {
        self.origins.get(name).is_some_and(|origin| origin == SET)
    }

    /// What is wrong in the file at or below `name`, such as a variable that is not set.
    pub(crate) fn flaw(&self, name: &str) -> Option<Error> {
        self.flaws.iter().find(|flaw| is_within(&flaw.name, name)).map(ConfigFault::error)
    }

    /// Where `name` got its value. If that is unknown, the origin of the nearest enclosing map.
    pub(crate) fn origin(&self, name: &str) -> &str {
        match (self.origins.get(name), name.rsplit_once('.')) {
            (Some(origin), _) => origin,
            (None, Some((parent, _))) => self.origin(parent),
            (None, None) => SET,
        }
    }

    pub(crate) fn value(&self, name: &str) -> Option<&Value> {
        let mut parts = name.split('.');
        let section = self.tree.get(parts.next()?)?;
        parts.try_fold(section, |value, part| value.get(part)).filter(|value| !value.is_null())
    }

    /// Replaces a value, and forgets where the old one came from.
    fn put(&mut self, name: &str, value: Value, origin: &str) {
        let name = if name == OLD_BACKEND { BACKEND } else { name };
        self.flaws.retain(|flaw| !is_within(&flaw.name, name));
        self.origins.retain(|known, _| !is_within(known, name));
        self.odd_entries.retain(|known, _| !is_within(known, name));
        self.origins.insert(name.to_owned(), origin.to_owned());
        self.store(name, value);
    }

    fn store(&mut self, name: &str, value: Value) {
        let name = match name {
            OLD_BACKEND => BACKEND,
            // Hermes takes `checkpoints: true` too.
            "checkpoints" if !value.is_object() => "checkpoints.enabled",
            _ => name,
        };
        let mut parts = name.splitn(2 * NAME_DEPTH, '.');
        let section = parts.next().unwrap_or(name);
        let misfit = self.value(section).is_some_and(|old| !old.is_object() && old != "");
        if misfit && name != section {
            // This overwrites a value that should have been a section, so record that as a flaw.
            let (origin, why) = (self.origin(section).into(), "expected a section".into());
            self.flaws.push(ConfigFault { name: section.into(), origin, why });
        }
        let mut slot = self.tree.entry(section).or_insert(Value::Null);
        for part in parts {
            if !slot.is_object() {
                *slot = Map::new().into();
            }
            slot = &mut slot[part];
        }
        *slot = value;
    }
}

/// Shows no values, since they may be secrets.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Whether `name` is `outer` or a key nested in it.
fn is_within(name: &str, outer: &str) -> bool {
    name.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
