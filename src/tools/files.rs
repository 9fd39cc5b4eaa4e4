//! `read_file`, `write_file` and `patch`.

mod content;
mod diff;
mod edit;
mod encoding;
mod escapes;
mod extracted;
mod fold;
pub(super) mod guard;
mod indent;
mod links;
mod matching;
mod names;
mod notebook;
mod numbered;
mod patch;
mod plan;
mod read;
mod splice;
mod stale;
mod stop;
mod transaction;
mod v4a;
mod work;
mod write;

use std::sync::Arc;

use errand_core::{Backend, Error, ErrorKind, Result, Settings};

use self::guard::Guard;
use crate::{Tool, ToolError};

errand_core::define_keys! { KEYS:
    MAX_LINES = "tool_output.max_lines", Integer, "2000",
        "The most lines that one `read_file` returns.";
    MAX_LINE_LENGTH = "tool_output.max_line_length", Integer, "2000",
        "The most characters of a line that `read_file` shows, unless the read is `raw`.";
    MAX_CHARS = "file_read_max_chars", Integer, "100000",
        "The most characters that one `read_file` returns.";
}

const TOOLSET: &str = "file";

pub(super) fn tools(settings: &Settings, guard: Arc<Guard>) -> Result<Vec<Tool>> {
    let tools =
        [read::tool(settings, guard.clone())?, write::tool(guard.clone()), patch::tool(guard)];
    Ok(tools.map(|tool| tool.toolset(TOOLSET)).into())
}

/// Converts a backend's error to a tool error that also says what to do about it.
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
