//! Finds the config file, and merges the `.env`, the file and the environment variables.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use errand_core::{Error, ErrorKind, Result};
use serde_json::Value;

use super::text::TextFile;
use super::variables::{DotEnv, expand, setting_of};
use super::yaml::{self, Content, Entry, Node};
use super::{BACKEND, Config, ConfigFault, NAME_DEPTH, OLD_BACKEND, Written};

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where errand's own config file is, or would be.
pub(super) fn own_path() -> Option<PathBuf> {
    let base = variable("XDG_CONFIG_HOME").filter(|dir| dir.is_absolute());
    Some(base.or_else(|| Some(variable("HOME")?.join(".config")))?.join("errand/config.yaml"))
}

pub(super) fn find() -> Result<Option<PathBuf>> {
    if let Some(path) = variable("ERRAND_CONFIG") {
        return Ok(Some(path));
    }
    // An unreadable file must be an error: skipping it would silently select the local backend.
    let present = |path: &Path| match path.symlink_metadata() {
        Ok(_) => true,
        Err(why) if why.kind() == io::ErrorKind::PermissionDenied => {
            path.parent().is_some_and(Path::exists)
        }
        Err(_) => false,
    };
    if let Some(own) = own_path() {
        if present(&own) {
            return Ok(Some(own));
        }
        let misnamed = own.with_extension("yml");
        if misnamed.exists() {
            let why = format!("{}: rename it to config.yaml", misnamed.display());
            return Err(Error::new(ErrorKind::Config, why));
        }
    }
    let hermes = match (variable("HERMES_HOME"), variable("HOME")) {
        (Some(dir), Some(home)) if dir.starts_with("~") => {
            Some(home.join(dir.iter().skip(1).collect::<PathBuf>()))
        }
        (dir, home) => dir.or(home.map(|home| home.join(".hermes"))),
    };
    Ok(hermes.map(|dir| dir.join("config.yaml")).filter(|path| present(path)))
}

impl Config {
    pub(super) fn read_dotenv(&mut self, path: &Path) -> Result<()> {
        // `.env` may be a directory, since Python virtual environments often have that name.
        if !path.is_file() {
            return Ok(());
        }
        let file = DotEnv::parse(&TextFile::read(path)?.text, |name| self.variables.variable(name));
        let place = |line| format!("{}:{line}", path.display());
        for line in file.skipped {
            self.warnings.push(format!("{}: skipped, since it is not NAME=VALUE", place(line)));
        }
        for (line, name, value) in file.variables {
            if value.contains('\u{fffd}') {
                let why =
                    format!("{}: {name} is not valid UTF-8; save the file as UTF-8", place(line));
                return Err(Error::new(ErrorKind::Config, why));
            }
            // An empty `NAME=` is a placeholder, and must not hide an exported variable.
            if !value.is_empty() {
                self.variables.set_variable(&name, &value);
                self.read_variable(&name, &value, &place(line));
            }
        }
        Ok(())
    }

    pub(super) fn read_environment(&mut self) {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            let name = name.into_string().ok().filter(|name| setting_of(name).is_some())?;
            Some((name, value.to_string_lossy().into_owned()))
        };
        let mut variables: Vec<_> = std::env::vars_os().filter_map(text).collect();
        variables.sort_by_key(|(name, _)| name == "TERMINAL_ENV");
        for (name, value) in variables {
            self.read_variable(&name, &value, &name);
        }
    }

    fn read_variable(&mut self, name: &str, value: &str, origin: &str) {
        if let Some(setting) = setting_of(name).filter(|_| !value.trim().is_empty()) {
            self.put(&setting, value.into(), origin);
        }
    }

    pub(super) fn read_file(&mut self, path: &Path) -> Result<()> {
        let file = TextFile::read(path)?;
        let fail = |(line, why): yaml::Fault| {
            Error::new(ErrorKind::Config, format!("{}:{line}: {why}", path.display()))
        };
        let entries = match yaml::parse(&file.text).map_err(fail)? {
            None => return Ok(()),
            Some(Node { content: Content::Map(entries), .. }) => entries,
            Some(other) => {
                let why = "expected sections such as `terminal:`, with a space after each colon";
                return Err(fail((other.line, why.into())));
            }
        };
        let reader = Reader { path };
        let sections = reader.map(self, "", &entries);
        // Dotted names go last, since they refine a section.
        let (dotted, plain): (Vec<_>, Vec<_>) =
            sections.into_iter().partition(|(name, _)| name.contains('.'));
        for (name, value) in plain.into_iter().chain(dotted) {
            self.merge_value(name, value);
        }
        Ok(())
    }

    /// Merges one of the file's values over those from the `.env`. A section is merged key by key.
    fn merge_value(&mut self, name: String, value: Value) {
        match value {
            Value::Null => {}
            Value::Object(mut section) if !name.contains('.') => {
                if let Some(old) = section.shift_remove("env_type").filter(|_| name == "terminal") {
                    let backend = section.entry("backend").or_insert(Value::Null);
                    if backend.is_null() {
                        *backend = old;
                        let origin = self.origin(OLD_BACKEND).to_owned();
                        self.origins.insert(BACKEND.into(), origin);
                    }
                }
                section.retain(|_, value| !value.is_null());
                let tree = self.tree.entry(&name).or_insert(Value::Null);
                match tree {
                    Value::Object(known) => known.extend(section),
                    _ => *tree = section.into(),
                }
            }
            value => self.store(&name, value),
        }
    }
}

fn is_scalar(value: &Value) -> bool {
    matches!(value, Value::String(_) | Value::Number(_) | Value::Bool(_))
}

/// Converts nodes to values, and records each value's origin and problems in the config.
struct Reader<'a> {
    path: &'a Path,
}

impl Reader<'_> {
    fn place(&self, line: usize) -> String {
        format!("{}:{line}", self.path.display())
    }

    fn map(
        &self,
        config: &mut Config,
        prefix: &str,
        entries: &[Entry],
    ) -> serde_json::Map<String, Value> {
        let mut map = serde_json::Map::new();
        let mut lines = HashMap::new();
        let named = prefix.matches('.').count() < NAME_DEPTH;
        for entry in entries {
            let (name, origin) = (format!("{prefix}{}", entry.key), self.place(entry.line));
            if named {
                config.written.push(Written { name: name.clone(), origin: origin.clone() });
            }
            let value = self.value(config, &name, &entry.value);
            if named && !is_scalar(&value) {
                config.odd_entries.insert(name.clone(), origin.clone());
            }
            let earlier = if entry.merged { None } else { lines.insert(&entry.key, entry.line) };
            if let Some(line) = earlier.filter(|_| map.get(&entry.key) != Some(&value)) {
                let why = format!("it is also set on line {line}; keep one of the two");
                config.flaws.push(ConfigFault { name: name.clone(), origin: origin.clone(), why });
            }
            if named && !value.is_null() {
                config.origins.insert(name, origin);
            }
            map.insert(entry.key.clone(), value);
        }
        map
    }

    fn value(&self, config: &mut Config, name: &str, node: &Node) -> Value {
        match &node.content {
            Content::Scalar(Value::String(text)) => {
                let expanded = if !text.contains('\u{fffd}') {
                    expand(text, |name| config.variables.variable(name))
                } else {
                    Err("it is not valid UTF-8; save the file as UTF-8".into())
                };
                let expanded = expanded.unwrap_or_else(|why| {
                    let origin = self.place(node.line);
                    config.flaws.push(ConfigFault { name: name.to_owned(), origin, why });
                    text.clone()
                });
                expanded.into()
            }
            Content::Scalar(value) => value.clone(),
            Content::List(items) => {
                let read = |(index, item): (usize, &Node)| {
                    let value = self.value(config, name, item);
                    if !is_scalar(&value) && name.matches('.').count() < NAME_DEPTH {
                        config.odd_entries.insert(format!("{name}.{index}"), self.place(item.line));
                    }
                    value
                };
                items.iter().enumerate().map(read).collect()
            }
            Content::Map(entries) => self.map(config, &format!("{name}."), entries).into(),
        }
    }
}
