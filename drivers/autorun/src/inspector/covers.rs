//! Which protected paths are read-only in the sandbox. Only the owner can change those.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Depth, Inspector, Mode};
use crate::known::{Cover, Kind, is_named};

/// Editors and git remove a file before they write its new version.
const TIME_TO_SAVE: Duration = Duration::from_millis(20);

impl Inspector {
    /// Whether a path should get a cover. A path deep in the project gets one only if the owner's
    /// git runs it. A directory that contains a mount cannot be removed, and builds keep their
    /// clones in such deep directories.
    fn needs_cover(&self, path: &Path) -> bool {
        let known = &self.known;
        let is_at_a_root = known.entry(path).is_some_and(|(_, top)| known.is_root(top))
            && known.is_protected_root(path);
        let is_a_roots_pointer = is_named(path, ".git")
            && path.parent().is_some_and(|it| known.is_root(it))
            && path.is_file();
        let is_main_hooks =
            known.is_hooks_dir(path) && path.parent().is_some_and(|it| known.is_main(it));
        let is_in_a_copy = known.original_of(path).is_some();
        let is_named_by_git = known.places.contains(path.as_os_str()) && !is_in_a_copy;
        (is_at_a_root || is_a_roots_pointer || is_main_hooks || is_named_by_git)
            && known.is_watched(path)
            && !known.is_covered(path)
            && !known.holds_a_lifted_path(path)
    }

    pub(super) fn cover_if_due(&mut self, path: &Path) {
        if !self.needs_cover(path) || !self.is_the_owners() {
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
        // Check for activity after mounting, since a command may have written the file until then.
        if let Some(cover) = Cover::of(path)
            && self.sandbox.as_ref().is_some_and(|it| it.cover(path))
            && self.is_the_owners()
        {
            self.known.absent.remove(path.as_os_str());
            self.known.covers.insert(path.into(), cover);
            self.judged.retain(|file, _| {
                !file.starts_with(path) || self.known.kind(file, false) == Some(Kind::Config)
            });
            self.has_unsaved_state = true;
        }
    }

    /// Restores covers that were lost. When the host replaces a file, as editors and `git config`
    /// do, the kernel drops the mount over it. This treats the new file as the owner's, and covers
    /// it.
    pub(super) fn check_covers(&mut self) {
        let is_back = |_: &_, cover: &mut Cover| cover.is_in_place();
        self.known.covers.extend(self.known.absent.extract_if(.., is_back));
        let has_moved = |_: &_, cover: &mut Cover| !cover.is_in_place();
        let moved = Vec::from_iter(self.known.covers.extract_if(.., has_moved));
        if moved.iter().any(|(_, old)| Cover::of(old.path()).is_none()) {
            std::thread::sleep(TIME_TO_SAVE);
        }
        for (name, old) in moved {
            self.has_unsaved_state = true;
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
            } else {
                self.judge(&path, path.is_symlink());
            }
            self.drain();
            (self.mode, self.queue) = (mode, queue);
        }
    }
}
