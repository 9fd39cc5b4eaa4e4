//! Judges one protected file: it is harmless, or the owner's, or it is disarmed.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::{Depth, Inspector, Mode};
use crate::files::{self, Content, Version, real};
use crate::known::Kind;
use crate::{harmless, table};

/// How many files one notice names.
const MAX_NAMED: usize = 6;

impl Inspector {
    pub(super) fn judge(&mut self, path: &Path, is_link: bool) {
        let is_in_progress = self.known.is_an_index(path) || self.known.is_of_a_rebase(path);
        if is_in_progress && self.mode != Mode::Plan {
            return self.judge_if_changed(path);
        }
        let Some(kind) = self.known.kind(path, is_link) else { return };
        let is_covered = kind == Kind::Command && self.known.is_covered(path);
        if is_covered {
            if is_link {
                self.protect_the_target_of(path);
            }
            return;
        }
        self.has_polled_files |= !self.events.watch_file(path) && path.symlink_metadata().is_ok();
        let Some(found) = files::read(path) else {
            self.judged.remove(path);
            return;
        };
        if self.judged.insert(path.into(), found.content.clone()).as_ref() == Some(&found.content) {
            return;
        }
        let is_known =
            self.known.versions.get(path.as_os_str()).is_some_and(|it| it.content == found.content);
        let is_harmless = match (kind, &found.content) {
            (Kind::Config, Content::File(_)) if !is_known => return self.judge_config(path, found),
            (Kind::Config, _) if is_known => return self.refresh_stage(path),
            (Kind::Pointer, content) => self.record_pointer(path, content, is_known),
            // An empty file is about to be written, and the watch will see that.
            (_, Content::File(content)) if content.is_empty() || harmless::is_lfs_hook(content) => {
                true
            }
            (_, content) => {
                let original = self.known.original_of(path).and_then(|it| files::read(&it));
                // A file that is protected in any directory is still the owner's after its
                // directory moves.
                let is_the_same = |(other, it): (&OsString, &Version)| {
                    Path::new(other).file_name() == path.file_name() && it.content == *content
                };
                let has_moved =
                    path.file_name().is_some_and(|it| table::counts_anywhere(it.as_bytes()))
                        && self.known.versions.iter().any(is_the_same);
                is_known || has_moved || original.is_some_and(|it| it.content == *content)
            }
        };
        // Even a harmless pointer is kept, so that it can be put back.
        let is_worth_keeping = !is_harmless || kind == Kind::Pointer && !is_known;
        if is_worth_keeping && (self.is_the_owners() || self.known.is_covered(path)) {
            self.adopt(path, kind, found);
        } else if !is_harmless {
            self.disarm(path, &found);
        }
    }

    /// Accepts a file as the owner's version, and protects the paths that it refers to.
    pub(super) fn adopt(&mut self, path: &Path, kind: Kind, found: Version) {
        match kind {
            Kind::Config => self.note_named_files(path),
            Kind::Pointer => _ = self.record_pointer(path, &found.content, true),
            // A hook may run the files beside it, and the project's hook manager.
            Kind::Command => {
                if let Some(hooks) = path.ancestors().take(2).find(|it| self.known.is_hooks_dir(it))
                {
                    self.add_place(hooks);
                    self.has_new_links = true;
                }
            }
        }
        if kind != Kind::Pointer && matches!(found.content, Content::Link(_)) {
            self.protect_the_target_of(path);
        }
        if self.known.versions.insert(path.into(), found).is_none() && self.mode == Mode::Watch {
            self.presumed.insert(path.into());
        }
        self.has_unsaved_state = true;
    }

    fn protect_the_target_of(&mut self, link: &Path) {
        let Ok(target) = link.read_link() else { return };
        let target = link.with_file_name("").join(target);
        if self.known.is_under_protected_root(link)
            || self.known.is_hooks_dir(link)
            || !target.is_dir()
        {
            return self.add_place(&target);
        }
        // The link is only an ancestor of protected paths. Protect those paths under its target,
        // and not the whole target.
        let behind =
            self.known.places.iter().filter_map(|it| Path::new(it).strip_prefix(link).ok());
        let mut behind = Vec::from_iter(behind.map(|rest| target.join(rest)));
        let names = target.read_dir().into_iter().flatten().flatten().map(|it| it.file_name());
        behind.extend(
            names
                .filter(|name| self.known.is_protected_root(&link.join(name)))
                .map(|name| target.join(name)),
        );
        behind.iter().for_each(|place| self.add_place(place));
    }

    /// Protects a path that need not exist, with all under it.
    pub fn add_place(&mut self, path: &Path) {
        let tidy = path.components().fold(PathBuf::new(), |tidy, part| match part {
            Component::ParentDir => real(&tidy).parent().unwrap_or(&tidy).into(),
            _ => tidy.join(part),
        });
        let in_a_real_directory =
            tidy.parent().zip(tidy.file_name()).map(|(dir, name)| real(dir).join(name));
        for place in in_a_real_directory.into_iter().chain([tidy]) {
            if self.known.tops.contains_key(place.as_os_str()) {
                // A whole work tree cannot be protected, so protect each hook that git would run
                // there.
                HOOKS.split_whitespace().for_each(|hook| self.add_place(&place.join(hook)));
            } else if self.known.is_watched(&place)
                && self.known.places.insert(place.clone().into())
            {
                self.record_ancestors(&place);
                let nearest = place.ancestors().skip(1).find(|it| real(it) == *it && it.is_dir());
                self.queue.extend(nearest.map(|dir| (dir.into(), Depth::Notable)));
            }
        }
    }

    pub(super) fn record_ancestors(&mut self, path: &Path) {
        let way = Vec::from_iter(path.ancestors().take_while(|it| self.known.is_watched(it)));
        self.known.on_the_way.extend(way.into_iter().map(Into::into));
        self.has_unsaved_state = true;
    }

    /// Moves a file out of the project, and puts the owner's version back.
    pub(super) fn disarm(&mut self, path: &Path, found: &Version) {
        self.judged.remove(path);
        let taken = self.retry_with_permission(path, |this| this.aside.take(path, found));
        let original = self.known.original_of(path).and_then(|it| files::read(&it));
        match taken {
            Ok(place) => {
                let owners = self.known.versions.get(path.as_os_str()).or(original.as_ref());
                let what = match owners.map(|it| (files::put(path, it), &it.content)) {
                    None => "is not written",
                    Some((Ok(()), Content::File(_) | Content::Link(_))) => "is as it was",
                    Some(_) => "is removed, since the user's version could not be put back",
                };
                self.disarmed.push((format!("{} {what}", self.shown(path)), place));
            }
            Err(why) => self.report_failure(path, &why),
        }
    }

    /// Makes a change. If a command has removed the permissions for it, restores them and retries.
    pub(super) fn retry_with_permission<T>(
        &mut self,
        path: &Path,
        change: impl Fn(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        match change(self) {
            Err(why) if why.kind() == io::ErrorKind::PermissionDenied => {
                self.grant_owner_access(&Vec::from_iter(path.parent().into_iter().chain([path])));
                change(self)
            }
            outcome => outcome,
        }
    }

    pub(super) fn report_failure(&mut self, path: &Path, why: &io::Error) {
        // If the path is gone or has changed its type, an event will follow, so report nothing.
        if path.symlink_metadata().is_ok()
            && real(&path.with_file_name("")) == path.with_file_name("")
        {
            self.notices.push(format!(
                "The sandbox wrote {}, which a program on the user's machine may run by itself, and \
                 errand cannot take it away ({}). The user should remove it before using the project.",
                path.as_os_str().as_bytes().escape_ascii(),
                errand_core::plain_cause(why)
            ));
        }
    }

    /// Formats a path for a notice. A command chose the name, so control characters are replaced.
    pub(super) fn shown(&self, path: &Path) -> String {
        let short = self.known.roots.first().and_then(|root| path.strip_prefix(root).ok());
        let text = short.map_or(path.as_os_str(), Path::as_os_str);
        format!("{:.300}", OsStr::to_string_lossy(text).replace(char::is_control, "?"))
    }

    pub(super) fn report_disarmed(&mut self) {
        let mut disarmed = std::mem::take(&mut self.disarmed);
        disarmed.dedup_by(|one, other| one.0 == other.0);
        let place = match &disarmed[..] {
            [] => return,
            [(_, only)] => only,
            _ => &self.aside.dir,
        };
        let mut all = Vec::from_iter(disarmed.iter().take(MAX_NAMED).map(|it| it.0.clone()));
        all.extend(
            (disarmed.len() > MAX_NAMED)
                .then(|| format!("{} more are the same", disarmed.len() - MAX_NAMED)),
        );
        self.notices.push(format!(
            "Programs on the user's machine run some files of a project by themselves, so errand \
             reverted these changes, made while the sandbox ran: {}. The user can find the changed \
             files in {}. {}",
            all.join("; "),
            place.to_string_lossy().replace(char::is_control, "?"),
            self.remedy
        ));
    }
}

/// The hooks that git runs on the machine of someone who commits, from githooks(5).
const HOOKS: &str = "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit \
    prepare-commit-msg commit-msg post-commit pre-rebase post-checkout post-merge pre-push \
    reference-transaction pre-auto-gc post-rewrite sendemail-validate post-index-change";
