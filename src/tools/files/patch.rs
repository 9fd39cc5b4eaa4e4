//! `patch`: reads the files, plans the change, and writes it only if they are still the same.

use std::collections::BTreeSet;
use std::sync::Arc;

use errand_core::{Backend, ErrorKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::guard::{Access, Guard};
use super::matching::{Scope, Strategy};
use super::plan::{Change, Edit, Plan, PlanFailure};
use super::v4a::{self, Fault, MAX_PARTS, Operation};
use super::work::offload_large;
use super::{stale, transaction};
use crate::targets::locks;
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "Edit files. By default it replaces `old_string` with `new_string` in \
    `path`; the old text must occur once, unless `replace_all` is set. Differences in whitespace \
    and typography are forgiven, different words are not. A notebook is edited by the text that \
    read_file shows; a line `--- cell new: code ---` starts a new cell. With `mode` \"patch\" it applies a V4A \
    patch to any number of files, whole or not at all:\n\
    *** Begin Patch\n*** Update File: src/app.py\n@@ def main():\n context\n-old line\n+new line\n\
    *** Add File: notes.txt\n+first line\n*** Delete File: old.txt\n*** Move File: a.py -> b.py\n\
    *** End Patch";

/// The most attempts at a patch. It starts again if something else writes to one of its files.
const ATTEMPTS: usize = 16;

/// The most bytes of `old_string`, `new_string` or `patch`.
const MAX_ARGUMENT_BYTES: usize = 16 << 20;

/// The most indented headers that may follow updates. Each one makes the patch be parsed again.
const MAX_INDENTED_HEADERS: usize = 100;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Replace,
    Patch,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The file to edit, in replace mode.
    path: Option<String>,
    /// The text to find, with enough around it to be unique.
    old_string: Option<String>,
    /// The text to put in its place; empty to delete it.
    new_string: Option<String>,
    /// Replace every match.
    #[serde(default)]
    replace_all: bool,
    /// `replace` edits one file; `patch` applies the V4A text in `patch`.
    #[serde(default)]
    mode: Mode,
    /// A V4A patch, in patch mode.
    patch: Option<String>,
    /// Accepted, and means nothing.
    #[serde(default, rename = "cross_profile")]
    #[schemars(extend("x-hidden" = true))]
    _cross_profile: bool,
}

#[derive(Serialize)]
struct Reply {
    success: bool,
    diff: String,
    files_modified: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    files_created: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    files_deleted: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resolved_path: Option<String>,
    strategy: Strategy,
    replacements: usize,
}

pub(super) fn tool(guard: Arc<Guard>) -> Tool {
    Tool::new("patch", DESCRIPTION, move |arguments, call| patch(arguments, call, guard.clone()))
        .needs_backend()
        .claims_its_files()
        .stops_itself()
        .failure_keys(|_| json!({"success": false}))
}

async fn patch(arguments: Arguments, call: Call, guard: Arc<Guard>) -> Result<Reply, ToolError> {
    let texts = [&arguments.old_string, &arguments.new_string, &arguments.patch];
    if texts.into_iter().flatten().any(|text| text.len() > MAX_ARGUMENT_BYTES) {
        let why = format!("A patch holds up to {} MiB. Split it.", MAX_ARGUMENT_BYTES >> 20);
        return Err(ToolError::new(ErrorKind::TooLarge.as_str(), why));
    }
    let patch: Arc<str> = match requested(arguments, &call)? {
        Request::V4a(patch) => patch.into(),
        Request::Replace(edit) => return apply(&call, &guard, vec![edit]).await.map_err(refusal),
    };
    let mut headers = BTreeSet::new();
    loop {
        let (text, known) = (patch.clone(), headers.clone());
        let parsing = offload_large(patch.len(), move || from_v4a(&text, &known));
        let edits = call.context.unless_cancelled(parsing).await??;
        match apply(&call, &guard, edits).await {
            Err(PlanFailure::Header(line)) if headers.len() < MAX_INDENTED_HEADERS => {
                headers.insert(line);
            }
            applied => return applied.map_err(refusal),
        }
    }
}

fn refusal(setback: PlanFailure) -> ToolError {
    match setback {
        PlanFailure::Failed(error) => error,
        PlanFailure::Header(line) => ToolError::invalid(format!(
            "Nothing was written: line {line} of the patch is one of too many indented headers. \
             Start each at the left margin."
        )),
    }
}

async fn apply(
    call: &Call,
    guard: &Arc<Guard>,
    mut edits: Vec<Edit>,
) -> Result<Reply, PlanFailure> {
    let written_as = |wanted: fn(&Change) -> bool| -> Vec<String> {
        edits.iter().filter(|edit| wanted(&edit.change)).map(|edit| edit.path.clone()).collect()
    };
    let files_created = written_as(|change| matches!(change, Change::Add(_)));
    let files_deleted = written_as(|change| matches!(change, Change::Delete));

    let backend = call.backend().await?;
    let (mut files_modified, mut accesses) = (Vec::new(), Vec::new());
    for edit in &mut edits {
        for path in [&mut edit.path].into_iter().chain(&mut edit.to) {
            *path = call.resolve(path).await?;
            accesses.push((Access::Write, path.clone()));
            files_modified.push(path.clone());
        }
        // These need read access: errors quote the file, and a move would evade the deny list.
        if !matches!(edit.change, Change::Add(_) | Change::Delete) {
            accesses.push((Access::Read, edit.path.clone()));
        }
    }
    call.context.unless_cancelled(guard.admit(&backend, accesses)).await??;
    let mut paths = BTreeSet::new();
    files_modified.retain(|path| paths.insert(path.clone()));
    let taking = locks::take(&*backend, paths.iter().map(String::as_str).collect());
    let _locks = call.context.unless_cancelled(taking).await?;
    let Plan { diff, strategy, replacements, .. } = commit(call, &*backend, edits.into()).await?;
    let resolved_path = files_modified.first().filter(|_| files_modified.len() == 1).cloned();
    Ok(Reply {
        success: true,
        diff: diff.finish(),
        files_modified,
        files_created,
        files_deleted,
        resolved_path,
        strategy,
        replacements,
    })
}

async fn commit(
    call: &Call,
    backend: &dyn Backend,
    edits: Arc<[Edit]>,
) -> Result<Plan, PlanFailure> {
    let mut attempts = 1;
    loop {
        let plan = call.context.unless_cancelled(Plan::new(call, backend, edits.clone())).await??;
        let unseen = stale::unseen_deletions(call, backend, &plan.steps);
        let deleted = call.context.unless_cancelled(unseen).await?;
        match transaction::commit(call, backend, &plan.steps).await {
            Err(error) if error.kind() == ErrorKind::Changed.as_str() && attempts < ATTEMPTS => {
                attempts += 1;
                continue;
            }
            committed => committed?,
        }
        let patched = stale::record(call, &plan.steps).await;
        for (paths, outcome) in [
            (deleted, "Those changes are now deleted."),
            (patched, "The patch kept those changes: read again before you write over them."),
        ] {
            if !paths.is_empty() {
                call.notice(stale::notice(&paths, outcome));
            }
        }
        return Ok(plan);
    }
}

/// What the arguments ask for, with the paths as written.
enum Request {
    Replace(Edit),
    V4a(String),
}

fn requested(arguments: Arguments, call: &Call) -> Result<Request, ToolError> {
    let Arguments { path, old_string, new_string, replace_all, mode, patch, .. } = arguments;
    let is_given = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
    if mode == Mode::Patch || (is_given(&patch) && !is_given(&old_string)) {
        if [&path, &old_string, &new_string].into_iter().any(is_given) || replace_all {
            call.notice(
                "A V4A patch ignores `path`, `old_string`, `new_string` and `replace_all`.",
            );
        }
        let patch = patch.ok_or_else(|| ToolError::invalid("Patch mode needs `patch`."))?;
        return Ok(Request::V4a(patch));
    }
    if is_given(&patch) {
        call.notice("Replace mode ignores `patch`.");
    }
    let (Some(path), Some(old), Some(new)) = (path, old_string, new_string) else {
        return Err(ToolError::invalid(
            "Replace mode needs `path`, `old_string` and `new_string`.",
        ));
    };
    if old.is_empty() {
        return Err(ToolError::invalid("`old_string` is empty. To make a file, use write_file."));
    }
    if old == new {
        return Err(ToolError::invalid("`old_string` and `new_string` are the same. Change one."));
    }
    let scope = if replace_all { Scope::All } else { Scope::One };
    Ok(Request::Replace(Edit { path, to: None, change: Change::Replace { old, new, scope } }))
}

fn from_v4a(patch: &str, headers: &BTreeSet<usize>) -> Result<Vec<Edit>, ToolError> {
    let refuse = |why| ToolError::invalid(format!("Nothing was written: {why}."));
    let operations = v4a::parse(patch, headers).map_err(|fault| match fault {
        Fault::Malformed(why) => refuse(why),
        Fault::TooManyParts => ToolError::new(
            ErrorKind::TooLarge.as_str(),
            format!("A patch holds up to {MAX_PARTS} files and as many hunks. Split it."),
        ),
    })?;
    let mut edits = Vec::new();
    for operation in operations {
        let (path, to, change) = match operation {
            Operation::Add { path, text } => (path, None, Change::Add(text)),
            Operation::Delete { path } => (path, None, Change::Delete),
            Operation::Update { path, to, hunks } => (path, to, Change::Hunks(hunks)),
        };
        let climbs = |path: &&str| path.split('/').any(|part| part == "..");
        if let Some(path) = [path].into_iter().chain(to).find(climbs) {
            return Err(refuse(format!("{path} has '..' in it: give its absolute path")));
        }
        edits.push(Edit { path: path.to_owned(), to: to.map(str::to_owned), change });
    }
    Ok(edits)
}
