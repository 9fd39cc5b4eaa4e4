//! What the owner of a session does with the project's workspaces. No policy sees any of it.

use errand_core::Result;
use serde_json::{Value, json};

use super::Session;
use crate::targets::checkpoints::workspaces::Workspaces;
use crate::targets::checkpoints::{Form, View};
use crate::targets::{Context, Failure};
use crate::{Applied, ApplyOptions, Restored, Workspace};

/// A workspace is a private copy of a project, which a session with `terminal.workspace: copy` makes at
/// its first call. Any session in that project has these methods. A `name` is a workspace's
/// `terminal.sandbox`, or its id if it is another project's.
impl Session {
    /// This project's workspaces, oldest first.
    pub async fn workspaces(&self) -> Result<Vec<Workspace>> {
        self.with_workspaces(None, async |it, context| it.list(context, false).await).await
    }

    /// The workspaces of all projects.
    pub async fn all_workspaces(&self) -> Result<Vec<Workspace>> {
        self.with_workspaces(None, async |it, context| it.list(context, true).await).await
    }

    /// One workspace, as it is now. Unlike a list, this opens its sandbox if the files are there.
    pub async fn workspace(&self, name: &str) -> Result<Workspace> {
        self.with_workspaces(None, async |it, context| it.describe(context, name).await).await
    }

    /// A patch of a workspace's work, or of only these paths from the project's top. Comments at its top
    /// name the new commits, the protected files, and what no apply brings.
    pub async fn workspace_diff(&self, name: &str, paths: &[&str]) -> Result<String> {
        let view = View::whole(paths, Form::Patch);
        self.with_workspaces(None, async |it, context| it.diff(context, name, view).await).await
    }

    /// As [`workspace_diff`](Self::workspace_diff), with a line for each path in place of the patch.
    pub async fn workspace_stat(&self, name: &str, paths: &[&str]) -> Result<String> {
        let view = View::whole(paths, Form::Stat);
        self.with_workspaces(None, async |it, context| it.diff(context, name, view).await).await
    }

    /// Merges a workspace's work into the project as that is now, and brings its commits as a branch.
    /// On a conflict it fails as [`ErrorKind::Changed`](crate::ErrorKind::Changed), and changes nothing.
    /// [`undo`](Self::undo) takes it back. The copy goes once all has come and no session uses it.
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

    /// Gives `None` unless an undo of `id`, or of the newest call, means an apply.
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
            // What this session's own sandboxes hold is read through their connections.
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
