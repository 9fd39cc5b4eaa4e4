//! Snapshots of a sandbox, and the sessions that start from one or from a checkpoint.

use std::path::Path;

use errand_core::{Error, ErrorKind, Result, keys, random_hex};
use serde_json::json;

use super::{Session, targets};
use crate::network::ALLOW;
use crate::targets::checkpoints::{ENABLED, no_fork, workspaces};
use crate::targets::snapshots::{self, PREFIX};
use crate::targets::{Context, Failure};
use crate::{Config, Snapshot};

/// A fork's working directory if its parent's directory is not in a container.
const WORKSPACE: &str = "/workspace";
/// The value of `from` that forks the sandbox in its current state.
const NOW: &str = "now";

impl Session {
    /// Saves the sandbox's whole filesystem, with owners and times, and its shell state. Its
    /// processes are paused meanwhile, and are not saved. The snapshot stays until [it is
    /// removed](Self::remove_snapshot). Where the backend has none, this is `unsupported`.
    pub async fn snapshot(&self, label: &str) -> Result<Snapshot> {
        let logged = ("snapshot", Some(json!({"action": "create", "label": label})));
        let create = async |context: &Context| {
            Ok(context
                .unless_cancelled(self.own.snapshots()?.create(&self.own.target, label))
                .await??)
        };
        self.as_the_owner(logged, create).await
    }

    /// The snapshots of this backend, newest first: those of other sessions too.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        Ok(self.own.snapshots()?.list().await)
    }

    /// Removes a snapshot. It fails while a session that has started from it is open.
    pub async fn remove_snapshot(&self, id: &str) -> Result<()> {
        let logged = ("snapshot", Some(json!({"action": "remove", "id": id})));
        self.as_the_owner(logged, async |_| Ok(self.own.snapshots()?.remove(id).await?)).await
    }

    /// Opens a session in a throwaway sandbox, with this session's tools and policies. `adjust` may
    /// change the config, such as the backend. `from` is one of these:
    ///
    /// - `now`, for the sandbox as it is. That takes a snapshot, which is removed with its last
    ///   fork. If no snapshot is possible, it takes a checkpoint.
    /// - The id of a [snapshot](Self::snapshot), for the whole filesystem and the shell state.
    /// - The id of a checkpoint, for its files and its shell state over a fresh image. That is
    ///   `unsupported` unless the fork is on a container backend, with no mount on those paths.
    ///
    /// See [`lacks`](Self::lacks). The fork has no other `targets`. This session can
    /// [`restore`](Self::restore) the fork's checkpoints.
    pub async fn fork(&self, from: &str, adjust: impl FnOnce(Config) -> Config) -> Result<Self> {
        let builder = self.shared.builder.with_config(adjust(self.config_of_a_fork()));
        self.seed(from, builder.build()?).await
    }

    /// A sentence that says what this fork lacks of its parent's files and variables, or still
    /// shares with others. `None` if there is nothing to report.
    pub fn lacks(&self) -> Option<&str> {
        self.shared.lacks.get().map(String::as_str)
    }

    /// The config of a fork of this session: the same target, in a throwaway sandbox of its own.
    /// Build a session from it, and give that to [`seed`](Self::seed).
    pub fn config_of_a_fork(&self) -> Config {
        let config =
            targets::without_other_targets(&self.own.config).set(keys::PERSISTENT.name, false);
        // A fork gets the checkpoint's files, and so needs no copy of the project.
        let config = match self.own.way.1.boundary.has_a_copy {
            true => config
                .set(workspaces::WORKSPACE.name, "direct")
                .set(ENABLED.name, true)
                .set(keys::CWD.name, WORKSPACE),
            false => config,
        };
        let config =
            self.egress().into_iter().fold(config, |config, list| config.set(ALLOW.name, list));
        let config = config.set(keys::SANDBOX.name, format!("fork-{}", random_hex(8)));
        match self.provider().mounts() {
            None => config.set(keys::CWD.name, WORKSPACE),
            Some(_) => config,
        }
    }

    /// Turns the newly built session `fork` into a fork of this one, starting at `from`. If that
    /// fails, `fork` is closed.
    pub async fn seed(&self, from: &str, fork: Self) -> Result<Self> {
        let logged = json!({"action": "fork", "id": from, "backend": fork.own.driver});
        let fill = async |context: &Context| self.fill(context, from, &fork).await;
        if let Err(why) = self.as_the_owner(("checkpoint", Some(logged)), fill).await {
            let _ = fork.close().await;
            return Err(why);
        }
        Ok(fork)
    }

    async fn fill(&self, context: &Context, from: &str, fork: &Self) -> Result<(), Failure> {
        let (target, backend) = (&fork.own.target, fork.own.driver);
        let Some(mounts) = fork.provider().mounts() else {
            return Err(no_fork(&format!("sessions on the {backend} backend share theirs")).into());
        };
        if target.connection.throwaway().is_none() {
            let why =
                "a fork's sandbox is a throwaway one: do not set terminal.container_persistent";
            return Err(Error::new(ErrorKind::Config, why).into());
        }
        let is_a_snapshot = from.starts_with(PREFIX);
        let obstacle = match from == NOW || is_a_snapshot {
            true => self.obstacle_to_a_snapshot(context, fork).await?,
            false => Some("it was started from a checkpoint".into()),
        };
        let Some(obstacle) = obstacle.filter(|_| !is_a_snapshot) else {
            if !fork.provider().takes(&keys::SNAPSHOT) {
                return Err(snapshots::none_here(backend).into());
            }
            target.start_from(match is_a_snapshot {
                true => fork.own.snapshots()?.hold(from)?,
                false => {
                    context
                        .unless_cancelled(self.own.snapshots()?.for_a_fork(&self.own.target))
                        .await??
                }
            });
            let shared = Vec::from_iter(mounts.iter().map(|it| &*it.target));
            let secrets =
                if is_a_snapshot { Vec::new() } else { self.own.target.shell.unsaved_variables() };
            let mut lacks = Vec::new();
            if !shared.is_empty() {
                lacks.push(format!(
                    "The fork shares the mounts at {} with others.",
                    shared.join(", ")
                ));
            }
            if !secrets.is_empty() {
                lacks.push(format!(
                    "The fork lacks the variables {}, since their names may be a secret's. Set them again.",
                    secrets.join(", ")
                ));
            }
            if !lacks.is_empty() {
                let _ = fork.shared.lacks.set(lacks.join(" "));
            }
            return target.backend(context).await.map(drop);
        };
        let checkpoints = self.own.target.checkpoints().map_err(|off| match from {
            NOW => Error::new(
                ErrorKind::Unsupported,
                format!("a fork cannot have a snapshot, since {obstacle}, and {off}"),
            ),
            _ => Error::new(
                off.kind(),
                format!("`{from:.60}` is neither `now` nor a snapshot's id, and {off}"),
            ),
        })?;
        let id = if from == NOW { self.checkpoint("").await?.id } else { from.into() };
        checkpoints.seed(context, &id, &target.checkpoints()?).await?;
        let _ = fork.shared.lacks.set(format!(
            "The fork has only the checkpointed files of {}, since {obstacle}. It lacks what was \
             installed elsewhere, the files that checkpoints leave out, and all owners and times.",
            checkpoints.paths().join(", ")
        ));
        Ok(())
    }

    /// The reason why a snapshot cannot give `fork` a private copy of this sandbox's files, or
    /// `None` if it can.
    async fn obstacle_to_a_snapshot(
        &self,
        context: &Context,
        fork: &Self,
    ) -> Result<Option<String>, Failure> {
        let (own, provider) = (&self.own, self.provider());
        let images = own.way.0.keys.iter().map(|it| it.name).filter(|it| it.ends_with("_image"));
        let differs = |name| own.config.value(name) != fork.own.config.value(name);
        if !provider.takes(&keys::SNAPSHOT) {
            return Ok(Some(format!("this {} sandbox has no snapshots", own.driver)));
        } else if own.driver != fork.own.driver || images.chain([keys::BUILD.name]).any(differs) {
            return Ok(Some("it has another backend or image".into()));
        }
        let is_its_own = match own.target.checkpoints() {
            Ok(checkpoints) => {
                checkpoints.adopt(context, fork.own.target.checkpoints().ok().as_ref()).await?
            }
            Err(_) => {
                let here = own.target.shell.resolve(&*own.target.backend(context).await?, ".");
                provider
                    .mounts()
                    .iter()
                    .flatten()
                    .all(|it| !Path::new(&here).starts_with(&it.target))
            }
        };
        Ok((!is_its_own).then(|| "the session works in a mount".into()))
    }
}
