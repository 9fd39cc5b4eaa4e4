//! All that is done on the host before bubblewrap starts.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use errand_autorun::{Plan, Project, Root, STAGE};
use errand_core::keys::DISK;
use errand_core::{
    DEFAULT_PATH, Error, ErrorKind, Guest, OpenRequest, ProjectCopy, Result, random_hex,
};
use errand_guest::sandbox::GUEST;

use crate::cgroup::{self, Limit};
use crate::covers::LINK_TO_THE_COPY;
use crate::git_config::UserConfig;
use crate::home::Home;
use crate::layout::{Layout, Mount, OWN, Step, real};
use crate::options::Options;
use crate::store::{self, Store};
use crate::{copy, environment, git, hints, kernel, network, system, tool_settings, toolchains};

/// The sandbox keeps the host's view of cgroups, so that runtimes such as Java's find its limits.
const ISOLATION: &str = "--unshare-user-try --unshare-ipc --unshare-pid --unshare-net --unshare-uts \
    --die-with-parent --new-session --cap-drop ALL --unsetenv XDG_RUNTIME_DIR";

pub struct Prepared {
    pub program: PathBuf,
    /// The session's directory.
    pub directory: PathBuf,
    pub arguments: Vec<OsString>,
    pub layout: Layout,
    pub plan: Plan,
    pub store: Store,
}

pub fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, why.into())
}

/// Finds `bwrap`. The host runs it, so any copy that a command could have replaced is skipped.
pub fn bubblewrap(options: &Options, layout: &Layout) -> Result<PathBuf> {
    if !cfg!(target_os = "linux") {
        return Err(unavailable("the confined backend needs Linux: on this system, use docker"));
    }
    let path = environment::path_of_the_host(options)
        .into_iter()
        .chain(std::env::split_paths(DEFAULT_PATH));
    let found = path.filter(|dir| dir.is_absolute()).map(|dir| dir.join("bwrap")).find(|file| {
        let runs =
            file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
        runs && !layout.is_writable(&real(file))
            && !file.parent().is_some_and(|dir| layout.is_writable(&real(dir)))
    });
    found.ok_or_else(|| {
        unavailable("the confined backend needs bubblewrap: install it, as with `sudo apt install bubblewrap` or `sudo dnf install bubblewrap`")
    })
}

/// Picks a path for the session's directory. The name includes the boot id, so that directories
/// left by a crash of the machine can be recognized and removed.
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
    std::path::absolute(directory)
        .map(|it| real(&it))
        .map_err(|why| Error::io("terminal.sandbox_dir", &why))
}

/// Fills the session's directory, and settles the layout. A failure leaves only the lasting home.
pub fn prepare(options: &Options, request: &OpenRequest, limits: &[Limit]) -> Result<Prepared> {
    let directory = new_directory(options)?;
    let lasting = request
        .persistent
        .then(|| store::directory(&options.settings, &request.sandbox, &options.project))
        .transpose()?;
    let own_home = lasting.as_ref().unwrap_or(&directory).join("home");
    let mut layout = Layout::new(options, &directory, &own_home)?;
    let copy = request.copy.as_ref();
    copy.into_iter().for_each(|it| layout.show(&it.top, Mount::Writable));
    let program = bubblewrap(options, &layout)?;
    let filled = (|| {
        let mut store = match &lasting {
            Some(dir) => Store::open(dir, &request.sandbox, &layout.project)
                .map_err(|why| cannot_write(dir, &why))?,
            None => Store::throwaway(&directory),
        };
        if let Some(ProjectCopy { layers, .. }) = copy {
            store.take_layers_in(layers).map_err(|why| cannot_write(layers, &why))?;
        }
        for dir in ["tmp", "var-tmp", "shm", "own"]
            .map(|name| directory.join(name))
            .iter()
            .chain([&own_home])
        {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(dir)
                .map_err(|why| cannot_write(&directory, &why))?;
        }
        let plan = lay_out(
            options,
            &mut layout,
            &Home { store: &store, private: &directory },
            limits,
            copy,
        )?;
        Ok::<_, Error>((arguments(options, &mut layout, &directory)?, plan, store))
    })();
    let (arguments, plan, store) = filled.inspect_err(|_| _ = fs::remove_dir_all(&directory))?;
    Ok(Prepared { program, directory, arguments, layout, plan, store })
}

fn cannot_write(dir: &Path, why: &io::Error) -> Error {
    unavailable(format!(
        "cannot use {} ({why}): set terminal.sandbox_dir to a directory of yours",
        dir.display()
    ))
}

fn lay_out(
    options: &Options,
    layout: &mut Layout,
    home: &Home,
    limits: &[Limit],
    copy: Option<&ProjectCopy>,
) -> Result<Plan> {
    let (private, shown) = (home.private, home.private.join("own"));
    let failed = |why: io::Error| cannot_write(&home.store.dir, &why);
    let repository = git::find(layout);
    let shared = repository.as_ref().filter(|_| copy.is_none());
    let outer = shared.and_then(|it| it.show(layout));
    let mut project = writable_project(options, layout, outer, private)?;
    if let Some(ProjectCopy { top, .. }) = copy {
        // No program on the host acts on a copy, so the sandbox may write all of it.
        project.roots.retain(|it| !it.host.starts_with(top));
        project.reserved.retain(|it| !it.starts_with(top));
        project.unwatched.push(top.clone());
    }
    let mut plan = Plan::new(project)?;

    let layered = toolchains::offer(layout, options, home, tool_settings::directories(options))
        .map_err(failed)?;
    let mut settings = UserConfig::read(options, &shown);
    settings.show_files(layout, repository.as_ref()).map_err(failed)?;
    system::name_the_account(layout, private)
        .and_then(|()| system::copy_ssh_config(layout, private))
        .map_err(failed)?;
    system::admit_devices(layout, options);
    plan.keep_stages(|config| layout.is_writable(config) && !options.hides(config));
    protect(layout, &plan);
    let is_beside_others = shared.is_some_and(|it| it.keep_other_work_trees(layout));
    system::hide_secrets(layout, options)?;
    layout.finish(options);
    if options.settings.boundary.egress.is_some() {
        network::replace_resolver(layout, &shown).map_err(failed)?;
    }
    if !options.settings.boundary.secrets.is_empty() {
        layout.java_stores = network::copy_java_stores(layout, options, private).map_err(failed)?;
    }
    plan.also_watch(layout.covers.keys().cloned());

    repository.iter().for_each(|it| it.report_tracked_secrets(layout));
    let top = repository.map_or_else(|| layout.project.clone(), |it| it.top);
    settings.give(layout, home, &top, is_beside_others).map_err(failed)?;
    tool_settings::give(layout, options, home)
        .and_then(|()| home.give_login_files(layout))
        .map_err(failed)?;
    home.add_layers(layout, &layered).map_err(failed)?;
    copy.into_iter().try_for_each(|it| copy::mount_copy(it, layout, home)).map_err(failed)?;
    bound_shared_memory(layout, private, limits);
    layout.mounts.insert(OWN.into(), Mount::Elsewhere(shown));
    layout.make_mount_points().map_err(failed)?;
    Ok(plan)
}

/// What the sandbox can change on the host. `outer` is a repository's directory outside the
/// project.
fn writable_project(
    options: &Options,
    layout: &Layout,
    outer: Option<PathBuf>,
    private: &Path,
) -> Result<Project> {
    let mut project = Project::new(&options.settings)?;
    let listed = options
        .writable
        .iter()
        .map(|it| real(it))
        .filter(|it| it.is_dir() && !layout.lifted.contains(it) && *it != layout.project);
    let roots = [layout.project.clone()].into_iter().chain(listed).chain(outer);
    project.roots = roots.map(|host| Root { inside: host.clone(), host }).collect();
    (project.lifted, project.private, project.remedy) =
        (layout.lifted.clone(), Some(private.into()), hints::PROTECTED);
    // Reserve errand's own directories. Otherwise a command could create one, and errand would read
    // its settings from there next time.
    let own = system::errands_directories(options)?.map(|it| real(&it));
    project.reserved = own
        .into_iter()
        .filter(|it| layout.is_writable(it) && !layout.listed.contains(it))
        .collect();
    project.files = system::dotenv(options).into_iter().chain(project.reserved.clone()).collect();
    Ok(project)
}

/// Adds the mounts of the watch's plan.
fn protect(layout: &mut Layout, plan: &Plan) {
    for path in plan.covers.iter().map(|it| it.path()) {
        // Make `.git` a mount point, so that it cannot be renamed.
        if let Some(repository) =
            path.ancestors().skip(1).find(|it| it.ends_with(".git") && layout.is_writable(it))
        {
            layout.mounts.insert(repository.into(), Mount::Writable);
        }
        if layout.is_writable(path) {
            layout.mounts.insert(path.into(), Mount::ReadOnly);
        }
    }
    for (config, copy) in plan.stages() {
        layout.mounts.insert(config.with_file_name(STAGE), Mount::Private(copy.into()));
        layout.mounts.insert(LINK_TO_THE_COPY.into(), Mount::Link(Path::new(STAGE).join("config")));
    }
}

/// Limits `/dev/shm` to half of the memory, since its files use memory and outlive their writers.
/// If the kernel refuses that mount, the files go to the disk instead.
fn bound_shared_memory(layout: &mut Layout, private: &Path, limits: &[Limit]) {
    let target = PathBuf::from("/dev/shm");
    // The new mount would hide what the user has shared from there.
    let is_shared = layout.mounts.keys().any(|it| it.starts_with(&target));
    layout.mounts.entry(target.clone()).or_insert_with(|| Mount::Private(private.join("shm")));
    if !is_shared {
        let size = cgroup::most_memory(limits) / 2;
        let options = format!("size={size},nr_inodes={},mode=1777", size / 16384);
        layout.steps.push(Step::Mount { kind: c"tmpfs", target, options, or_unmount: false });
    }
}

fn arguments(options: &Options, layout: &mut Layout, directory: &Path) -> Result<Vec<OsString>> {
    let mut arguments = Vec::from_iter(ISOLATION.split_whitespace().map(OsString::from));
    let filter = kernel::filter();
    match filter {
        Some(_) => arguments.extend(["--seccomp".into(), "6".into()]),
        None => {
            layout.notices.push("errand has no filter of system calls for this processor.".into())
        }
    }
    fs::write(directory.join("filter"), filter.unwrap_or_default())
        .map_err(|why| cannot_write(directory, &why))?;
    if options.settings.is_set(&DISK) && options.settings.get::<u64>(&DISK)? > 0 {
        layout.notices.push(format!(
            "{} is not applied: the sandbox writes to this machine's own disk.",
            DISK.name
        ));
    }
    if let Some(guest) = Guest::for_the_host() {
        layout.mounts.insert(
            GUEST.into(),
            Mount::Elsewhere(guest.on_the_host(&options.settings.state_dir()?)?),
        );
    }
    arguments.extend(layout.arguments(&real(&options.base)));
    for (name, value) in
        environment::variables(options, &layout.home, toolchains::programs(options))
    {
        arguments.extend(["--setenv".into(), name, value]);
    }
    Ok(arguments)
}
