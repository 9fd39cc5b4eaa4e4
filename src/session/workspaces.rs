//! The owner's operations on the project's workspaces. Policies do not apply to them.

use errand_core::Result;
use serde_json::{Value, json};

use super::Session;
use crate::targets::checkpoints::workspaces::Workspaces;
use crate::targets::checkpoints::{Form, View};
use crate::targets::{Context, Failure};
use crate::{Applied, ApplyOptions, Restored, Workspace};

/// A workspace is a private copy of a project, which a session with `terminal.workspace: copy`
/// makes at its first call. Any session in that project has these methods. A `name` is a
/// workspace's `terminal.sandbox`, or its id if it is another project's.
impl Session {
    /// This project's workspaces, oldest first.
    pub async fn workspaces(&self) -> Result<Vec<Workspace>> {
        self.with_workspaces(None, async |it, context| it.list(context, false).await).await
    }

    /// The workspaces of all projects.
    pub async fn all_workspaces(&self) -> Result<Vec<Workspace>> {
        self.with_workspaces(None, async |it, context| it.list(context, true).await).await
    }

    /// The current state of one workspace. Unlike listing, this opens its sandbox if the files are
    /// kept there.
    pub async fn workspace(&self, name: &str) -> Result<Workspace> {
        self.with_workspaces(None, async |it, context| it.describe(context, name).await).await
    }

    /// A patch of a workspace's changes, limited to `paths` if any are given. Paths are relative to
    /// the project's root. Comments at the top of the patch list the new commits, the protected
    /// files, and anything that an apply would leave out.
    pub async fn workspace_diff(&self, name: &str, paths: &[&str]) -> Result<String> {
        let view = View::whole(paths, Form::Patch);
        self.with_workspaces(None, async |it, context| it.diff(context, name, view).await).await
    }

    /// As [`workspace_diff`](Self::workspace_diff), with a line for each path in place of the
    /// patch.
    pub async fn workspace_stat(&self, name: &str, paths: &[&str]) -> Result<String> {
        let view = View::whole(paths, Form::Stat);
        self.with_workspaces(None, async |it, context| it.diff(context, name, view).await).await
    }

    /// Merges a workspace's changes into the current state of the project, and imports its commits
    /// as a branch. On a conflict it fails as [`ErrorKind::Changed`](crate::ErrorKind::Changed),
    /// and changes nothing. [`undo`](Self::undo) reverts it. The copy is removed once everything
    /// has been applied and no session uses it.
    pub async fn apply_workspace(&self, name: &str, options: ApplyOptions) -> Result<Applied> {
        let logged = json!({"action": "apply", "name": name, "paths": options.paths, "confirmed": options.confirmed});
        self.with_workspaces(Some(logged), async |it, context| {
            it.apply(context, name, options).await
        })
        .await
    }

    /// Removes a workspace and its work for good. It fails while a session uses it, even this one.
    pub async fn discard_workspace(&self, name: &str) -> Result<()> {
        let logged = json!({"action": "discard", "name": name});
        self.with_workspaces(Some(logged), async |it, context| it.discard(context, name).await)
            .await
    }

    /// Undoes an apply, if that is what `id` refers to, or with no `id`, if it is the newest call.
    /// Otherwise returns `None`.
    pub(super) async fn undo_an_apply(
        &self,
        id: Option<&str>,
        context: &Context,
    ) -> Result<Option<Restored>, Failure> {
        let Ok(workspaces) = self.of_the_project() else { return Ok(None) };
        let (party, own) = (&self.shared.party, self.own.target.checkpoints().ok());
        let speaks_for_all =
            party.name.is_none() && (party.is_brief || !self.own.target.is_in_use());
        let after = async { own?.time_of_the_last_call(context).await };
        workspaces.undo(context, id, (after, speaks_for_all)).await
    }

    fn of_the_project(&self) -> Result<Workspaces> {
        let ways = self.shared.targets.iter().map(|it| it.way.clone()).collect();
        let teller = (self.shared.party.clone(), self.shared.events.reporter(None));
        Workspaces::new(self.own.config.project(), &self.own.way.1, teller, ways)
    }

    async fn with_workspaces<T: serde::Serialize>(
        &self,
        logged: Option<Value>,
        work: impl AsyncFnOnce(Workspaces, &Context) -> Result<T, Failure>,
    ) -> Result<T> {
        self.as_the_owner(("workspace", logged), async |context| {
            // This session's own copies are read through their open connections, so bring their
            // checkpoints up to date first.
            for it in self.shared.targets.iter().filter(|it| it.way.1.boundary.has_a_copy) {
                let checkpoints = it.target.checkpoints()?;
                if checkpoints.is_connected() {
                    checkpoints.catch_up(context).await?;
                }
            }
            work(self.of_the_project()?, context).await
        })
        .await
    }
}
