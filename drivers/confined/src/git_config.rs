//! The user's git settings that the sandbox gets.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use errand_autorun::git_config::{self, Name, Setting, is_in, path_in};
use errand_core::is_secret;

use crate::environment::has_a_password;
use crate::git::Repository;
use crate::home::Home;
use crate::layout::{Layout, Mount, OWN, real};
use crate::options::Options;

/// The sections that the sandbox gets. Others may hold credentials, or name desktop programs.
const SECTIONS: &str = "add advice alias am apply attr author blame branch checkout clean clone color \
    column commit committer core diff feature fetch filter format gc grep hook i18n index init lfs log \
    mailmap merge notes pack protocol pull push rebase remote repack rerere revert safe stash status \
    submodule tag trailer transfer url user versionsort worktree";
/// These need the host's own files or sockets. A template's hooks would only be disarmed.
const LEFT_OUT: &str = "core.sshcommand core.askpass core.editor core.pager core.fsmonitor \
    core.excludesfile init.templatedir";
/// The settings that name a file that git needs.
const FILES: &str =
    "core.hookspath core.attributesfile commit.template mailmap.file blame.ignorerevsfile";
const SIGNING: &str = "commit.gpgsign tag.gpgsign tag.forcesignannotated push.gpgsign";

/// Other work trees are absent and their records read-only, so `git gc` must leave those alone.
const BESIDE_OTHERS: &str = "[gc]\n\treflogExpire = never\n\treflogExpireUnreachable = never\n\
    \tworktreePruneExpire = never\n";
const UNSIGNED: &str = "The user signs commits, and the sandbox does not have the key, so those that \
    are made here are not signed. The user can sign them afterwards with `git rebase --force-rebase`, \
    or list the key in terminal.confined_readable.";

pub struct UserConfig<'a> {
    options: &'a Options,
    /// The directory that the sandbox has at [`OWN`].
    shown: &'a Path,
    /// All of the user's settings, whatever their conditions.
    all: Vec<Setting>,
    files_left: usize,
}

impl<'a> UserConfig<'a> {
    pub fn read(options: &'a Options, shown: &'a Path) -> Self {
        let files = git_config::files_of_the_user(&options.settings, &options.home);
        let all =
            files.iter().flat_map(|it| git_config::read_with_includes(it, &options.home)).collect();
        Self { options, shown, all, files_left: 100 }
    }

    fn last(&self, form: &str) -> Option<&[u8]> {
        self.all.iter().rfind(|it| it.0.form() == form).map(|it| &it.1[..])
    }

    /// Shows the files that the settings name, and the harmless part of each file that the
    /// repository includes from outside the project.
    pub fn show_files(
        &mut self,
        layout: &mut Layout,
        repository: Option<&Repository>,
    ) -> io::Result<()> {
        let Options { home, .. } = self.options;
        let own = repository
            .map(|it| git_config::read_with_includes(&it.common.join("config"), home))
            .unwrap_or_default();
        let named =
            self.all.iter().filter(|it| is_in(FILES, &it.0.form())).map(|it| path_in(&it.1, home));
        let usual = self.options.directory("XDG_CONFIG_HOME", ".config").join("git/attributes");
        for path in named.chain([usual]).filter(|it| it.is_absolute()) {
            layout.offer(&path, self.options);
        }
        for (index, (name, value)) in own.iter().enumerate() {
            let path = real(&path_in(value, home));
            let is_absent =
                matches!(layout.at(&path), None | Some(Mount::Private(_))) && path.exists();
            // An earlier session may have been allowed to write the repository's config. So show
            // the directory only if it really holds hooks.
            let holds_hooks = || {
                ["pre-commit", "commit-msg", "pre-push", "prepare-commit-msg"]
                    .iter()
                    .any(|it| path.join(it).exists())
            };
            if is_absent && name.form() == "core.hookspath" && path.is_absolute() && holds_hooks() {
                layout.offer(&path, self.options);
            } else if is_absent && name.is_include() && path.is_file() {
                let (copy, settings) =
                    (self.shown.join(format!("included-{index}")), self.harmless(layout, &path)?);
                fs::write(&copy, git_config::print(&settings))?;
                layout.mounts.insert(path, Mount::Elsewhere(copy));
            }
        }
        Ok(())
    }

    /// Whether the user has shown the sandbox the key that signs commits.
    fn can_sign(&self, layout: &Layout) -> bool {
        let key = match self.last("gpg.format") {
            Some(b"ssh") => {
                path_in(self.last("user.signingkey").unwrap_or_default(), &self.options.home)
            }
            _ => self.options.directory("GNUPGHOME", ".gnupg"),
        };
        let key = real(&if key.extension().is_some_and(|it| it == "pub") {
            key.with_extension("")
        } else {
            key
        });
        layout.listed.iter().any(|it| key.starts_with(it) && *it != layout.home)
    }

    /// Returns the settings of a file that the sandbox may have. A conditional include is written
    /// to a file of its own, so that git evaluates the condition for each repository, as it does
    /// outside.
    fn harmless(&mut self, layout: &mut Layout, file: &Path) -> io::Result<Vec<Setting>> {
        let (mut given, can_sign) = (Vec::new(), self.can_sign(layout));
        for (mut name, value) in git_config::read(file) {
            let (form, text) = (name.form(), String::from_utf8_lossy(&value));
            let subsection =
                String::from_utf8_lossy(name.subsection.as_deref().unwrap_or_default());
            let has_a_secret = is_secret(&name.key) && name.section != "author"
                || has_a_password(&text)
                || has_a_password(&subsection)
                || matches!(&*name.section, "alias" | "filter" | "hook")
                    && is_secret(&text.replace("author", ""));
            let is_about_signing =
                name.section == "gpg" || form == "user.signingkey" || is_in(SIGNING, &form);
            if name.is_include() && self.files_left > 0 {
                self.files_left -= 1;
                let copy = format!("git-{}", self.files_left);
                let settings = self.harmless(
                    layout,
                    &file.with_file_name("").join(path_in(&value, &self.options.home)),
                )?;
                let Some(condition) = &mut name.subsection else {
                    given.extend(settings);
                    continue;
                };
                if let Some(at) = condition.windows(3).position(|it| it == b":./") {
                    condition.splice(
                        at + 1..at + 3,
                        real(file).with_file_name("").as_os_str().as_bytes().iter().copied(),
                    );
                }
                fs::write(self.shown.join(&copy), git_config::print(&settings))?;
                given.push((name, format!("{OWN}/{copy}").into()));
            } else if is_about_signing && !can_sign {
                let signs =
                    form == "commit.gpgsign" && !is_in("false no off 0", &text.to_lowercase());
                if signs && !layout.notices.iter().any(|it| it == UNSIGNED) {
                    layout.notices.push(UNSIGNED.into());
                }
            } else if is_about_signing
                || is_in(SECTIONS, &name.section) && !is_in(LEFT_OUT, &form) && !has_a_secret
            {
                given.push((name, value));
            }
        }
        Ok(given)
    }

    /// Writes `~/.gitconfig`, and the session's own settings, which that includes.
    pub fn give(
        mut self,
        layout: &mut Layout,
        home: &Home,
        top: &Path,
        is_beside_others: bool,
    ) -> io::Result<()> {
        let mut settings = Vec::new();
        for file in git_config::files_of_the_user(&self.options.settings, &self.options.home) {
            settings.extend(self.harmless(layout, &file)?);
        }
        let include = Name { section: "include".into(), subsection: None, key: "path".into() };
        settings.push((include, format!("{OWN}/gitconfig").into()));
        home.give(layout, &layout.home.join(".gitconfig"), &git_config::print(&settings))?;
        let more = if is_beside_others { BESIDE_OTHERS } else { "" };
        fs::write(
            self.shown.join("gitconfig"),
            format!("[core]\n\texcludesFile = {OWN}/gitignore\n{more}"),
        )?;
        fs::write(self.shown.join("gitignore"), self.ignored(layout, top))
    }

    /// Builds the sandbox's global ignore file. It has the user's own patterns, the hidden files
    /// (which git could not add), and the empty mount points (which `git clean` and `git stash -u`
    /// could not remove).
    fn ignored(&self, layout: &Layout, top: &Path) -> Vec<u8> {
        let usual = || self.options.directory("XDG_CONFIG_HOME", ".config").join("git/ignore");
        let own =
            self.last("core.excludesfile").map_or_else(usual, |it| path_in(it, &self.options.home));
        let is_safe =
            own.is_absolute() && own.is_file() && !layout.passes_a_writable_directory(&own);
        let mut ignored = if is_safe { fs::read(own).unwrap_or_default() } else { Vec::new() };
        let is_empty = |path: &&PathBuf| {
            path.starts_with(top) && path.read_dir().is_ok_and(|mut it| it.next().is_none())
        };
        let escaped = |path: &Path| {
            Some(
                path.strip_prefix(top)
                    .ok()?
                    .to_string_lossy()
                    .replace('\\', r"\\")
                    .replace('[', r"\["),
            )
        };
        let paths = layout
            .hidden()
            .chain(layout.mounts.keys().filter(is_empty))
            .filter_map(|it| escaped(it))
            .filter(|it| !it.is_empty());
        let patterns = self.options.hidden_patterns.iter().filter_map(|it| {
            Some(Path::new(&escaped(&it.base)?).join(&it.rest).display().to_string())
        });
        ignored.extend(paths.chain(patterns).flat_map(|it| format!("\n/{it}\n").into_bytes()));
        ignored
    }
}
