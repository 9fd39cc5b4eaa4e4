//! Reads the project, and works out the tree that a copy of it starts from.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use errand_autorun::files::{read_through_links, real};
use errand_autorun::ignored_beside;
use errand_core::{Error, ErrorKind, Result};
use errand_native::disk::ThisDisk;

use super::super::copy_record::Kind;
use super::super::index::{Folder, Index, Paths};
use super::super::record::Keep;
use super::super::refresh::{Depth, ShallowScan};
use super::super::store::{Hash, Store};
use super::super::summary;
use super::super::tree::{Dir, Node, OmitReason, mode_of_dir, why_out};
use super::project::Turn;
use super::repositories;
use crate::targets::Egress;
use crate::targets::paths::{ancestors, join};

/// Each lent path takes two of a sandbox's mounts, and bubblewrap allows at most three thousand.
const MAX_LENT: usize = 500;

/// What a copy starts from.
pub(super) struct Origin {
    /// The project as it is.
    pub source: Hash,
    /// What the copy gets.
    pub root: Option<Node>,
    /// The project's index, which has the mtimes of its files.
    pub index: Index,
    /// This field and the next are those of the same names in the copy's record.
    pub lent: Vec<(Vec<u8>, bool)>,
    pub objects: Vec<(Vec<u8>, String)>,
    /// What the copy unexpectedly lacks, each with the reason.
    pub lacks: Vec<String>,
}

/// Whether a directory may be a cache, judging by its name and its entries.
pub(super) fn looks_like_a_cache(name: &[u8], has: impl Fn(&str) -> bool) -> bool {
    name.eq_ignore_ascii_case(b"node_modules")
        || name == b"__pycache__"
        || has("CACHEDIR.TAG")
        || has("pyvenv.cfg")
}

/// `hidden` are the paths that the backend's settings hide.
pub(super) fn read(
    turn: &Turn,
    kind: Kind,
    hidden: Vec<PathBuf>,
    egress: Option<&Egress>,
) -> Result<Origin> {
    let (store, disk, is_mounted) = (turn.store, ThisDisk::default(), kind == Kind::Shown);
    let mut memory = turn.memory();
    // The two kinds of scan cover different directories, so each has its own history and saved
    // index.
    let mut site =
        turn.on_the_host(if is_mounted { "shown copy" } else { "copy" }, &disk, &mut memory)?;
    let (withheld, mut lacks) = withheld(turn, hidden, egress);
    site.own.extend(withheld.iter().map(|it| it.as_os_str().as_bytes().to_vec()));
    let scan = turn.at((&site, &disk), &mut memory, |work| {
        work.memory.files.shallow =
            Some(ShallowScan { entered: Paths::new(), skips_objects: is_mounted });
        let mut scan = work.refresh(Depth::Once).and_then(|_| work.build(&Paths::new()))?;
        let entered = work.memory.files.tracked_caches();
        if !entered.is_empty() {
            // An overlay would hide changes to a cache's tracked files from the review, so a cache
            // that has any is copied instead.
            let forced = if is_mounted { entered.clone() } else { Paths::new() };
            work.memory.files.shallow = Some(ShallowScan { entered, skips_objects: is_mounted });
            scan = work.refresh(Depth::Once).and_then(|_| work.build(&forced))?;
        }
        // A checkpoint keeps the contents in the store for a while, so that the next copy need not
        // read them.
        if work.last().is_none_or(|last| last.tree != scan.tree) {
            let old = Vec::from_iter(work.memory.history.records.iter().map(|it| it.id.clone()));
            work.mark(&scan, "copied".into(), Keep::Asked)?;
            work.memory.history.remove(store, old.iter())?;
            work.memory.history.compact(store)?;
        }
        Ok(scan)
    })?;
    let index = std::mem::take(&mut memory.files.index);
    let mut held = MissingContentFilter {
        store,
        index: &index,
        is_mounted,
        lent: Vec::new(),
        lacks: Vec::new(),
    };
    let tree = store.map_tops(&site.tops(), [scan.tree], |path, [node]| held.only(path, node))?;
    let MissingContentFilter { lent, lacks: left_out, .. } = held;
    let is_of_git =
        |path: &[u8]| ancestors(path).any(|it| index.folders.get(it).is_some_and(Folder::is_git));
    if let Some(part) = left_out.iter().find(|it| it.1 == OmitReason::NoRoom && is_of_git(&it.0)) {
        let why = format!(
            "the repository cannot be copied whole, since it would lack {}: raise that setting, or free some space",
            summary::left_out([part], &site).join("")
        );
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    lacks
        .extend(summary::left_out(left_out.iter().filter(|it| !summary::is_expected(it.1)), &site));
    let (root, objects) =
        repositories::make_standalone(turn, (&site, &index), tree, kind, &mut lacks)?;
    Ok(Origin { source: scan.tree, root, index, lent, objects, lacks })
}

/// The paths that no sandbox gets, and the remarks to show the user about them.
fn withheld(
    turn: &Turn,
    mut paths: Vec<PathBuf>,
    egress: Option<&Egress>,
) -> (Vec<PathBuf>, Vec<String>) {
    let (top, start, mut remarks) = (Path::new(&turn.project.top), &turn.project.start, Vec::new());
    if let Some(config) = &turn.project.settings.boundary.config_file {
        paths.extend(
            [real(config), real(&config.with_file_name(".env"))]
                .into_iter()
                .filter(|it| !it.is_dir()),
        );
    }
    let mut dirs = vec![top, start];
    dirs.dedup();
    for file in dirs.iter().map(|dir| dir.join(".env")) {
        let text = read_through_links(&file, 1 << 20).unwrap_or_default();
        if let Some(secret) = egress.and_then(|it| it.secret_in(&String::from_utf8_lossy(&text))) {
            remarks.push(format!(
                "{} (it holds the value of {secret})",
                file.strip_prefix(top).unwrap_or(&file).display()
            ));
            paths.push(real(&file));
        }
    }
    if start != top {
        let is_a_cache = |dir: &Path| {
            looks_like_a_cache(dir.file_name().unwrap_or_default().as_bytes(), |name| {
                dir.join(name).exists()
            })
        };
        paths.extend(ignored_beside(top, start).into_iter().filter(|it| !is_a_cache(it)));
    }
    (paths, remarks)
}

/// Removes from a tree the nodes whose content the store does not hold.
struct MissingContentFilter<'a> {
    store: &'a Store,
    index: &'a Index,
    /// Whether a sandbox can mount the project's own file or directory. The copy then needs an
    /// empty one as the mount point.
    is_mounted: bool,
    lent: Vec<(Vec<u8>, bool)>,
    lacks: Vec<(Vec<u8>, OmitReason)>,
}

impl MissingContentFilter<'_> {
    fn only(&mut self, path: &[u8], node: Option<Node>) -> Result<Option<Node>> {
        let item = self.index.item(path);
        if let Some(why) = why_out(&node) {
            let is_lent = self.is_mounted
                && matches!(node, Some(Node::Seen { .. }))
                && self.lent.len() < MAX_LENT;
            let Some(item) = item.filter(|_| is_lent) else {
                self.lacks.push((path.into(), why));
                return Ok(None);
            };
            self.lent.push((path.into(), why == OmitReason::Cache));
            return Ok(Some(match item.is_dir() {
                true => Node::Dir { mode: 0o755, hash: self.store.put_dir(&Dir::new())? },
                false => self.store.put_file(0o444, b"")?,
            }));
        }
        let is_whole =
            item.and_then(|it| it.built.as_ref()).is_some_and(|it| it.left_out.is_empty());
        let Some(mode) = mode_of_dir(&node).filter(|_| !is_whole) else { return Ok(node) };
        let mut dir = Dir::new();
        for (name, [inner]) in self.store.rows([&node])? {
            dir.extend(self.only(&join(path, &name), inner)?.map(|node| (name, node)));
        }
        Ok(Some(Node::Dir { mode, hash: self.store.put_dir(&dir)? }))
    }
}
