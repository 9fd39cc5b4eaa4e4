//! What must be settled before a sandbox starts: its placeholders and its read-only mounts.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use errand_core::{Error, ErrorKind, Result, random_hex};
use errand_native::disk::STAGE;

use crate::events::Events;
use crate::files::{self, Content};
use crate::git_config;
use crate::inspector::{Inspector, Mode, Stage, named_files};
use crate::known::{Cover, ProjectState};
use crate::placeholder::Placeholder;
use crate::project::{Project, Root};
use crate::sweeper::Sweeper;
use crate::table::RELOADED;

/// The mounts that a sandbox needs from its start. Dropping it removes what it has made.
pub struct Plan {
    /// What to mount read-only. A driver leaves out, or replaces, those that its sandbox lacks.
    pub covers: Vec<Cover>,
    pub(crate) project: Project,
    pub(crate) events: Events,
    pub(crate) stages: Vec<Stage>,
    pub(crate) held: SandboxResources,
    /// What is known before any file of the project is read.
    pub(crate) known: ProjectState,
}

/// The sweeper and the placeholders, which must last as long as the sandbox.
#[derive(Default)]
pub(crate) struct SandboxResources {
    pub sweeper: Option<Sweeper>,
    placeholders: Vec<Placeholder>,
    /// Set while the sandbox may be running. A drop then leaves the cleanup to the sweeper.
    pub is_in_use: bool,
}

impl Drop for SandboxResources {
    fn drop(&mut self) {
        if !self.is_in_use {
            self.placeholders.drain(..).for_each(Placeholder::release);
            self.sweeper.take().into_iter().for_each(Sweeper::dismiss);
        }
    }
}

impl Plan {
    /// Plans the covers of a project. This blocks, and must be called inside a Tokio runtime.
    pub fn new(project: Project) -> Result<Self> {
        let state = project.state.clone();
        Self::make(project).map_err(|why| {
            let why = format!(
                "cannot write in {} ({why}): set terminal.sandbox_dir to a directory of yours",
                state.display()
            );
            Error::new(ErrorKind::Unavailable, why)
        })
    }

    fn make(project: Project) -> io::Result<Self> {
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let name = format!("{seconds}-{}", random_hex(8));
        let named = named_by_the_user(&project);
        let start =
            || beginning(&project, project.state.join("disarmed").join(&name), named.clone());
        let (mut known, events) = (start(), Events::new());
        let configs = match project.private {
            Some(_) => staged_configs(&project, &known),
            None => Vec::new(),
        };
        let reserved = Vec::from_iter(
            reloaded(&project, &known).chain(configs.iter().map(|it| it.with_file_name(STAGE))),
        );
        known.placeholders = reserved.iter().chain(&project.reserved).map(Into::into).collect();
        let sweeper =
            Sweeper::start(project.state.join("watches").join(&name), events.queue.as_deref())?;
        sweeper.store(&known)?;
        let placeholders =
            known.placeholders.iter().filter_map(|it| Placeholder::hold(it.as_ref())).collect();
        let held = SandboxResources { sweeper: Some(sweeper), placeholders, is_in_use: false };

        let mut inspector = Inspector::new(start(), Events::default(), Mode::Plan);
        add_files(&mut inspector, &project);
        inspector.walk();
        let mut covers = Vec::from_iter(inspector.known.covers.into_values());
        covers.extend(configs.iter().filter_map(|it| Cover::of(it)));
        let mut stages = Vec::new();
        for (index, config) in configs.into_iter().enumerate() {
            if let (Some(private), Some(Content::File(seen))) =
                (&project.private, files::read(&config).map(|it| it.content))
                && Placeholder::find(&config.with_file_name(STAGE)).is_some()
            {
                let copy = private.join(format!("git-{index}/config"));
                fs::create_dir_all(copy.with_file_name(""))?;
                fs::write(&copy, &seen)?;
                stages.push(Stage { config, copy, seen });
            }
        }
        Ok(Self { covers, project, events, stages, held, known })
    }

    /// The directories that it protects.
    pub fn roots(&self) -> &[Root] {
        &self.project.roots
    }

    /// Lists each cover with its path on the host and its path in the container. Paths that are not
    /// UTF-8 are left out.
    pub fn binds(&self) -> Vec<(Cover, String, String)> {
        let places = |cover: &Cover| {
            Vec::from_iter(self.roots().iter().filter_map(|root| {
                Some((
                    cover.clone(),
                    cover.path().to_str()?.into(),
                    root.inside_of(cover.path())?.to_str()?.into(),
                ))
            }))
        };
        let mut binds = Vec::from_iter(self.covers.iter().flat_map(places));
        binds.dedup_by(|one, other| one.2 == other.2);
        binds
    }

    /// Lists each protected git config, with the directory that holds a writable copy of it. The
    /// driver mounts that directory at [`STAGE`] beside the config, and mounts a link to the copy
    /// over the config itself. git can then change its settings, and the watch applies the harmless
    /// changes to the real file.
    pub fn stages(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.stages.iter().filter_map(|it| Some((&*it.config, it.copy.parent()?)))
    }

    /// Keeps only the staged configs that `is_wanted` accepts. The sandbox must get no copy of a
    /// config that it may not read or change.
    pub fn keep_stages(&mut self, is_wanted: impl Fn(&Path) -> bool) {
        self.stages.retain(|it| is_wanted(&it.config));
    }

    /// Also watches these paths outside the roots, and tells the sandbox when they appear.
    pub fn also_watch(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.project.also_watched.extend(paths);
    }
}

/// The files that the user's own git settings name.
pub(crate) fn named_by_the_user(project: &Project) -> Vec<OsString> {
    let user =
        project.user_config.iter().flat_map(|it| git_config::read_with_includes(it, &project.home));
    named_files(&Vec::from_iter(user), &project.home)
}

pub(crate) fn beginning(project: &Project, aside: PathBuf, named: Vec<OsString>) -> ProjectState {
    let all = |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(OsString::from));
    let roots = Vec::from_iter(project.roots.iter().map(|root| OsString::from(&root.host)));
    let first = roots.first().map(|it| files::digest(it.as_encoded_bytes())).unwrap_or_default();
    ProjectState {
        tops: roots.iter().map(|root| (root.clone(), None)).collect(),
        roots,
        named: [(OsString::new(), named)].into(),
        lifted: all(&project.lifted),
        unwatched: all(&project.unwatched),
        pending: aside.with_file_name(format!("pending-{first}")).into(),
        aside: aside.into(),
        home: project.home.clone().into(),
        private: project.private.clone().map(Into::into),
        ..ProjectState::default()
    }
}

/// Protects the files that the driver listed, the user's git config, and the absolute paths that
/// this config names.
pub(crate) fn add_files(inspector: &mut Inspector, project: &Project) {
    let named =
        inspector.known.named.values().flatten().map(PathBuf::from).filter(|it| it.is_absolute());
    for file in Vec::from_iter(named).iter().chain(&project.user_config).chain(&project.files) {
        inspector.add_place(file);
    }
}

/// The config of each root's repository.
fn staged_configs(project: &Project, known: &ProjectState) -> Vec<PathBuf> {
    let repositories =
        project.roots.iter().flat_map(|root| [root.host.join(".git"), root.host.clone()]);
    let configs = repositories
        .filter(|it| it.join("HEAD").exists() && it.join("objects").is_dir())
        .map(|it| it.join("config"));
    configs.filter(|it| known.is_watched(it) && files::real(it) == *it && it.is_file()).collect()
}

/// The directories that no command may create. Claude Code, the client in the README, is assumed to
/// be installed unless the project is empty. An empty project must stay empty for `git clone` and
/// for scaffolding tools.
fn reloaded<'a>(
    project: &'a Project,
    known: &'a ProjectState,
) -> impl Iterator<Item = PathBuf> + 'a {
    let top = project.roots.first().map(|root| &root.host);
    let is_empty = top.and_then(|it| it.read_dir().ok()).is_some_and(|mut it| it.next().is_none());
    let is_used = move |(name, signs): &&(&str, &[&str])| {
        *name == ".claude" && !is_empty || signs.iter().any(|sign| project.home.join(sign).exists())
    };
    let places = RELOADED.iter().filter(is_used).filter_map(move |it| Some(top?.join(it.0)));
    places.filter(|it| known.is_watched(it) && !known.holds_a_lifted_path(it))
}
