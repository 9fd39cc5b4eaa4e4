//! The stored record of a workspace: the file `workspace` in its history's directory.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use errand_autorun::files::digest;
use errand_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::history::{History, name_of};
use super::record;
use super::running::Run;
use super::site::Site;
use super::store::{Hash, Store, at};

pub(super) const FORMAT: u32 = 1;
/// The prefix of the name of every workspace's history.
pub(super) const PREFIX: &str = "copy-";
const FILE: &str = "workspace";
/// How long an undo can still bring back a workspace that has been applied.
const AFTERLIFE: Duration = Duration::from_secs(7 * 86_400);

/// The stored record of one workspace.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct WorkspaceRecord {
    pub format: u32,
    #[serde(skip)]
    pub history: PathBuf,
    pub name: String,
    /// The top of the project.
    pub project: String,
    /// Milliseconds since 1970.
    pub created: u64,
    pub place: WorkspaceLocation,
    /// The content of the marker file in the copy's directory. It is new each time that the
    /// directory is filled.
    pub token: String,
    /// The project's tree when it was copied, including what the copy did not get.
    #[serde(with = "hex")]
    pub source: Hash,
    /// The copy's tree without any work, or with only the work that has been applied.
    #[serde(with = "hex")]
    pub base: Hash,
    /// The project's paths that the copy lacks but a confined sandbox can see, and whether each is
    /// a cache.
    pub lent: Vec<(Vec<u8>, bool)>,
    /// The git directories whose objects the copy borrows, each with its path in the sandbox.
    pub objects: Vec<(Vec<u8>, String)>,
    pub applies: Vec<Apply>,
    /// When it was applied in full or discarded.
    pub finished: Option<u64>,
}

/// Where a workspace's files are.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct WorkspaceLocation {
    pub driver: String,
    pub kind: Kind,
    /// The engine, cluster or account. Empty for the host.
    pub endpoint: String,
    /// The id of the session whose throwaway sandbox holds the files, if there is one.
    pub throwaway: Option<String>,
    /// The directory that holds the copy and its marker file.
    pub dir: String,
    /// The copy's path as commands see it, with links resolved.
    pub root: Vec<u8>,
    /// The sandbox's egress and secrets settings. A container's name depends on them.
    pub boundary: (Option<String>, Vec<String>),
}

/// How commands get at a copy's files.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    /// On the host, where commands use the files directly.
    Host,
    /// On the host, and mounted in a sandbox at the project's path.
    Shown,
    /// In the sandbox.
    Sent,
}

/// The record of one apply, which an undo needs.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Apply {
    /// The checkpoint that ends the apply, in the project's own history.
    pub step: String,
    /// The id of the session that asked for it.
    pub by: String,
    /// [`WorkspaceRecord::base`] before it, and after it.
    #[serde(with = "hex")]
    pub before: Hash,
    #[serde(with = "hex")]
    pub after: Hash,
}

/// An id that distinguishes a workspace from those of other projects, and from those of other hosts
/// that use the same target.
pub(super) fn id_of(name: &str, project: &str, store: &Path) -> String {
    let host = rustix::system::uname();
    let key = serde_json::json!([
        name,
        project,
        store.to_string_lossy(),
        host.nodename().to_string_lossy()
    ]);
    format!("{name:.31}-{:.8}", digest(key.to_string().as_bytes()))
}

impl WorkspaceRecord {
    /// Returns `None` if the history does not belong to a workspace, or if the workspace ended long
    /// ago.
    pub(super) fn read(history: &Path) -> Result<Option<Self>> {
        let path = history.join(FILE);
        let text = match fs::read(&path) {
            Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(at(&path))?,
        };
        let about = serde_json::from_slice::<Self>(&text).ok().filter(|it| it.format == FORMAT);
        let about = about.ok_or_else(|| {
            let why = "is damaged, or is of a newer errand: upgrade errand, or move that file away";
            Error::new(ErrorKind::Unsupported, format!("{} {why}", path.display()))
        })?;
        let is_over = |time| record::now().saturating_sub(time) > AFTERLIFE.as_millis() as u64;
        Ok((!about.finished.is_some_and(is_over))
            .then(|| Self { history: history.into(), ..about }))
    }

    /// All workspaces, including finished ones, oldest first.
    pub(super) fn all(store: &Store) -> Result<Vec<Self>> {
        let found =
            History::all(store, PREFIX)?.into_iter().filter_map(|it| Self::read(&it).transpose());
        let mut all = found.collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|it| it.created);
        Ok(all)
    }

    pub(super) fn find(store: &Store, project: &str, name: &str) -> Result<Option<Self>> {
        let is_it = |it: &Self| it.finished.is_none() && it.project == project && it.name == name;
        Ok(Self::all(store)?.into_iter().find(is_it))
    }

    pub(super) fn write(&self, store: &Store) -> Result<()> {
        store.replace(&self.history.join(FILE), &serde_json::to_vec(self).unwrap_or_default())
    }

    pub(super) fn id(&self, store: &Store) -> String {
        id_of(&self.name, &self.project, &store.dir)
    }

    pub(super) fn is_in_use(&self) -> Result<bool> {
        Run::is_any_alive(&self.history)
    }

    /// The trees that a sweep must keep.
    pub(super) fn trees(&self) -> impl Iterator<Item = Hash> {
        [self.source, self.base]
            .into_iter()
            .chain(self.applies.iter().flat_map(|it| [it.before, it.after]))
    }

    /// `named` is the copy's path as a shell spells it.
    pub(super) fn site(&self, named: &str) -> Site {
        Site::standalone(name_of(&self.history), &self.place.driver, &self.place.root, named)
    }
}

pub(super) fn missing(name: &str, project: &str) -> Error {
    let why = format!(
        "{project} has no workspace `{name:.64}`: `errand workspace list --all` shows those that there are"
    );
    Error::new(ErrorKind::NotFound, why)
}
