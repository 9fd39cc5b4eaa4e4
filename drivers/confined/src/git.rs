//! Lets git commit in the sandbox, and keeps commands from the files by which it runs code outside.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::layout::{Layout, Mount, real};
use crate::options::{Options, expand};

/// The user's settings that the sandbox gets. Others may hold credentials.
const COPIED: &[&str] =
    &["user.name", "user.email", "init.defaultbranch", "core.autocrlf", "core.eol", "pull.rebase"];
/// git takes its hooks and config from the directory that `commondir` names. This names the usual one.
const SAME_DIRECTORY: &str = "./\n";
/// How many entries of a writable directory are looked at for repositories of their own.
const MAX_CHILDREN: usize = 500;

/// What `git config --list` says in the project: each setting's file, name and value.
#[derive(Default)]
pub struct Config(Vec<(PathBuf, String, String)>);

impl Config {
    pub async fn read(git: &Path, options: &Options) -> Self {
        let mut command = tokio::process::Command::new(git);
        command.env_clear().current_dir(&options.project).kill_on_drop(true);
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
            Some((
                options.project.join(origin.trim_start_matches("file:")),
                name.into(),
                value.into(),
            ))
        };
        Self(std::iter::from_fn(entry).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|entry| entry.1 == name).map(|entry| &*entry.2)
    }

    /// Writes the private home's settings for git. It ignores hidden files, which git could not add.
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
        fs::write(
            home.join(".gitconfig"),
            text + "[core]\n\texcludesFile = ~/.gitignore_errand\n",
        )?;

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
        for (path, _) in layout.covers.iter().filter(|cover| *cover.1 == Mount::Hidden) {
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

/// Protects the repository of each writable directory, and those directly under it.
pub fn protect(layout: &mut Layout, options: &Options, config: &Config) {
    if let Some((own, common)) = linked_worktree(&layout.project) {
        layout.show(&common, Mount::Writable);
        protect_directory(layout, &common, config);
        layout.mounts.insert(own.clone(), Mount::Writable);
        protect_directory(layout, &own, config);
        layout.protect(&own.join("gitdir"), Mount::ReadOnly);
    }
    for root in options.writable.iter().chain([&options.project]) {
        let children = fs::read_dir(root).into_iter().flatten().flatten().take(MAX_CHILDREN);
        for dot_git in
            children.map(|child| child.path()).chain([root.clone()]).map(|it| it.join(".git"))
        {
            if dot_git.is_file() {
                layout.protect(&dot_git, Mount::ReadOnly);
            } else if dot_git.is_dir() {
                protect_directory(layout, &dot_git, config);
            }
        }
    }
    for (file, _, _) in &config.0 {
        layout.protect(file, Mount::ReadOnly);
    }
    if let Some(hooks) = config.get("core.hookspath") {
        let hooks = layout.project.join(expand(hooks, &options.home));
        // husky's `_` runs the scripts beside it.
        protect_hooks(layout, hooks.parent().filter(|_| hooks.ends_with("_")).unwrap_or(&hooks));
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
        layout.reserve(&directory.join("config.worktree"), "# Kept by errand.\n", Mount::ReadOnly);
    }
    for others in
        ["modules", "worktrees"].map(|name| directory.join(name)).iter().filter(|it| it.exists())
    {
        layout.protect(others, Mount::ReadOnly);
    }
}

fn protect_hooks(layout: &mut Layout, hooks: &Path) {
    if layout.is_writable(&real(hooks)) {
        let _ = fs::create_dir_all(real(hooks));
    }
    layout.protect(hooks, Mount::ReadOnly);
    for hook in fs::read_dir(hooks).into_iter().flatten().flatten().take(MAX_CHILDREN) {
        layout.protect(&real(&hook.path()), Mount::ReadOnly);
    }
}

/// The project's own directory in its repository, and that repository's. The repository must point
/// back, since a command could have written the project's `.git`.
fn linked_worktree(project: &Path) -> Option<(PathBuf, PathBuf)> {
    let named_in = |file: &Path| {
        file.metadata().ok().filter(|it| it.is_file() && it.len() < 8192)?;
        let text = fs::read_to_string(file).ok()?;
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
