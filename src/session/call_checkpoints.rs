//! Takes checkpoints before and after a call, and adds what changed to its result. A script's calls
//! on its own target get no checkpoints, since the script's checkpoints cover them.

use errand_core::ErrorKind;
use serde_json::{Value, json};

use super::Shared;
use crate::targets::Failure;
use crate::targets::checkpoints::{CallOutcome, Cause, Subject, Watched};
use crate::tool::Object;
use crate::{Call, Tool, ToolError};

/// A call in progress, between its first and its last checkpoint.
pub(super) struct Watch {
    pub watched: Watched,
    is_all_or_nothing: bool,
}

/// Takes the first checkpoint of a call that needs one. If that fails, the call normally runs
/// without it, but a script that asked for a rollback is refused.
pub(super) async fn begin(
    session: &Shared,
    tool: &Tool,
    call: &Call,
    arguments: &Object,
) -> Result<Option<Watch>, ToolError> {
    let is_all_or_nothing =
        tool.spec.programmatic && arguments.get("rollback_on_error").is_some_and(|it| it == true);
    let needs_one = !call.is_inner && !tool.spec.read_only && (tool.is_watched)(arguments);
    let watched = match call.target.checkpoints() {
        Ok(checkpoints) if needs_one => {
            let (label, id) = (label(session, tool, arguments), call.id.to_string());
            let subject =
                Subject { cause: Cause::Call, label, id, is_exact: tool.claims_its_files };
            checkpoints.watch(&call.context, subject).await
        }
        Err(why) if is_all_or_nothing => Err(why.into()),
        _ => return Ok(None),
    };
    match watched.map_err(ToolError::from) {
        Ok(watched) => Ok(Some(Watch { watched, is_all_or_nothing })),
        Err(why) if why.kind() == "interrupted" => Err(why),
        Err(why) if is_all_or_nothing => Err(why
            .followed_by("The script did not run, since `rollback_on_error` needs a checkpoint.")),
        // The backend is unavailable, so running the call would only wait for the same failure
        // again.
        Err(why)
            if why.kind() == ErrorKind::Unavailable.as_str() && tool.behaviour.needs_backend =>
        {
            Err(why)
        }
        Err(why) => {
            // If the backend cannot open, the call's error says so, and a notice would repeat it.
            if tool.behaviour.needs_backend {
                call.backend().await?;
            }
            call.notice(format!("This call has no checkpoint: {}.", sentence(&why)));
            Ok(None)
        }
    }
}

impl Watch {
    pub(super) async fn end(self, call: &Call, result: &mut Object) {
        let Ok(checkpoints) = call.target.checkpoints() else { return };
        let rolls_back =
            self.is_all_or_nothing && result.get("status").is_none_or(|it| it != "success");
        let CallOutcome { changed, rollback } =
            match checkpoints.settle(&call.context, self.watched, rolls_back).await {
                Ok(settled) => settled,
                Err(why) => {
                    let why = match why {
                        Failure::Backend(why) => why.to_string(),
                        _ => "it was interrupted".into(),
                    };
                    let what = if rolls_back {
                        "Nothing was rolled back"
                    } else {
                        "What this call changed is not known"
                    };
                    call.notice(format!("{what}: {why}. Once that is mended, `undo` reverts it."));
                    result.extend(rolls_back.then(|| ("rolled_back".into(), false.into())));
                    return;
                }
            };
        if rolls_back {
            let is_whole =
                rollback.as_ref().is_none_or(|it| it.as_ref().is_ok_and(|it| it.complete));
            result.insert("rolled_back".into(), is_whole.into());
            match &rollback {
                Some(Ok(it)) if !it.complete => {
                    call.notice(format!("Not rolled back: {}.", it.kept.join(", ")))
                }
                Some(Err(why)) => call.notice(format!("The rollback failed: {why}.")),
                _ => {}
            }
            call.notice(format!(
                "A rollback covers the files in {}.",
                checkpoints.paths().join(", ")
            ));
        }
        let Some((changes, before, after)) = changed else { return };
        if let Some(Ok(restored)) = rollback {
            let what = if restored.complete { "The script's changes were" } else { "The rest was" };
            return call.notice(format!(
                "{what} rolled back ({changes}). The checkpoint {after} has the files as the script left them."
            ));
        }
        // A custom tool may have set these keys itself, and its values are kept.
        result.entry("changes").or_insert(json!(changes));
        result.entry("checkpoint_before").or_insert(before.into());
    }
}

fn sentence(why: &ToolError) -> String {
    why.to_string().trim_end_matches('.').into()
}

fn label(session: &Shared, tool: &Tool, arguments: &Object) -> String {
    let subject = ["command", "path", "code", "action", "destination"]
        .iter()
        .find_map(|key| arguments.get(*key));
    let subject = subject.and_then(Value::as_str);
    subject
        .map_or_else(|| tool.spec.name.clone(), |subject| session.label(&tool.spec.name, subject))
}
