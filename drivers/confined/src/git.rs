//! Lets git commit in the sandbox, and keeps commands from the files by which it runs code outside.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::git_config::Config;
use crate::layout::{Layout, Mount, real};
use crate::options::{Options, expand};

/// git takes its hooks and config from the directory that `commondir` names. This names the usual one.
const SAME_DIRECTORY: &str = "./\n";
const NO_SETTINGS: &str = "# Kept by errand.\n";
/// How many entries of one directory are looked at, and how many repositories are protected.
const MAX_CHILDREN: usize = 500;

pub struct Repository {
    pub root: PathBuf,
    pub config: Config,
}

/// The project, which need not be a repository. Then each writable directory, those directly under
/// it, and their submodules, where they are one.
pub fn find(options: &Options, layout: &Layout) -> Vec<Repository> {
    let mut roots = vec![layout.project.clone()];
    let add = |roots: &mut Vec<PathBuf>, root: PathBuf| {
        let root = real(&root);
        let is_new = !roots.contains(&root) && roots.len() < MAX_CHILDREN;
        roots.extend(
            (is_new && layout.is_writable(&root) && root.join(".git").exists()).then_some(root),
        );
    };
    for top in [&options.project].into_iter().chain(&options.writable) {
        children(top).chain([top.clone()]).for_each(|root| add(&mut roots, root));
    }
    let mut next = 0;
    while let Some(root) = roots.get(next).cloned() {
        let listing = read(&root.join(".gitmodules"), 1 << 20).unwrap_or_default();
        for (name, path) in
            String::from_utf8_lossy(&listing).lines().filter_map(|it| it.split_once('='))
        {
            if name.trim() == "path" {
                add(&mut roots, root.join(path.trim().trim_matches('"')));
            }
        }
        next += 1;
    }
    roots.into_iter().map(|root| Repository { root, config: Config::default() }).collect()
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_CHILDREN).map(|it| it.path())
}

/// The start of a regular file.
fn read(file: &Path, limit: u64) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    fs::File::open(Some(file).filter(|it| it.is_file())?)
        .ok()?
        .take(limit)
        .read_to_end(&mut start)
        .ok()?;
    Some(start)
}

pub fn protect(layout: &mut Layout, options: &Options, repositories: &[Repository]) {
    if let Some((own, common)) = linked_worktree(&layout.project) {
        layout.show(&common, Mount::Writable);
        protect_directory(layout, &common, &repositories[0].config);
        layout.covers.remove(&own);
        layout.mounts.insert(own.clone(), Mount::Writable);
        protect_directory(layout, &own, &repositories[0].config);
        layout.protect(&own.join("gitdir"), Mount::ReadOnly);
    } else if let Some(top) = repository_out_of_sight(layout) {
        layout.notices.push(format!(
            "git does not work here, since the project belongs to the repository in {}, which the \
             sandbox does not show. The user can add that to terminal.confined_writable.",
            top.display()
        ));
    }
    for Repository { root, config } in repositories {
        let dot_git = root.join(".git");
        if dot_git.is_file() {
            layout.protect(&dot_git, Mount::ReadOnly);
        } else if dot_git.is_dir() {
            protect_directory(layout, &dot_git, config);
        }
        config.files().for_each(|file| layout.protect(file, Mount::ReadOnly));
        for file in config.includes(&options.home) {
            layout.reserve(&file, NO_SETTINGS, Mount::ReadOnly);
        }
        if let Some(hooks) = config.get("core.hookspath").filter(|_| dot_git.exists()) {
            let hooks = root.join(expand(hooks, &options.home));
            // husky's `_` runs the scripts beside it.
            protect_hooks(
                layout,
                hooks.parent().filter(|_| hooks.ends_with("_")).unwrap_or(&hooks),
            );
        }
    }
}

fn repository_out_of_sight(layout: &Layout) -> Option<PathBuf> {
    let mut tops = layout.project.ancestors().take_while(|it| **it != layout.home);
    let top = tops.find(|it| it.join(".git/HEAD").exists())?;
    (!layout.is_visible(top)).then(|| top.into())
}

/// A hidden file looks changed or deleted to git, and its commits are not hidden.
pub fn tell_of_tracked_secrets(layout: &mut Layout, repositories: &[Repository]) {
    for Repository { root, .. } in repositories {
        let inside =
            layout.hidden().filter(|it| it.exists()).filter_map(|it| it.strip_prefix(root).ok());
        let inside = Vec::from_iter(inside.map(|it| it.to_string_lossy().into_owned()));
        let index = inside
            .first()
            .and_then(|_| read(&root.join(".git/index"), 256 << 20))
            .unwrap_or_default();
        // In the index, a path follows its length, whose first byte is nearly always 0.
        let is_tracked = |path: &&String| {
            memchr::memmem::find_iter(&index, path).any(|at| {
                at >= 2
                    && index[at - 2] == 0
                    && matches!(index.get(at + path.len()), Some(0 | b'/'))
            })
        };
        layout.notices.extend(inside.iter().filter(is_tracked).map(|path| {
            format!(
                "The sandbox hides {path}, but git tracks it, so its committed content is readable \
                 and git takes it for changed. Add files by name, and do not use `commit -a` or `stash`."
            )
        }));
    }
}

fn protect_directory(layout: &mut Layout, directory: &Path, config: &Config) {
    if directory.is_symlink() {
        layout.protect(directory, Mount::Writable);
    }
    if directory.join("objects").exists() {
        protect_hooks(layout, &directory.join("hooks"));
        layout.protect(&directory.join("config"), Mount::ReadOnly);
    }
    layout.reserve(&directory.join("commondir"), SAME_DIRECTORY, Mount::ReadOnly);
    if config.get("extensions.worktreeconfig").is_some() {
        layout.reserve(&directory.join("config.worktree"), NO_SETTINGS, Mount::ReadOnly);
    }
    for other in children(&directory.join("worktrees")).chain([directory.join("modules")]) {
        if other.exists() {
            layout.protect(&other, Mount::ReadOnly);
        }
    }
}

fn protect_hooks(layout: &mut Layout, hooks: &Path) {
    if real(hooks) == layout.project {
        let why = "git's hooks are not protected, since core.hooksPath is the project itself.";
        return layout.notices.push(why.into());
    }
    if layout.is_writable(&real(hooks)) {
        let _ = fs::create_dir_all(real(hooks));
    }
    layout.protect(hooks, Mount::ReadOnly);
    for hook in children(hooks) {
        layout.protect(&real(&hook), Mount::ReadOnly);
    }
}

/// The project's own directory in its repository, and that repository's. The repository must point
/// back, since a command could have written the project's `.git`.
fn linked_worktree(project: &Path) -> Option<(PathBuf, PathBuf)> {
    let named_in = |file: &Path| {
        let text = String::from_utf8(read(file, 8192)?).ok()?;
        fs::canonicalize(
            file.with_file_name("").join(text.trim_start_matches("gitdir: ").trim_end()),
        )
        .ok()
    };
    let own = named_in(&project.join(".git"))?;
    let common = own.parent().filter(|it| it.ends_with("worktrees"))?.parent()?.to_owned();
    let is_known =
        named_in(&own.join("gitdir"))? == project.join(".git") && common.join("objects").is_dir();
    is_known.then_some((own, common))
}
