//! Handles projects that share a repository, such as two worktrees or two subdirectories of it.
//! Each has its own history, but sees what the other's calls do to the git directory.

use std::path::Path;
use std::time::SystemTime;

use errand_core::Result;
use serde::{Deserialize, Serialize};

use super::git::outer::Outer;
use super::git::refs::Refs;
use super::history::History;
use super::running;
use super::site::Site;
use super::store::{self, Hash, Store};
use crate::targets::paths::{inside, join};

/// The entries of a common git directory that belong to the main worktree alone.
pub(super) const PRIVATE: &str = "HEAD index logs/HEAD ORIG_HEAD MERGE_HEAD MERGE_MSG MERGE_MODE CHERRY_PICK_HEAD \
    REVERT_HEAD REBASE_HEAD rebase-merge rebase-apply sequencer modules";

/// The content of a history's `repositories` file.
#[derive(Deserialize, Serialize)]
struct RepositoryList {
    machine: String,
    repositories: Vec<Outer>,
}

fn repositories(site: &Site) -> Vec<Outer> {
    let own = |root: &Vec<u8>| Outer {
        worktree: root.clone(),
        dir: join(root, b".git"),
        common: join(root, b".git"),
    };
    site.roots.iter().map(own).chain(site.outer.iter().cloned()).collect()
}

/// Records this history's repositories, so that other histories can tell if they share one.
pub(super) fn announce(store: &Store, site: &Site, history: &Path) -> Result<()> {
    let sign = RepositoryList { machine: site.machine.clone(), repositories: repositories(site) };
    let (path, sign) =
        (history.join("repositories"), postcard::to_stdvec(&sign).unwrap_or_default());
    if store::read(&path)?.as_ref() == Some(&sign) { Ok(()) } else { store.write(&path, &sign) }
}

/// Returns the tree `after` without the changes to git directories that a call of another history
/// may have made after `since`. Changes to this worktree's own state and branch are kept.
pub(super) fn own_part(
    (store, site, history): (&Store, &Site, &Path),
    [before, after]: [Hash; 2],
    since: SystemTime,
) -> Result<Hash> {
    let (tops, mut tree) = (site.tops(), after);
    let at = |tree, path: &[u8]| store.lookup(&tops, tree, path);
    for Outer { dir, common, .. } in repositories(site) {
        let node = at(after, &common)?;
        if at(before, &common)? == node {
            continue;
        }
        let others = recently_active(store, site, history, since)?;
        let others = Vec::from_iter(others.iter().filter(|it| it.common == common));
        if others.is_empty() {
            continue;
        }
        tree = store.graft(&tops, [tree, before], std::slice::from_ref(&common))?;
        if others.iter().any(|it| it.dir == dir) {
            continue;
        }
        let (mut paths, prefix) = match inside(&dir, &common).filter(|it| !it.is_empty()) {
            Some(linked) => (vec![dir.clone()], join(linked, b"")),
            None => (
                PRIVATE.split_whitespace().map(|name| join(&dir, name.as_bytes())).collect(),
                Vec::new(),
            ),
        };
        if let Some(branch) = Refs::read(store, &node, &[&prefix])?.branch(&prefix) {
            paths.extend([join(&common, branch), join(&join(&common, b"logs"), branch)]);
        }
        let with_own = store.graft(&tops, [tree, after], &paths)?;
        if !store.differences(&tops, [tree, with_own])?.is_empty() {
            tree = store.graft(&tops, [with_own, after], &[join(&common, b"objects")])?;
        }
    }
    Ok(tree)
}

/// The repositories of the other histories in which a call has run after `since`. Each call creates
/// and removes a file in its history's directory, which updates that directory's mtime.
fn recently_active(
    store: &Store,
    site: &Site,
    history: &Path,
    since: SystemTime,
) -> Result<Vec<Outer>> {
    let mut found = Vec::new();
    for dir in History::all(store, "")?.into_iter().filter(|dir| dir != history) {
        let sign = store::read(&dir.join("repositories"))?
            .and_then(|it| postcard::from_bytes::<RepositoryList>(&it).ok());
        let Some(sign) = sign.filter(|it| it.machine == site.machine) else { continue };
        let has_moved = dir.metadata().and_then(|it| it.modified()).is_ok_and(|time| time >= since);
        if has_moved || running::calls(&dir)?.iter().any(|it| !it.is_orphan) {
            found.extend(sign.repositories);
        }
    }
    Ok(found)
}
