//! Plans a sandbox, starts it, and says what to do if that fails.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use errand_core::host::blocking;
use errand_core::{
    Backend, DEFAULT_PATH, Error, ErrorKind, Guest, OpenRequest, Provider, Result, Settings,
    connect, random_hex,
};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::git::Repository;
use crate::git_config::Config;
use crate::layout::Layout;
use crate::options::Options;
use crate::sandbox::{GUEST, Sandbox, Start};
use crate::{environment, git, hints, network, toolchains};

const ISOLATION: [&str; 5] =
    ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"];

struct Confined(Arc<Options>);

pub fn build(settings: &Settings) -> Result<Arc<dyn Provider>> {
    Ok(Arc::new(Confined(Arc::new(Options::new(settings)?))))
}

fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, why.into())
}

/// A program for the host to run, and so none that a command could have replaced.
fn trusted(name: &str, options: &Options, layout: &Layout) -> Option<PathBuf> {
    let path = environment::path_of_the_host(options)
        .into_iter()
        .chain(std::env::split_paths(DEFAULT_PATH));
    path.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|file| {
        let runs =
            file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
        runs && !layout.is_writable(&crate::layout::real(file))
            && !file.parent().is_some_and(|dir| layout.is_writable(&crate::layout::real(dir)))
    })
}

fn bubblewrap(options: &Options, layout: &Layout) -> Result<PathBuf> {
    if !cfg!(target_os = "linux") {
        return Err(unavailable("the confined backend needs Linux: on this system, use docker"));
    }
    trusted("bwrap", options, layout).ok_or_else(|| {
        unavailable("the confined backend needs bubblewrap: install it, as with `sudo apt install bubblewrap` or `sudo dnf install bubblewrap`")
    })
}

/// Each holds its boot's id, so that what a crash of the machine left can be told.
fn new_directory(options: &Options) -> Result<PathBuf> {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let (host, boot) = (read("hostname"), read("random/boot_id"));
    let parent = options.settings.state_dir()?.join("confined").join(host.trim().replace('/', "_"));
    for stale in fs::read_dir(&parent).into_iter().flatten().flatten() {
        if !stale.file_name().to_string_lossy().starts_with(boot.trim()) {
            let _ = fs::remove_dir_all(stale.path());
        }
    }
    let directory = parent.join(format!("{}-{}", boot.trim(), random_hex(12)));
    std::path::absolute(directory).map_err(|why| Error::io("terminal.sandbox_dir", &why))
}

/// Fills the session's directory, and settles the layout.
fn prepare(
    options: &Options,
    layout: &mut Layout,
    repositories: &[Repository],
    directory: &Path,
) -> Result<Vec<OsString>> {
    let failed = |why| {
        unavailable(format!(
            "cannot write in {} ({why}): set terminal.sandbox_dir to a directory of yours",
            directory.display()
        ))
    };
    for name in ["home", "tmp", "var-tmp"] {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory.join(name))
            .map_err(failed)?;
    }
    let home = directory.join("home");
    toolchains::offer(layout, options, directory).map_err(failed)?;
    git::protect(layout, options, repositories);
    layout.finish(options)?;
    if options.settings.boundary.egress.is_some() {
        network::replace_resolver(layout, directory).map_err(failed)?;
    }
    if !options.settings.boundary.secrets.is_empty() {
        layout.java_stores =
            network::copy_java_stores(layout, options, directory).map_err(failed)?;
    }
    git::tell_of_tracked_secrets(layout, repositories);
    repositories[0].config.write_into(&home, layout, options).map_err(failed)?;
    let mut arguments = Vec::from(ISOLATION.map(OsString::from));
    arguments.extend(layout.arguments(&crate::layout::real(&options.base)));
    if let Some(guest) = Guest::for_the_host() {
        let guest = guest.on_the_host(&options.settings.state_dir()?)?;
        arguments.extend(["--ro-bind".into(), guest.into(), GUEST.into()]);
    }
    for (name, value) in
        environment::variables(options, &layout.home, toolchains::programs(options))
    {
        arguments.extend(["--setenv".into(), name, value]);
    }
    Ok(arguments)
}

/// Puts bubblewrap's own complaint first, with its remedy.
fn explain(error: Error, program: &Path) -> Error {
    let text = error.to_string();
    let Some(said) = text.find("bwrap: ").and_then(|at| text[at..].lines().next()) else {
        return error;
    };
    let is_forbidden =
        ["namespace", "uid map", "RTM_NEW", "Operation not permitted", "make / slave"]
            .iter()
            .any(|sign| said.contains(sign));
    if !is_forbidden {
        return unavailable(format!("{said}. Check the paths in the terminal.confined_* settings"));
    }
    let program = crate::layout::real(program);
    unavailable(format!(
        "this system forbids bubblewrap its namespaces, so nothing ran ({said}).\n\
         On Ubuntu 24.04 or later, save this AppArmor profile as /etc/apparmor.d/bwrap, and run \
         `sudo apparmor_parser -r /etc/apparmor.d/bwrap`:\n  \
         abi <abi/4.0>,\n  profile bwrap {} flags=(unconfined) {{\n    userns,\n  }}\n\
         Elsewhere, raise the sysctl user.max_user_namespaces. Inside a container, use another backend",
        program.display()
    ))
}

#[async_trait]
impl Provider for Confined {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let options = self.0.clone();
        let (directory, mut layout, program, git, mut repositories) = blocking(move || {
            let directory = new_directory(&options)?;
            let layout = Layout::new(&options, &directory)?;
            let (program, git) =
                (bubblewrap(&options, &layout)?, trusted("git", &options, &layout));
            let repositories = git::find(&options, &layout);
            Ok((directory, layout, program, git, repositories))
        })
        .await?;
        if let Some(git) = git {
            let reading = futures::stream::iter(&mut repositories);
            let (git, options) = (&git, &*self.0);
            reading
                .for_each_concurrent(8, |it| async move {
                    it.config = Config::read(git, &it.root, options).await;
                })
                .await;
        }
        let (options, own) = (self.0.clone(), directory.clone());
        let (arguments, layout) =
            blocking(move || match prepare(&options, &mut layout, &repositories, &own) {
                Ok(arguments) => Ok((arguments, layout)),
                Err(error) => {
                    layout.placeholders.into_iter().for_each(|it| it.release());
                    let _ = fs::remove_dir_all(own);
                    Err(error)
                }
            })
            .await?;
        let sandbox = Arc::new(Sandbox {
            program,
            directory,
            refusals: hints::refusals(&layout),
            has_egress: self.0.settings.boundary.egress.is_some(),
            project: layout.project,
            base: crate::layout::real(&self.0.base),
            notices: layout.notices,
            java_stores: layout.java_stores,
            start: Mutex::new(Some(Start { arguments, placeholders: layout.placeholders })),
            stop: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        let backend =
            connect(sandbox.clone(), request).await.map_err(|it| explain(it, &sandbox.program))?;
        let mut fault = (!backend.capabilities().resident).then(|| {
            let why = backend.facts().notices.last().cloned().unwrap_or_default();
            format!("the confined backend needs errand's guest. {why}")
        });
        #[cfg(target_os = "linux")]
        if sandbox.has_egress {
            // If this fails, so does the DNS server, and the session is told of that.
            let _ = sandbox.first_process().and_then(errand_core::host::open_low_ports);
        }
        #[cfg(target_os = "linux")]
        if !layout.covers.is_empty() {
            let (stop, ended) = (sandbox.stop.clone(), sandbox.ended.clone());
            let start = |pid| crate::watch::start(pid, layout.covers, stop, ended);
            let watching = sandbox.first_process().and_then(start);
            fault = fault
                .or(watching.err().map(|why| format!("cannot watch the sandbox's mounts: {why}")));
        }
        match fault.take() {
            None => Ok(backend),
            Some(why) => backend.close().await.and(Err(unavailable(why))),
        }
    }

    fn description(&self) -> Option<String> {
        let Options { project, writable, settings, .. } = &*self.0;
        let more = if writable.is_empty() { "" } else { " and paths that the user listed" };
        let network = if settings.boundary.egress.is_some() {
            ""
        } else {
            " It has no network but its own localhost."
        };
        Some(format!(
            "Commands run in a sandbox on the user's Linux machine. They can change only the project, \
             {:.100}{more}, less git's hooks and config. The system and toolchains are read-only, so apt \
             fails. $HOME and /tmp are private and thrown away; the user's other files are absent.{network}",
            project.to_string_lossy()
        ))
    }

    async fn endpoint(&self) -> Result<String> {
        let layout = Layout::new(&self.0, Path::new(""))?;
        Ok(bubblewrap(&self.0, &layout)?.display().to_string())
    }

    fn can_close_network(&self) -> bool {
        true
    }
}
