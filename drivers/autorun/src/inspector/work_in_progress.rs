//! The files in which git keeps work in progress: the index, and the steps of a rebase. git writes
//! them all the time, so they are disarmed only if they have certain dangerous contents.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gix_index::State;

use super::{Inspector, Mode};
use crate::files::{self, Content, Version};
use crate::index::{is_safe_path, read_index};
use crate::known::{Cover, ProjectState, is_named};

/// The largest index that is read.
const MAX_INDEX: u64 = 1 << 30;

impl ProjectState {
    pub(super) fn is_an_index(&self, path: &Path) -> bool {
        let is_shared =
            path.file_name().is_some_and(|it| it.as_bytes().starts_with(b"sharedindex."));
        (is_named(path, "index") || is_shared) && self.is_repository(path.parent())
    }

    pub(super) fn is_of_a_rebase(&self, path: &Path) -> bool {
        let dir = path.parent().filter(|it| it.ends_with("rebase-merge"));
        (path.ends_with("git-rebase-todo") || path.ends_with("strategy"))
            && self.is_repository(dir.and_then(Path::parent))
    }
}

impl Inspector {
    /// Judges an index or a rebase file, unless it has not changed since it was last seen.
    pub(super) fn judge_if_changed(&mut self, path: &Path) {
        let Ok(about) = path.symlink_metadata() else { return };
        let stamp = Content::Other(about.ino(), about.ctime(), about.ctime_nsec());
        if self.judged.insert(path.into(), stamp.clone()) == Some(stamp.clone()) {
            return;
        }
        self.has_polled_files |= !self.events.watch_file(path) && path.exists();
        if self.mode == Mode::Survey {
            // Record the version, so that the sweeper also knows that this file is the owner's.
            let version = Version { content: stamp, mode: 0, owner: (about.uid(), about.gid()) };
            self.known.versions.insert(path.into(), version);
        } else if self.known.versions.get(path.as_os_str()).is_none_or(|it| it.content != stamp) {
            self.in_progress.insert(path.into());
            if self.known.is_an_index(path) {
                self.judge_index(path, false);
            }
        }
    }

    /// Disarms an index that has unsafe paths. git trusts those paths, so `git status` would enter
    /// a "submodule" outside the work tree, where the watch cannot see. Unless `is_final` is set,
    /// an index that cannot be parsed is left alone, since it may be half written.
    ///
    /// Returns the index if the sandbox wrote it and it was not disarmed.
    fn judge_index(&mut self, path: &Path, is_final: bool) -> Option<State> {
        if self.is_the_owners() {
            return None;
        }
        let about = path.symlink_metadata().ok()?;
        if !about.is_symlink() && about.len() <= MAX_INDEX {
            let content = files::read_through_links(path, MAX_INDEX)?;
            let index = read_index(&content);
            let is_safe = match &index {
                Some(index) => index.entries().iter().all(|it| is_safe_path(it.path(index))),
                None => !is_final || !content.starts_with(b"DIRC"),
            };
            if is_safe {
                return index;
            }
        }
        self.disarm(path, &files::read(path)?);
        None
    }

    /// Checks the indexes and rebase files that were written. It is called when a command has
    /// ended.
    pub fn judge_work_in_progress(&mut self) {
        for path in std::mem::take(&mut self.in_progress) {
            if self.known.is_of_a_rebase(&path) {
                self.judge_rebase(&path);
            } else if let Some(index) = self.judge_index(&path, true)
                && let Some(repository) = path.parent().filter(|_| is_named(&path, "index"))
            {
                self.report_stuck_files(repository, &index);
            }
        }
    }

    /// Removes the `exec` steps of a stopped rebase, which the owner's `git rebase --continue`
    /// would run.
    fn judge_rebase(&mut self, path: &Path) {
        let Some(found) = files::read(path).filter(|_| !self.is_the_owners()) else { return };
        let Content::File(text) = &found.content else { return self.disarm(path, &found) };
        if path.ends_with("strategy") {
            // git runs `git-merge-NAME`. If the name has a slash, that is a file in the project.
            return if text.contains(&b'/') {
                self.disarm(path, &found)
            };
        }
        let runs = |line: &&[u8]| {
            matches!(
                line.trim_ascii_start().split(u8::is_ascii_whitespace).next(),
                Some(b"x" | b"exec")
            )
        };
        let kept =
            Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n').filter(|line| !runs(line)))
                .concat();
        if kept != *text {
            let place = self.aside.copy(path, &found);
            match self.retry_with_permission(path, |_| files::overwrite(path, &kept)) {
                Ok(()) => self
                    .disarmed
                    .push((format!("{} has lost its `exec` steps", self.shown(path)), place)),
                Err(why) => self.report_failure(path, &why),
            }
        }
    }

    /// Reports the covered files that git failed to update. git carries on after such a failure,
    /// updates the index, and may exit with 0. The file's index entry then has no timestamps, so
    /// this finds it even if the command hid git's output.
    fn report_stuck_files(&mut self, repository: &Path, index: &State) {
        let tops = self.known.work_trees_of(repository);
        for top in Vec::from_iter(tops) {
            let stuck = self.stuck_files(repository, &top, index);
            if !stuck.is_empty() {
                self.notices.push(format!(
                    "git could not change {}, which programs on the user's machine run by \
                     themselves. The rest of its work is done, and it shows the old content as \
                     a change: leave that out of commits. To leave this commit, use `git \
                     checkout --force`. {}",
                    stuck.join(", "),
                    self.remedy
                ));
            }
        }
    }

    fn stuck_files(&mut self, repository: &Path, top: &Path, index: &State) -> Vec<String> {
        let is_filled = |it: &&Path| it.read_dir().map_or(true, |mut it| it.next().is_some());
        let covered =
            self.known.covers.values().map(Cover::path).filter(|it| !it.starts_with(repository));
        let covered =
            Vec::from_iter(covered.filter(is_filled).filter_map(|it| it.strip_prefix(top).ok()));
        let mut stuck = Vec::new();
        for place in covered {
            for entry in
                index.prefixed_entries(place.as_os_str().as_bytes().into()).unwrap_or_default()
            {
                let path = Path::new(OsStr::from_bytes(entry.path(index)));
                let is_left_out = entry.flags.contains(gix_index::entry::Flags::SKIP_WORKTREE);
                let holds_it = || {
                    files::read_through_links(&top.join(path), 1 << 20).is_some_and(|content| {
                        let mut hasher = gix_hash::hasher(entry.id.kind());
                        hasher.update(format!("blob {}\0", content.len()).as_bytes());
                        hasher.update(&content);
                        hasher.try_finalize().is_ok_and(|id| id == entry.id)
                    })
                };
                if path.starts_with(place)
                    && entry.stat.mtime.secs == 0
                    && !is_left_out
                    && !holds_it()
                    && self.told.insert(format!("{} {}", top.join(path).display(), entry.id))
                {
                    stuck.push(path.display().to_string());
                }
            }
        }
        stuck.truncate(8);
        stuck
    }
}
