//! Which protected paths are read-only in the sandbox. Only the owner can change those.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Depth, Inspector, Mode};
use crate::files;
use crate::index::read_index;
use crate::known::{Cover, Kind, is_named};

/// Editors and git remove a file before they write its new version.
const TIME_TO_SAVE: Duration = Duration::from_millis(20);

impl Inspector {
    /// What lies deep in the project gets a cover only if the owner's git runs it, since a directory
    /// with a mount in it cannot be removed, and builds keep their clones in such directories.
    fn deserves_a_cover(&self, path: &Path) -> bool {
        let known = &self.known;
        let is_at_a_root =
            known.entry(path).is_some_and(|(_, top)| known.is_root(top)) && known.is_place(path);
        let is_a_roots_pointer = is_named(path, ".git")
            && path.parent().is_some_and(|it| known.is_root(it))
            && path.is_file();
        let is_main_hooks =
            known.is_hooks(path) && path.parent().is_some_and(|it| known.is_main(it));
        let is_in_a_copy = known.original_of(path).is_some();
        let is_named_by_git = known.places.contains(path.as_os_str()) && !is_in_a_copy;
        (is_at_a_root || is_a_roots_pointer || is_main_hooks || is_named_by_git)
            && known.is_watched(path)
            && !known.is_covered(path)
            && !known.holds_a_lifted_path(path)
    }

    pub(super) fn cover_if_due(&mut self, path: &Path) {
        if !self.deserves_a_cover(path) || !self.is_the_owners() {
            return;
        }
        if self.mode == Mode::Plan {
            self.known.covers.extend(Cover::of(path).map(|it| (path.into(), it)));
        } else if self.sandbox.is_none() {
            self.uncovered.push(path.into());
        } else {
            self.cover(path);
        }
    }

    /// Covers what the survey found, now that the sandbox runs.
    pub fn cover_the_rest(&mut self) {
        std::mem::take(&mut self.uncovered).iter().for_each(|path| self.cover_if_due(path));
    }

    fn cover(&mut self, path: &Path) {
        // A command that ran before the mount was there may have written to it.
        if let Some(cover) = Cover::of(path)
            && self.sandbox.as_ref().is_some_and(|it| it.cover(path))
            && self.is_the_owners()
        {
            self.known.absent.remove(path.as_os_str());
            self.known.covers.insert(path.into(), cover);
            self.judged.retain(|file, _| {
                !file.starts_with(path) || self.known.kind(file, false) == Some(Kind::Config)
            });
            self.has_learnt = true;
        }
    }

    /// When the host replaces a file, as editors and `git config` do, the kernel drops the mount that
    /// lay over it. This finds those, takes the new file for the owner's, and covers it.
    pub(super) fn check_covers(&mut self) {
        let is_back = |_: &_, cover: &mut Cover| Cover::of(cover.path()).as_ref() == Some(cover);
        self.known.covers.extend(self.known.absent.extract_if(.., is_back));
        let has_moved = |_: &_, cover: &mut Cover| Cover::of(cover.path()).as_ref() != Some(cover);
        let moved = Vec::from_iter(self.known.covers.extract_if(.., has_moved));
        if moved.iter().any(|(_, old)| Cover::of(old.path()).is_none()) {
            std::thread::sleep(TIME_TO_SAVE);
        }
        for (name, old) in moved {
            self.has_learnt = true;
            let path = PathBuf::from(&name);
            // A command can rename the directory above a mount, and make another in its place.
            if Cover::of(&path).is_none_or(|new| new.parent != old.parent) {
                self.known.absent.insert(name, old);
                self.queue.extend(path.parent().map(|dir| (dir.into(), Depth::Notable)));
                continue;
            }
            let (mode, queue) =
                (std::mem::replace(&mut self.mode, Mode::Survey), std::mem::take(&mut self.queue));
            if !path.is_symlink() {
                self.cover(&path);
            }
            if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                self.queue.push_back((path, Depth::All));
            } else if self.known.kind(&path, false) != Some(Kind::Config) {
                self.judge(&path, path.is_symlink());
            }
            self.drain();
            (self.mode, self.queue) = (mode, queue);
        }
    }

    /// When git cannot write a covered file, it goes on, updates the index, and may exit with 0. The
    /// entry then has no times. This finds such entries, whatever the command showed of git's output.
    pub fn tell_of_stuck_files(&mut self) {
        for repository in std::mem::take(&mut self.indexes) {
            let tops = self
                .known
                .pointers
                .iter()
                .filter(|it| *it.1 == repository)
                .map(|it| PathBuf::from(it.0));
            for top in Vec::from_iter(tops) {
                let stuck = self.stuck_files(&repository, &top);
                if !stuck.is_empty() && !self.is_the_owners() {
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
    }

    fn stuck_files(&mut self, repository: &Path, top: &Path) -> Vec<String> {
        let is_filled = |it: &&Path| it.read_dir().map_or(true, |mut it| it.next().is_some());
        let covered =
            self.known.covers.values().map(Cover::path).filter(|it| !it.starts_with(repository));
        let covered =
            Vec::from_iter(covered.filter(is_filled).filter_map(|it| it.strip_prefix(top).ok()));
        let index = covered
            .first()
            .and_then(|_| files::read_through_links(&repository.join("index"), 1 << 30));
        let Some(index) = index.and_then(|it| read_index(&it)) else { return Vec::new() };
        let mut stuck = Vec::new();
        for place in covered {
            for entry in
                index.prefixed_entries(place.as_os_str().as_bytes().into()).unwrap_or_default()
            {
                let path = Path::new(OsStr::from_bytes(entry.path(&index)));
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
                    && self.stuck.insert((top.join(path), entry.id))
                {
                    stuck.push(path.display().to_string());
                }
            }
        }
        stuck.truncate(8);
        stuck
    }
}
