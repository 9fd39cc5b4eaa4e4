//! Shows the sandbox the repository that its project belongs to, wherever that lies.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use errand_autorun::files::read_through_links;
use errand_autorun::{git_config, ignored_beside, read_index};

use crate::layout::{Layout, Mount, real};

/// The repository that git finds from the project.
pub struct Repository {
    /// The top of its work tree.
    pub top: PathBuf,
    /// The directory with that work tree's index.
    own: PathBuf,
    /// The one with the config and the objects. It differs in a linked work tree.
    pub common: PathBuf,
}

/// Finds the project's repository. One at the home directory, as for dotfiles, does not count.
pub fn find(layout: &Layout) -> Option<Repository> {
    let mut tops = layout
        .project
        .ancestors()
        .take_while(|it| *it == layout.project || !layout.home.starts_with(it));
    let top = tops.find(|it| it.join(".git/HEAD").exists() || it.join(".git").is_file())?;
    let dot_git = top.join(".git");
    if dot_git.is_dir() {
        // A command could have made a link.
        let is_safe = !dot_git.is_symlink() || layout.is_visible(&real(&dot_git));
        return is_safe.then(|| Repository {
            top: top.into(),
            own: real(&dot_git),
            common: real(&dot_git),
        });
    }
    // A command could have written this file too, so the repository must point back.
    let own = named_in(&dot_git)?;
    let common = match own.parent().filter(|it| it.ends_with("worktrees")) {
        Some(all) => {
            all.parent().filter(|_| named_in(&own.join("gitdir")) == Some(dot_git))?.into()
        }
        None => {
            let settings = git_config::read(&own.join("config"));
            let named = settings.iter().rfind(|it| it.0.form() == "core.worktree")?;
            Some(own.clone()).filter(|_| real(&own.join(OsStr::from_bytes(&named.1))) == top)?
        }
    };
    Some(Repository { top: top.into(), own, common })
        .filter(|it| it.common.join("objects").is_dir())
}

/// Reads the path from a git file that holds just one, such as `.git` or `gitdir`.
pub fn path_in(file: &Path) -> Option<PathBuf> {
    let text = read_through_links(file, 8192)?;
    let path = text.strip_prefix(b"gitdir: ").unwrap_or(&text).trim_ascii_end();
    Some(real(&file.with_file_name("").join(OsStr::from_bytes(path))))
}

fn named_in(file: &Path) -> Option<PathBuf> {
    path_in(file).filter(|it| it.exists())
}

impl Repository {
    /// Adds the mounts that git needs. Returns the git directory if this call made it writable.
    pub fn show(&self, layout: &mut Layout) -> Option<PathBuf> {
        // Show the whole work tree, or git would treat every file that it cannot see as deleted.
        if !layout.is_visible(&self.top) {
            layout.show(&self.top, Mount::ReadOnly);
            let ignored = ignored_beside(&self.top, &layout.project).into_iter();
            let ignored = Vec::from_iter(ignored.filter(|it| {
                layout.at(it) == Some(&Mount::ReadOnly)
                    && !layout
                        .listed
                        .iter()
                        .any(|listed| listed.starts_with(it) || it.starts_with(listed))
            }));
            layout.covers.extend(ignored.into_iter().map(|path| (path, Mount::Hidden)));
        }
        let is_closed = !layout.is_writable(&self.common)
            && !layout.listed.iter().any(|it| self.common.starts_with(it));
        is_closed.then(|| layout.show(&self.common, Mount::Writable)).map(|()| self.common.clone())
    }

    /// git would prune the record of a work tree that the sandbox does not show, so those are
    /// read-only. Returns whether there is one.
    pub fn keep_other_work_trees(&self, layout: &mut Layout) -> bool {
        let is_absent = |record: &PathBuf| {
            let tree = path_in(&record.join("gitdir")).unwrap_or_default();
            tree.exists() && !layout.is_writable(&tree) && *record != self.own
        };
        let records = fs::read_dir(self.common.join("worktrees")).into_iter().flatten().flatten();
        let absent = Vec::from_iter(records.map(|it| it.path()).filter(is_absent));
        absent.iter().for_each(|record| layout.protect(record, Mount::ReadOnly));
        !absent.is_empty()
    }

    /// Adds a notice for hidden files that git tracks. git sees such a file as changed or deleted,
    /// and its committed content is still readable.
    pub fn report_tracked_secrets(&self, layout: &mut Layout) {
        let hidden = layout
            .hidden()
            .filter(|it| it.exists())
            .filter_map(|it| it.strip_prefix(&self.top).ok());
        let hidden = Vec::from_iter(hidden.map(Path::to_owned));
        let index =
            hidden.first().and_then(|_| read_through_links(&self.own.join("index"), 1 << 30));
        let Some(index) = index.and_then(|it| read_index(&it)) else { return };
        let is_tracked = |path: &&PathBuf| {
            let entries =
                index.prefixed_entries(path.as_os_str().as_bytes().into()).unwrap_or_default();
            entries
                .iter()
                .any(|entry| Path::new(OsStr::from_bytes(entry.path(&index))).starts_with(path))
        };
        layout.notices.extend(hidden.iter().filter(is_tracked).take(8).map(|path| {
            format!(
                "The sandbox hides {}, but git tracks it, so its committed content is readable \
                 and git takes it for changed. Add files by name, and do not use `commit -a` or `stash`.",
                path.display()
            )
        }));
    }
}
