//! Writes a tree to a directory that is new, in several lanes, and takes its first checkpoint.

use errand_core::disk::{Action, Data, Step};
use errand_core::{Error, ErrorKind, Progress, Result};
use parking_lot::Mutex;

use super::super::index::Paths;
use super::super::look::Depth;
use super::super::scan::Scan;
use super::super::tree::Node;
use super::super::work::Work;
use crate::targets::Report;
use crate::targets::paths::join;

/// How many files one request makes.
const BATCH: usize = 256;
/// A larger file never lies in memory whole.
const SMALL: u64 = 1 << 20;
/// A copy of more bytes than this shows its progress.
const LARGE: u64 = 256 << 20;

/// `time_of` gives the time of modification for a path from the root, if it is to keep one.
pub(super) fn fill(
    work: &mut Work,
    root: Option<Node>,
    time_of: &dyn Fn(&[u8]) -> Option<i64>,
) -> Result<Scan> {
    let Work { store, disk, site, report, abandoned, .. } = *work;
    let step = |path: &[u8], action, mode| Step {
        path: path.into(),
        action,
        mode,
        expected: None,
        is_needed: true,
        modified: time_of(path),
    };
    let (mut dirs, mut modes, mut leaves, mut nodes) =
        (vec![step(b"", Action::MakeDir, 0o700)], Vec::new(), Vec::new(), Vec::new());
    let mut pending = Vec::from_iter(root.map(|node| (Vec::new(), node)));
    while let Some((path, node)) = pending.pop() {
        match node {
            Node::Dir { mode, hash } => {
                let inner = |name: Vec<u8>| if path.is_empty() { name } else { join(&path, &name) };
                pending.extend(
                    store.dir(&hash)?.into_iter().rev().map(|(name, node)| (inner(name), node)),
                );
                dirs.push(step(&path, Action::MakeDir, 0o700));
                modes.push(step(&path, Action::SetMode, mode));
                continue;
            }
            Node::File { mode, .. } => leaves.push(step(&path, Action::Create, mode)),
            Node::Link(_) => leaves.push(step(&path, Action::Link, 0)),
            Node::Out(_) | Node::Seen { .. } => continue,
        }
        nodes.push(node);
    }
    let take = |steps: &[Step], nodes: &[Node]| {
        if abandoned.is_cancelled() {
            return Err(Error::new(ErrorKind::Unavailable, "the session closed"));
        }
        let (_, failures) =
            disk.change(&site.roots[0], steps, &mut |index, take| match nodes.get(index) {
                Some(Node::File { hash, size: ..SMALL, .. }) => {
                    take(Data::Stream(&mut &store.get(hash)?[..]))
                }
                Some(Node::File { hash, .. }) => {
                    store.check(hash).and_then(|()| take(store.data(hash)?))
                }
                Some(Node::Link(target)) => take(Data::Stream(&mut &target[..])),
                _ => take(Data::Stream(&mut std::io::empty())),
            })?;
        let Some((index, why)) = failures.first() else { return Ok(()) };
        let path = String::from_utf8_lossy(&steps[*index].path);
        let why = format!(
            "cannot copy {path:?} ({why:.200}): make room there, or list it in checkpoints.exclude"
        );
        Err(Error::new(ErrorKind::Other, why))
    };
    take(&dirs, &[])?;
    let (total, done) = (bytes_of(&nodes), Mutex::new(0));
    let batches = Vec::from_iter(leaves.chunks(BATCH).zip(nodes.chunks(BATCH)));
    let failure = Mutex::new(None);
    errand_native::in_parallel(&batches, 1, |(steps, nodes)| {
        take(steps, nodes).map_err(|why| *failure.lock() = Some(why)).ok()?;
        let mut done = done.lock();
        *done += bytes_of(nodes);
        if total > LARGE {
            report(Report::Progress(Progress::new("copying the project", *done, Some(total))));
        }
        Some(())
    });
    failure.into_inner().map_or(Ok(()), Err)?;
    // A directory gets its mode and its time once nothing more is made in it.
    modes.reverse();
    take(&modes, &[])?;

    work.look(Depth::Everything)?;
    for (step, node) in leaves.iter().zip(nodes) {
        if let Node::File { hash, size, .. } = node {
            work.memory.files.note_written(&join(&site.roots[0], &step.path), hash, size);
        }
    }
    work.build(&Paths::new())
}

fn bytes_of(nodes: &[Node]) -> u64 {
    nodes.iter().map(|it| if let Node::File { size, .. } = it { *size } else { 0 }).sum()
}
