//! The settings, with every path absolute.

use std::path::{Path, PathBuf};

use errand_core::{Error, Key, Result, Settings, keys as shared};

errand_core::define_keys! { KEYS:
    WRITABLE = "terminal.confined_writable", List, "",
        "Paths that the confined backend can change, besides the project. A relative one starts at the project, and `~` at your home.";
    READABLE = "terminal.confined_readable", List, "",
        "Paths that it can read, besides the system and your toolchains. One inside the project becomes read-only.";
    HIDDEN = "terminal.confined_hidden", List, "",
        "Paths that it cannot read, though they are in the project or would be readable.";
}

/// For an account whose own is `/`, or that has none.
const SPARE_HOME: &str = "/home/errand";

pub struct Options {
    pub settings: Settings,
    /// As `HOME` spells it.
    pub home: PathBuf,
    pub project: PathBuf,
    /// What `terminal.cwd` is relative to, or else the project.
    pub base: PathBuf,
    pub writable: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
}

impl Options {
    pub fn new(settings: &Settings) -> Result<Self> {
        if !settings.get::<bool>(&shared::RESIDENT)? {
            return Err(
                settings.invalid(&shared::RESIDENT, "the confined backend needs it: turn it on")
            );
        }
        let home = settings.variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let home = home.filter(|home| home.is_absolute() && home.parent().is_some());
        let home = home.unwrap_or_else(|| SPARE_HOME.into());
        let cwd: String = settings.get(&shared::CWD)?;
        let start = expand(if matches!(&*cwd, "auto" | "cwd") { "." } else { &cwd }, &home);
        let base = match start.is_absolute() {
            true => start.clone(),
            false => launch_directory(settings)?,
        };
        let project: PathBuf = base.join(start).components().collect();
        let list = |key: &Key| -> Result<Vec<PathBuf>> {
            let entries: Vec<String> = settings.get(key)?;
            let is_unusable = |entry: &&String| entry.is_empty() || entry.contains(['\0', '*']);
            if let Some(entry) = entries.iter().find(is_unusable) {
                return Err(settings.invalid(
                    key,
                    format!("{entry:.100?} is no path: name each file or directory, with no `*`"),
                ));
            }
            Ok(entries
                .iter()
                .map(|entry| project.join(expand(entry, &home)).components().collect())
                .collect())
        };
        let (writable, readable, hidden) = (list(&WRITABLE)?, list(&READABLE)?, list(&HIDDEN)?);
        Ok(Self { settings: settings.clone(), home, project, base, writable, readable, hidden })
    }

    /// The path in a variable, or else `usual` under the home.
    pub fn directory(&self, variable: &str, usual: &str) -> PathBuf {
        let named = self.settings.variable(variable).map(|path| expand(&path, &self.home));
        named.filter(|path| path.is_absolute()).unwrap_or_else(|| self.home.join(usual))
    }
}

/// As the user's shell spells it, so that the links on the way exist in the sandbox too.
fn launch_directory(settings: &Settings) -> Result<PathBuf> {
    let real = std::env::current_dir().map_err(|why| Error::io("the launch directory", &why))?;
    let spelt = settings.variable("PWD").map(PathBuf::from).filter(|it| it.is_absolute());
    Ok(spelt.filter(|it| it.canonicalize().is_ok_and(|it| it == real)).unwrap_or(real))
}

pub fn expand(path: &str, home: &Path) -> PathBuf {
    Path::new(path).strip_prefix("~").map_or_else(|_| path.into(), |rest| home.join(rest))
}
