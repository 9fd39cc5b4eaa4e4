//! Carries out a patch's steps, all of them or none.

use std::collections::BTreeSet;
use std::path::Path;

use errand_core::{Backend, Condition, Error, ErrorKind, Result, Written, random_hex};
use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use super::content::{Content, put, see_through};
use super::explain;
use crate::{Call, ToolError};

/// How many files are read or written at once.
pub(super) const PARALLEL: usize = 8;

pub(super) enum Step {
    /// `before` is what the file must still hold; `None` if it must not exist.
    Write {
        path: String,
        before: Option<Content>,
        after: Content,
    },
    Rename {
        from: String,
        to: String,
    },
    Delete {
        path: String,
    },
}

impl Step {
    pub(super) fn paths(&self) -> impl Iterator<Item = &str> {
        let (first, second) = match self {
            Self::Write { path, .. } | Self::Delete { path } => (path, None),
            Self::Rename { from, to } => (from, Some(to.as_str())),
        };
        [first.as_str()].into_iter().chain(second)
    }

    async fn run(&self, backend: &dyn Backend, cancel: &CancellationToken) -> Result<Written> {
        match self {
            Self::Write { path, before, after } => {
                let condition =
                    before.as_ref().map_or(Condition::Absent, |before| before.version.unchanged);
                put(backend, path, after.bytes.clone(), condition, cancel).await
            }
            Self::Rename { from, to } => see_through(from, backend.rename(from, to), cancel).await,
            Self::Delete { path } => {
                see_through(path, backend.remove(path), cancel).await.map(|()| Written::default())
            }
        }
    }

    /// The step that undoes this one. A deletion has none.
    fn inverse(&self) -> Option<Self> {
        Some(match self {
            Self::Write { path, before: None, .. } => Self::Delete { path: path.clone() },
            Self::Write { path, before: Some(before), after } => Self::Write {
                path: path.clone(),
                before: Some(after.clone()),
                after: before.clone(),
            },
            Self::Rename { from, to } => Self::Rename { from: to.clone(), to: from.clone() },
            Self::Delete { .. } => return None,
        })
    }
}

pub(super) async fn commit(
    call: &Call,
    backend: &dyn Backend,
    steps: &[Step],
) -> Result<(), ToolError> {
    if call.cancellation().is_cancelled() {
        return Err(untouched());
    }
    steps.iter().flat_map(Step::paths).for_each(|path| call.claim(path));
    // A single step is already atomic, so it is safe to cancel.
    if let [step] = steps {
        let done = step.run(backend, call.cancellation()).await;
        return done.map(drop).map_err(|why| failure(call, backend, why, step.paths().collect()));
    }
    // Several steps are not cancelled, since finishing them takes no longer than undoing them.
    let never = &CancellationToken::new();
    // A file to delete is first renamed, so that a rollback restores the very same file.
    let set_aside = |step: &Step| {
        let Step::Delete { path } = step else { return None };
        let dir = path.rsplit_once('/')?.0;
        Some(Step::Rename {
            from: path.clone(),
            to: format!("{dir}/.errand-{}.old", random_hex(12)),
        })
    };
    let asides: Vec<Option<Step>> = steps.iter().map(set_aside).collect();
    let steps: Vec<&Step> =
        asides.iter().zip(steps).map(|(aside, step)| aside.as_ref().unwrap_or(step)).collect();
    let (mut done, mut rest) = (Vec::new(), &steps[..]);
    while !rest.is_empty() {
        let wave;
        (wave, rest) = rest.split_at(independent(rest));
        let (mut failure, mut unknown) = (None::<Error>, BTreeSet::new());
        for (step, result) in
            wave.iter().zip(join_all(wave.iter().map(|step| step.run(backend, never))).await)
        {
            match result {
                Ok(written) => done.push((*step, written)),
                Err(error) if error.may_have_started() => {
                    unknown.extend(step.paths());
                    failure = Some(error);
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(error) = failure {
            unknown.extend(roll_back(backend, &done).await);
            return Err(failed(backend, error, unknown));
        }
    }
    for aside in asides.iter().flatten().filter_map(|step| step.paths().last()) {
        if let Err(error) = backend.remove(aside).await {
            call.notice(format!("A deleted file's content is left behind ({error})."));
        }
    }
    Ok(())
}

/// How many of the first `steps` share no path, and so can run together.
fn independent(steps: &[&Step]) -> usize {
    let mut seen = BTreeSet::new();
    steps
        .iter()
        .take(PARALLEL)
        .take_while(|step| step.paths().all(|path| seen.insert(path)))
        .count()
        .max(1)
}

/// Undoes the steps in `done`, and returns the paths for which that failed.
async fn roll_back<'a>(backend: &dyn Backend, done: &[(&'a Step, Written)]) -> BTreeSet<&'a str> {
    let (mut stuck, mut dirs) = (BTreeSet::new(), BTreeSet::new());
    for (step, written) in done.iter().rev() {
        // Once an undo has failed for a path, undoing an earlier step on that path could destroy
        // the only copy of a file.
        let is_undone =
            match step.inverse().filter(|_| step.paths().all(|path| !stuck.contains(path))) {
                Some(inverse) => inverse.run(backend, &CancellationToken::new()).await.is_ok(),
                None => false,
            };
        if !is_undone {
            stuck.extend(step.paths());
        }
        let parents = step.paths().last().into_iter().flat_map(|path| Path::new(path).ancestors());
        dirs.extend(parents.skip(1).take(written.new_dirs).filter_map(Path::to_str));
    }
    for dir in dirs.into_iter().rev() {
        // This fails if something else has put a file there meanwhile, and the directory stays.
        let _ = backend.remove(dir).await;
    }
    stuck
}

/// The failure of a single change to `paths`. It says whether they may have changed.
pub(super) fn failure(
    call: &Call,
    backend: &dyn Backend,
    error: Error,
    paths: BTreeSet<&str>,
) -> ToolError {
    match (error.may_have_started(), call.cancellation().is_cancelled()) {
        (false, false) => explain(backend, error),
        (false, true) => untouched(),
        (true, false) => in_doubt(error.into(), paths),
        (true, true) => {
            let cause = format!("The call was interrupted: {error}");
            in_doubt(ToolError::new(ToolError::interrupted().kind().to_owned(), cause), paths)
        }
    }
}

fn untouched() -> ToolError {
    ToolError::interrupted().followed_by("Nothing was written.")
}

fn failed(backend: &dyn Backend, error: Error, unknown: BTreeSet<&str>) -> ToolError {
    // `Changed` makes the caller retry, which is unsafe while some files' state is unknown.
    let is_unsafe = error.kind() == ErrorKind::Changed && !unknown.is_empty();
    let cause = explain(backend, error);
    let kind = if is_unsafe { ErrorKind::Other.as_str() } else { cause.kind() }.to_owned();
    let cause = ToolError::new(kind, cause.to_string());
    if unknown.is_empty() {
        return cause.followed_by("The patch was rolled back.");
    }
    in_doubt(cause, unknown)
}

fn in_doubt(cause: ToolError, paths: BTreeSet<&str>) -> ToolError {
    let paths = Vec::from_iter(paths);
    let advice = format!("These may or may not have changed, so read them: {}.", paths.join(", "));
    cause.followed_by(&advice).with("files_in_doubt", paths)
}
