//! The files of a repository that a sandbox in one of its subdirectories does not get.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Lists the paths that git ignores in a work tree, outside the project. Secrets are kept in
/// ignored files, while the rest can be read from the history anyway. This does not consult the
/// index, which a command can write.
pub fn ignored_beside(top: &Path, project: &Path) -> Vec<PathBuf> {
    let is_apart = {
        let project = project.to_owned();
        move |path: &Path| path == project || path.ends_with(".git")
    };
    let mut walk = ignore::WalkBuilder::new(top);
    let enters = is_apart.clone();
    walk.hidden(false)
        .ignore(false)
        .parents(false)
        .filter_entry(move |entry| !enters(entry.path()));
    let shown = Vec::from_iter(walk.build().flatten());
    let paths = HashSet::<_>::from_iter(shown.iter().map(ignore::DirEntry::path));
    let dirs = shown.iter().filter(|it| it.file_type().is_some_and(|it| it.is_dir()));
    let all = dirs.flat_map(|dir| fs::read_dir(dir.path())).flatten().flatten().map(|it| it.path());
    // Leave out an ignored directory that contains the project, since hiding it hides the project.
    all.filter(|path| {
        !paths.contains(&**path)
            && !is_apart(path)
            && !project.starts_with(path)
            && !path.is_symlink()
    })
    .collect()
}
