//! Which files a search covers: globs, hidden names and ignore files.
//!
//! Paths here are absolute bytes with no symlink in them, and a directory's ends with a slash.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use globset::{GlobBuilder, GlobSet};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::{SearchFilter, SearchMode, SearchRequest};
use crate::{Error, ErrorKind, Result};

/// The ignore files of a directory, the strongest first. The last two are git's.
pub(crate) const IGNORE_FILES: [&str; 4] =
    [".rgignore", ".ignore", ".gitignore", ".git/info/exclude"];
const FIRST_OF_GIT: usize = 2;
/// How many bytes of an ignore file are read.
pub(crate) const MAX_IGNORE_FILE: usize = 1 << 20;

pub(super) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The last component of a path that has no slash at its end.
pub(super) fn name_of(path: &[u8]) -> &[u8] {
    &path[memchr::memrchr(b'/', path).map_or(0, |slash| slash + 1)..]
}

/// What a directory says about ignoring.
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
    /// For each of [`IGNORE_FILES`], from the outermost: the length of its directory's path.
    kinds: [Vec<(usize, Arc<Gitignore>)>; 4],
    in_repository: bool,
}

impl Rules {
    /// The rules that the directories above a search's own pass down, from the outermost.
    /// Outside a repository, git's files up there are taken to be strays.
    pub fn above(parents: impl IntoIterator<Item = (Vec<u8>, IgnoreFiles)>) -> Arc<Self> {
        let enter = |rules: Arc<Self>, (dir, mut files): (Vec<u8>, IgnoreFiles)| {
            if !rules.in_repository && !files.is_repository {
                files.texts[FIRST_OF_GIT..].fill(Vec::new());
            }
            rules.enter(&dir, &files)
        };
        parents.into_iter().fold(Arc::default(), enter)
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

    fn ignore(&self, path: &[u8], is_dir: bool) -> bool {
        let mut files = self.kinds.iter().flat_map(|kind| kind.iter().rev());
        let verdict = files.find_map(|(start, file)| {
            let verdict = file.matched(as_path(&path[*start..]), is_dir);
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
    for line in text.trim_start_matches('\u{feff}').lines() {
        // Git too passes over a line that it cannot read.
        let _ = builder.add_line(None, line);
    }
    builder.build().ok().filter(|parsed| !parsed.is_empty())
}

struct Glob {
    set: GlobSet,
    is_negated: bool,
    is_for_path: bool,
    /// What every path that matches starts with.
    prefix: Vec<u8>,
    /// The components that spell a hidden directory, and a hidden file.
    hidden_dirs: GlobSet,
    hidden_files: GlobSet,
}

impl Glob {
    /// A glob for a name gets `lead` put before it.
    fn new(given: &str, root: &str, lead: &str) -> Result<Self> {
        let text = given.strip_prefix('!').unwrap_or(given);
        let is_negated = text.len() < given.len();
        let is_for_path = text.contains('/');
        let text = text.strip_prefix(&format!("{}/", root.trim_end_matches('/'))).unwrap_or(text);
        let text = text.trim_start_matches("./").trim_start_matches('/');
        let whole = match is_for_path {
            true if text.is_empty() || text.ends_with('/') => format!("{text}**"),
            false if !text.starts_with('*') => format!("{lead}{text}"),
            _ => text.to_owned(),
        };
        let invalid = |why: globset::Error| {
            let advice = "write a glob such as *.py, *.{c,h} or src/**/test_*.py";
            Error::new(ErrorKind::Invalid, format!("the glob {given:?}: {}; {advice}", why.kind()))
        };
        // Globs compile by recursion.
        if text.matches('{').count() > 100 {
            return Err(Error::new(ErrorKind::TooLarge, "a glob has over 100 groups: use fewer"));
        }
        let hidden = |components: &str| {
            let dotted = components.split('/').filter(|part| part.starts_with('.') && !is_negated);
            set(dotted).unwrap_or_default()
        };
        let (dirs, name) = text.rsplit_once('/').unwrap_or(("", text));
        let plain = text.find(['*', '?', '[', '{', '\\']).unwrap_or(text.len());
        Ok(Self {
            set: set([whole.as_str()]).map_err(invalid)?,
            is_negated,
            is_for_path,
            prefix: if is_for_path { text[..plain].into() } else { Vec::new() },
            hidden_dirs: hidden(dirs),
            hidden_files: hidden(name),
        })
    }

    fn admits(&self, relative: &[u8], is_dir: bool) -> bool {
        if is_dir && !self.is_negated {
            return relative.starts_with(&self.prefix) || self.prefix.starts_with(relative);
        }
        let subject = if self.is_for_path { relative } else { name_of(relative) };
        self.set.is_match(as_path(subject)) != self.is_negated
    }
}

fn set<'a>(globs: impl IntoIterator<Item = &'a str>) -> Result<GlobSet, globset::Error> {
    let mut set = GlobSet::builder();
    for glob in globs {
        set.add(GlobBuilder::new(glob).literal_separator(true).empty_alternates(true).build()?);
    }
    set.build()
}

/// What a request says about which files to search.
pub(super) struct Selection {
    globs: Vec<Glob>,
    skip: Option<SearchFilter>,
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
        Ok(Self { globs, skip: request.skip.clone() })
    }

    /// Whether to search the file that the request itself names.
    pub fn admits_named(&self, path: &[u8]) -> bool {
        self.globs.iter().all(|glob| glob.admits(name_of(path), false)) && !self.skips(path)
    }

    /// Whether to search `path`, which has no slash at its end and lies under the directory that
    /// its first `root` bytes name.
    pub fn admits(&self, rules: &Rules, path: &[u8], root: usize, is_dir: bool) -> bool {
        let name = name_of(path);
        let spells = |glob: &Glob| {
            let hidden = if is_dir { &glob.hidden_dirs } else { &glob.hidden_files };
            hidden.is_match(as_path(name))
        };
        (!name.starts_with(b".") || self.globs.iter().any(spells))
            && self.globs.iter().all(|glob| glob.admits(&path[root..], is_dir))
            && !rules.ignore(path, is_dir)
            && (is_dir || !self.skips(path))
    }

    fn skips(&self, path: &[u8]) -> bool {
        self.skip.as_ref().is_some_and(|skip| skip(&String::from_utf8_lossy(path)))
    }
}
