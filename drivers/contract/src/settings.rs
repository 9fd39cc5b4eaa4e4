//! Settings by dotted name. One [`Key`] defines each: its type, its default and its help.

mod coerce;
pub mod keys;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use self::coerce::TypeMismatch;
use crate::{Boundary, Error, ErrorKind, Result};

/// The type of a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyKind {
    /// A string.
    Text,
    /// A path on the host; `~` expands.
    Path,
    /// A whole number, zero or more.
    Integer,
    /// A number, zero or more.
    Number,
    /// True or false.
    Flag,
    /// One of these words, in any case.
    Choice(&'static [&'static str]),
    /// A list of strings.
    List,
    /// A map of strings.
    Map,
    /// A map of anything.
    Tree,
}

/// The definition of a setting.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Key {
    /// Its dotted name, such as `terminal.timeout`.
    pub name: &'static str,
    /// Its type.
    pub kind: KeyKind,
    /// Its default, as one would write it in a variable; empty for none.
    pub default: &'static str,
    /// What it does, in a sentence or two.
    pub help: &'static str,
}

impl Key {
    /// Defines a setting.
    pub const fn new(
        name: &'static str,
        kind: KeyKind,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self { name, kind, default, help }
    }
}

/// The values that an owner gave, each with where it came from.
#[derive(Clone, Default)]
pub struct Settings {
    values: BTreeMap<String, (Value, String)>,
    variables: BTreeMap<String, String>,
    /// The isolation that the rest of the config requires of a sandbox.
    pub boundary: Boundary,
}

impl Settings {
    /// Gives a setting a value. `origin` goes into errors: `config.yaml:12`, or `--set`.
    /// To give an entry of a map or list an origin of its own, also set `NAME.KEY` or `NAME.INDEX`.
    pub fn set(&mut self, name: &str, value: impl Into<Value>, origin: &str) {
        self.values.insert(name.to_owned(), (value.into(), origin.to_owned()));
    }

    /// Sets a [`variable`](Self::variable), overriding the process's environment.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.insert(name.to_owned(), value.to_owned());
    }

    /// A variable that is set and not empty, from the `.env` file or the process's environment.
    /// Drivers read `HOME`, API keys and the like only through this.
    pub fn variable(&self, name: &str) -> Option<String> {
        let value = self.variables.get(name).cloned().or_else(|| std::env::var(name).ok());
        value.filter(|value| !value.is_empty())
    }

    /// All variables: those of the process's environment, followed by those that were set here.
    pub fn all_variables(&self) -> impl Iterator<Item = (String, String)> {
        let text = |(name, value): (OsString, OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        std::env::vars_os().filter_map(text).chain(self.variables.clone())
    }

    /// Whether the owner gave `key` a value.
    pub fn is_set(&self, key: &Key) -> bool {
        self.given(key).is_some()
    }

    /// The value of `key`, or its default. Ask for an `Option` if it has none; a list or a map
    /// with no default is empty.
    pub fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<T> {
        let default = Value::from(key.default);
        let given = self.given(key).map_or(&default, |(value, _)| value);
        let value = coerce::coerce(given, key.kind, self).map_err(
            |TypeMismatch { why, entry }| match entry
                .and_then(|entry| self.values.get(&format!("{}.{entry}", key.name)))
            {
                Some((_, origin)) => {
                    Error::new(ErrorKind::Config, format!("{origin}: {}: {why}", key.name))
                }
                None => self.invalid(key, why),
            },
        )?;
        let missing = value.is_null();
        serde_json::from_value(value).map_err(|why| {
            if missing {
                self.invalid(key, "it has no default, so set it")
            } else {
                self.invalid(key, why)
            }
        })
    }

    /// The value of `key` as a time above zero and up to a year.
    pub fn seconds(&self, key: &Key) -> Result<Duration> {
        match self.get::<f64>(key)? {
            seconds if seconds > 0.0 && seconds <= 31_536_000.0 => {
                Ok(Duration::from_secs_f64(seconds))
            }
            _ => Err(self.invalid(key, "give a number of seconds above 0 and up to 31536000")),
        }
    }

    /// The error for a value of `key` that cannot be used. It says where the value came from.
    pub fn invalid(&self, key: &Key, why: impl Display) -> Error {
        let origin = self.given(key).map(|(_, origin)| format!("{origin}: ")).unwrap_or_default();
        Error::new(ErrorKind::Config, format!("{origin}{}: {why}", key.name))
    }

    /// Where state on the host lives. It may not exist yet.
    pub fn state_dir(&self) -> Result<PathBuf> {
        if let Some(dir) = self.get(&keys::SANDBOX_DIR)? {
            return Ok(dir);
        }
        let in_home = || Some(PathBuf::from(self.variable("HOME")?).join(".local/state"));
        let base = self.variable("XDG_STATE_HOME").map(PathBuf::from).or_else(in_home);
        let why = "there is no HOME to keep state in, so set this to a directory";
        base.map(|base| base.join("errand")).ok_or_else(|| self.invalid(&keys::SANDBOX_DIR, why))
    }

    fn given(&self, key: &Key) -> Option<&(Value, String)> {
        self.values.get(key.name).filter(|(value, _)| !value.is_null() && value != "")
    }
}
