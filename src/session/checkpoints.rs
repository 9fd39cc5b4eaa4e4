//! What the owner of a session does with its checkpoints. No policy sees any of it.

use errand_core::{Error, ErrorKind, Result, keys, random_hex};
use serde_json::{Value, json};

use super::{Session, closed, targets};
use crate::targets::checkpoints::{Asker, Checkpoints, View, no_fork};
use crate::targets::{Context, Failure, Secrets};
use crate::{Checkpoint, Config, Restored};

/// Where a fork starts if its parent's directory is no container's.
const WORKSPACE: &str = "/workspace";

/// These need `checkpoints.enabled`. If the future of a restore or an undo is dropped, that can be
/// left half done, and is then finished or reversed by another.
impl Session {
    /// Takes a checkpoint, which is pruned later than the automatic ones.
    pub async fn checkpoint(&self, label: &str) -> Result<Checkpoint> {
        self.with_checkpoints(None, async |it, context| it.create(context, label).await).await
    }

    /// The checkpoints of these paths, newest first: those of earlier sessions and of forks too.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.with_checkpoints(None, async |it, context| it.list(context, Asker::Owner).await).await
    }

    /// A patch that `git apply` takes: from one checkpoint to another, or to the files as they are.
    /// With neither, it is that of the call which [`undo`](Self::undo) would revert.
    pub async fn diff(&self, from: Option<&str>, to: Option<&str>) -> Result<String> {
        self.with_checkpoints(None, async |it, context| {
            it.diff(context, Asker::Owner, [from, to], View::whole()).await
        })
        .await
    }

    /// Returns the files to a checkpoint, after taking one of them as they are.
    pub async fn restore(&self, id: &str) -> Result<Restored> {
        let logged = Some(json!({"action": "restore", "id": id}));
        self.with_checkpoints(logged, async |it, context| {
            it.restore(context, Asker::Owner, id, false).await
        })
        .await
    }

    /// Reverts the last call that changed files and is not yet undone, and keeps what has changed
    /// since. If one file has both kinds of change, it fails as [`ErrorKind::Changed`] and does nothing.
    pub async fn undo(&self) -> Result<Restored> {
        self.with_checkpoints(Some(json!({"action": "undo"})), async |it, context| {
            it.undo(context, false).await
        })
        .await
    }

    /// Opens a session in a throwaway sandbox, with a checkpoint's files and shell state, and with
    /// this session's tools and policies. `adjust` may change the config, such as the backend.
    ///
    /// It is `unsupported` unless that is a container backend with no mount on the checkpointed paths.
    /// The fork has no other `targets`. This session can [`restore`](Self::restore) the fork's checkpoints.
    pub async fn fork(&self, id: &str, adjust: impl FnOnce(Config) -> Config) -> Result<Self> {
        let builder = self.shared.builder.with_config(adjust(self.config_of_a_fork()));
        self.seed(id, builder.build()?).await
    }

    /// The config of a fork of this session: the same target, in a throwaway sandbox of its own.
    /// Build a session from it, and give that to [`seed`](Self::seed).
    pub fn config_of_a_fork(&self) -> Config {
        let config = targets::alone(&self.own.config).set(keys::PERSISTENT.name, false);
        let config = config.set(keys::SANDBOX.name, format!("fork-{}", random_hex(8)));
        match self.provider().mounts() {
            None => config.set(keys::CWD.name, WORKSPACE),
            Some(_) => config,
        }
    }

    /// Makes a fork of a new session.
    pub async fn seed(&self, id: &str, fork: Self) -> Result<Self> {
        let (target, backend) = (&fork.own.target, fork.own.driver);
        let logged = Some(json!({"action": "fork", "id": id, "backend": backend}));
        let seeding = self.with_checkpoints(logged, async |it, context| {
            if fork.provider().mounts().is_none() {
                return Err(
                    no_fork(&format!("sessions on the {backend} backend share theirs")).into()
                );
            } else if target.connection.throwaway().is_none() {
                let why =
                    "a fork's sandbox is a throwaway one: do not set terminal.container_persistent";
                return Err(Error::new(ErrorKind::Config, why).into());
            }
            it.seed(context, id, &target.checkpoints()?).await
        });
        if let Err(why) = seeding.await {
            let _ = fork.close().await;
            return Err(why);
        }
        Ok(fork)
    }

    async fn with_checkpoints<T: serde::Serialize>(
        &self,
        logged: Option<Value>,
        work: impl AsyncFnOnce(Checkpoints<'_>, &Context) -> Result<T, Failure>,
    ) -> Result<T> {
        let (shared, checkpoints) = (&self.shared, self.own.target.checkpoints()?);
        let context = Context::new(self.stop.child_token(), Secrets::Shown);
        let entry = logged
            .map(|arguments| shared.log_owner(&self.own, "checkpoint", &arguments))
            .transpose()?;
        let working = shared.tasks.track_future(work(checkpoints, &context));
        let outcome = working.await.map_err(|why| match why {
            Failure::Backend(why) => why,
            _ => closed(),
        });
        shared.log_outcome(entry.flatten(), outcome.as_ref());
        std::mem::take(&mut *context.notices.lock())
            .into_iter()
            .for_each(|it| shared.events.notice(it));
        outcome
    }
}
