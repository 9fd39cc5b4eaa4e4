//! The compact results of the file tools.

use serde_json::Value;

use super::text::{Text, words};

pub(super) fn read(text: &mut Text) {
    let (content, hint) = (text.string("content"), text.string("hint"));
    text.body(&content);
    text.remark(&hint);
    if text.take("file_size") == 0 && !text.has("error") && hint.is_empty() {
        text.remark("the file is empty");
    }
    // The hint and the notice already cover these keys.
    text.skip(&[
        "total_lines",
        "truncated",
        "truncated_by",
        "next_offset",
        "is_binary",
        "is_image",
        "extracted_document",
    ]);
}

pub(super) fn write(text: &mut Text) {
    let (bytes, path) = (text.take("bytes_written"), text.string("resolved_path"));
    text.skip(&["files_modified", "dirs_created"]);
    if !text.has("error") {
        text.remark(&format!("wrote {bytes} bytes to {path}"));
    }
}

pub(super) fn patch(text: &mut Text) {
    text.skip(&["resolved_path"]);
    if text.take("success") != true {
        return;
    }
    let (diff, strategy, count) =
        (text.string("diff"), text.string("strategy"), text.take("replacements"));
    // The diff of one exact match would only repeat the call.
    let is_as_asked = strategy == "exact" && count == 1;
    if !is_as_asked {
        text.body(&diff);
    }
    for (key, verb) in
        [("files_modified", "patched"), ("files_created", "created"), ("files_deleted", "deleted")]
    {
        let paths: Vec<_> = text.list(key).into_iter().map(words).collect();
        if !paths.is_empty() {
            text.remark(&format!("{verb} {}", paths.join(", ")));
        }
    }
    if !is_as_asked && count != 0 {
        text.remark(&format!("replacements: {count}, strategy: {strategy}"));
    }
}

/// Renders matches as ripgrep does: a file's path once, and then `12:match` and `13-context`.
pub(super) fn search(text: &mut Text) {
    let mut last_path = Value::Null;
    for mut row in text.list("matches") {
        if row["path"] != last_path {
            last_path = row["path"].take();
            text.body(last_path.as_str().unwrap_or_default());
        }
        let (mark, content) =
            (if row["is_context"] == true { '-' } else { ':' }, words(row["content"].take()));
        text.body(&format!("{}{mark}{content}", row["line"]));
    }
    text.list("files").into_iter().for_each(|path| text.body(&words(path)));
    if let Value::Object(counts) = text.take("counts") {
        counts.iter().for_each(|(path, count)| text.body(&format!("{path}:{count}")));
    }
    let (total, next) = (text.take("total_count"), text.take("next_offset"));
    // The notice already reports a timeout.
    text.skip(&["truncated", "limit_reason"]);
    if !next.is_null() {
        text.remark(&format!("{total} in all. Use offset={next} to go on."));
    } else if text.is_empty() && !text.has("error") {
        text.remark(&format!("{total} found"));
    }
}
