//! git's repositories in the project: their configs, and the files that lead git from one to
//! another.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::{Depth, Inspector, Mode};
use crate::files::{self, Content, Version, real};
use crate::git_config::{self, Changes, Setting};
use crate::harmless::{self, Verdict};
use crate::known::{Kind, identity, is_named};

impl Inspector {
    pub(super) fn add_repository(&mut self, dir: &Path) {
        let Some(own) = identity(dir) else { return };
        if self.known.repositories.insert(dir.into(), own) == Some(own) {
            return;
        }
        (self.has_unsaved_state, self.has_new_links) = (true, true);
        let is_the_same = |it: &(&OsString, &_)| *it.1 == own && it.0 != dir && own.1.is_some();
        if let Some(old) =
            self.known.repositories.iter().find(is_the_same).map(|it| PathBuf::from(it.0))
        {
            self.record_move(&old, dir);
        }
        let Some(top) = dir.parent().filter(|_| is_named(dir, ".git")) else { return };
        self.known.pointers.insert(top.into(), dir.into());
        // If the root is just a directory of repositories, the owner works in each of them.
        let is_gathered =
            top.parent().is_some_and(|it| self.known.is_root(it) && !it.join(".git").exists());
        if is_gathered && self.mode == Mode::Survey {
            self.add_work_tree(top, None);
        }
    }

    /// The owner's files in a repository stay the owner's when its directory is renamed.
    fn record_move(&mut self, old: &Path, new: &Path) {
        let tops = old
            .parent()
            .zip(new.parent())
            .filter(|_| is_named(old, ".git") && is_named(new, ".git"));
        let (old, new) = tops.unwrap_or((old, new));
        let moved = |path: &OsString| {
            Some(new.join(Path::new(path).strip_prefix(old).ok()?).into_os_string())
        };
        let versions =
            self.known.versions.iter().filter_map(|it| Some((moved(it.0)?, it.1.clone())));
        self.known.versions.extend(Vec::from_iter(versions));
        let named = self.known.named.iter().filter_map(|it| Some((moved(it.0)?, it.1.clone())));
        self.known.named.extend(Vec::from_iter(named));
        let places = Vec::from_iter(self.known.places.iter().filter_map(moved));
        places.iter().for_each(|place| self.add_place(place.as_ref()));
    }

    /// Registers the work tree at `top`. If the sandbox made it, `owners` is the top of the owner's
    /// work tree.
    fn add_work_tree(&mut self, top: &Path, owners: Option<&Path>) {
        if self.known.is_watched(top) && !self.known.tops.contains_key(top.as_os_str()) {
            self.known.tops.insert(top.into(), owners.map(Into::into));
            self.queue.push_front((top.into(), Depth::Notable));
            self.has_unsaved_state = true;
        }
    }

    /// Records where a `.git` or `commondir` file points, and returns whether the sandbox may point
    /// it there.
    pub(super) fn record_pointer(
        &mut self,
        path: &Path,
        content: &Content,
        is_the_owners: bool,
    ) -> bool {
        let target = match content {
            Content::Link(target) if is_named(path, ".git") => &target[..],
            Content::File(text) if is_named(path, ".git") => match text.strip_prefix(b"gitdir: ") {
                Some(target) => target,
                // git refuses such a file.
                None => return true,
            },
            Content::File(text) => text,
            _ => return is_the_owners,
        };
        let end = target.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |it| it + 1);
        let (dir, target) = (path.with_file_name(""), OsStr::from_bytes(&target[..end]));
        let dir: PathBuf = dir.components().collect();
        // Another repository of the owner's has settings that errand has not read.
        let is_safe = |this: &mut Self| {
            this.resolve(&dir.join(target))
                .is_some_and(|it| this.known.is_watched(&it) || !it.exists())
        };
        // A `commondir` also moves the refs, which would hide the owner's repository behind
        // another.
        let redirects_the_main = !is_named(path, ".git") && self.known.is_main(&dir);
        if !is_the_owners
            && (redirects_the_main || target.as_bytes().contains(&0) || !is_safe(self))
        {
            return false;
        }
        let target = real(&dir.join(target));
        self.record_ancestors(&target);
        self.known.pointers.insert(dir.into(), target.into());
        self.has_new_links = true;
        true
    }

    /// Resolves a path on the host, and protects its ancestors so that no command can replace one
    /// with a link. Returns `None` if a command could redirect the path to an unwatched place.
    fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let mut reached = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                reached.pop();
                continue;
            }
            reached.push(part);
            if !self.known.is_watched(&reached) {
                let is_out_of_sight = |it: &Path| {
                    self.known.unwatched.iter().any(|dir| it.starts_with(dir))
                        && !self.known.roots.iter().any(|root| Path::new(root).starts_with(it))
                        && !self.known.is_watched(it)
                };
                reached = Some(real(&reached))
                    .filter(|it| !is_out_of_sight(it) && !is_out_of_sight(&reached))?;
            } else if reached.is_symlink() {
                return None;
            } else {
                self.record_ancestors(&reached);
            }
        }
        Some(reached)
    }

    pub(super) fn judge_config(&mut self, path: &Path, found: Version) {
        let Content::File(text) = &found.content else { return };
        // The host may have replaced the file so recently that its event has not arrived yet.
        if self.known.covers.get(path.as_os_str()).is_some_and(|cover| !cover.is_in_place()) {
            self.judged.remove(path);
            return self.check_covers();
        }
        if self.is_the_owners() {
            self.adopt(path, Kind::Config, found);
            return self.refresh_stage(path);
        }
        let owners = self.owners_config(path);
        let (allowed, refused) = self.sort_changes(path, &owners, text);
        if has_an_ambiguous_line(&owners, text) || !refused.is_empty() {
            // Rewrite the file with only the harmless changes. errand's own formatting is
            // unambiguous.
            let tidy = git_config::apply(&owners, &allowed).unwrap_or(owners);
            if tidy != *text {
                match self.retry_with_permission(path, |_| files::overwrite(path, &tidy)) {
                    Ok(()) => self.report_refused_settings(path, &refused, &found),
                    Err(why) => self.report_failure(path, &why),
                }
                self.judged.insert(path.into(), Content::File(tidy));
            }
        }
        self.refresh_stage(path);
    }

    fn owners_config(&self, path: &Path) -> Vec<u8> {
        match self.known.versions.get(path.as_os_str()).map(|it| &it.content) {
            Some(Content::File(text)) => text.clone(),
            _ => Vec::new(),
        }
    }

    /// Splits the changes between two versions of a config into those that a sandbox may make, and
    /// the names of the settings that it may not change.
    fn sort_changes(&mut self, path: &Path, old: &[u8], new: &[u8]) -> (Changes, Vec<String>) {
        let Some(new) = git_config::parse(new) else {
            return (Changes::new(), vec!["settings, since the new content is no config".into()]);
        };
        let (old, owners) = (
            git_config::parse(old).unwrap_or_default(),
            git_config::parse(&self.owners_config(path)).unwrap_or_default(),
        );
        let (mut allowed, mut refused) = (git_config::changes(&old, &new), Vec::new());
        allowed.retain(|name, values| {
            let removed = old.iter().filter(|it| it.0 == *name && !values.contains(&it.1));
            // Refuse a new URL for one of the owner's remotes, since the owner's next push would go
            // there and bypass `egress`. The old name of a renamed remote may be reused.
            let is_in_its_place =
                |it: &&Setting| it.0.form() == "remote.*.url" && it.0.subsection == name.subsection;
            let is_renamed = |it: &Setting| {
                new.iter()
                    .any(|now| now.0.form() == "remote.*.url" && now.0 != it.0 && now.1 == it.1)
            };
            let moves_a_remote = name.section == "remote"
                && name.key.ends_with("url")
                && owners.iter().filter(is_in_its_place).any(|it| !is_renamed(it))
                && values.iter().any(|value| !owners.contains(&(name.clone(), value.clone())));
            let is_allowed = !moves_a_remote
                && removed
                    .into_iter()
                    .all(|it| !matches!(harmless::judge(name, &it.1), Verdict::Harmful))
                && values.iter().all(|value| self.is_harmless(path, harmless::judge(name, value)));
            refused.extend((!is_allowed).then(|| name.to_string()));
            is_allowed
        });
        if path.parent().is_some_and(|it| self.known.is_main(it)) {
            let is_new =
                |value: &&Vec<u8>| value.contains(&b':') && old.iter().all(|it| it.1 != **value);
            let addresses = allowed.iter().filter(|it| harmless::is_an_address(it.0));
            for address in addresses.flat_map(|it| it.1).filter(is_new).take(4) {
                let notice = format!(
                    "The project's git now knows the address {:.200}, which the user's own git may fetch from or push to.",
                    address.escape_ascii().to_string()
                );
                if self.told.insert(notice.clone()) {
                    self.notices.push(notice);
                }
            }
        }
        (allowed, refused)
    }

    fn is_harmless(&mut self, config: &Path, verdict: Verdict) -> bool {
        let repository = config.parent().unwrap_or(config);
        match verdict {
            Verdict::Harmless => true,
            Verdict::Harmful => false,
            Verdict::Repository(path) => {
                let tops = self.known.work_trees_of(repository);
                let starts = Vec::from_iter(tops.chain([repository.into()]));
                // git tries the path with `.git` added too.
                let paths = [path.into(), [path, b".git"].concat()];
                let mut all = starts
                    .iter()
                    .flat_map(|start| paths.iter().map(|it| start.join(OsStr::from_bytes(it))));
                all.all(|it| self.resolve(&it).is_some())
            }
            // git sets this for a submodule, whose git directory is apart from its files.
            Verdict::WorkTree(path) => {
                let top = self.resolve(&repository.join(OsStr::from_bytes(path)));
                !self.known.is_main(repository)
                    && top.is_some_and(|it| self.known.is_watched(&it) && !self.known.is_root(&it))
            }
        }
    }

    fn report_refused_settings(&mut self, config: &Path, refused: &[String], found: &Version) {
        if !refused.is_empty() {
            let names = refused[..refused.len().min(8)].join(", ");
            let place = self.aside.copy(config, found);
            self.disarmed.push((format!("{} keeps its old {names}", self.shown(config)), place));
        }
    }

    /// Applies the harmless changes in the sandbox's copy of each config to the real config.
    pub(super) fn take_over_stages(&mut self) {
        for index in 0..self.stages.len() {
            let (config, copy) =
                (self.stages[index].config.clone(), self.stages[index].copy.clone());
            // The copy may be replaced below. A process that still had it open would then lose the
            // rest of its writes, so watch for finished writes.
            self.events.watch_finished_writes(&copy);
            let (Some(found), Some(Version { content: Content::File(real), .. })) =
                (files::read(&copy), files::read(&config))
            else {
                continue;
            };
            let new = match &found.content {
                // An empty file has just been truncated, and is about to be written.
                Content::File(new) if new.is_empty() || *new == self.stages[index].seen => continue,
                Content::File(new) => new.clone(),
                _ => b"[".into(),
            };
            let old = std::mem::replace(&mut self.stages[index].seen, new.clone());
            let (allowed, refused) = self.sort_changes(&config, &old, &new);
            let is_plain = refused.is_empty() && real == old && !has_an_ambiguous_line(&old, &new);
            let changed = if is_plain { Some(new) } else { git_config::apply(&real, &allowed) };
            if let Some(changed) = changed.filter(|it| *it != real)
                && let Err(why) = files::overwrite(&config, &changed)
            {
                self.notices
                    .push(format!("{} keeps its old settings: {why}.", self.shown(&config)));
            }
            self.report_refused_settings(&config, &refused, &found);
            self.refresh_stage(&config);
        }
    }

    /// Updates the sandbox's copy from the real config, unless the copy has changes that have not
    /// been applied yet.
    pub(super) fn refresh_stage(&mut self, config: &Path) {
        let Some(stage) = self.stages.iter_mut().find(|it| it.config == config) else { return };
        let Some(Content::File(real)) = files::read(config).map(|it| it.content) else { return };
        let is_pending = matches!(files::read(&stage.copy).map(|it| it.content), Some(Content::File(now)) if now != stage.seen);
        if !is_pending && real != stage.seen && files::replace(&stage.copy, &real).is_ok() {
            stage.seen = real;
        }
    }

    /// Notes the files that a config of the owner's includes or runs.
    pub(super) fn note_named_files(&mut self, config: &Path) {
        let home = Path::new(&self.known.home);
        let named = named_files(&git_config::read_with_includes(config, home), home);
        self.known.named.insert(config.into(), named);
        self.has_new_links = true;
    }

    /// Protects, in each work tree, the files that its repository's settings name.
    pub(super) fn protect_named_files(&mut self) {
        let known = &self.known;
        let shared = |dir: &OsString| Path::new(known.pointers.get(dir).unwrap_or(dir)).to_owned();
        let all = Vec::from_iter(
            known
                .pointers
                .iter()
                .map(|(top, own)| (PathBuf::from(top), PathBuf::from(own), shared(own))),
        );
        for (top, own, shared) in all {
            let configs = [shared.join("config"), own.join("config.worktree"), PathBuf::new()];
            let named =
                configs.iter().filter_map(|it| self.known.named.get(it.as_os_str())).flatten();
            let named = Vec::from_iter(named.map(PathBuf::from));
            let hooks = shared.join("hooks");
            let runs_hooks = self.known.is_main(&shared)
                || self.known.places.contains(hooks.as_os_str())
                || self.known.named.get(configs[0].as_os_str()).is_some_and(|it| !it.is_empty());
            if runs_hooks && !self.known.is_repository(Some(&top)) {
                let first = self.known.pointers.iter().find(|it| {
                    Path::new(it.1) == shared && self.known.tops.get(it.0) == Some(&None)
                });
                let owners = first.map(|it| PathBuf::from(it.0)).or_else(|| {
                    self.known.is_main(&shared).then(|| self.known.roots[0].clone().into())
                });
                self.add_work_tree(&top, owners.as_deref());
            }
            // A word in a configured command may not be a path yet, but the sandbox could create
            // it.
            for path in named.iter().map(|it| top.join(it)) {
                self.add_place(&path);
            }
        }
    }
}

fn has_an_ambiguous_line(old: &[u8], new: &[u8]) -> bool {
    let lines = |text| <[u8]>::split(text, |byte| *byte == b'\n');
    let old = HashSet::<_>::from_iter(lines(old));
    // An old line that ends with a backslash would pull a new line into its value.
    lines(new)
        .any(|line| line.ends_with(b"\\") || !old.contains(line) && harmless::is_ambiguous(line))
}

/// The paths that settings make git read or run. A relative one starts at the top of the work tree.
pub fn named_files(settings: &[Setting], home: &Path) -> Vec<OsString> {
    let mut named = Vec::new();
    for (name, value) in settings {
        let path = git_config::path_in(value, home);
        let words = value.split(|byte| b" \t\n\"';&|!=".contains(byte));
        if name.form() == "core.hookspath" {
            // husky's `_` runs the scripts beside it.
            named.push(path.parent().filter(|_| path.ends_with("_")).unwrap_or(&path).into());
        } else if name.is_include() || name.form() == "init.templatedir" {
            named.push(path.into());
        } else if runs_by_itself(&name.form()) {
            let is_a_path = |word: &&[u8]| {
                word.contains(&b'/')
                    || [&b".sh"[..], b".py", b".js", b".rb", b".pl"]
                        .iter()
                        .any(|it| word.ends_with(it))
            };
            let is_plain = |word: &&[u8]| {
                !word.ends_with(b"/") && !word.iter().any(|byte| b"$%*:".contains(byte))
            };
            named.extend(
                words
                    .filter(is_a_path)
                    .filter(is_plain)
                    .map(|word| git_config::path_in(word, home).into()),
            );
        }
    }
    named
}

/// Whether git runs this setting's command during ordinary use.
fn runs_by_itself(form: &str) -> bool {
    const COMMANDS: &str = "core.fsmonitor core.sshcommand core.gitproxy core.askpass core.editor \
        core.pager sequence.editor credential.helper credential.*.helper filter.*.clean \
        filter.*.smudge filter.*.process diff.external diff.*.command diff.*.textconv merge.*.driver \
        hook.*.command gpg.program gpg.*.program interactive.difffilter trailer.*.cmd";
    git_config::is_in(COMMANDS, form)
}
