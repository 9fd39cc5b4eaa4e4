//! What is known of a project: which paths are protected, and the owner's version of each.
//!
//! It is all that the sweeper needs, so it can be stored. Paths are `OsString`s, which need not be
//! UTF-8.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::files::Version;
use crate::table::{self, Entry, Reader};

/// A file's inode and birth time, which distinguish it from another file that replaced it.
pub type Identity = (u64, Option<SystemTime>);

pub fn identity(path: &Path) -> Option<Identity> {
    let about = path.symlink_metadata().ok()?;
    Some((about.ino(), about.created().ok()))
}

/// A read-only mount in the sandbox. It is tied to one file or directory, and disappears if that is
/// removed or replaced.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Cover {
    path: OsString,
    pub(crate) own: Identity,
    pub(crate) parent: Option<Identity>,
}

impl Cover {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        Some(Self {
            path: path.into(),
            own: identity(path)?,
            parent: path.parent().and_then(identity),
        })
    }

    /// Whether the path still leads to the file or directory that was covered.
    pub(crate) fn is_in_place(&self) -> bool {
        Self::of(self.path()).as_ref() == Some(self)
    }

    /// The path on the host.
    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }
}

/// Why a file is protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// git's config, in which only some settings matter.
    Config,
    /// The file tells git where a repository is.
    Pointer,
    /// Any other protected file.
    Command,
}

#[derive(Default, Deserialize, Serialize)]
pub struct ProjectState {
    pub roots: Vec<OsString>,
    pub lifted: Vec<OsString>,
    pub unwatched: Vec<OsString>,
    /// The top directory of each work tree to which the table applies. For a work tree that the
    /// sandbox made, the value is the top of the owner's work tree. In such a tree only the files
    /// of hook managers are protected, and they are compared with the owner's.
    pub tops: BTreeMap<OsString, Option<OsString>>,
    /// Other protected paths: the files that git's config names, and the targets of links.
    pub places: BTreeSet<OsString>,
    /// The ancestors of protected paths and of repositories. They must not become links.
    pub on_the_way: BTreeSet<OsString>,
    /// Each directory that git would accept as a git directory.
    pub repositories: BTreeMap<OsString, Identity>,
    /// Maps a work tree to its git directory, and a linked work tree's git directory to the common
    /// directory.
    pub pointers: BTreeMap<OsString, OsString>,
    /// The files that each config names. A relative path starts at the top of a work tree. The key
    /// for the user's global config is empty.
    pub named: BTreeMap<OsString, Vec<OsString>>,
    /// The owner's version of each protected file that has no cover.
    pub versions: BTreeMap<OsString, Version>,
    pub covers: BTreeMap<OsString, Cover>,
    /// The covers whose files have been moved or removed.
    pub absent: BTreeMap<OsString, Cover>,
    pub placeholders: Vec<OsString>,
    /// The directory for what is disarmed.
    pub aside: OsString,
    /// The file that keeps the notices for the project's next session.
    pub pending: OsString,
    /// The owner's home, for `~` in git's config.
    pub home: OsString,
    /// A directory that is removed when the sandbox has ended.
    pub private: Option<OsString>,
    /// Whether the whole project has been seen.
    pub is_complete: bool,
}

pub fn is_named(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|it| it.eq_ignore_ascii_case(name))
}

fn is_under(path: &Path, dirs: &[OsString]) -> bool {
    dirs.iter().any(|dir| holds(dir, path))
}

/// A much faster `starts_with`, for paths that are normalized.
fn holds(dir: &OsStr, path: &Path) -> bool {
    let rest = path.as_os_str().as_encoded_bytes().strip_prefix(dir.as_encoded_bytes());
    rest.is_some_and(|rest| rest.first().is_none_or(|it| *it == b'/') || dir == "/")
}

impl ProjectState {
    /// Whether the watch sees what is at a path, and the rules hold there.
    pub fn is_watched(&self, path: &Path) -> bool {
        let nearest =
            |dirs: &[OsString]| dirs.iter().filter(|it| holds(it, path)).map(|it| it.len()).max();
        nearest(&self.roots) > nearest(&self.unwatched) && !is_under(path, &self.lifted)
    }

    pub fn is_root(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| root == path)
    }

    pub fn is_repository(&self, dir: Option<&Path>) -> bool {
        dir.is_some_and(|dir| self.repositories.contains_key(dir.as_os_str()))
    }

    /// Whether it is the repository of a root, and not one that lies deeper.
    pub fn is_main(&self, repository: &Path) -> bool {
        self.is_root(repository)
            || is_named(repository, ".git")
                && repository.parent().is_some_and(|it| self.is_root(it))
    }

    pub fn work_trees_of(&self, repository: &Path) -> impl Iterator<Item = PathBuf> {
        self.pointers.iter().filter(move |it| it.1 == repository).map(|it| it.0.into())
    }

    pub fn is_covered(&self, path: &Path) -> bool {
        path.ancestors().any(|it| self.covers.contains_key(it.as_os_str()))
    }

    pub fn holds_a_lifted_path(&self, path: &Path) -> bool {
        self.lifted.iter().any(|it| Path::new(it).starts_with(path))
    }

    /// Looks up exactly this path in the table. Returns the entry, and the top of the work tree in
    /// which it matched.
    pub fn entry<'a>(&self, path: &'a Path) -> Option<(Entry, &'a Path)> {
        path.ancestors().skip(1).take(table::DEPTH).find_map(|top| {
            let is_a_copy = self.tops.get(top.as_os_str())?.is_some();
            let entry = table::entry(path.strip_prefix(top).ok()?)?;
            (!is_a_copy || entry != Entry::ReadBy(Reader::Program)).then_some((entry, top))
        })
    }

    /// Whether this exact path is protected, together with everything under it.
    pub fn is_protected_root(&self, path: &Path) -> bool {
        self.places.contains(path.as_os_str())
            || matches!(self.entry(path), Some((Entry::ReadBy(_), _)))
    }

    pub fn is_under_protected_root(&self, path: &Path) -> bool {
        // Claude Code keeps whole work trees there.
        let is_exempt = |it: &Path| it.ends_with(".claude/worktrees");
        path.ancestors().take_while(|it| !is_exempt(it)).any(|it| self.is_protected_root(it))
    }

    pub fn is_hooks_dir(&self, path: &Path) -> bool {
        self.is_in_a_repository(path, "hooks")
    }

    fn is_in_a_repository(&self, path: &Path, name: &str) -> bool {
        is_named(path, name) && self.is_repository(path.parent())
    }

    pub fn is_on_the_way(&self, path: &Path) -> bool {
        self.on_the_way.contains(path.as_os_str())
            || self.is_hooks_dir(path)
            || ["rebase-merge", "remotes", "branches"]
                .iter()
                .any(|it| self.is_in_a_repository(path, it))
            || self.entry(path).is_some()
    }

    /// Whether any entry of this directory may be protected, whatever its name.
    pub fn is_notable(&self, dir: &Path) -> bool {
        self.tops.contains_key(dir.as_os_str())
            || self.is_repository(Some(dir))
            || self.is_on_the_way(dir)
            || self.is_under_protected_root(dir)
    }

    /// Why the file or link at this path is protected, or `None` if it is not.
    pub fn kind(&self, path: &Path, is_link: bool) -> Option<Kind> {
        let (name, dir) = (path.file_name()?, path.parent()?);
        let in_a_repository = |own| self.is_in_a_repository(path, own);
        // These hold the addresses of remotes, in a form that git still reads and never writes.
        let is_a_remote = ["remotes", "branches"].iter().any(|it| self.is_in_a_repository(dir, it));
        // No hook has a dot in its name, but git's sample hooks do.
        let is_hook = self.is_hooks_dir(dir) && !name.as_encoded_bytes().contains(&b'.');
        let kind = if in_a_repository("config") || in_a_repository("config.worktree") {
            Kind::Config
        } else if is_named(path, ".git") || in_a_repository("commondir") {
            Kind::Pointer
        } else if is_hook
            || is_a_remote
            || is_link && self.is_on_the_way(path)
            || self.is_under_protected_root(path)
            || self.counts_here(name, dir)
        {
            Kind::Command
        } else {
            return None;
        };
        self.is_watched(path).then_some(kind)
    }

    /// Whether a hook manager reads this file even though it is not at the top of the work tree.
    /// Such files in installed packages and nested repositories do not count. They are common
    /// there, and the owner's commits never include those directories.
    fn counts_here(&self, name: &OsStr, dir: &Path) -> bool {
        let is_top = |it: &Path| self.tops.contains_key(it.as_os_str());
        let is_foreign =
            |it: &Path| is_named(it, "node_modules") || self.pointers.contains_key(it.as_os_str());
        table::counts_anywhere(name.as_encoded_bytes())
            && dir.ancestors().find(|it| is_top(it) || is_foreign(it)).is_some_and(is_top)
    }

    /// For a file in a work tree that the sandbox made, the same path in the owner's.
    pub fn original_of(&self, path: &Path) -> Option<PathBuf> {
        let (top, owners) =
            path.ancestors().find_map(|it| Some((it, self.tops.get(it.as_os_str())?)))?;
        Some(Path::new(owners.as_ref()?).join(path.strip_prefix(top).ok()?))
    }
}
