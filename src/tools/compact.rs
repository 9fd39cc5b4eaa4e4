//! Renders a result as plain text for a model: the output once, and a short line for anything
//! unusual.
//!
//! A tool's renderer removes the keys that it knows. The remaining keys are shown as they are, so a
//! new key is never lost.

mod files;
mod jobs;
mod text;

use errand_core::ErrorKind;
use serde_json::Value;

use self::text::Text;

/// The kinds of error that mean that errand or the backend failed. Other errors are ordinary
/// results, which the model can act on.
const FAULTS: [ErrorKind; 4] =
    [ErrorKind::Lost, ErrorKind::Unavailable, ErrorKind::Config, ErrorKind::Other];

/// A result as plain text, which costs a model far fewer tokens than its JSON. The layout is for
/// models, and may change: a program should read the JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compact {
    /// The output, and then remarks in square brackets. It is never empty.
    pub text: String,
    /// Whether errand or the backend failed. A missing file or a failed script does not count.
    pub is_error: bool,
}

impl Compact {
    /// Renders the result of a call of `tool`.
    pub fn of(tool: &str, result: &Value) -> Self {
        let mut text = Text::new(result.as_object().cloned().unwrap_or_default());
        let (notice, events) = (text.string("notice"), text.list("notifications"));
        let changes = text.changes(tool == "checkpoint");
        let render = match tool {
            "terminal" => terminal,
            "process" | "process_manage" => jobs::process,
            "execute_code" => script,
            "read_file" => files::read,
            "write_file" => files::write,
            "patch" => files::patch,
            "search_files" => files::search,
            "web_search" => web_search,
            "web_extract" => web_extract,
            "checkpoint" if changes.is_some() || text.has("diff") || text.has("checkpoints") => {
                checkpoint
            }
            _ => other,
        };
        render(&mut text);
        text.rest();
        if text.is_empty() && (tool != "checkpoint" || changes.is_none()) {
            text.remark("no output");
        }
        text.remark(&changes.unwrap_or_default());
        text.remark(&notice);
        events.into_iter().for_each(|event| text.part(event, jobs::event));
        let is_error = FAULTS.iter().any(|kind| result["error_kind"] == kind.as_str());
        Self { text: text.finish(), is_error }
    }
}

fn terminal(text: &mut Text) {
    let (output, code) = (text.string("output"), text.take("exit_code"));
    // The output's last line already reports a timeout.
    text.skip(&["status", "timed_out", "pid", "notify_on_complete", "watch_patterns"]);
    if text.has("session_id") {
        let id = text.string("session_id");
        return text.remark(&format!("job started, session_id: {id}"));
    }
    text.body(&output);
    let meaning = text.string("exit_code_meaning");
    if code != 0 && !text.has("error") {
        text.remark(format!("exit {code}. {meaning}").trim_end_matches([' ', '.']));
    }
}

fn script(text: &mut Text) {
    let (output, stderr, code) =
        (text.string("output"), text.string("stderr"), text.take("exit_code"));
    let has_failed = text.peek("error_kind") == "script_failed";
    // Avoid showing text twice. After a failure, both `output` and `error` repeat stderr. After a
    // timeout, `output` repeats `error`.
    let copy = format!("\n--- stderr ---\n{stderr}");
    text.body(output.strip_suffix(&copy).filter(|_| has_failed).unwrap_or(&output));
    if !stderr.trim().is_empty() {
        text.remark("stderr");
        text.body(&stderr);
    }
    if has_failed {
        let error = text.string("error");
        let known =
            if stderr.trim().is_empty() { error.lines().next() } else { Some(stderr.trim_end()) };
        text.remark(&format!("exit {code}"));
        text.remark(error.strip_prefix(known.unwrap_or_default()).unwrap_or(&error).trim());
    }
    if has_failed || text.peek("status") == "timeout" {
        text.skip(&["error", "error_kind"]);
    }
    let warning = text.string("warning");
    text.remark(&warning);
    // The marker in the output and the notice already report what was cut, refused or lost.
    text.skip(&[
        "status",
        "tool_calls_made",
        "tool_calls_refused",
        "tool_results_cut",
        "tool_bytes_saved",
        "duration_seconds",
        "stdout_truncated",
        "stdout_bytes_captured",
        "stdout_bytes_total",
        "stdout_bytes_omitted",
        "confinement",
        "state",
    ]);
}

fn checkpoint(text: &mut Text) {
    let is_listing = text.has("diff") || text.has("checkpoints");
    // The error already reports an incomplete undo.
    text.skip(&["complete"]);
    let diff = text.string("diff");
    text.body(&diff);
    for checkpoint in text.list("checkpoints") {
        text.part(checkpoint, |text| {
            let (id, time, label) = (text.string("id"), text.string("time"), text.string("label"));
            let changes = text.changes(true);
            let session = text.string("session");
            text.skip(&["cause"]);
            text.body(&format!("{id} {time} {session} {label}"));
            text.remark(&changes.unwrap_or_default());
        });
    }
    if is_listing && text.is_empty() {
        text.remark("none");
    }
}

fn web_search(text: &mut Text) {
    text.skip(&["success"]);
    let Value::Array(hits) = text.take("data")["web"].take() else { return };
    if hits.is_empty() {
        text.remark("no hits");
    }
    for hit in hits {
        text.part(hit, |text| {
            let (position, title) = (text.take("position"), text.string("title"));
            let (url, description) = (text.string("url"), text.string("description"));
            text.body(&format!("{position}. {title}\n{url}\n{description}"));
        });
    }
}

fn web_extract(text: &mut Text) {
    text.skip(&["success"]);
    for page in text.list("results") {
        text.part(page, |text| {
            let (url, title) = (text.string("url"), text.string("title"));
            text.remark(format!("{url} {title}").trim_end());
            let (content, notice) = (text.string("content"), text.string("notice"));
            text.body(&content);
            text.remark(&notice);
            // The content's last line already says that it was truncated.
            text.skip(&["truncated", "total_chars", "full_content_path", "empty"]);
        });
    }
}

/// Renders any other tool, such as one that an embedding program added. False and empty values are
/// kept, because they may mean something.
fn other(text: &mut Text) {
    let own = text.take_all_but(&["error", "error_kind"]);
    match own.get("result") {
        Some(only) if own.len() == 1 => text.body(&text::words(only.clone())),
        _ if own.is_empty() => {}
        _ => text.body(&Value::Object(own).to_string()),
    }
}
