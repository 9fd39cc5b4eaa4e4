//! `patch`: reads the files, plans the change, and writes it only if they are still the same.

use std::collections::BTreeSet;
use std::sync::Arc;

use errand_core::{Backend, ErrorKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::guard::Guard;
use super::matching::{Scope, Strategy};
use super::plan::{Change, Edit, Plan};
use super::v4a::{self, Operation};
use super::{locks, transaction};
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "Edit files. By default it replaces `old_string` with `new_string` in \
    `path`; the old text must occur once, unless `replace_all` is set. Differences in whitespace \
    and typography are forgiven, different words are not. With `mode` \"patch\" it applies a V4A \
    patch to any number of files, whole or not at all:\n\
    *** Begin Patch\n*** Update File: src/app.py\n@@ def main():\n context\n-old line\n+new line\n\
    *** Add File: notes.txt\n+first line\n*** Delete File: old.txt\n*** Move File: a.py -> b.py\n\
    *** End Patch";

/// How often a patch starts again because something else wrote to one of its files.
const ATTEMPTS: usize = 16;

/// The most bytes of `old_string`, `new_string` or `patch`.
const MAX_ARGUMENT_BYTES: usize = 16 << 20;

/// The most files and the most hunks in one patch.
const MAX_PARTS: usize = 1000;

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
        .stops_itself()
        .failure_keys(|_| json!({"success": false}))
}

async fn patch(arguments: Arguments, call: Call, guard: Arc<Guard>) -> Result<Reply, ToolError> {
    let texts = [&arguments.old_string, &arguments.new_string, &arguments.patch];
    if texts.into_iter().flatten().any(|text| text.len() > MAX_ARGUMENT_BYTES) {
        let why = format!("A patch holds up to {} MiB. Split it.", MAX_ARGUMENT_BYTES >> 20);
        return Err(ToolError::new(ErrorKind::TooLarge.as_str(), why));
    }
    let mut edits = requested(&arguments, &call)?;
    let written_as = |wanted: fn(&Change) -> bool| -> Vec<String> {
        edits.iter().filter(|edit| wanted(&edit.change)).map(|edit| edit.path.clone()).collect()
    };
    let files_created = written_as(|change| matches!(change, Change::Add(_)));
    let files_deleted = written_as(|change| matches!(change, Change::Delete));

    let backend = &*call.backend().await?;
    let mut files_modified = Vec::new();
    for edit in &mut edits {
        // An error would show the file's text, and a move would take it out of the list's reach.
        let reads = !matches!(edit.change, Change::Add(_) | Change::Delete);
        for path in [&mut edit.path].into_iter().chain(&mut edit.to) {
            *path = call.resolve(path).await?;
            guard.check_write(&call, backend, path)?;
            if !files_modified.contains(path) {
                files_modified.push(path.clone());
            }
        }
        if reads {
            guard.check_read(backend, &edit.path)?;
        }
    }
    let paths = files_modified.iter().map(String::as_str).collect();
    let Plan { diff, strategy, replacements, .. } = apply(&call, backend, &edits, paths).await?;
    let resolved_path = files_modified.first().filter(|_| files_modified.len() == 1).cloned();
    Ok(Reply {
        success: true,
        diff,
        files_modified,
        files_created,
        files_deleted,
        resolved_path,
        strategy,
        replacements,
    })
}

async fn apply(
    call: &Call,
    backend: &dyn Backend,
    edits: &[Edit<'_>],
    paths: BTreeSet<&str>,
) -> Result<Plan, ToolError> {
    let cancel = call.cancellation();
    let turns = cancel.run_until_cancelled(locks::take(backend, paths)).await;
    let _turns = turns.ok_or_else(ToolError::interrupted)?;
    let mut attempts = 1;
    loop {
        let plan = cancel.run_until_cancelled(Plan::new(backend, edits)).await;
        let plan = plan.ok_or_else(ToolError::interrupted)??;
        match transaction::commit(call, backend, &plan.steps).await {
            Err(error) if error.kind() == ErrorKind::Changed.as_str() && attempts < ATTEMPTS => {
                attempts += 1;
            }
            committed => return committed.map(|()| plan),
        }
    }
}

/// The edits that the arguments ask for, with their paths as written.
fn requested<'a>(arguments: &'a Arguments, call: &Call) -> Result<Vec<Edit<'a>>, ToolError> {
    let Arguments { path, old_string, new_string, replace_all, mode, patch, .. } = arguments;
    let is_given = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
    if *mode == Mode::Patch || (is_given(patch) && !is_given(old_string)) {
        if [path, old_string, new_string].into_iter().any(is_given) || *replace_all {
            call.notice(
                "A V4A patch ignores `path`, `old_string`, `new_string` and `replace_all`.",
            );
        }
        let patch =
            patch.as_ref().ok_or_else(|| ToolError::invalid("Patch mode needs `patch`."))?;
        return from_v4a(patch);
    }
    if is_given(patch) {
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
    let scope = if *replace_all { Scope::All } else { Scope::One };
    Ok(vec![Edit { path: path.clone(), to: None, change: Change::Replace { old, new, scope } }])
}

fn from_v4a(patch: &str) -> Result<Vec<Edit<'_>>, ToolError> {
    let refuse = |why| ToolError::invalid(format!("Nothing was written: {why}."));
    let mut edits = Vec::new();
    let mut hunk_count = 0;
    for operation in v4a::parse(patch).map_err(refuse)? {
        let (path, to, change) = match operation {
            Operation::Add { path, lines } => (path, None, Change::Add(lines)),
            Operation::Delete { path } => (path, None, Change::Delete),
            Operation::Update { path, to, hunks } => {
                hunk_count += hunks.len();
                (path, to, Change::Hunks(hunks))
            }
        };
        let climbs = |path: &&str| path.split('/').any(|part| part == "..");
        if let Some(path) = [path].into_iter().chain(to).find(climbs) {
            return Err(refuse(format!("{path} has '..' in it: give its absolute path")));
        }
        edits.push(Edit { path: path.to_owned(), to: to.map(str::to_owned), change });
    }
    if edits.len().max(hunk_count) > MAX_PARTS {
        let why = format!("A patch holds up to {MAX_PARTS} files and as many hunks. Split it.");
        return Err(ToolError::new(ErrorKind::TooLarge.as_str(), why));
    }
    Ok(edits)
}
