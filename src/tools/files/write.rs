//! `write_file`.

use std::io::Cursor;
use std::sync::Arc;

use bytes::Bytes;
use errand_core::{
    Backend, Condition, Error, ErrorKind, ReadRequest, Result, WriteRequest, Written,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::encoding::{BOM, Encoding, is_binary};
use super::guard::Guard;
use super::numbered::is_numbered;
use super::{explain, locks};
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "Write a whole text file, making its directories. A file that exists \
    keeps its encoding, line ends, mode and links, and a failed write leaves it as it was. To \
    change part of a file, use patch.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The file: absolute, relative to the working directory, or from `~`.
    path: String,
    /// All that the file is to hold.
    content: String,
    /// Accepted, and means nothing.
    #[serde(default, rename = "cross_profile")]
    #[schemars(extend("x-hidden" = true))]
    _cross_profile: bool,
    /// Write exactly this text, in UTF-8, whatever encoding and line ends the file had.
    #[serde(default)]
    raw: bool,
}

#[derive(Serialize)]
struct Reply {
    bytes_written: usize,
    dirs_created: bool,
    resolved_path: String,
    files_modified: [String; 1],
}

pub(super) fn tool(guard: Arc<Guard>) -> Tool {
    let handler = move |arguments: Arguments, call: Call| {
        let guard = guard.clone();
        async move {
            let path = call.resolve(&arguments.path).await?;
            let written = write(arguments, &call, &path, &guard).await;
            written.map_err(|error| error.with("resolved_path", path))
        }
    };
    Tool::new("write_file", DESCRIPTION, handler)
        .failure_keys(|_| json!({"bytes_written": 0, "dirs_created": false}))
}

async fn write(
    Arguments { path: given, content, raw, .. }: Arguments,
    call: &Call,
    path: &str,
    guard: &Guard,
) -> Result<Reply, ToolError> {
    if given.ends_with('/') {
        let why = format!("{given} names a directory. Add the name of the file.");
        return Err(ToolError::new(ErrorKind::IsDirectory.as_str(), why));
    }
    if !raw && is_numbered(&content) {
        return Err(ToolError::invalid(
            "The content looks like read_file's numbered lines, so nothing was written. Take the \
             `N|` off each line, or read with `raw: true`. If the numbers belong in the file, \
             write with `raw: true`.",
        ));
    }
    let backend = &*call.backend().await?;
    guard.check_write(call, backend, path)?;
    let _turn = locks::take(backend, [path].into()).await;
    let content = Bytes::from(content);
    let condition = if raw { Condition::Always } else { Condition::Plain };
    let (bytes_written, written) = match put(backend, path, content.clone(), condition).await {
        Err(error) if error.kind() == ErrorKind::Changed => {
            let start = start_of(backend, path).await.map_err(|error| explain(backend, error))?;
            let bytes = in_the_manner_of(&start, &String::from_utf8_lossy(&content), path)?;
            (bytes.len(), put(backend, path, bytes.into(), Condition::Always).await)
        }
        written => (content.len(), written),
    };
    let dirs_created = written.map_err(|error| explain(backend, error))?.new_dirs > 0;
    let resolved_path = path.to_owned();
    Ok(Reply {
        bytes_written,
        dirs_created,
        files_modified: [resolved_path.clone()],
        resolved_path,
    })
}

pub(super) async fn put(
    backend: &dyn Backend,
    path: &str,
    bytes: Bytes,
    condition: Condition,
) -> Result<Written> {
    let mut request = WriteRequest::new(path, bytes.len() as u64);
    request.condition = condition;
    backend.write(request, Box::pin(Cursor::new(bytes))).await
}

/// The file's first `most` bytes. If `whole`, a file that has more is refused unread.
pub(super) async fn get(
    backend: &dyn Backend,
    path: &str,
    most: usize,
    whole: bool,
) -> Result<Vec<u8>> {
    let mut request = ReadRequest::new(path);
    request.length = Some(most as u64 + u64::from(whole));
    let download = backend.read(request).await?;
    let mut bytes = Vec::new();
    let mut is_too_large = whole && download.stat.size > most as u64;
    if !is_too_large {
        let read = download.data.take(most as u64 + 1).read_to_end(&mut bytes).await;
        read.map_err(|error| Error::io(path, &error))?;
        is_too_large = bytes.len() > most;
    }
    if is_too_large {
        let why = format!("{path} is larger than {} MiB. Edit it with terminal.", most >> 20);
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    Ok(bytes)
}

async fn start_of(backend: &dyn Backend, path: &str) -> Result<Vec<u8>> {
    let mut start = get(backend, path, Condition::PLAIN_BYTES, false).await?;
    // A character cut in two would mislead the guess of the encoding.
    if start.len() == Condition::PLAIN_BYTES {
        start.truncate(memchr::memrchr(b'\n', &start).map_or(start.len(), |end| end + 1));
    }
    Ok(start)
}

/// `text` with the encoding, byte order mark and line ends of the file that begins with `start`.
fn in_the_manner_of(start: &[u8], text: &str, path: &str) -> Result<Vec<u8>, ToolError> {
    if is_binary(start) {
        return Ok(text.into());
    }
    let (old, encoding) = Encoding::of_start(start);
    let text = text.strip_prefix(BOM).filter(|_| encoding.has_bom()).unwrap_or(text);
    if old.matches("\r\n").count() * 2 > old.matches('\n').count() {
        encode(&text.replace("\r\n", "\n").replace('\n', "\r\n"), encoding, path)
    } else {
        encode(text, encoding, path)
    }
}

pub(super) fn encode(text: &str, encoding: Encoding, path: &str) -> Result<Vec<u8>, ToolError> {
    encoding.encode(text).map_err(|missing| {
        ToolError::invalid(format!(
            "{path} is in {}, which has no {missing:?}, so nothing was written. Leave that \
             character out, or make the file UTF-8 by write_file with `raw: true`.",
            encoding.name()
        ))
    })
}
