//! Makes a copy's repositories work independently of the project. Each is complete, and refers to
//! no path on the host.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use errand_autorun::files::{digest, read_through_links};
use errand_autorun::git_config::{self, Name};
use errand_core::Result;

use super::super::copy_record::Kind;
use super::super::git::is_incidental_file;
use super::super::git::outer::target_of;
use super::super::index::Index;
use super::super::neighbours::PRIVATE;
use super::super::site::Site;
use super::super::store::{Hash, Store};
use super::super::tree::{Edit, Node};
use super::host_git::git;
use super::project::{Project, Turn};
use crate::targets::paths::{inside, join, moved, split_last};

const GIT: &[u8] = b".git";
const ALTERNATES: &[u8] = b"objects/info/alternates";
/// Where the project's git objects are mounted in a sandbox that mounts a copy.
const BORROWED: &str = "/dev/.errand/git";

/// The git directories whose objects are borrowed, each with its path in the sandbox.
type Borrowed = Vec<(Vec<u8>, String)>;

pub(super) fn make_standalone(
    turn: &Turn,
    (site, index): (&Site, &Index),
    tree: Hash,
    kind: Kind,
    lacks: &mut Vec<String>,
) -> Result<(Option<Node>, Borrowed)> {
    let (store, top, outer) = (turn.store, &site.roots[0], site.outer.first());
    let mut copy = Copy { store, root: store.first_root(tree)? };
    if let Some(outer) = outer {
        let [common, own] =
            [&outer.common, &outer.dir].map(|it| store.lookup(&site.tops(), tree, it));
        copy.adopt_git_dir(common?, own?.filter(|_| outer.dir != outer.common))?;
    }
    // Maps a git directory to its path in the copy, relative to the copy's top.
    let place = |dir: &[u8]| match outer {
        Some(outer) if dir == outer.common => Some(GIT.to_vec()),
        _ => outer
            .and_then(|it| moved(dir, &it.dir, GIT))
            .or_else(|| Some(inside(dir, top)?.to_vec())),
    };
    let mut borrowed = Vec::new();
    for (dir, folder) in &index.folders {
        let Some(own) = place(dir) else { continue };
        if folder.items.get(GIT).is_some_and(|it| !it.is_dir()) && dir != top {
            let file = store.content(&copy.root, &join(&own, GIT))?;
            if let Some(target) = file.and_then(|it| target_of(dir, &it)) {
                copy.point(&own, &target, place(&target))?;
            }
        }
        if !folder.is_git()
            || own.split(|byte| *byte == b'/').all(|name| name != GIT)
            || !folder.items.contains_key(&b"objects"[..])
            || !copy.has(&join(&own, b"HEAD"))?
        {
            continue;
        }
        let names = store.rows([&store.at(&copy.root, &own)?])?.into_iter().map(|it| it.0);
        let spent = names.filter(|name| is_incidental_file(name) || name == b"worktrees");
        copy.edit(spent.map(|name| (join(&own, &name), None)))?;
        let borrows = Path::new(OsStr::from_bytes(&join(dir, ALTERNATES))).exists();
        if borrows && kind != Kind::Host {
            let remedy = if kind == Kind::Shown {
                ", unless terminal.confined_readable shows them"
            } else {
                ""
            };
            lacks.push(format!(
                "the objects that {} borrows{remedy} (`git repack -a` takes them in)",
                site.show(dir)
            ));
        }
        if kind == Kind::Shown {
            let inside = format!("{BORROWED}/{}", digest(&own));
            copy.change(&join(&own, ALTERNATES), |_| format!("{inside}/objects\n").into())?;
            borrowed.push((dir.clone(), inside));
        }
    }
    if kind == Kind::Sent && copy.has(b".git/HEAD")? {
        copy.give_the_users_settings(turn.project)?;
    }
    Ok((copy.root, borrowed))
}

/// The copy's tree, while its git directories are edited.
struct Copy<'a> {
    store: &'a Store,
    root: Option<Node>,
}

impl Copy<'_> {
    fn has(&self, path: &[u8]) -> Result<bool> {
        Ok(self.store.at(&self.root, path)?.is_some())
    }

    fn edit(&mut self, edits: impl IntoIterator<Item = Edit>) -> Result<()> {
        // Joining a name to the top's empty path leaves a leading slash.
        let tidy = |(path, node): Edit| (path.strip_prefix(b"/").unwrap_or(&path).to_vec(), node);
        self.root = self.store.edit(&self.root, &Vec::from_iter(edits.into_iter().map(tidy)))?;
        Ok(())
    }

    /// Changes a file's content. A missing file is empty.
    fn change(&mut self, path: &[u8], change: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Result<()> {
        let content = change(self.store.content(&self.root, path)?.unwrap_or_default());
        self.edit([(path.into(), Some(self.store.put_file(0o644, &content)?))])
    }

    /// Removes `core.worktree` and `core.bare`, so that git uses the directory whose `.git` leads
    /// here as the work tree.
    fn unpin(&mut self, dir: &[u8]) -> Result<()> {
        self.change(&join(dir, b"config"), |it| {
            git_config::without_core(&it, &["worktree", "bare"]).unwrap_or(it)
        })
    }

    /// Puts a git directory from outside the project at the copy's `.git`. `own` is a linked
    /// worktree's part of it.
    fn adopt_git_dir(&mut self, common: Option<Node>, own: Option<Node>) -> Result<()> {
        let mut edits = vec![(GIT.to_vec(), common)];
        if own.is_some() {
            let of_the_main =
                PRIVATE.split_whitespace().chain(["config.worktree", "info/sparse-checkout"]);
            edits.extend(of_the_main.map(|name| (join(GIT, name.as_bytes()), None)));
            let mut files = self.store.leaves(&own)?;
            files.retain(|name, _| !matches!(&name[..], b"commondir" | b"gitdir" | b"locked"));
            edits.extend(files.into_iter().map(|(name, node)| (join(GIT, &name), Some(node))));
        }
        self.edit(edits)?;
        self.unpin(GIT)
    }

    /// Fixes the `.git` file in `dir`, which points to `target`. `place` is where the copy has that
    /// git directory.
    fn point(&mut self, dir: &[u8], target: &[u8], place: Option<Vec<u8>>) -> Result<()> {
        if split_last(split_last(target).0).1 == b"worktrees" {
            // This is another of the owner's worktrees, so leave it out of the copy.
            return self.edit([(dir.into(), None)]);
        }
        let Some(place) = place else { return Ok(()) };
        if self.has(&join(&place, b"config"))? {
            let up = "../".repeat(dir.split(|byte| *byte == b'/').count());
            self.change(&join(dir, GIT), |_| [b"gitdir: ", up.as_bytes(), &place, b"\n"].concat())?;
            self.unpin(&place)?;
        }
        Ok(())
    }

    /// Copies the user's git identity and global ignore patterns, which another machine does not
    /// have.
    fn give_the_users_settings(&mut self, project: &Project) -> Result<()> {
        let get = |words: &[&str]| {
            git(project, ["config"].iter().chain(words).map(|it| it.as_bytes())).ok()
        };
        let identity = ["name", "email"].into_iter().filter_map(|key| {
            let name = Name { section: "user".into(), subsection: None, key: key.into() };
            Some((name, get(&[&format!("user.{key}")])?))
        });
        let identity = git_config::print(&Vec::from_iter(identity));
        self.change(b".git/config", |own| [own, b"\n".into(), identity].concat())?;
        let usual = project
            .settings
            .variable("XDG_CONFIG_HOME")
            .map_or_else(|| project.home().join(".config"), Into::into);
        let named = get(&["--path", "core.excludesFile"]).map(|it| OsStr::from_bytes(&it).into());
        // A sandbox may have written the project's own config, so never read a file that it names.
        let is_the_users = get(&["--local", "core.excludesFile"]).is_none();
        let file = named.filter(|_| is_the_users).unwrap_or_else(|| usual.join("git/ignore"));
        match read_through_links(&file, 1 << 20) {
            Some(patterns) => self.change(b".git/info/exclude", |own| [patterns, own].join(&b'\n')),
            None => Ok(()),
        }
    }
}
