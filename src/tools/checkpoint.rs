//! `checkpoint`.

use std::path::Path;
use std::sync::Arc;

use errand_core::{Result, Settings};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::files::guard::Guard;
use super::terminal::MAX_OUTPUT;
use crate::targets::checkpoints::{Asker, PATHS, View};
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "See and revert changes to the project's files. A checkpoint is taken round each call that \
changes files, and its result gives `changes` and `checkpoint_before`. `create` takes one now and returns its `id`. \
`list` shows them. `diff` gives a patch: of the last call that changed files, or since `id`. `undo` reverts that last \
call and keeps later edits; repeat it to go further back. `restore` returns all files to `id`, and can itself be undone. \
Only files are covered, and not ignored directories or very large files.";

/// A longer patch of a binary file is of no use to a model.
const MAX_BINARY: usize = 4096;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    Create,
    List,
    Diff,
    Restore,
    Undo,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// What to do.
    action: Action,
    /// The checkpoint to `restore`, or to `diff` from.
    id: Option<String>,
    /// For `create`: a note to know it by.
    label: Option<String>,
    /// For `diff`: the checkpoint to compare with, in place of the files as they are.
    to: Option<String>,
    /// For `diff`: only this file or directory.
    path: Option<String>,
}

pub(super) fn tool(settings: &Settings, guard: Arc<Guard>) -> Result<Tool> {
    let max_bytes = settings.get(&MAX_OUTPUT)?;
    let paths: Vec<String> = settings.get(&PATHS)?;
    let paths =
        Vec::from_iter(paths.iter().map(|path| {
            if path == "." { "the directory where the session started" } else { path }
        }));
    let description = format!("{DESCRIPTION} It covers: {:.300}.", paths.join(", "));
    let handler = move |arguments, call| run(arguments, call, guard.clone(), max_bytes);
    let mut tool =
        Tool::new("checkpoint", description, handler).toolset("checkpoints").stops_itself();
    tool.is_watched = |_| false;
    Ok(tool)
}

async fn run(
    arguments: Arguments,
    call: Call,
    guard: Arc<Guard>,
    max_bytes: usize,
) -> Result<Value, ToolError> {
    let (checkpoints, context) = (call.target.checkpoints()?, &call.context);
    let [id, to, path] = [&arguments.id, &arguments.to, &arguments.path]
        .map(|it| it.as_deref().filter(|it| !it.is_empty()));
    let is_inner = call.is_inner;
    Ok(match (arguments.action, id) {
        (Action::Create, _) => json!(
            checkpoints.create(context, arguments.label.as_deref().unwrap_or_default()).await?
        ),
        (Action::List, _) => {
            let mut all = checkpoints.list(context, Asker::Agent).await?;
            // It is much the same for each.
            all.iter_mut().skip(1).for_each(|older| older.left_out.clear());
            json!({"checkpoints": all})
        }
        (Action::Diff, _) => {
            let only = match path {
                Some(path) => Some(call.resolve(path).await?),
                None => None,
            };
            let unreadable = guard.unreadable(&*call.backend().await?);
            let withholds = Box::new(move |path: &str| unreadable.covers(Path::new(path)));
            let view = View { only, max_bytes, max_binary: MAX_BINARY, withholds };
            json!({"diff": checkpoints.diff(context, Asker::Agent, [id, to], view).await?})
        }
        (Action::Restore, Some(id)) => {
            json!(checkpoints.restore(context, Asker::Agent, id, is_inner).await?)
        }
        (Action::Restore, None) => {
            return Err(ToolError::invalid("`restore` needs an `id`. `list` shows them."));
        }
        (Action::Undo, None) => json!(checkpoints.undo(context, is_inner).await?),
        (Action::Undo, Some(_)) => {
            return Err(ToolError::invalid(
                "`undo` takes no `id`. To return to a checkpoint, use `restore`.",
            ));
        }
    })
}
