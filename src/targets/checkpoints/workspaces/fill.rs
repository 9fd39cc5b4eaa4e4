//! Writes a tree to a new directory, on several threads, and takes its first checkpoint.

use errand_core::disk::{Action, Data, Step};
use errand_core::{Error, ErrorKind, Progress, Result};
use errand_native::in_parallel;
use parking_lot::Mutex;

use super::super::index::Paths;
use super::super::refresh::Depth;
use super::super::scan::{Files, Scan};
use super::super::tree::{Node, mode_of_dir};
use super::super::work::Work;
use crate::targets::Report;
use crate::targets::paths::join;

/// How many files one request makes.
const BATCH: usize = 256;
const DIRS_FOR_A_THREAD: usize = 32;
/// A larger file is streamed rather than read into memory.
const SMALL: u64 = 1 << 20;
/// A copy of more bytes than this shows its progress.
const LARGE: u64 = 256 << 20;

/// A step, and the file or the link that it makes.
type Job = (Step, Option<Node>);

/// `time_of` returns the mtime to set for a path relative to the root, if there is one.
pub(super) fn fill(
    work: &mut Work,
    root: Option<Node>,
    time_of: &dyn Fn(&[u8]) -> Option<i64>,
    when_written: &dyn Fn(),
) -> Result<Scan> {
    let job = |path: &[u8], action, mode, node| {
        (
            Step {
                path: path.into(),
                action,
                mode,
                expected: None,
                is_needed: true,
                modified: time_of(path),
            },
            node,
        )
    };
    let (mut leaves, mut modes, mut level) = (Vec::new(), Vec::new(), vec![(Vec::new(), root)]);
    while !level.is_empty() {
        carry_out(
            work,
            &Vec::from_iter(level.iter().map(|it| job(&it.0, Action::MakeDir, 0o700, None))),
        )?;
        modes.push(Vec::from_iter(level.iter().filter_map(|(path, node)| {
            Some(job(path, Action::SetMode, mode_of_dir(node)?, None))
        })));
        let store = work.store;
        let read = in_parallel(&level, DIRS_FOR_A_THREAD, |(path, node)| {
            Some((path.clone(), store.rows([node])))
        });
        level.clear();
        for (dir, rows) in read {
            for (name, [node]) in rows? {
                let path = if dir.is_empty() { name } else { join(&dir, &name) };
                match node {
                    Some(Node::Dir { .. }) => level.push((path, node)),
                    Some(Node::File { mode, .. }) => {
                        leaves.push(job(&path, Action::Create, mode, node))
                    }
                    Some(Node::Link(_)) => leaves.push(job(&path, Action::Link, 0, node)),
                    _ => {}
                }
            }
        }
    }
    carry_out(work, &leaves)?;
    // Set each directory's mode and mtime last, once nothing more is written in it.
    modes.iter().rev().try_for_each(|level| carry_out(work, level))?;

    when_written();
    work.memory.files = Files::none(work.store);
    work.refresh(Depth::Everything)?;
    for (step, node) in leaves {
        if let Some(Node::File { hash, size, .. }) = node {
            work.memory.files.note_written(&join(&work.site.roots[0], &step.path), hash, size);
        }
    }
    work.build(&Paths::new())
}

/// Runs the jobs in parallel, so no job may depend on another.
fn carry_out(work: &Work, jobs: &[Job]) -> Result<()> {
    let Work { store, disk, site, report, abandoned, .. } = *work;
    let take = |jobs: &[Job]| {
        if abandoned.is_cancelled() {
            return Err(Error::new(ErrorKind::Unavailable, "the session closed"));
        }
        let steps = Vec::from_iter(jobs.iter().map(|it| it.0.clone()));
        let (_, failures) =
            disk.change(&site.roots[0], &steps, &mut |index, take| match &jobs[index].1 {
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
    let (total, done, failure) = (bytes_of(jobs), Mutex::new(0), Mutex::new(None));
    in_parallel(&Vec::from_iter(jobs.chunks(BATCH)), 1, |batch| {
        failure.lock().is_none().then_some(())?;
        take(batch).map_err(|why| *failure.lock() = Some(why)).ok()?;
        let mut done = done.lock();
        *done += bytes_of(batch);
        if total > LARGE {
            report(Report::Progress(Progress::new("copying the project", *done, Some(total))));
        }
        Some(())
    });
    failure.into_inner().map_or(Ok(()), Err)
}

fn bytes_of(jobs: &[Job]) -> u64 {
    jobs.iter().map(|it| if let Some(Node::File { size, .. }) = it.1 { size } else { 0 }).sum()
}
