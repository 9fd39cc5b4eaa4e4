//! The settings, with every path absolute.

use std::path::{Path, PathBuf};

use errand_autorun::files::real;
use errand_core::{Error, Key, Result, Settings, keys as shared};

use crate::patterns::Pattern;

errand_core::define_keys! { KEYS:
    IMAGE = "terminal.confined_image", Text, "",
        "An image that the confined backend runs in place of this machine's programs and your project: a name such as `python:3.12`, or the path of a directory or an archive.";
    ENV = "terminal.confined_env", Map, "",
        "Variables to set in a sandbox of `terminal.confined_image`, for its entrypoint too.";
    WRITABLE = "terminal.confined_writable", List, "",
        "Paths that the confined backend can change, besides the project. A relative one starts at the project, and `~` at your home. One inside the project is no longer protected.";
    READABLE = "terminal.confined_readable", List, "",
        "Paths that it can read, besides the system and your toolchains. One inside the project becomes read-only.";
    HIDDEN = "terminal.confined_hidden", List, "",
        "Paths that it cannot read, though they are in the project or would be readable. A pattern with no slash, such as `*.pem`, counts in every directory of the project.";
    DEVICES = "terminal.confined_devices", List, "",
        "Devices that it can use, as paths or patterns: `[/dev/nvidia*, /dev/dri]`.";
    PIDS = "terminal.confined_pids_limit", Integer, "2048",
        "The most processes and threads in the sandbox; 0 for no limit.";
}

/// The home for an account that has none, or whose home is `/`.
const SPARE_HOME: &str = "/home/errand";

pub struct Options {
    pub settings: Settings,
    /// The home directory, exactly as `HOME` gives it.
    pub home: PathBuf,
    pub project: PathBuf,
    /// What `terminal.cwd` is relative to, or else the project.
    pub base: PathBuf,
    pub writable: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub hidden_patterns: Vec<Pattern>,
    pub devices: Vec<PathBuf>,
    pub device_patterns: Vec<Pattern>,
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
        let list = |key: &Key, takes_patterns: bool| -> Result<(Vec<PathBuf>, Vec<Pattern>)> {
            let (mut paths, mut patterns) = (Vec::new(), Vec::new());
            for entry in settings.get::<Vec<String>>(key)? {
                let invalid = |why: &str| settings.invalid(key, format!("{entry:.100?} {why}"));
                let (path, is_a_pattern) = (expand(&entry, &home), entry.contains('*'));
                if entry.is_empty() || entry.contains('\0') || is_a_pattern && !takes_patterns {
                    return Err(invalid("is no path: name each file or directory"));
                } else if (key.name == DEVICES.name) != is_a_device(&project.join(&path))
                    && key.name != HIDDEN.name
                {
                    let place = if key.name == DEVICES.name {
                        "is not in /dev: list other files in terminal.confined_writable"
                    } else {
                        "is for a device: list it in terminal.confined_devices"
                    };
                    return Err(invalid(place));
                } else if is_a_pattern {
                    let pattern = Pattern::new(&entry, &path, &project);
                    patterns.push(
                        pattern
                            .map_err(|why| invalid(&format!("is no pattern: {}", why.kind())))?,
                    );
                } else {
                    paths.push(project.join(path).components().collect());
                }
            }
            Ok((paths, patterns))
        };
        let ((writable, _), (readable, _)) = (list(&WRITABLE, false)?, list(&READABLE, false)?);
        let ((hidden, hidden_patterns), (devices, device_patterns)) =
            (list(&HIDDEN, true)?, list(&DEVICES, true)?);
        Ok(Self {
            settings: settings.clone(),
            home,
            project,
            base,
            writable,
            readable,
            hidden,
            hidden_patterns,
            devices,
            device_patterns,
        })
    }

    /// Whether a setting hides this path, which has its links resolved.
    pub fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|it| path.starts_with(real(it)))
            || self.hidden_patterns.iter().any(|it| path.ancestors().any(|path| it.matches(path)))
    }

    /// The path in a variable, or else `usual` under the home.
    pub fn directory(&self, variable: &str, usual: &str) -> PathBuf {
        let named = self.settings.variable(variable).map(|path| expand(&path, &self.home));
        named.filter(|path| path.is_absolute()).unwrap_or_else(|| self.home.join(usual))
    }
}

/// Whether a path is a device. Paths in `/dev/shm` are not, since it holds ordinary files.
fn is_a_device(path: &Path) -> bool {
    let path = real(path);
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

/// The launch directory as `PWD` spells it, so that the links in that path exist in the sandbox
/// too.
fn launch_directory(settings: &Settings) -> Result<PathBuf> {
    let real = std::env::current_dir().map_err(|why| Error::io("the launch directory", &why))?;
    let spelt = settings.variable("PWD").map(PathBuf::from).filter(|it| it.is_absolute());
    Ok(spelt.filter(|it| it.canonicalize().is_ok_and(|it| it == real)).unwrap_or(real))
}

pub fn expand(path: &str, home: &Path) -> PathBuf {
    errand_autorun::git_config::path_in(path.as_bytes(), home)
}
