//! Paths with `*` in a setting.

use std::fs;
use std::path::{Component, Path, PathBuf};

use errand_autorun::files::real;
use globset::{GlobBuilder, GlobMatcher};

#[derive(Clone)]
pub struct Pattern {
    /// The pattern as it is written in the setting.
    pub text: String,
    /// The directories before the first `*`, with links resolved.
    pub base: PathBuf,
    /// What follows them.
    pub rest: String,
    /// Whether it is only a name, which counts in every directory of the project.
    pub is_a_name: bool,
    matcher: GlobMatcher,
}

impl Pattern {
    /// `path` is `text` with `~` expanded.
    pub fn new(text: &str, path: &Path, project: &Path) -> Result<Self, globset::Error> {
        let is_a_name = !text.trim_end_matches('/').contains('/');
        let is_plain =
            |part: &Component| !part.as_os_str().to_string_lossy().contains(['*', '?', '[', '{']);
        let base: PathBuf = path.components().take_while(is_plain).collect();
        let rest: PathBuf = path.components().skip_while(is_plain).collect();
        let rest = format!("{}{}", if is_a_name { "**/" } else { "" }, rest.display());
        let matcher = GlobBuilder::new(&rest).literal_separator(true).build()?.compile_matcher();
        Ok(Self { text: text.into(), base: real(&project.join(base)), rest, is_a_name, matcher })
    }

    pub fn matches(&self, path: &Path) -> bool {
        let is_gits = |rest: &Path| rest.iter().any(|name| name == ".git");
        path.strip_prefix(&self.base)
            .is_ok_and(|rest| self.matcher.is_match(rest) && !is_gits(rest))
    }

    /// What matches now. It enters no link, and no directory that matches.
    pub fn find(&self) -> Vec<PathBuf> {
        let depth =
            if self.rest.contains("**") { usize::MAX } else { self.rest.split('/').count() };
        let (mut found, mut dirs) = (Vec::new(), vec![(self.base.clone(), 1)]);
        while let Some((dir, level)) = dirs.pop() {
            for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                if self.matches(&entry.path()) {
                    found.push(entry.path());
                } else if level < depth
                    && entry.file_name() != ".git"
                    && entry.file_type().is_ok_and(|it| it.is_dir())
                {
                    dirs.push((entry.path(), level + 1));
                }
            }
        }
        found
    }
}
