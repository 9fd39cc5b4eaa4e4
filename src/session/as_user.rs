//! Operations that a session's owner performs directly, without a tool: starting programs and
//! copying files.

use std::path::Path;
use std::sync::Arc;

use errand_core::host::Commit;
use errand_core::{
    Backend, Copied, Error, ErrorKind, ExecRequest, Process, Reader, Result, Stdin, WriteRequest,
    Written,
};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::owner_checkpoints::OwnerStep;
use super::targets::Configured;
use super::{Session, Shared};
use crate::ToolError;
use crate::targets::checkpoints::Cause;
use crate::targets::{Context, Secrets, Target};

/// A session's backend, as the user that [`Session::as_user`](crate::Session::as_user) names.
///
/// That user has its own home and login environment, and starts in the session's directory.
#[derive(Clone)]
pub struct AsUser {
    pub(super) shared: Arc<Shared>,
    pub(super) on: Arc<Configured>,
    stop: CancellationToken,
    /// `None` means the user that the session already runs as.
    pub(super) user: Option<String>,
}

impl AsUser {
    pub(super) fn new(session: &Session, user: Option<String>) -> Self {
        Self {
            shared: session.shared.clone(),
            on: session.own.clone(),
            stop: session.stop.clone(),
            user,
        }
    }

    /// As [`Session::exec`](crate::Session::exec).
    pub async fn exec(&self, request: ExecRequest) -> Result<Process, ToolError> {
        self.start(request, None).await
    }

    /// As [`Session::spawn`](crate::Session::spawn).
    pub async fn spawn(&self, mut request: ExecRequest) -> Result<Process, ToolError> {
        request.stdin = Stdin::Piped;
        self.exec(request).await
    }

    pub(super) async fn start(
        &self,
        mut request: ExecRequest,
        stop_mark: Option<&str>,
    ) -> Result<Process, ToolError> {
        let context = Context::new(self.stop.child_token(), Secrets::Shown);
        let arguments = json!({"argv": request.argv, "cwd": request.cwd, "user": self.user});
        let entry = self.shared.log_owner(&self.on, "exec", &arguments)?;
        let following =
            self.begin_owner_step((Cause::Exec, false), ("exec", &request.argv.join(" "))).await;
        let starting = async {
            let target = context.unless_cancelled(self.target()).await??;
            let backend = target.backend(&context).await?;
            if let Some((mark, helper)) =
                stop_mark.zip(backend.facts().helper.clone()).filter(|_| request.pty.is_some())
            {
                request
                    .argv
                    .splice(..0, helper.into_iter().chain(["foreground".into(), mark.into()]));
            }
            target.shell.exec(&context, &*backend, request).await
        };
        match (starting.await.map_err(ToolError::from), following) {
            (Ok(mut process), Some(following)) => {
                process.control = following.until_the_end_of(process.control, entry);
                Ok(process)
            }
            // The caller owns the process from here on, so only its start is logged.
            (Ok(process), None) => Ok(process),
            (Err(why), following) => {
                end(following).await;
                self.shared.log_end(entry, &why.clone().into_object(Value::Null));
                Err(why)
            }
        }
    }

    /// Writes a file of `length` bytes, and creates its parent directories. Unlike a write through
    /// the backend itself, it is recorded as its own step in the checkpoint history.
    pub async fn write(&self, path: &str, length: u64, data: Reader) -> Result<Written> {
        let (backend, path) = self.locate(path).await?;
        let following = self.begin_owner_step((Cause::Owner, true), ("write", &path)).await;
        following.iter().try_for_each(|it| it.watched.claim(&path))?;
        let written = backend.write(WriteRequest::new(path, length), data).await;
        end(following).await;
        written
    }

    /// As [`Session::upload`](crate::Session::upload). The user owns the new files.
    pub async fn upload(&self, from: impl AsRef<Path>, to: &str) -> Result<Copied> {
        let (from, commit) = (from.as_ref(), Commit::default());
        let copy = async {
            let following = self.begin_owner_step((Cause::Owner, false), ("upload", to)).await;
            let copied = async { self.target().await?.upload(from, to, &commit).await }.await;
            end(following).await;
            copied
        };
        self.copy("upload", json!({"from": from.to_string_lossy(), "to": to}), &commit, copy).await
    }

    /// As [`Session::download`](crate::Session::download).
    pub async fn download(&self, from: &str, to: impl AsRef<Path>) -> Result<Copied> {
        let (to, commit) = (to.as_ref(), Commit::default());
        let copy = async { self.target().await?.download(from, to, &commit).await };
        self.copy("download", json!({"from": from, "to": to.to_string_lossy()}), &commit, copy)
            .await
    }

    /// The user's backend, and the absolute form of `path` there.
    pub async fn locate(&self, path: &str) -> Result<(Arc<dyn Backend>, String)> {
        self.target().await?.locate(path).await
    }

    /// Takes the checkpoint before an operation that the user, not a model, has asked for.
    pub(super) async fn begin_owner_step(
        &self,
        kind: (Cause, bool),
        what: (&str, &str),
    ) -> Option<OwnerStep> {
        OwnerStep::begin((&self.shared, &self.on), &self.stop, kind, what).await
    }

    async fn target(&self) -> Result<Arc<Target>> {
        match &self.user {
            Some(user) => self.on.target.for_user(user).await,
            None => Ok(self.on.target.clone()),
        }
    }

    async fn copy(
        &self,
        name: &str,
        arguments: Value,
        commit: &Commit,
        copy: impl Future<Output = Result<Copied>>,
    ) -> Result<Copied> {
        let closed = || {
            Err(Error::new(ErrorKind::Unavailable, "the session is closed, so nothing was copied"))
        };
        let entry = self.shared.log_owner(&self.on, name, &arguments)?;
        let copy = commit.unless_stopped(&self.stop, copy);
        let copied = self.shared.tasks.track_future(copy).await.unwrap_or_else(closed);
        self.shared.log_outcome(entry, copied.as_ref().map(drop));
        copied
    }
}

pub(super) async fn end(following: Option<OwnerStep>) {
    if let Some(following) = following {
        following.end().await;
    }
}
