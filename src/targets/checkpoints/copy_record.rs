//! What is stored of a workspace: the file `workspace`, in the directory of its history.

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
/// How the names of workspaces' histories start.
pub(super) const PREFIX: &str = "copy-";
const FILE: &str = "workspace";
/// How long an undo can still bring back a workspace that has been applied.
const AFTERLIFE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct About {
    pub format: u32,
    #[serde(skip)]
    pub history: PathBuf,
    pub name: String,
    /// The top of the project.
    pub project: String,
    /// Milliseconds since 1970.
    pub created: u64,
    pub place: Place,
    /// What the mark in its directory holds. Each filling of a directory has a new one.
    pub token: String,
    /// The project when it was copied, with what the copy did not get.
    #[serde(with = "hex")]
    pub source: Hash,
    /// The copy with no work in it, or with only what has been applied.
    #[serde(with = "hex")]
    pub base: Hash,
    /// The project's paths that a confined sandbox sees and the copy lacks, and whether each is a cache.
    pub lent: Vec<(Vec<u8>, bool)>,
    /// The git directories whose objects it borrows, each with the path at which it has them.
    pub objects: Vec<(Vec<u8>, String)>,
    pub applies: Vec<Apply>,
    /// When it was applied in full or discarded.
    pub finished: Option<u64>,
}

/// Where the files are.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Place {
    pub driver: String,
    pub kind: Kind,
    /// The engine, cluster or account. Empty for the host.
    pub endpoint: String,
    /// The session whose throwaway sandbox has them, if one has.
    pub throwaway: Option<String>,
    /// The directory that holds the copy and its mark.
    pub dir: String,
    /// Where commands have the copy, with links resolved.
    pub root: Vec<u8>,
    /// What the sandbox had to keep out, for which a container is named.
    pub boundary: (Option<String>, Vec<String>),
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    /// On the host, where commands use them.
    Host,
    /// On the host, and a sandbox shows them at the project's path.
    Shown,
    /// In the sandbox.
    Sent,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Apply {
    /// The checkpoint that ends it, in the project's own history.
    pub step: String,
    /// The id of the session that asked for it.
    pub by: String,
    /// [`About::base`] before it, and after it.
    #[serde(with = "hex")]
    pub before: Hash,
    #[serde(with = "hex")]
    pub after: Hash,
}

/// What tells a workspace from those of other projects, and of other hosts that use the same target.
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

impl About {
    /// `None` if the history is no workspace's, or is that of one which ended long ago.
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

    /// Those that have ended too, oldest first.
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

    /// The trees that no sweep may take.
    pub(super) fn trees(&self) -> impl Iterator<Item = Hash> {
        [self.source, self.base]
            .into_iter()
            .chain(self.applies.iter().flat_map(|it| [it.before, it.after]))
    }

    /// `named` is the copy's path as a shell spells it.
    pub(super) fn site(&self, named: &str) -> Site {
        Site::apart(name_of(&self.history), &self.place.driver, &self.place.root, named)
    }
}

pub(super) fn missing(name: &str, project: &str) -> Error {
    let why = format!(
        "{project} has no workspace `{name:.64}`: `errand workspace list --all` shows those that there are"
    );
    Error::new(ErrorKind::NotFound, why)
}
