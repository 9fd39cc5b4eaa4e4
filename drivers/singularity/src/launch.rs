//! Starts a container. Only a real start shows what a host allows, so this tries each combination
//! of layout, limits and `--userns`, in order of preference.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use errand_core::images::{Mode, SEED};
use errand_core::{Error, ErrorKind, OpenRequest, Result, keys, random_hex};
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use crate::container::{Container, host_name};
use crate::options::{Limit, Options};
use crate::sif::OciConfig;
use crate::snapshot;
use crate::spawner::{MOUNT, RESOLVER, SCRIPT, Spawner};
use crate::store::{self, FORMAT, Layout, Manifest, PAUSE, Store, at, make_dir};

/// Long enough for a host without FUSE to unpack a large SIF.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// The longest interval, in seconds, between the spawner's checks for running programs.
const LONGEST_TICK: u64 = 5;

const EXEC: [&str; 5] = ["--nocolor", "exec", "--containall", "--no-home", "--pwd=/"];

/// The store's directories that are bound when there is no overlay, each with its path in the
/// container.
const BOUND: [(&str, &str); 2] = [("home", "/root"), ("workspace", "/workspace")];

pub struct Launch<'a> {
    pub options: &'a Options,
    pub request: &'a OpenRequest,
    pub store: &'a Store,
    pub image: &'a Path,
    /// The manifest of the sandbox's previous container, if the sandbox has data.
    pub previous: Option<&'a Manifest>,
    /// The options that make files of a bound project read-only.
    pub covers: &'a [String],
}

/// One combination of options to try.
struct OptionSet<'a> {
    layout: Layout,
    limits: &'a [&'a Limit],
    userns: bool,
}

impl Launch<'_> {
    pub async fn start(&self) -> Result<Container> {
        // A sandbox with existing data must keep the layout that the data was written in.
        let layouts = match (self.previous, &self.request.snapshot) {
            (Some(previous), _) => vec![previous.layout],
            (None, Some(_)) => vec![Layout::Overlay],
            (None, None) => vec![Layout::Overlay, Layout::Binds],
        };
        let mut complaints: Vec<String> = Vec::new();
        for layout in layouts {
            let mut refusal = String::new();
            for limits in self.limit_sets() {
                let mut said = Vec::new();
                for userns in [false, true] {
                    match self.attempt(&OptionSet { layout, limits: &limits, userns }).await? {
                        Ok(container) => return self.accept(container, &limits, &refusal).await,
                        Err(complaint) => said.push(complaint),
                    }
                }
                said.dedup();
                refusal = said.join(" With --userns: ");
            }
            complaints.push(refusal);
        }
        let why = format!(
            "could not start a container of {}: check that `apptainer exec IMAGE sh` works here, \
             and the binds and extra arguments. {}",
            self.options.image,
            complaints.first().map_or("", String::as_str)
        );
        Err(Error::new(ErrorKind::Unavailable, why))
    }

    /// The sets of limits to try, from all to none. Even required limits are dropped in the end, to
    /// find out whether they are the reason that the start fails.
    fn limit_sets(&self) -> Vec<Vec<&Limit>> {
        let mut limits: Vec<_> = self.options.limits.iter().collect();
        limits.sort_by_key(|limit| !limit.required);
        (0..=limits.len()).rev().map(|count| limits[..count].to_vec()).collect()
    }

    async fn accept(&self, container: Container, on: &[&Limit], why: &str) -> Result<Container> {
        let refused = self.left_out(on).find(|limit| limit.required);
        let verdict = match refused {
            None => self.store.record(&container.manifest),
            Some(limit) => {
                let why = format!("this host cannot apply the limit, so set it to 0. {why}");
                Err(self.options.settings.invalid(limit.key, why))
            }
        };
        if verdict.is_err() {
            container.stop().await?;
        }
        verdict.map(|()| container)
    }

    fn left_out(&self, on: &[&Limit]) -> impl Iterator<Item = &Limit> {
        let limits = self.options.limits.iter();
        limits.filter(|limit| on.iter().all(|other| other.argument != limit.argument))
    }

    fn notices(&self, way: &OptionSet, config: &OciConfig) -> Vec<String> {
        let mut notices = Vec::new();
        let mut off: Vec<_> = self.left_out(way.limits).map(|limit| limit.key.name).collect();
        off.extend(self.options.disk_limit.then_some(keys::DISK.name));
        if !off.is_empty() {
            notices.push(format!(
                "this host cannot apply the default of {}, so the container runs with no such \
                 limit; set each to 0 to silence this",
                off.join(", ")
            ));
        }
        if way.layout == Layout::Binds {
            notices.push(
                "no overlay could be mounted, so only /root, /workspace and /tmp are on disk; \
                 other changes take memory, and end with the container"
                    .into(),
            );
        }
        let image = self.options.image.to_string();
        if let Some(old) = self.previous.filter(|old| old.image != image) {
            notices.push(format!("the sandbox keeps the files that it got under {}", old.image));
        }
        if let Some(user) = config.plain_user()
            && self.previous.is_some_and(|old| old.user.is_none())
        {
            notices.push(format!(
                "the home is that of the image's user, {user}, if you can write there; what earlier \
                 sessions left in /root is still there"
            ));
        }
        notices
    }

    /// Copies the image's files into the directories that will be bound over them. Returns
    /// Apptainer's error output if that fails.
    async fn seed(&self, way: &OptionSet<'_>) -> Result<Option<String>> {
        let program = self.options.program()?;
        let mut command = Command::new(&program);
        self.options.set_environment(command.env_clear(), &program);
        command.args(EXEC).args(way.userns.then_some("--userns"));
        let mut script = SEED.to_owned();
        for (dir, source) in BOUND {
            make_dir(&self.store.dir.join(dir))?;
            command.arg(format!("--bind={}/{dir}:/tmp/{dir}", self.store.dir.display()));
            script += &format!("errand_seed {source} /tmp/{dir} || exit\n");
        }
        command.arg(self.image).args(["/bin/sh", "-c", &script]).stdin(Stdio::null());
        let output = command.kill_on_drop(true).output().await.map_err(at(&program))?;
        Ok((!output.status.success())
            .then(|| String::from_utf8_lossy(&output.stderr).trim().into()))
    }

    /// Returns the container, or Apptainer's error output if it did not start.
    async fn attempt(&self, way: &OptionSet<'_>) -> Result<Result<Container, String>> {
        if way.layout == Layout::Binds
            && self.previous.is_none()
            && let Some(complaint) = self.seed(way).await?
        {
            return Ok(Err(complaint));
        }
        let config = OciConfig::of(self.image).unwrap_or_default();
        let run = format!("run-{}", random_hex(8));
        let run_dir = self.store.dir.join(&run);
        let spawner = Spawner::of(&run_dir);
        spawner.build(&self.options.scratch_dir)?;
        if let Some(id) = self.request.snapshot.as_ref().filter(|_| self.previous.is_none()) {
            let from = snapshot::directory(self.options, id);
            snapshot::fill(&from, self.store, &run_dir).await?;
        }
        let log_path = run_dir.join("log");
        let mut log = store::create(&log_path)?;
        let mut command = self.command(way, &run_dir, &config)?;
        command.stdin(if self.request.persistent { Stdio::null() } else { Stdio::piped() });
        command.stdout(store::lock(&self.store.alive_path()).await?);
        command.stderr(log.try_clone().map_err(at(&log_path))?);
        tracing::debug!(layout = ?way.layout, way.userns, limits = way.limits.len(), "starting");
        let mut wrapper = command.spawn().map_err(at("/bin/sh".as_ref()))?;
        drop(command);

        let manifest = Manifest {
            format: FORMAT,
            name: self.request.sandbox.clone(),
            persistent: self.request.persistent,
            layout: way.layout,
            image: self.options.image.to_string(),
            user: config.plain_user().map(String::from),
            image_path: Some(self.image.into()),
            fingerprint: self.options.fingerprint(self.image),
            host: host_name(),
            wrapper: wrapper.id().unwrap_or_default(),
            run,
            notices: self.notices(way, &config),
        };
        let container = Container::new(self.store.clone(), manifest, wrapper.stdin.take());
        let deadline = Instant::now() + START_TIMEOUT;
        while !spawner.is_listening() {
            if timeout(PAUSE, wrapper.wait()).await.is_ok() {
                return Ok(Err(store::log_tail(&mut log)));
            }
            if Instant::now() > deadline {
                container.stop().await?;
                let why = format!(
                    "the container did not start within {} s. {}",
                    START_TIMEOUT.as_secs(),
                    store::log_tail(&mut log)
                );
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
        }
        #[cfg(target_os = "linux")]
        if self.options.settings.boundary.egress.is_some() {
            // A setuid Apptainer does not allow this. The DNS server then fails, and the session is
            // told.
            let _ = errand_core::host::open_low_ports(container.manifest.wrapper as i32);
        }
        tokio::spawn(async move { wrapper.wait().await });
        Ok(Ok(container))
    }

    fn command(&self, way: &OptionSet, run_dir: &Path, config: &OciConfig) -> Result<Command> {
        let Self { options, request, store, .. } = self;
        let program = options.program()?;
        let mut command = store::wrapper(if request.persistent { run_dir } else { &store.dir });
        // Its own process group keeps it from receiving a Ctrl-C that is meant for errand.
        command.env_clear().current_dir("/").process_group(0);
        options.set_environment(&mut command, &program);
        command.arg(&program).args(EXEC);
        command.args(way.userns.then_some("--userns"));
        command.args(way.limits.iter().map(|limit| &limit.argument));

        let (data, run) = (store.dir.display(), run_dir.display());
        command.args([format!("--workdir={run}"), format!("--bind={run}/door:{MOUNT}:ro")]);
        if options.settings.boundary.egress.is_some() {
            command.arg(format!("--bind={run}/door/{RESOLVER}:/etc/resolv.conf:ro"));
        }
        match way.layout {
            Layout::Overlay => {
                // Create these on the host, so the user owns them even if the image differs.
                for dir in ["upper/root", "upper/workspace", "work"] {
                    make_dir(&store.dir.join("overlay").join(dir))?;
                }
                command.arg(format!("--overlay={data}/overlay"));
                command.args((options.mode == Mode::Image).then_some("--no-mount=tmp"));
                // If the image's /root is unreadable, it stays so under an overlay. Bind over it.
                let home = self.image.join("root").read_dir();
                if home.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
                    command.arg(format!("--bind={data}/overlay/upper/root:/root"));
                }
            }
            Layout::Binds => {
                command.arg("--writable-tmpfs");
                for (dir, target) in BOUND {
                    make_dir(&store.dir.join(dir))?;
                    command.arg(format!("--bind={data}/{dir}:{target}"));
                }
            }
        }
        let lifetime = options.lifetime.as_secs_f64().ceil() as u64;
        let tick = (lifetime / 10).clamp(1, LONGEST_TICK);
        let idle_ticks = if request.persistent { lifetime.div_ceil(tick) } else { 0 };
        command.args(&options.arguments).args(self.covers).arg(self.image);
        command.args(["/bin/sh", &format!("{MOUNT}/{SCRIPT}")]);
        command.args([tick.to_string(), idle_ticks.to_string()]);
        let start = Some(&*config.working_dir).filter(|_| options.mode == Mode::Image);
        command.args([config.plain_user(), config.home(), start].map(Option::unwrap_or_default));
        Ok(command)
    }
}
