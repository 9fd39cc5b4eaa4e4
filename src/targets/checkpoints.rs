//! Checkpoints: the files of some directories and the shell's state, kept on the host.
//!
//! The target only lists, watches, reads and writes files. The [`index`] caches what is known of
//! them, and a [`scan`] turns them into a [`tree`] in the [`store`]. A [`history`] holds the
//! checkpoints of one [`site`], and [`work`] attributes each change to a step. To go back,
//! [`choice`] picks the steps, [`revert`] computes the wanted tree, and [`apply`] changes the files
//! to match it. All of that blocks, so each operation runs on a thread, as one [`turn`].
//! [`workspaces`] are copies of a project, which are made and applied with the same machinery.

mod apply;
mod choice;
mod compare;
mod copy_record;
mod fetch;
mod git;
mod history;
mod hold;
mod index;
mod listing;
mod mapped;
mod migrate;
mod neighbours;
mod options;
mod patch;
mod plan;
mod record;
mod refresh;
mod restore;
mod revert;
mod running;
mod scan;
mod site;
mod store;
mod summary;
mod sweep;
mod tree;
mod turn;
mod watched;
mod work;
pub(crate) mod workspaces;

use std::time::Instant;

use errand_core::{Error, ErrorKind, Result};

use self::listing::CheckpointList;
pub(crate) use self::listing::Requester;
pub(crate) use self::options::{ENABLED, KEYS, PATHS, store_dir};
pub(crate) use self::patch::{Form, View};
use self::record::Keep;
pub(crate) use self::record::{Cause, SessionId};
use self::refresh::Depth;
use self::site::Site;
pub use self::summary::{Changes, Checkpoint, Restored};
pub(crate) use self::turn::{CheckpointOwner, Checkpoints, State};
pub(crate) use self::watched::{CallOutcome, Subject, Watched};
use self::work::Work;
use super::{Context, Failure};

const MAX_LABEL: usize = 200;

impl Checkpoints<'_> {
    /// Takes a checkpoint. If the owner gives it a label, it is kept until it is removed.
    pub(crate) async fn create(
        &self,
        context: &Context,
        requester: Requester,
        label: &str,
    ) -> Result<Checkpoint, Failure> {
        let keep = if requester == Requester::Owner && !label.is_empty() {
            Keep::Always
        } else {
            Keep::Asked
        };
        let label = label.chars().take(MAX_LABEL).collect();
        self.turn(context, move |work| work.begin().and_then(|scan| work.mark(&scan, label, keep)))
            .await
    }

    pub(crate) async fn list(
        &self,
        context: &Context,
        requester: Requester,
    ) -> Result<Vec<Checkpoint>, Failure> {
        self.browse(context, &requester.clone(), move |listing| listing.list(&requester)).await
    }

    /// The diff from one checkpoint to another, or to the current files. With neither id, it is the
    /// diff of the call that `undo` would revert.
    pub(crate) async fn diff(
        &self,
        context: &Context,
        requester: Requester,
        ids: [Option<&str>; 2],
        view: View,
    ) -> Result<String, Failure> {
        let write = move |listing: CheckpointList, found| {
            patch::write(listing.store, listing.site, found, &view)
        };
        let who = requester.clone();
        match ids.map(|id| id.map(String::from)) {
            [Some(from), Some(to)] => {
                self.browse(context, &who, move |listing| {
                    let trees = [
                        listing.find(&from, &requester)?.tree,
                        listing.find(&to, &requester)?.tree,
                    ];
                    write(listing, listing.store.differences(&listing.site.tops(), trees)?)
                })
                .await
            }
            [Some(from), None] => {
                self.turn(context, move |work| {
                    let from = work.listing().find(&from, &requester)?.tree;
                    // A person who reviews a run must also see changes that no file watch reports.
                    let depth = if requester == Requester::Owner {
                        Depth::Everything
                    } else {
                        Depth::Changed
                    };
                    let trees = [from, work.catch_up(depth, None)?.tree];
                    write(work.listing(), work.store.differences(&work.site.tops(), trees)?)
                })
                .await
            }
            [None, Some(_)] => {
                Err(Error::new(ErrorKind::Invalid, "give the checkpoint to start from too").into())
            }
            [None, None] => {
                let is_behind =
                    |listing: CheckpointList| Ok(!running::calls(&listing.history.dir)?.is_empty());
                if self.browse(context, &who, is_behind).await? {
                    self.turn(context, |work| work.catch_up(Depth::Changed, None).map(drop))
                        .await?;
                }
                self.browse(context, &who, move |listing| {
                    let picked =
                        listing.newest_call(&requester, listing.script(&requester)?.as_ref())?;
                    write(
                        listing,
                        listing.differences_of(&picked.map(|it| it.records).unwrap_or_default())?,
                    )
                })
                .await
            }
        }
    }

    /// Restores `paths` from the checkpoint `id`, or everything if `paths` is empty.
    pub(crate) async fn restore(
        &self,
        context: &Context,
        requester: Requester,
        id: &str,
        paths: Vec<String>,
    ) -> Result<Restored, Failure> {
        let id = id.to_owned();
        self.warn_of_jobs(context);
        self.turn(context, move |work| {
            work.restore(&work.listing().find(&id, &requester)?, &paths, &requester)
        })
        .await
    }

    pub(crate) async fn undo(
        &self,
        context: &Context,
        requester: Requester,
        id: Option<&str>,
    ) -> Result<Restored, Failure> {
        let id = id.map(String::from);
        self.warn_of_jobs(context);
        self.turn(context, move |work| work.undo(id.as_deref(), &requester)).await
    }

    fn warn_of_jobs(&self, context: &Context) {
        if self.jobs.ran_since(Instant::now()) {
            context.notice("A background job is still running, and may change the files again.");
        }
    }

    /// The checkpointed directories, once they are known.
    pub(crate) fn paths(&self) -> Vec<String> {
        self.state.site.get().map(Site::paths).unwrap_or_default()
    }

    /// Lets this session restore the checkpoints of a fork that gets its files from a snapshot.
    /// Returns false, and does nothing, if a snapshot would not hold the checkpointed files.
    pub(crate) async fn adopt(
        &self,
        context: &Context,
        fork: Option<&Checkpoints<'_>>,
    ) -> Result<bool, Failure> {
        let select = |listing: CheckpointList| {
            Ok(listing.site.shared_by.is_none().then(|| listing.site.family.clone()))
        };
        let Some(family) = self.browse(context, &Requester::Owner, select).await? else {
            return Ok(false);
        };
        fork.iter().for_each(|it| drop(it.state.parent.set(family.clone())));
        Ok(true)
    }

    /// Gives `fork` the files and the shell's state of the checkpoint `id`.
    pub(crate) async fn seed(
        &self,
        context: &Context,
        id: &str,
        fork: &Checkpoints<'_>,
    ) -> Result<(), Failure> {
        if self.state.copy.as_ref().is_some_and(|it| it.disk.is_some()) {
            let why = "a copy on this machine cannot be forked: give another session its own terminal.sandbox";
            return Err(Error::new(ErrorKind::Unsupported, why).into());
        }
        let id = id.to_owned();
        let find = move |listing: CheckpointList| {
            let record = listing.find(&id, &Requester::Owner)?;
            Ok((listing.store.get(&record.shell)?, listing.site.family.clone(), record))
        };
        let (shell, family, record) = self.browse(context, &Requester::Owner, find).await?;
        let _ = fork.state.parent.set(family);
        let from = record.paths.clone();
        let fill = move |work: &mut Work| match &work.site.shared_by {
            Some(why) => Err(no_fork(why)),
            None if work.site.roots.len() != record.paths.len() => Err(Error::new(
                ErrorKind::Invalid,
                "a fork needs as many checkpoints.paths as its parent",
            )),
            None => work.fill(&record).map(|()| work.site.paths()),
        };
        let to = fork.turn(context, fill).await?;
        let backend = context.unless_cancelled(fork.connection.backend()).await??;
        fork.shell.take_over(context, &*backend, &shell, from.into_iter().zip(to)).await
    }
}

/// The error for a fork that would share its files with another session.
pub(crate) fn no_fork(why: &str) -> Error {
    let why = format!(
        "a fork needs files of its own, and {why}: give it a container backend with no mount there"
    );
    Error::new(ErrorKind::Unsupported, why)
}
