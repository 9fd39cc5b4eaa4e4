//! Decides which of a copy's changes may reach the project. Nothing in the copy is trusted.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use errand_autorun::{Root, Survey};
use errand_core::Result;
use gix_validate::path::component;

use super::super::git::outer::target_of;
use super::super::store::Store;
use super::super::tree::{Dir, Node, OmitReason, Row, mode_of_dir, why_out};
use super::origin::looks_like_a_cache;
use super::project::Project;
use crate::targets::paths::{inside, join, overlap, split_last};

const PROTECTED: &str = "a program on your machine acts on it by itself";
const LEADS_OUT: &str = "a link that leads out of the project's files";
const IN_A_REPOSITORY: &str = "git would take its directory for a repository";
const CONFIGURES_GIT: [&[u8]; 4] = [b"config", b"config.worktree", b"commondir", b"hooks"];
const NEW_IN_A_CACHE: &str = "it is new in a cache";

/// The copy with no work, the copy now, the project when it was copied, and the project now.
type Sides = [Option<Node>; 4];

/// What the owner has asked for. Paths are absolute.
pub(super) struct ApplyRequest<'a> {
    /// If this is not empty, only changes within these paths are applied.
    pub only: &'a [Vec<u8>],
    /// Whether the owner has confirmed the change at a path that needs confirmation.
    pub confirms: &'a dyn Fn(&[u8]) -> bool,
}

impl ApplyRequest<'_> {
    pub(super) fn wants(&self, path: &[u8]) -> bool {
        self.only.is_empty() || self.only.iter().any(|it| overlap(it, path))
    }
}

#[derive(Default)]
pub(super) struct FilteredChanges {
    /// The copy with only the changes that may be applied.
    pub root: Option<Node>,
    /// The changes that need the owner's confirmation, each with the reason and whether it is
    /// confirmed.
    pub doubtful: Vec<(Vec<u8>, &'static str, bool)>,
    /// The work that can never be applied, and why.
    pub left: Vec<(Vec<u8>, String)>,
    /// The git directories that have changed, as they were and as they are.
    pub repositories: Vec<(Vec<u8>, [Option<Node>; 2])>,
}

/// Decides which of a project's files are protected. The project is surveyed on first use.
pub(super) struct Guard {
    project: errand_autorun::Project,
    survey: OnceCell<Survey>,
}

impl Guard {
    pub(super) fn new(of: &Project) -> Result<Self> {
        let mut project = errand_autorun::Project::new(&of.settings)?;
        project.roots = vec![Root { host: of.top.clone().into(), inside: of.top.clone().into() }];
        project
            .unwatched
            .extend(["node_modules", "target", ".venv"].map(|it| Path::new(&of.top).join(it)));
        // errand reads its own settings from these files the next time that it starts.
        let config = of.settings.boundary.config_file.iter();
        project.files = config.flat_map(|it| [it.clone(), it.with_file_name(".env")]).collect();
        Ok(Self { project, survey: OnceCell::new() })
    }

    pub(super) fn protects(&self, path: &[u8], is_link: bool) -> bool {
        let survey = self.survey.get_or_init(|| Survey::of(&self.project));
        survey.protects(OsStr::from_bytes(path).as_ref(), is_link)
    }
}

/// What is known of the directories above a path.
#[derive(Clone, Copy, Default)]
struct AncestorInfo {
    is_a_cache: bool,
    is_like_a_repository: bool,
}

struct ChangeFilter<'a> {
    store: &'a Store,
    top: &'a [u8],
    /// Where the project's `.git` leads, if that is a file.
    git_dir: Option<Vec<u8>>,
    guard: &'a Guard,
    request: &'a ApplyRequest<'a>,
    found: FilteredChanges,
}

pub(super) fn filter_changes(
    store: &Store,
    (top, guard): (&[u8], &Guard),
    sides: Sides,
    request: &ApplyRequest,
) -> Result<FilteredChanges> {
    let git_dir = store.content(&sides[2], b".git")?.and_then(|it| target_of(top, &it));
    let mut filter =
        ChangeFilter { store, top, git_dir, guard, request, found: FilteredChanges::default() };
    let root = filter.node(top, sides, AncestorInfo::default())?;
    Ok(FilteredChanges { root, ..filter.found })
}

impl ChangeFilter<'_> {
    fn node(&mut self, path: &[u8], sides: Sides, mut above: AncestorInfo) -> Result<Option<Node>> {
        let [base, theirs, ..] = &sides;
        if base == theirs || !self.request.wants(path) {
            return Ok(base.clone());
        } else if sides.iter().any(|it| why_out(it).is_some()) {
            self.not_held(path, &sides);
            return Ok(base.clone());
        }
        let (rows, name, is_top) =
            (self.store.rows(sides.each_ref())?, split_last(path).1, path == self.top);
        if !is_top && (is_dot_git(name) || self.git_dir.as_deref() == Some(path)) {
            self.found.repositories.push((path.into(), [base.clone(), theirs.clone()]));
            return Ok(base.clone());
        } else if above.is_like_a_repository
            && CONFIGURES_GIT.iter().any(|it| name.eq_ignore_ascii_case(it))
        {
            self.leave(path, "git would take it for a repository's config or hooks");
            return Ok(base.clone());
        }
        let (base, theirs) = (base.clone(), with_safe_mode(base, theirs.clone(), is_top));
        let is_dir = |node: &Option<Node>| mode_of_dir(node).is_some();
        let is_empty = rows.iter().all(|it| it.1[1].is_none());
        let is_a_change_itself = [&base, &theirs].iter().any(|it| it.is_some() && !is_dir(it))
            || base.is_none() && is_empty;
        if base == theirs || is_a_change_itself && !self.admits(path, [&base, &theirs], above) {
            return Ok(base);
        }
        // Check the entries of all sides. Otherwise the copy could add just the names that turn one
        // of the owner's directories into a repository.
        let has = |name: &str| rows.iter().any(|it| it.0.eq_ignore_ascii_case(name.as_bytes()));
        above.is_a_cache |= !is_top && looks_like_a_cache(name, has);
        above.is_like_a_repository |=
            has("HEAD") && (has("objects") && has("refs") || has("commondir"));
        let dir = self.entries(path, rows, above)?;
        Ok(match (mode_of_dir(&theirs), mode_of_dir(&base)) {
            (Some(_), None) if dir.is_empty() && !is_empty => base,
            (Some(mode), _) => Some(Node::Dir { mode, hash: self.store.put_dir(&dir)? }),
            (None, Some(mode)) if !dir.is_empty() => {
                if theirs.is_some() {
                    self.leave(path, "a directory that has to stay is in its place");
                }
                Some(Node::Dir { mode, hash: self.store.put_dir(&dir)? })
            }
            (None, _) => theirs,
        })
    }

    fn entries(&mut self, path: &[u8], rows: Vec<Row<4>>, above: AncestorInfo) -> Result<Dir> {
        let unheld = Vec::from_iter(rows.iter().filter(|it| why_out(&it.1[3]).is_some()).cloned());
        let mut dir = Dir::new();
        for (name, mut sides) in rows {
            // On a case-insensitive filesystem, this entry would land in the project's cache.
            let twin = unheld.iter().find(|it| it.0.eq_ignore_ascii_case(&name));
            sides[3] = sides[3].take().or_else(|| twin?.1[3].clone());
            dir.extend(self.node(&join(path, &name), sides, above)?.map(|node| (name, node)));
        }
        Ok(dir)
    }

    fn leave(&mut self, path: &[u8], why: impl Into<String>) {
        self.found.left.push((path.into(), why.into()));
    }

    /// Handles a path that is not held on some side, and so is not applied. It is reported as left
    /// behind, unless nothing is lost, as when a tool rebuilds it.
    fn not_held(&mut self, path: &[u8], sides: &Sides) {
        let [base, theirs, source, ours] = sides.each_ref().map(why_out);
        let why = match (theirs, ours.or(source).or(base)) {
            (Some(OmitReason::Cache), None) if sides[0].is_some() => {
                "the copy has made a cache of it".into()
            }
            (Some(OmitReason::Cache | OmitReason::Special), _) => return,
            (Some(why), _) => {
                format!("no checkpoint holds it: {}", why.reason().unwrap_or_default())
            }
            _ if sides[1].is_none() => return,
            (None, why) => format!(
                "in the project it is {}",
                why.and_then(OmitReason::reason).unwrap_or("kept from the sandbox")
            ),
        };
        self.leave(path, why);
    }

    fn admits(
        &mut self,
        path: &[u8],
        [base, theirs]: [&Option<Node>; 2],
        above: AncestorInfo,
    ) -> bool {
        let target = if let Some(Node::Link(target)) = theirs { Some(target) } else { None };
        let why = match () {
            () if above.is_like_a_repository => IN_A_REPOSITORY,
            // Allow a new empty directory. Clients create theirs as they start, and it does no
            // harm.
            () if base.is_none() && mode_of_dir(theirs).is_some() => return true,
            () if self.guard.protects(path, target.is_some()) => PROTECTED,
            () if target
                .is_some_and(|it| leads_out(inside(path, self.top).unwrap_or_default(), it)) =>
            {
                LEADS_OUT
            }
            () if above.is_a_cache && base.is_none() => NEW_IN_A_CACHE,
            () => return true,
        };
        // Naming a protected directory such as `.vscode` confirms the files in it. Naming `.` or
        // `src` does not.
        let names = |it: &Vec<u8>| {
            it == path
                || why == PROTECTED && inside(path, it).is_some() && self.guard.protects(it, false)
        };
        let is_confirmed = self.request.only.iter().any(names) || (self.request.confirms)(path);
        self.found.doubtful.push((path.into(), why, is_confirmed));
        is_confirmed
    }
}

/// Whether `name` is `.git`, in any spelling that a filesystem may treat as the same.
fn is_dot_git(name: &[u8]) -> bool {
    let options =
        component::Options { protect_windows: false, protect_hfs: true, protect_ntfs: true };
    matches!(component(name.into(), None, options), Err(component::Error::DotGitDir))
}

/// Whether a link at `path`, relative to the top, may lead out of the project or into git's own
/// files. A `..` after a name can lead anywhere, since that name may itself be a link.
fn leads_out(path: &[u8], target: &[u8]) -> bool {
    let mut parts =
        target.split(|byte| *byte == b'/').filter(|it| !matches!(*it, b"" | b".")).peekable();
    let ups = std::iter::from_fn(|| parts.next_if(|it| *it == b"..")).count();
    target.starts_with(b"/")
        || ups > memchr::memchr_iter(b'/', path).count()
        || parts.any(|it| it == b".." || is_dot_git(it))
}

/// Sanitizes the mode of `theirs`: the owner keeps access, nobody else gains write access, and
/// setuid and setgid bits are not introduced.
fn with_safe_mode(base: &Option<Node>, mut theirs: Option<Node>, is_top: bool) -> Option<Node> {
    let old = match base {
        Some(Node::File { mode, .. } | Node::Dir { mode, .. }) => Some(*mode),
        _ => None,
    };
    let (mode, needed) = match &mut theirs {
        Some(Node::File { mode, .. }) => (mode, 0o400),
        Some(Node::Dir { mode, .. }) => (mode, 0o700),
        _ => return theirs,
    };
    let is_alike = mode_of_dir(base).is_some() == (needed == 0o700);
    *mode = match old.filter(|_| is_alike) {
        Some(old) if is_top || old == *mode && (needed == 0o700 || old < 0o1000) => old,
        old => *mode & (0o755 | old.unwrap_or(0) & 0o777) | needed,
    };
    theirs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_stays_inside_only_if_its_own_text_shows_that() {
        for (path, target) in
            [("a", "b"), ("d/a", "../b/./c"), ("d/e/a", "../../b"), ("a", ".github")]
        {
            assert!(!leads_out(path.as_bytes(), target.as_bytes()), "{path} -> {target}");
        }
        for (path, target) in
            [("a", "/etc"), ("a", ".."), ("d/a", "../../b"), ("d/a", "b/../c"), ("a", ".GIT/hooks")]
        {
            assert!(leads_out(path.as_bytes(), target.as_bytes()), "{path} -> {target}");
        }
    }
}
