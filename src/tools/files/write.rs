//! `write_file`.

use std::sync::Arc;

use errand_core::{Backend, Condition, ErrorKind, Result, Written};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::content::{Content, get, put};
use super::edit::has_cr_lines;
use super::encoding::{BOM, Encoding, is_binary};
use super::extracted::is_text_for_a_document;
use super::guard::{Access, Guard};
use super::numbered::is_numbered;
use super::work::{offload, offload_large};
use super::{explain, names, stale, transaction};
use crate::parser::Format;
use crate::targets::locks;
use crate::targets::seen::Version;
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
        .needs_backend()
        .claims_its_files()
        .stops_itself()
        .failure_keys(|_| json!({"bytes_written": 0, "dirs_created": false}))
}

async fn write(
    Arguments { path: given, content, raw, .. }: Arguments,
    call: &Call,
    path: &str,
    guard: &Arc<Guard>,
) -> Result<Reply, ToolError> {
    if given.ends_with('/') {
        let why = format!("{given} names a directory. Add the name of the file.");
        return Err(ToolError::new(ErrorKind::IsDirectory.as_str(), why));
    }
    let (backend, size) = (call.backend().await?, content.len());
    let prepare = async {
        let name = path.to_owned();
        let check = move || match raw {
            false if is_numbered(&content) => Err(numbered()),
            false if is_text_for_a_document(&name, &content) => Err(not_a_document()),
            _ => Ok(Content::new(content)),
        };
        let content = offload_large(size, check).await?;
        guard.admit(&backend, vec![(Access::Write, path.to_owned())]).await?;
        let twin = names::respelled(&*backend, path).await;
        Ok::<_, ToolError>((content, twin, locks::take(&*backend, [path].into()).await))
    };
    let (content, twin, _lock) = call.context.unless_cancelled(prepare).await??;
    call.claim(path);
    let (content, written) = Writer { call, backend: &*backend, path, raw }.write(content).await?;
    call.target.seen.record(path, Version::Whole(content.version));
    if let Some(twin) = twin {
        call.notice(format!("This made a new file. {}", names::lookalike(&twin)));
    }
    Ok(Reply {
        bytes_written: content.bytes.len(),
        dirs_created: written.new_dirs > 0,
        resolved_path: path.to_owned(),
        files_modified: [path.to_owned()],
    })
}

fn numbered() -> ToolError {
    ToolError::invalid(
        "The content looks like read_file's numbered lines, so nothing was written. Take the `N|` \
         off each line, or read with `raw: true`. If the numbers belong in the file, write with \
         `raw: true`.",
    )
}

fn not_a_document() -> ToolError {
    ToolError::invalid(
        "The content is not in the format that the name calls for, and would destroy the file, so \
         nothing was written. Edit a notebook with patch, and a PDF or an office file with a \
         script. To write this text all the same, write with `raw: true`.",
    )
}

/// The write of one file, whose lock is held.
struct Writer<'a> {
    call: &'a Call,
    backend: &'a dyn Backend,
    path: &'a str,
    raw: bool,
}

impl Writer<'_> {
    /// Writes the file and returns its new content. Adds a notice if this overwrote changes that
    /// the session had not seen.
    async fn write(&self, content: Content) -> Result<(Content, Written), ToolError> {
        let Some(seen) = self.call.target.seen.get(self.path) else {
            return self.overwrite(content).await;
        };
        // Usually the file is unchanged. A conditional write checks that in the same round trip.
        if let Version::Whole(whole) = &seen
            && (self.raw || whole.is_plain)
        {
            let unmet = [ErrorKind::Changed, ErrorKind::Permission, ErrorKind::Unsupported];
            match self.put(&content, whole.unchanged).await {
                Err(error) if unmet.contains(&error.kind()) && !error.may_have_started() => {}
                written => return self.settle(content, written),
            }
        }
        let check = stale::has_changed(self.backend, self.path, &seen);
        let has_changed = self.call.context.unless_cancelled(check).await?;
        let written = self.overwrite(content).await?;
        if has_changed {
            self.call.notice(stale::notice(&[self.path], "Those changes are now overwritten."));
        }
        Ok(written)
    }

    async fn overwrite(&self, content: Content) -> Result<(Content, Written), ToolError> {
        let condition = if self.raw { Condition::Always } else { Condition::Plain };
        match self.put(&content, condition).await {
            Err(error) if error.kind() == ErrorKind::Changed => {
                let content = self.call.context.unless_cancelled(self.convert(content)).await??;
                let written = self.put(&content, Condition::Always).await;
                self.settle(content, written)
            }
            written => self.settle(content, written),
        }
    }

    async fn convert(&self, content: Content) -> Result<Content, ToolError> {
        let (backend, path) = (self.backend, self.path.to_owned());
        let start = start_of(backend, &path).await.map_err(|error| explain(backend, error))?;
        offload(move |_| {
            let text = String::from_utf8_lossy(&content.bytes);
            in_the_manner_of(&start, &text, &path).map(Content::new)
        })
        .await?
    }

    async fn put(&self, content: &Content, condition: Condition) -> Result<Written> {
        let cancel = self.call.cancellation();
        put(self.backend, self.path, content.bytes.clone(), condition, cancel).await
    }

    fn settle(
        &self,
        content: Content,
        written: Result<Written>,
    ) -> Result<(Content, Written), ToolError> {
        let failure = |why| transaction::failure(self.call, self.backend, why, [self.path].into());
        Ok((content, written.map_err(failure)?))
    }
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
        return if Format::is_office_name(path) { Err(not_a_document()) } else { Ok(text.into()) };
    }
    let (old, encoding) = Encoding::of_start(start);
    let text = text.strip_prefix(BOM).filter(|_| encoding.has_bom()).unwrap_or(text);
    let line_end = match old.matches("\r\n").count() * 2 > old.matches('\n').count() {
        true => "\r\n",
        false if has_cr_lines(&old) => "\r",
        false => return encode(text, encoding, path),
    };
    encode(&text.replace("\r\n", "\n").replace('\n', line_end), encoding, path)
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
