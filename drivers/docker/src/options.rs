//! The settings, checked once and resolved into a value that cannot be invalid.

mod flags;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bollard::models::HostConfig;
use errand_core::images::Mode;
use errand_core::{Result, Settings, keys as shared};

use crate::image::{Platform, Reference};
use crate::keys;
use crate::limits::Limits;

pub const WORKSPACE: &str = "/workspace";

pub struct Options {
    pub image: Reference,
    /// The image that lends its Python.
    pub lender: Option<Reference>,
    /// The directory on the host that caches the surveys of images.
    pub surveys: Option<PathBuf>,
    pub platform: Option<Platform>,
    /// The Dockerfile whose image takes the place of `image`.
    pub build: Option<PathBuf>,
    pub mode: Mode,
    /// Whether `terminal.container_mode` is `run`.
    pub is_run: bool,
    pub limits: Limits,
    pub lifetime: Duration,
    pub read_only_root: bool,
    pub reuse: bool,
    pub reaper: bool,
    /// What `terminal.docker_shm_size` says, in bytes.
    pub shm_size: Option<i64>,
    /// The host's directory to mount at [`WORKSPACE`].
    pub workspace: Option<String>,
    /// Whether `run.user` stands for the user who runs errand.
    pub host_user: bool,
    /// The digest of what the proxy lets through, if that is the only way out.
    pub egress: Option<String>,
    /// Whether `egress.secrets` has an entry.
    pub has_secrets: bool,
    pub run: RunFlags,
}

/// The `docker run` options, collected from both flags and settings.
#[derive(Default)]
pub struct RunFlags {
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    /// Variables copied from the host. They go with each exec, so the engine stores none, and
    /// sessions that share a container each have their own.
    pub forwarded: BTreeMap<String, String>,
    /// The mounts by target: `SOURCE:TARGET[:OPTIONS]`, or nothing for a volume with no name.
    pub mounts: BTreeMap<String, Option<String>>,
    /// The flags that pass straight to the engine.
    pub host: HostConfig,
}

impl Options {
    pub fn new(settings: &Settings) -> Result<Self> {
        let lender = Some(&shared::GUEST_PYTHON_IMAGE).filter(|key| settings.is_set(key));
        let (run, mode) = (run_flags(settings)?, Mode::of(settings)?);
        let shm_size = settings.get::<Option<String>>(&keys::SHM_SIZE)?.filter(|size| size != "0");
        let shm_size = shm_size.as_deref().map(flags::size).transpose();
        let shm_size =
            shm_size.map_err(|_| settings.invalid(&keys::SHM_SIZE, "write it like 512m or 2g"))?;
        let mut options = Self {
            shm_size,
            image: Reference::of(settings, &keys::IMAGE)?,
            lender: lender.map(|key| Reference::of(settings, key)).transpose()?,
            surveys: settings.state_dir().ok().map(|dir| dir.join("docker/surveys")),
            platform: Platform::of(settings)?,
            build: crate::build::dockerfile(settings)?,
            mode,
            is_run: Mode::is_run(settings)?,
            limits: Limits::new(settings)?,
            lifetime: settings.seconds(&shared::LIFETIME)?,
            read_only_root: mode.has_read_only_root(settings, &keys::READ_ONLY_ROOT)?,
            reuse: settings.get(&keys::REUSE)?,
            reaper: settings.get(&keys::REAPER)?,
            workspace: None,
            host_user: settings.get(&keys::HOST_USER)?,
            egress: settings.boundary.egress.clone(),
            has_secrets: !settings.boundary.secrets.is_empty(),
            run,
        };
        let clash = |key, why: &str| Err(settings.invalid(key, format!("{why}: drop one of them")));
        if mode == Mode::Image && !options.reuse && settings.get(&shared::PERSISTENT)? {
            let why = "with terminal.container_mode: image the files are in the container, so \
                they would end with the session: drop this, or set terminal.container_persistent \
                to false";
            return Err(settings.invalid(&keys::REUSE, why));
        }
        if options.host_user {
            let (user, group) = (rustix::process::getuid(), rustix::process::getgid());
            if options.run.user.replace(format!("{}:{}", user.as_raw(), group.as_raw())).is_some() {
                return clash(&keys::HOST_USER, "docker_extra_args also has --user");
            }
        }
        let is_off = !settings.get::<bool>(&keys::NETWORK)?;
        if is_off || options.egress.is_some() {
            let host = &mut options.run.host;
            let (key, since) = match is_off {
                true => (&keys::NETWORK, "it is off, and docker_extra_args"),
                false => (&keys::EXTRA_ARGS, "`egress` takes the network away, and this"),
            };
            if host.network_mode.replace("none".into()).is_some_and(|mode| mode != "none") {
                return clash(key, &format!("{since} has --network"));
            }
            if host.port_bindings.is_some() {
                return clash(key, &format!("{since} publishes a port"));
            }
        }
        // An explicit mount at /workspace takes precedence over mounting the launch directory.
        let mounts_cwd = settings.get(&keys::MOUNT_CWD)? && !settings.boundary.has_a_copy;
        if mounts_cwd && !options.run.mounts.contains_key(WORKSPACE) {
            let dir = flags::host_path(".", settings);
            let dir = dir.map_err(|why| settings.invalid(&keys::MOUNT_CWD, why))?;
            // Some MCP clients start their servers in the home directory.
            let home = settings.variable("HOME").and_then(|it| std::fs::canonicalize(it).ok());
            if home.is_some_and(|home| home.starts_with(&dir)) {
                let why = format!(
                    "errand was started in {dir}, which holds all of your files: start it in a project, \
                     or name the directory in terminal.docker_volumes, as DIRECTORY:{WORKSPACE}"
                );
                return Err(settings.invalid(&keys::MOUNT_CWD, why));
            }
            options.workspace = Some(dir);
        }
        Ok(options)
    }

    /// The image's name, as it is shown to the user.
    pub fn image_name(&self) -> String {
        self.build.as_ref().map_or(self.image.as_str().into(), |file| file.display().to_string())
    }

    /// Whether this path of the container is in a mount of the owner's, which outlives it.
    pub fn shares(&self, path: &str) -> bool {
        let named = self.run.mounts.iter().filter(|it| it.1.is_some()).map(|it| &**it.0);
        let mut all = named.chain(self.workspace.as_ref().map(|_| WORKSPACE));
        all.any(|target| std::path::Path::new(path).starts_with(target))
    }

    /// The host's directories and files that are mounted, each with the options of its mount.
    pub fn host_mounts(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        let binds = self.run.mounts.values().flatten().filter(|bind| bind.starts_with('/'));
        let binds = binds.map(|bind| {
            let mut parts = bind.split(':');
            let source = parts.next().unwrap_or_default();
            (source, parts.nth(1).unwrap_or_default().split(',').collect())
        });
        self.workspace.iter().map(|dir| (dir.as_str(), Vec::new())).chain(binds)
    }
}

fn run_flags(settings: &Settings) -> Result<RunFlags> {
    let mut run = RunFlags::default();
    for volume in settings.get::<Vec<String>>(&keys::VOLUMES)? {
        run.mount(&volume, settings).map_err(|why| settings.invalid(&keys::VOLUMES, why))?;
    }
    for (name, value) in settings.get::<BTreeMap<String, String>>(&keys::ENV)? {
        run.set(&name, &value).map_err(|why| settings.invalid(&keys::ENV, why))?;
    }
    for name in settings.get::<Vec<String>>(&keys::FORWARD_ENV)? {
        run.forward(&name, settings).map_err(|why| settings.invalid(&keys::FORWARD_ENV, why))?;
    }
    let words: Vec<String> = settings.get(&keys::EXTRA_ARGS)?;
    run.parse(&words, settings).map_err(|why| settings.invalid(&keys::EXTRA_ARGS, why))?;
    Ok(run)
}
