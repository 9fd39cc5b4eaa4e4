//! What the owner of a session does with its checkpoints. No policy sees any of it.

use errand_core::Result;
use serde_json::{Value, json};

use super::{Session, closed};
use crate::targets::checkpoints::{Checkpoints, Form, Requester, View};
use crate::targets::{Context, Failure, Secrets};
use crate::{Checkpoint, Restored};

/// These need `checkpoints.enabled`. If the future of a restore or an undo is dropped, that can be
/// left half done, and is then finished or reversed by another.
impl Session {
    /// Takes a checkpoint. With a label it stays until [it is removed](Self::remove_checkpoint).
    /// With none it is pruned in time, after the automatic ones.
    pub async fn checkpoint(&self, label: &str) -> Result<Checkpoint> {
        self.with_checkpoints(None, async |it, context| {
            it.create(context, Requester::Owner, label).await
        })
        .await
    }

    /// The checkpoints of these paths, newest first: those of other sessions and of forks too.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.with_checkpoints(None, async |it, context| it.list(context, Requester::Owner).await)
            .await
    }

    /// Removes a checkpoint, even one that would stay.
    pub async fn remove_checkpoint(&self, id: &str) -> Result<()> {
        let logged = Some(json!({"action": "remove", "id": id}));
        self.with_checkpoints(logged, async |it, context| it.remove(context, id).await).await
    }

    /// A patch that `git apply` takes: from one checkpoint to another, or to the files as they are.
    /// With neither, it is that of the call which [`undo`](Self::undo) would revert. The id `start`
    /// is the session's first checkpoint.
    pub async fn diff(&self, from: Option<&str>, to: Option<&str>) -> Result<String> {
        self.diff_paths(from, to, &[]).await
    }

    /// As [`diff`](Self::diff), of only these files and directories, if there are any. A relative
    /// path is as [`Changes`](crate::Changes) would give it.
    pub async fn diff_paths(
        &self,
        from: Option<&str>,
        to: Option<&str>,
        paths: &[&str],
    ) -> Result<String> {
        self.compare([from, to], View::whole(paths, Form::Patch)).await
    }

    /// As [`diff_paths`](Self::diff_paths), with a line for each path in place of the patch.
    pub async fn diff_stat(
        &self,
        from: Option<&str>,
        to: Option<&str>,
        paths: &[&str],
    ) -> Result<String> {
        self.compare([from, to], View::whole(paths, Form::Stat)).await
    }

    async fn compare(&self, ids: [Option<&str>; 2], view: View) -> Result<String> {
        self.with_checkpoints(None, async |it, context| {
            it.diff(context, Requester::Owner, ids, view).await
        })
        .await
    }

    /// Returns the files to a checkpoint, after taking one of them as they are. Look at
    /// [`Restored::complete`] to know whether all is back.
    pub async fn restore(&self, id: &str) -> Result<Restored> {
        self.restore_paths(id, &[]).await
    }

    /// As [`restore`](Self::restore), of only these files and directories, if there are any.
    pub async fn restore_paths(&self, id: &str, paths: &[&str]) -> Result<Restored> {
        let mut logged = json!({"action": "restore", "id": id});
        if !paths.is_empty() {
            logged["paths"] = paths.into();
        }
        let paths = paths.iter().map(|path| (*path).into()).collect();
        self.with_checkpoints(Some(logged), async |it, context| {
            it.restore(context, Requester::Owner, id, paths).await
        })
        .await
    }

    /// Reverts this session's newest call or `exec` that changed files and is not yet undone, and
    /// keeps what has changed since. If one file has both kinds of change, it fails as
    /// [`Changed`](crate::ErrorKind::Changed) and does nothing. A session that has no name and has done nothing yet
    /// takes the project's newest. An [apply](Self::apply_workspace) counts as a call, even with
    /// checkpoints off, and its workspace gets the work back.
    pub async fn undo(&self) -> Result<Restored> {
        self.undo_apply_or_step(None, json!({"action": "undo"})).await
    }

    /// As [`undo`](Self::undo), of the step that the checkpoint `id` ends, whoever made it.
    pub async fn undo_step(&self, id: &str) -> Result<Restored> {
        self.undo_apply_or_step(Some(id), json!({"action": "undo", "id": id})).await
    }

    /// Undoes a workspace's apply if there is one to undo, or else a step. `logged` holds the
    /// arguments for the audit log.
    async fn undo_apply_or_step(&self, id: Option<&str>, logged: Value) -> Result<Restored> {
        self.as_the_owner(("checkpoint", Some(logged)), async |context| {
            match self.undo_an_apply(id, context).await? {
                Some(restored) => Ok(restored),
                None => self.own.target.checkpoints()?.undo(context, Requester::Owner, id).await,
            }
        })
        .await
    }

    pub(super) async fn with_checkpoints<T: serde::Serialize>(
        &self,
        logged: Option<Value>,
        work: impl AsyncFnOnce(Checkpoints<'_>, &Context) -> Result<T, Failure>,
    ) -> Result<T> {
        let checkpoints = self.own.target.checkpoints()?;
        self.as_the_owner(("checkpoint", logged), async |context| work(checkpoints, context).await)
            .await
    }

    /// With `logged`, the audit log has it as a call of `tool` with those arguments.
    pub(super) async fn as_the_owner<T: serde::Serialize>(
        &self,
        (tool, logged): (&str, Option<Value>),
        work: impl AsyncFnOnce(&Context) -> Result<T, Failure>,
    ) -> Result<T> {
        let (shared, context) =
            (&self.shared, Context::new(self.stop.child_token(), Secrets::Shown));
        let entry =
            logged.map(|arguments| shared.log_owner(&self.own, tool, &arguments)).transpose()?;
        let working = shared.tasks.track_future(work(&context));
        let outcome = working.await.map_err(|why| match why {
            Failure::Backend(why) => why,
            _ => closed(),
        });
        shared.log_outcome(entry.flatten(), outcome.as_ref());
        shared.events.announce(&context);
        outcome
    }
}
