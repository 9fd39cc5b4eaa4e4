//! What git's config says on the host, and the part of it that the sandbox gets.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::layout::{Layout, real};
use crate::options::{Options, expand};

/// The user's settings that the sandbox gets. Others may hold credentials.
const COPIED: &[&str] =
    &["user.name", "user.email", "init.defaultbranch", "core.autocrlf", "core.eol", "pull.rebase"];
/// Other worktrees are absent and their records read-only, so `git gc` must leave those alone.
const OWN: &str = "[core]\n\texcludesFile = ~/.gitignore_errand\n[gc]\n\treflogExpire = never\n\
    \treflogExpireUnreachable = never\n\tworktreePruneExpire = never\n";

/// What `git config --list` says in a directory: each setting's file, name and value.
#[derive(Default)]
pub struct Config(Vec<(PathBuf, String, String)>);

impl Config {
    pub async fn read(git: &Path, root: &Path, options: &Options) -> Self {
        let mut command = tokio::process::Command::new(git);
        command.env_clear().current_dir(root).kill_on_drop(true);
        for name in ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"] {
            command.envs(options.settings.variable(name).map(|value| (name, value)));
        }
        let listing = command
            .args(["config", "--list", "--show-origin", "-z"])
            .stdin(std::process::Stdio::null())
            .output();
        let Ok(Ok(output)) = tokio::time::timeout(Duration::from_secs(5), listing).await else {
            return Self::default();
        };
        let text = String::from_utf8_lossy(&output.stdout);
        let mut fields = text.split('\0');
        let entry = || {
            let (origin, setting) = (fields.next()?, fields.next()?);
            let (name, value) = setting.split_once('\n').unwrap_or((setting, "true"));
            Some((root.join(origin.trim_start_matches("file:")), name.into(), value.into()))
        };
        Self(std::iter::from_fn(entry).collect())
    }

    /// The files that settings came from.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|entry| &*entry.0)
    }

    /// The files that it includes, or would if they existed and their conditions held.
    pub fn includes(&self, home: &Path) -> impl Iterator<Item = PathBuf> {
        let is_include = |name: &str| name.starts_with("include") && name.ends_with(".path");
        let includes = self.0.iter().filter(move |entry| is_include(&entry.1));
        includes.map(|(file, _, value)| file.with_file_name("").join(expand(value, home)))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|entry| entry.1 == name).map(|entry| &*entry.2)
    }

    /// Writes the private home's settings for git. It ignores hidden files, which git could not add,
    /// and placeholders.
    pub fn write_into(
        &self,
        home: &Path,
        layout: &Layout,
        options: &Options,
    ) -> std::io::Result<()> {
        let mut text = String::new();
        for (name, value) in
            COPIED.iter().filter_map(|name| Some((name.split_once('.')?, self.get(name)?)))
        {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            text += &format!("[{}]\n\t{} = \"{value}\"\n", name.0, name.1);
        }
        fs::write(home.join(".gitconfig"), text + OWN)?;

        // The project's own config could name any file of the host here.
        let is_of_the_user = |entry: &&(PathBuf, String, String)| {
            entry.1 == "core.excludesfile" && !real(&entry.0).starts_with(&layout.project)
        };
        let named =
            self.0.iter().rfind(is_of_the_user).map(|entry| expand(&entry.2, &options.home));
        let own = named
            .unwrap_or_else(|| options.directory("XDG_CONFIG_HOME", ".config").join("git/ignore"));
        let is_safe =
            own.is_absolute() && own.is_file() && !layout.passes_a_writable_directory(&own);
        let mut ignored = if is_safe { fs::read(own).unwrap_or_default() } else { Vec::new() };
        let placeholders = layout.placeholders.iter().map(|it| real(&it.path));
        for path in layout.hidden().cloned().chain(placeholders) {
            let inside = path.strip_prefix(&layout.project).map(Path::to_string_lossy);
            ignored.extend(
                inside
                    .map(|it| format!("\n/{}\n", it.replace('[', r"\[")))
                    .unwrap_or_default()
                    .bytes(),
            );
        }
        fs::write(home.join(".gitignore_errand"), ignored)
    }
}
