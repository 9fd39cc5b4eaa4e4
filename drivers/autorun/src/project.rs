//! How a driver describes its sandbox to the watch.

use std::path::{Path, PathBuf};

use errand_core::{Mount, Result, Settings};

use crate::activity::Members;
use crate::files::real;
use crate::git_config;

/// A directory of the host that the sandbox can change.
#[derive(Clone)]
pub struct Root {
    /// Its path on the host, with links resolved.
    pub host: PathBuf,
    /// Its path in the sandbox.
    pub inside: PathBuf,
}

/// The host's files that a sandbox shares. Every path is the host's, with links resolved.
#[derive(Default)]
pub struct Project {
    /// The directories to protect. The first is the user's working directory.
    pub roots: Vec<Root>,
    /// The paths in them that the owner lets the sandbox change, whatever they are.
    pub lifted: Vec<PathBuf>,
    /// The directories that are not watched: hidden ones, and all else that the sandbox can change.
    pub unwatched: Vec<PathBuf>,
    /// More files to protect.
    pub files: Vec<PathBuf>,
    /// More directories that must exist while the sandbox runs, so that the driver can mount over
    /// them.
    pub reserved: Vec<PathBuf>,
    /// Paths outside the roots that are also reported to [`Sandbox::appeared`].
    pub also_watched: Vec<PathBuf>,
    /// The session's private directory, if the driver can replace git's config with a copy. The
    /// directory is removed when the sandbox has ended.
    pub private: Option<PathBuf>,
    /// A sentence that says how the owner lifts a rule.
    pub remedy: &'static str,
    pub(crate) home: PathBuf,
    pub(crate) state: PathBuf,
    pub(crate) user_config: Vec<PathBuf>,
}

impl Project {
    /// Creates a project that has no roots yet.
    pub fn new(settings: &Settings) -> Result<Self> {
        let home = settings.variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let (home, state) = (home.unwrap_or_default(), settings.state_dir()?);
        let state = real(&std::path::absolute(&state).unwrap_or(state));
        Ok(Self {
            user_config: git_config::files_of_the_user(settings, &home),
            unwatched: vec![state.clone(), "/proc".into(), "/dev".into(), "/sys".into()],
            home,
            state,
            ..Self::default()
        })
    }

    /// The projects among a container's writable mounts: each directory that holds errand's launch
    /// directory or lies in it, or that holds a repository or lies in one. `None` if there is none.
    pub(crate) fn of_mounts(
        settings: &Settings,
        mounts: &[Mount],
        remedy: &'static str,
    ) -> Result<Option<Self>> {
        let mut project = Self { remedy, ..Self::new(settings)? };
        let (launch, home) = (std::env::current_dir().unwrap_or_default(), real(&project.home));
        let is_a_project = |dir: &Path| {
            let holds_one = |it: &Path| it.join(".git").exists() || it.join(".hg").exists();
            let children = std::fs::read_dir(dir).into_iter().flatten().flatten();
            launch.starts_with(dir)
                || dir.starts_with(&launch) && !home.starts_with(&launch)
                || dir.ancestors().take_while(|it| *it != home).any(holds_one)
                || children.take(500).any(|it| holds_one(&it.path()))
        };
        let of_the_host = mounts.iter().filter(|it| it.source.starts_with('/'));
        let mut all = Vec::from_iter(of_the_host.map(|it| (real(it.source.as_ref()), &it.target)));
        all.sort();
        for (host, inside) in all {
            // Mounting part of a project again at the same place can only be meant to unprotect it.
            if project
                .roots
                .iter()
                .any(|root| root.inside_of(&host).is_some_and(|it| it == Path::new(inside)))
            {
                project.lifted.push(host);
            } else if host.is_dir() && is_a_project(&host) {
                project.roots.push(Root { host, inside: inside.into() });
            } else {
                project.unwatched.push(host);
            }
        }
        project.roots.sort_by_key(|root| !launch.starts_with(&root.host));
        Ok((!project.roots.is_empty()).then_some(project))
    }
}

impl Root {
    /// Translates a host path to its path in the sandbox, if it is under this root.
    pub fn inside_of(&self, path: &Path) -> Option<PathBuf> {
        Some(self.inside.join(path.strip_prefix(&self.host).ok()?).components().collect())
    }
}

/// What the watch asks of a sandbox that runs. Every path is the host's. Each method may block.
pub trait Sandbox: Send + Sync {
    /// How to find its processes.
    fn members(&self) -> Members;

    /// Makes a path read-only there, and returns whether it could.
    fn cover(&self, _path: &Path) -> bool {
        false
    }

    /// Called with the paths that have appeared, or with `None` if any path may have. Returns
    /// notices.
    fn appeared(&self, _paths: Option<&[PathBuf]>) -> Vec<String> {
        Vec::new()
    }

    /// Makes errand's user the owner of these paths, when a user in the sandbox has locked errand
    /// out.
    fn hand_over(&self, _paths: &[&Path]) {}
}

/// A sandbox whose mounts cannot be changed, and whose files are all the owner's.
impl Sandbox for Members {
    fn members(&self) -> Members {
        self.clone()
    }
}
