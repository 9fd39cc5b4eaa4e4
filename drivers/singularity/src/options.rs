//! The validated settings, and the lookup of the Apptainer program.

use std::fmt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use errand_core::images::Mode;
use errand_core::{Error, ErrorKind, Key, Result, Settings, keys as shared};
use rustix::fs::{Access, access};
use sha2::{Digest, Sha256};
use tokio::process::Command;

use crate::keys;

/// The only host variables that Apptainer gets when it runs a container. It would copy some others
/// into the container even with `--cleanenv`, and read extra mounts from some.
const RUNTIME_VARIABLES: &[&str] = &[
    "HOME",
    "USER",
    "LD_LIBRARY_PATH",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "APPTAINER_CONFIGDIR",
    "APPTAINER_CACHEDIR",
    "APPTAINER_TMPDIR",
    "SINGULARITY_CONFIGDIR",
    "SINGULARITY_CACHEDIR",
    "SINGULARITY_TMPDIR",
];

pub struct Options {
    pub settings: Settings,
    pub image: Image,
    pub mode: Mode,
    pub scratch_dir: PathBuf,
    /// Binds, the GPU flag and the owner's own options.
    pub arguments: Vec<String>,
    /// The enabled limits. Those that hosts are most likely to support come first.
    pub limits: Vec<Limit>,
    /// Whether a disk limit is set. It cannot be applied to an overlay directory.
    pub disk_limit: bool,
    pub lifetime: Duration,
    /// The GPUs that a scheduler gave to this job.
    gpus: Option<String>,
    binary: Option<PathBuf>,
}

pub struct Limit {
    pub key: &'static Key,
    pub argument: String,
    /// Whether the owner set it, so that the container must not run without it.
    pub required: bool,
}

impl Options {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut arguments = Vec::new();
        for bind in settings.get::<Vec<String>>(&keys::BINDS)? {
            arguments.push(format!("--bind={}", checked_bind(settings, &bind)?));
        }
        let mode = Mode::of(settings)?;
        let gpu: bool = settings.get(&keys::GPU)?;
        arguments.extend(gpu.then(|| "--nv".into()));
        let extra: Vec<String> = settings.get(&keys::EXTRA_ARGS)?;
        if extra.first().is_some_and(|first| !first.starts_with('-')) {
            let why = "start with an option, and name the image in terminal.singularity_image";
            return Err(settings.invalid(&keys::EXTRA_ARGS, why));
        }
        if settings.boundary.egress.is_some() {
            let is_about_network = |word: &&String| word.starts_with("--net") || *word == "-n";
            if let Some(word) = extra.iter().find(is_about_network) {
                let why = format!("`egress` takes the network away, and this has {word}: drop one");
                return Err(settings.invalid(&keys::EXTRA_ARGS, why));
            }
            arguments.extend(["--net", "--network=none"].map(String::from));
        }
        arguments.extend(extra);

        let scratch_dir = match settings.get::<Option<PathBuf>>(&keys::SCRATCH_DIR)? {
            Some(dir) => dir,
            None => settings.state_dir()?.join("singularity"),
        };
        let scratch_dir = absolute(&scratch_dir)?;
        if scratch_dir.to_str().is_none_or(|dir| dir.contains([':', ',', '"', '\\', '\n'])) {
            let why = format!(
                "Apptainer cannot mount from {}: name a directory with no colon, comma, quote or \
                 backslash in its path",
                scratch_dir.display()
            );
            return Err(settings.invalid(&keys::SCRATCH_DIR, why));
        }

        // A value equal to the default is not treated as a request for a limit.
        let disk: u64 = settings.get(&shared::DISK)?;
        if disk != 0 && disk.to_string() != shared::DISK.default {
            let why = "Apptainer cannot limit the size of an overlay directory: set this to 0";
            return Err(settings.invalid(&shared::DISK, why));
        }
        Ok(Self {
            settings: settings.clone(),
            image: Image::new(settings)?,
            mode,
            scratch_dir,
            arguments,
            limits: limits(settings)?,
            disk_limit: disk != 0,
            lifetime: settings.seconds(&shared::LIFETIME)?,
            gpus: settings.variable("CUDA_VISIBLE_DEVICES").filter(|_| gpu),
            binary: settings.get(&keys::BINARY)?,
        })
    }

    /// The path of Apptainer or Singularity.
    pub fn program(&self) -> Result<PathBuf> {
        let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
        let on_path = |name: &Path| self.path().into_iter().map(|dir| dir.join(name)).find(runs);
        let found = match &self.binary {
            Some(name) if name.components().count() == 1 => on_path(name),
            Some(path) => Some(absolute(path)?).filter(runs),
            None => on_path("apptainer".as_ref()).or_else(|| on_path("singularity".as_ref())),
        };
        found.ok_or_else(|| match &self.binary {
            Some(path) => {
                self.settings.invalid(&keys::BINARY, format!("{} is no program", path.display()))
            }
            None => Error::new(
                ErrorKind::Unavailable,
                "neither apptainer nor singularity is on the PATH: install one, load its module, \
                 or set terminal.singularity_binary",
            ),
        })
    }

    fn path(&self) -> Vec<PathBuf> {
        let path = self.settings.variable("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        std::env::split_paths(&path).filter(|dir| dir.is_absolute()).collect()
    }

    /// Sets the environment variables that Apptainer needs on `command`.
    pub fn set_environment(&self, command: &mut Command, program: &Path) {
        // An install outside the system's directories keeps helpers such as mksquashfs beside it.
        let path = self.path().into_iter().chain(program.parent().map(Path::to_owned));
        command.env("PATH", std::env::join_paths(path).unwrap_or_default());
        for name in RUNTIME_VARIABLES {
            command.envs(self.settings.variable(name).map(|value| (name, value)));
        }
        let gpus = self.gpus.as_ref();
        let names = ["APPTAINERENV_CUDA_VISIBLE_DEVICES", "SINGULARITYENV_CUDA_VISIBLE_DEVICES"];
        command.envs(gpus.into_iter().flat_map(|gpus| names.map(|name| (name, gpus))));
    }

    /// A hash of the image and of the settings that cannot change without a restart.
    pub fn fingerprint(&self, image: &Path) -> String {
        let file = image.metadata().ok().filter(|found| found.is_file());
        let modified =
            file.and_then(|file| file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok());
        let limits: Vec<_> = self.limits.iter().map(|it| (&it.argument, it.required)).collect();
        let image = image.to_string_lossy();
        let all = serde_json::json!([image, modified, self.arguments, limits, self.gpus]);
        let mode = if self.mode == Mode::Image { " image" } else { "" };
        let egress = self.settings.boundary.egress.as_deref().unwrap_or_default();
        digest(&format!("{all}{mode}{egress}"))
    }
}

/// The sources that Apptainer names without `://`.
const LOCAL_SCHEMES: &[&str] = &["docker-archive:", "docker-daemon:", "oci:", "oci-archive:"];

pub enum Image {
    /// A SIF file or a directory.
    Path(PathBuf),
    /// Something that Apptainer can build a SIF from.
    Reference(String),
}

impl Image {
    pub fn new(settings: &Settings) -> Result<Self> {
        let name: String = settings.get(&keys::IMAGE)?;
        let local = LOCAL_SCHEMES.iter().any(|scheme| name.starts_with(scheme));
        if local || (name.contains("://") && name.starts_with(|c: char| c.is_ascii_lowercase())) {
            return Ok(Self::Reference(name));
        }
        Ok(Self::Path(absolute(expand_home(settings, &name).as_ref())?))
    }
}

impl fmt::Display for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(formatter),
            Self::Reference(reference) => reference.fmt(formatter),
        }
    }
}

fn limits(settings: &Settings) -> Result<Vec<Limit>> {
    let limit = |key, argument| Limit { key, argument, required: settings.is_set(key) };
    let memory: u64 = settings.get(&shared::MEMORY)?;
    let cores: f64 = settings.get(&shared::CPU)?;
    let memory = (memory > 0).then(|| limit(&shared::MEMORY, format!("--memory={memory}M")));
    let cores = (cores > 0.0).then(|| limit(&shared::CPU, format!("--cpus={cores}")));
    Ok(memory.into_iter().chain(cores).collect())
}

fn checked_bind(settings: &Settings, bind: &str) -> Result<String> {
    let bind = expand_home(settings, bind);
    let sound = match bind.split(':').collect::<Vec<_>>()[..] {
        [source] => source.starts_with('/'),
        [source, target] | [source, target, "ro" | "rw"] => {
            source.starts_with('/') && target.starts_with('/')
        }
        _ => false,
    };
    if sound && !bind.contains(',') {
        return Ok(bind);
    }
    let why = format!(
        "{bind:?} is no bind: write SOURCE, SOURCE:TARGET or SOURCE:TARGET:ro, with absolute \
         paths that hold no comma"
    );
    Err(settings.invalid(&keys::BINDS, why))
}

fn expand_home(settings: &Settings, path: &str) -> String {
    match (path.strip_prefix("~/"), settings.variable("HOME")) {
        (Some(rest), Some(home)) => format!("{home}/{rest}"),
        _ => path.to_owned(),
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    path::absolute(path).map_err(|error| Error::io(path.display(), &error))
}

/// A short name for `text`.
pub fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..10])
}
