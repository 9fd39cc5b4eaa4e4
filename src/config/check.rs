//! Checks the user's config against the known settings.

use std::collections::BTreeSet;

use errand_core::{Error, ErrorKind, Key, Result, Settings};
use serde_json::Value;

use super::{BACKEND, Config, OLD_BACKEND, Written, hermes, is_within};

/// A section in which most keys are another program's.
pub(crate) const SHARED_SECTION: &str = "agent";
/// A section whose entries are checked only when used, since most never are.
const LAZY_SECTION: &str = "mcp_servers";
const EGRESS: &str = "egress";

impl Config {
    /// Checks every value against `keys`, which are all the settings that exist, and returns the
    /// settings and the warnings. `backends` are those other than the local one; their settings
    /// start with their name.
    ///
    /// It is an error if a value cannot be used, or if a misspelling would mean the local backend.
    pub(crate) fn check(
        &self,
        keys: &[&Key],
        backends: &[&str],
    ) -> Result<(Settings, Vec<String>)> {
        let mut services = self.value("services").and_then(Value::as_object).into_iter().flatten();
        if services.any(|(_, it)| it.get("image").or(it.get("build")).is_some()) {
            let why =
                "this is a Compose file: name it in terminal.docker_compose of errand's own config";
            return Err(refusal(self.origin("services"), "services", why));
        }
        let settings = self.settings(keys);
        let mut warnings = self.warnings.clone();
        let sections: BTreeSet<&str> = keys.iter().map(|key| section_of(key.name)).collect();
        for written in &self.written {
            self.check_backend_is_meant(written, keys, backends)?;
            check_protection_is_meant(written, keys)?;
            let remark = self.remark(&written.name, keys, &sections);
            warnings
                .extend(remark.map(|why| format!("{}: {}: {why}", written.origin, written.name)));
        }
        for flaw in &self.flaws {
            let used = |key: &&Key| {
                is_within(key.name, &flaw.name)
                    || (is_within(&flaw.name, key.name) && key.name != LAZY_SECTION)
            };
            if (keys.iter().any(used) || flaw.name == OLD_BACKEND)
                && !self.is_idle(&flaw.name, backends)
            {
                return Err(flaw.error());
            }
        }
        for key in keys {
            self.check_section(key.name)?;
            if self.flaw(key.name).is_none() {
                settings.get::<Value>(key)?;
            }
        }
        let is_blank = self.value(BACKEND).is_none() || self.backend().as_deref() == Some("");
        if let Some(written) = self.written.iter().rfind(|key| key.name == BACKEND && is_blank) {
            return Err(refusal(&written.origin, BACKEND, "it is empty; name a backend"));
        }
        warnings.extend(hermes::unenforced(self));
        Ok((settings, warnings))
    }

    /// Whether there is an `egress` section. An empty one allows nothing.
    pub fn has_egress(&self) -> bool {
        self.value(EGRESS).is_some()
    }

    /// Whether `name` belongs to a backend other than the chosen one.
    fn is_idle(&self, name: &str, backends: &[&str]) -> bool {
        let owner = name.strip_prefix("terminal.").and_then(|leaf| leaf.split_once('_'));
        owner.is_some_and(|(owner, _)| {
            backends.contains(&owner) && self.backend().is_none_or(|chosen| chosen != owner)
        })
    }

    fn check_section(&self, name: &str) -> Result<()> {
        let Some((section, leaf)) = name.split_once('.') else { return Ok(()) };
        match self.value(section) {
            Some(value) if !value.is_object() && value != "" && section != SHARED_SECTION => {
                let leaf = if section == "terminal" { "backend" } else { leaf };
                let why = format!("expected a section: indent lines such as `{leaf}: …` below it");
                Err(refusal(self.origin(section), section, &why))
            }
            _ => Ok(()),
        }
    }

    fn check_backend_is_meant(
        &self,
        written: &Written,
        keys: &[&Key],
        backends: &[&str],
    ) -> Result<()> {
        let name = written.name.as_str();
        let near_backend = |leaf| is_near(leaf, "backend") || is_near(leaf, "env_type");
        let names_a_backend = || {
            let value = self.value(name).and_then(Value::as_str).unwrap_or_default();
            self.value(BACKEND).is_none() && backends.contains(&value.to_ascii_lowercase().as_str())
        };
        let remedy = match name.split_once('.') {
            _ if ["terminal", BACKEND, OLD_BACKEND].contains(&name) => return Ok(()),
            _ if keys.iter().any(|key| is_within(name, key.name)) => return Ok(()),
            _ if is_near(section_of(name), "terminal") && section_of(name) != "terminal" => {
                "did you mean `terminal`?"
            }
            None if near_backend(name) => "write it as `backend`, indented under `terminal:`.",
            Some(("terminal", leaf)) if near_backend(leaf) || names_a_backend() => {
                "did you mean `terminal.backend`?"
            }
            Some((_, BACKEND)) if self.value(BACKEND).is_none() => {
                "`terminal:` must start at the left margin."
            }
            _ => return Ok(()),
        };
        let why = format!("unknown key; {remedy} Ignoring it could run commands on this machine");
        Err(refusal(&written.origin, name, &why))
    }

    /// The warning for a name that is neither a setting nor another program's key.
    fn remark(&self, name: &str, keys: &[&Key], sections: &BTreeSet<&str>) -> Option<String> {
        let known = |key: &str| is_within(name, key) || is_within(key, name);
        if keys.iter().any(|key| known(key.name)) || hermes::names().any(known) {
            return None;
        }
        let names = || keys.iter().map(|key| key.name);
        let (section, leaf) = name.split_once('.').unwrap_or(("", name));
        let misplaced = || names().find(|key| key.split_once('.').is_some_and(|(_, l)| l == leaf));
        let sibling = || {
            let leaves = names().filter_map(|key| key.strip_prefix(section)?.strip_prefix('.'));
            nearest(leaf, leaves)
        };
        let meant = if !sections.contains(section) {
            // Ignore another program's section, unless it looks like a misspelling of one of ours.
            let section = sections.iter().copied().find(|ours| is_near(section_of(name), ours));
            let meant = section.or_else(|| misplaced().filter(|_| !name.contains('.')));
            match meant.filter(|_| !self.has_written_parent(name)) {
                Some(meant) => meant.to_owned(),
                None if self.is_overridden(name) => {
                    return Some(unknown(nearest(name, names())));
                }
                None => return None,
            }
        } else if self.has_written_parent(name) && leaf.contains('.') {
            return None;
        } else if section == SHARED_SECTION {
            format!("{section}.{}", sibling().filter(|sibling| is_near(leaf, sibling))?)
        } else if let Some(meant) =
            misplaced().filter(|_| !sibling().is_some_and(|s| is_near(leaf, s)))
        {
            meant.to_owned()
        } else {
            return Some(unknown(sibling().map(|leaf| format!("{section}.{leaf}")).as_deref()));
        };
        Some(unknown(Some(&meant)))
    }

    /// Whether the file has the map that holds `name`. If so, the warning is given for that map.
    fn has_written_parent(&self, name: &str) -> bool {
        !self.is_overridden(name)
            && name.rsplit_once('.').is_some_and(|(parent, _)| self.origins.contains_key(parent))
    }
}

/// Fails if `written` looks like a misspelling of a key that restricts the sandbox, since ignoring
/// it could leave the sandbox open.
fn check_protection_is_meant(written: &Written, keys: &[&Key]) -> Result<()> {
    let name = written.name.as_str();
    let protective = || {
        let names = keys.iter().map(|key| key.name);
        names.filter(|key| {
            section_of(key) == EGRESS
                || key.starts_with("terminal.confined_")
                || *key == "terminal.workspace"
        })
    };
    if name == "terminal"
        || keys.iter().any(|key| is_within(name, key.name) || is_within(key.name, name))
    {
        return Ok(());
    }
    let is_ours = section_of(name) == EGRESS
        || is_within(name, "terminal.egress")
        || name.starts_with("terminal.confined");
    // Allow only one typo, so that another program's `ingress.allow` does not match.
    let is_slip = |key: &str| strsim::osa_distance(&letters(name), &letters(key)) <= 1;
    if !is_ours && !protective().any(is_slip) {
        return Ok(());
    }
    let meant = nearest(name, protective()).unwrap_or("egress.allow");
    let why =
        format!("unknown key; did you mean `{meant}`? Ignoring it could leave the sandbox open");
    Err(refusal(&written.origin, name, &why))
}

fn unknown(meant: Option<&str>) -> String {
    match meant {
        Some(meant) => format!("unknown key, ignored; did you mean `{meant}`?"),
        None => "unknown key, ignored".into(),
    }
}

fn refusal(origin: &str, name: &str, why: &str) -> Error {
    Error::new(ErrorKind::Config, format!("{origin}: {name}: {why}"))
}

fn section_of(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// `name` in lower case with only its letters and digits, for matching typos.
fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).take(80).flat_map(char::to_lowercase).collect()
}

fn is_near(written: &str, name: &str) -> bool {
    let (written, name) = (letters(written), letters(name));
    let slips = if name.len() < 7 { 0 } else { 2 };
    written.len().abs_diff(name.len()) <= slips && strsim::osa_distance(&written, &name) <= slips
}

/// The one of `names` that is most like `written`, if any is like it at all.
pub(crate) fn nearest<'a>(written: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let written = letters(written);
    let likeness = |name: &str| {
        let name = letters(name);
        let part = written.len() > 2 && (name.contains(&written) || written.contains(&name));
        strsim::normalized_damerau_levenshtein(&written, &name) + if part { 0.4 } else { 0.0 }
    };
    let scored = names.map(|name| (likeness(name), name)).filter(|(score, _)| *score >= 0.5);
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
