//! `checkpoint`.

use std::path::Path;
use std::sync::Arc;

use errand_core::{Result, Settings};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::files::guard::Guard;
use super::terminal::MAX_OUTPUT;
use crate::targets::checkpoints::{Form, PATHS, Requester, View};
use crate::{Call, Restored, Tool, ToolError};

const DESCRIPTION: &str = "See and revert changes to the project's files. A checkpoint is taken round each call that \
changes files, and its result gives `changes` and `checkpoint_before`. The id `start` is the one before your first call. \
`create` takes one now. `list` shows the newest. `diff` gives a patch: of your last call that changed files, or since \
`id`. `undo` reverts that last call, or the step `id`, and keeps later edits; repeat it to go further back. `restore` \
reverts all that you changed since `id`, and can itself be undone. git's branches and index go back too, and no commit \
is lost. Changes to caches such as node_modules are reported, and cannot be reverted.";

/// The most checkpoints that `list` shows.
const MAX_LISTED: usize = 30;
/// The size limit for a binary file's patch. A longer one is of no use to a model.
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
    /// The checkpoint to `restore` or to `diff` from, or whose step to `undo`.
    id: Option<String>,
    /// For `create`: a note to know it by.
    label: Option<String>,
    /// For `diff`: the checkpoint to compare with, in place of the files as they are.
    to: Option<String>,
    /// For `diff` and `restore`: only this file or directory.
    path: Option<String>,
    /// For `diff`: a line for each file, in place of the patch.
    #[serde(default)]
    stat: bool,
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
    let requester = match call.id.rsplit_once('.').filter(|_| call.is_inner) {
        Some((script, _)) => Requester::Script(checkpoints.key_of(script)),
        None => Requester::Agent,
    };
    let paths = match path {
        Some(path) => vec![call.resolve(path).await?],
        None => Vec::new(),
    };
    Ok(match (arguments.action, id) {
        (Action::Create, _) => {
            json!(
                checkpoints
                    .create(context, requester, arguments.label.as_deref().unwrap_or_default())
                    .await?
            )
        }
        (Action::List, _) => {
            let mut all = checkpoints.list(context, requester).await?;
            if let older @ 1.. = all.len().saturating_sub(MAX_LISTED) {
                call.notice(format!(
                    "{older} older checkpoints are not shown. `start` needs no other id."
                ));
                all.truncate(MAX_LISTED);
            }
            // `left_out` is nearly the same for every checkpoint, so show it only for the newest.
            all.iter_mut().skip(1).for_each(|older| older.left_out.clear());
            json!({"checkpoints": all})
        }
        (Action::Diff, _) => {
            let unreadable = guard.unreadable(&*call.backend().await?);
            let withholds = Box::new(move |path: &str| unreadable.covers(Path::new(path)));
            let form = if arguments.stat { Form::Stat } else { Form::Patch };
            let view = View { paths, form, max_bytes, max_binary: MAX_BINARY, withholds };
            json!({"diff": checkpoints.diff(context, requester, [id, to], view).await?})
        }
        (Action::Restore, Some(id)) => {
            result_of(checkpoints.restore(context, requester, id, paths).await?)
        }
        (Action::Restore, None) => {
            return Err(ToolError::invalid("`restore` needs an `id`. `list` shows them."));
        }
        (Action::Undo, _) if path.is_some() => {
            return Err(ToolError::invalid(
                "`undo` takes no `path`. To revert one path, use `restore`.",
            ));
        }
        (Action::Undo, _) => result_of(checkpoints.undo(context, requester, id).await?),
    })
}

/// Builds the result of a restore or an undo. If it was incomplete, the result starts with an error
/// that says so.
fn result_of(restored: Restored) -> Value {
    let mut result = json!({});
    if !restored.complete {
        let error =
            "Not all is back: `kept` says what is not, and why. `changes` says what was reverted.";
        result = json!({"error": error, "error_kind": "incomplete"});
    }
    if let (Value::Object(result), Value::Object(rest)) = (&mut result, json!(restored)) {
        result.extend(rest);
    }
    result
}
