//! Which files a search covers: globs, hidden names and ignore files.
//!
//! Paths here are absolute bytes with no symlink in them, and a directory's ends with a slash.

use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::glob::{Glob, MAX_GROUPS, as_path, name_of};
use super::misses::Misses;
use errand_contract::{Miss, Places, Result, SearchFilter, SearchMode, SearchRequest};

/// The ignore files of a directory, the strongest first. The last two are git's.
pub(super) const IGNORE_FILES: [&str; 4] =
    [".rgignore", ".ignore", ".gitignore", ".git/info/exclude"];
const FIRST_OF_GIT: usize = 2;
/// How many bytes of an ignore file are read.
pub(super) const MAX_IGNORE_FILE: usize = 1 << 20;

/// What an entry of a directory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    File,
    Dir,
    LinkToDir,
    /// Another symlink, a FIFO, a socket or a device.
    Other,
}

/// An entry's name, and what it is.
pub(super) type Entry = (Vec<u8>, Kind);

/// The ignore files of one directory.
#[derive(Default)]
pub(super) struct IgnoreFiles {
    /// The contents of [`IGNORE_FILES`].
    pub texts: [Vec<u8>; 4],
    /// Whether it holds a `.git`.
    pub is_repository: bool,
}

/// The ignore rules in force in a directory, with ripgrep's precedence.
#[derive(Clone, Default)]
pub(super) struct Rules {
    /// For each of [`IGNORE_FILES`]: its rules, outermost first, with their directory's length.
    kinds: [Vec<(usize, Arc<Gitignore>)>; 4],
    in_repository: bool,
}

impl Rules {
    /// Returns the rules that `root` inherits from the directories above it, given outermost first.
    /// Git's ignore files there count only inside a repository. If the rules ignore `root` or one
    /// of its ancestors, they are dropped: they were not written for its contents, and the caller
    /// named it.
    pub fn above(
        parents: impl IntoIterator<Item = (Vec<u8>, IgnoreFiles)>,
        root: &[u8],
    ) -> Arc<Self> {
        let reach = |rules: Arc<Self>, dir: &[u8]| {
            if !rules.ignore(dir.strip_suffix(b"/").unwrap_or(dir), true) {
                return rules;
            }
            Arc::new(Self { in_repository: rules.in_repository, ..Self::default() })
        };
        let enter = |rules: Arc<Self>, (dir, mut files): (Vec<u8>, IgnoreFiles)| {
            if !rules.in_repository && !files.is_repository {
                files.texts[FIRST_OF_GIT..].fill(Vec::new());
            }
            reach(rules, &dir).enter(&dir, &files)
        };
        reach(parents.into_iter().fold(Arc::default(), enter), root)
    }

    /// Drops all the rules if they ignore everything that `root` could hold, as `*` or `build/*`
    /// does.
    pub fn unless_total(self: Arc<Self>, root: &[u8], entries: &[Entry]) -> Arc<Self> {
        let ignores = |name: &[u8], is_dir| self.ignore(&[root, name].concat(), is_dir);
        let mut visible = entries.iter().filter(|(name, _)| !name.starts_with(b"."));
        // No rule names `\x01`, so it is ignored only by a rule that matches every name.
        let is_total = ignores(b"\x01", false)
            && visible.all(|(name, kind)| ignores(name, *kind == Kind::Dir));
        if is_total { Arc::default() } else { self }
    }

    /// The rules inside `dir`, which is directly in the directory that these are for.
    pub fn enter(self: Arc<Self>, dir: &[u8], files: &IgnoreFiles) -> Arc<Self> {
        if !files.is_repository && files.texts.iter().all(Vec::is_empty) {
            return self;
        }
        let mut rules = Arc::unwrap_or_clone(self);
        if files.is_repository {
            rules.in_repository = true;
            rules.kinds[FIRST_OF_GIT..].fill(Vec::new());
        }
        for (kind, text) in rules.kinds.iter_mut().zip(&files.texts) {
            kind.extend(parse(text).map(|parsed| (dir.len(), Arc::new(parsed))));
        }
        Arc::new(rules)
    }

    pub fn ignore(&self, path: &[u8], is_dir: bool) -> bool {
        let mut files = self.kinds.iter().flat_map(|kind| kind.iter().rev());
        let verdict = files.find_map(|(start, file)| {
            let verdict = file.matched(as_path(path.get(*start..)?), is_dir);
            (!verdict.is_none()).then(|| verdict.is_ignore())
        });
        verdict.unwrap_or(false)
    }
}

fn parse(text: &[u8]) -> Option<Gitignore> {
    if text.is_empty() {
        return None;
    }
    let text = String::from_utf8_lossy(text).replace('\0', "");
    let mut builder = GitignoreBuilder::new(".");
    let lines = text.trim_start_matches('\u{feff}').lines();
    for line in lines.filter(|line| line.matches('{').count() <= MAX_GROUPS) {
        // Skip a line that cannot be parsed, as git does.
        let _ = builder.add_line(None, line);
    }
    builder.build().ok().filter(|parsed| !parsed.is_empty())
}

/// What a request says about which files to search.
pub(super) struct Selection {
    globs: Vec<Glob>,
    excluded: Places,
    skip: Option<SearchFilter>,
    /// What was left out of the search, both here and by the code that reads the files.
    pub misses: Misses,
}

impl Selection {
    pub fn new(request: &SearchRequest) -> Result<Self> {
        let mut globs = Vec::new();
        if request.mode == SearchMode::Names {
            globs.push(Glob::new(&request.pattern, &request.path, "*")?);
        }
        if let Some(glob) = request.glob.as_ref().filter(|glob| !glob.is_empty()) {
            globs.push(Glob::new(glob, &request.path, "")?);
        }
        let (excluded, skip) = (request.excluded.clone(), request.skip.clone());
        Ok(Self { globs, excluded, skip, misses: Misses::default() })
    }

    /// Whether to search the file that the request itself names.
    pub fn admits_named(&self, path: &[u8]) -> bool {
        let miss = if !self.globs.iter().all(|glob| glob.admits(name_of(path), false)) {
            Some(Miss::Glob)
        } else {
            self.skips(path).then_some(Miss::Filtered)
        };
        miss.inspect(|miss| self.misses.entry(*miss, b"", false)).is_none()
    }

    /// Whether to search `path`, which has no slash at its end and lies under the directory that
    /// its first `root` bytes name.
    pub fn admits(&self, rules: &Rules, path: &[u8], root: usize, kind: Kind) -> bool {
        let (name, is_dir) = (name_of(path), matches!(kind, Kind::Dir | Kind::LinkToDir));
        let note = |miss| self.misses.entry(miss, &path[root..], is_dir);
        let is_wanted = self.globs.iter().all(|glob| glob.admits(&path[root..], is_dir));
        if is_wanted && !is_dir {
            self.misses.clear_globs();
        } else if self.misses.suspects_globs() && !self.globs.is_empty() {
            note(Miss::Glob);
            if self.globs.iter().all(|glob| glob.resembles(name)) {
                note(Miss::NearGlob);
            }
        }
        let miss = if !is_wanted {
            return false;
        } else if name.starts_with(b".") && !self.globs.iter().any(|g| g.spells(name, is_dir)) {
            Miss::Hidden
        } else if matches!(kind, Kind::LinkToDir | Kind::Other) {
            Miss::NotRegular
        } else if rules.ignore(path, is_dir) {
            Miss::Ignored
        } else if !is_dir && self.skips(path) {
            Miss::Filtered
        } else {
            return true;
        };
        note(miss);
        false
    }

    pub fn skips(&self, path: &[u8]) -> bool {
        self.excluded.covers(as_path(path))
            || self.skip.as_ref().is_some_and(|skip| skip(&String::from_utf8_lossy(path)))
    }
}
