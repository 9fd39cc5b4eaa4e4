//! `read_file`, `write_file` and `patch`.

mod edit;
mod encoding;
mod fold;
pub(super) mod guard;
mod indent;
mod links;
mod locks;
mod matching;
mod numbered;
mod patch;
mod plan;
mod read;
mod splice;
mod transaction;
mod v4a;
mod write;

use std::sync::Arc;

use errand_core::{Backend, Error, ErrorKind, Key, KeyKind, Result, Settings};

use self::guard::Guard;
use crate::{Tool, ToolError};

const MAX_LINES: Key = Key::new(
    "tool_output.max_lines",
    KeyKind::Integer,
    "2000",
    "The most lines that one `read_file` returns.",
);
const MAX_LINE_LENGTH: Key = Key::new(
    "tool_output.max_line_length",
    KeyKind::Integer,
    "2000",
    "The most characters of a line that `read_file` shows, unless the read is `raw`.",
);
const MAX_CHARS: Key = Key::new(
    "file_read_max_chars",
    KeyKind::Integer,
    "100000",
    "The most characters that one `read_file` returns.",
);

pub(super) const KEYS: &[&Key] = &[
    &MAX_LINES,
    &MAX_LINE_LENGTH,
    &MAX_CHARS,
    &guard::UNREADABLE,
    &guard::UNWRITABLE,
    &guard::SAFE_ROOT,
];

const TOOLSET: &str = "file";

pub(super) fn tools(settings: &Settings) -> Result<Vec<Tool>> {
    let guard = Arc::new(Guard::new(settings)?);
    let tools =
        [read::tool(settings, guard.clone())?, write::tool(guard.clone()), patch::tool(guard)];
    Ok(tools.map(|tool| tool.toolset(TOOLSET)).into())
}

/// A backend's failure, with what to do about it.
fn explain(backend: &dyn Backend, error: Error) -> ToolError {
    let remedy = match error.kind() {
        ErrorKind::ReadOnly => {
            backend.facts().read_only_hint.as_deref().unwrap_or("Choose a path that is writable.")
        }
        ErrorKind::NotFound => "Check the path, or find the file with search_files.",
        ErrorKind::Permission => "Check the mode and owner of the file and of its directories.",
        ErrorKind::IsDirectory => {
            "Name a file in it; search_files with target \"files\" lists them."
        }
        ErrorKind::NotDirectory => "A part of the path is a file: choose another path.",
        ErrorKind::NotRegular => "Use terminal for a FIFO, a socket or a device.",
        ErrorKind::NoSpace => "Nothing was changed: free some space and try again.",
        _ => return error.into(),
    };
    ToolError::new(error.kind().as_str(), format!("{error}. {remedy}"))
}
