//! Finds the git directory of a project that does not hold its own: a subdirectory of a repository,
//! a linked worktree or a submodule.

use std::io::Read;

use errand_core::disk::{Disk, Fetched};
use errand_core::{Error, FileKind, Result, Stat};
use serde::{Deserialize, Serialize};

use crate::targets::paths::{ancestors, inside, join, tidied};

/// A repository whose git directory is outside the checkpointed paths. This is serialized in the
/// store.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(in super::super) struct Outer {
    /// The directory that holds the `.git`.
    pub worktree: Vec<u8>,
    /// Where that worktree's `HEAD` and index are.
    pub dir: Vec<u8>,
    /// Where the objects and the branches are. It is `dir` or an ancestor of it.
    pub common: Vec<u8>,
}

pub(in super::super) fn find(disk: &dyn Disk, roots: &[Vec<u8>]) -> Result<Vec<Outer>> {
    let mut found = Vec::new();
    for root in roots {
        let is_outside = |it: &Outer| roots.iter().all(|root| inside(&it.common, root).is_none());
        found.extend(of_root(disk, root)?.filter(|it| is_outside(it) && !found.contains(it)));
    }
    Ok(found)
}

/// Where a `.git` file in `worktree` leads.
pub(in super::super) fn target_of(worktree: &[u8], file: &[u8]) -> Option<Vec<u8>> {
    Some(tidied(worktree, file.strip_prefix(b"gitdir:")?.trim_ascii()))
}

fn of_root(disk: &dyn Disk, root: &[u8]) -> Result<Option<Outer>> {
    let candidates = Vec::from_iter(ancestors(root).map(|dir| join(dir, b".git")));
    let listings = disk.list(&candidates, 10_000)?.listings;
    let nearest = ancestors(root).zip(listings).find(|(_, listing)| listing.mode != 0);
    let Some((worktree, listing)) = nearest else { return Ok(None) };
    let mut dir = join(worktree, b".git");
    match Stat::new(listing.mode, 0, 0).kind {
        FileKind::Directory if worktree == root => return Ok(None),
        FileKind::File => match target_of(worktree, &read(disk, &dir)?) {
            Some(target) => dir = target,
            None => return Ok(None),
        },
        _ => {}
    }
    let real = |path: &[u8]| disk.real_path(&String::from_utf8_lossy(path));
    let dir = real(&dir)?;
    let common = real(&tidied(&dir, read(disk, &join(&dir, b"commondir"))?.trim_ascii()))?;
    // An agent may have written the `.git` file, so check that it leads to a real git directory.
    let entries = disk.list(std::slice::from_ref(&common), 10_000)?.listings.pop();
    let entries = entries.and_then(|it| it.entries).unwrap_or_default();
    let is_sound = super::is_git_dir(|name| entries.iter().any(|it| it.name == name))
        && inside(&dir, &common).is_some()
        && inside(root, &common).is_none();
    Ok(is_sound.then(|| Outer { worktree: worktree.into(), dir, common }))
}

/// The start of a small file. A missing one is empty.
fn read(disk: &dyn Disk, path: &[u8]) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    disk.fetch(&[path.into()], 4096, &mut |fetched| match fetched {
        Fetched::Content(mut data) => {
            data.read_to_end(&mut content).map(drop).map_err(|why| Error::io("a .git file", &why))
        }
        _ => Ok(()),
    })?;
    content.retain(|byte| *byte != 0);
    Ok(content)
}
