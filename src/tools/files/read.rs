//! `read_file`.

use std::sync::Arc;

use errand_core::{Backend, Error, ErrorKind, Key, LinesRequest, Page, Pager, Result, Settings};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::content::get;
use super::edit::has_cr_lines;
use super::encoding::{BOM, PageDecoder, is_binary, raw_text, whole_characters};
use super::extracted::{self, Extracted, Kind, has_ending};
use super::guard::{Access, Guard};
use super::names::missing;
use super::work::offload_large;
use super::{MAX_CHARS, MAX_LINE_LENGTH, MAX_LINES, explain};
use crate::parser::Document;
use crate::targets::seen::{Fingerprint, Version};
use crate::{Call, Origin, Tool, ToolError};

const DESCRIPTION: &str = "Read a page of a text file. Each line comes as `NUMBER|text`; the \
    number and the bar are not part of the file. When `truncated` is true, go on from \
    `next_offset`. Set `raw` for the exact text; in a script, with no `limit`, it is the whole file. \
    A PNG, JPEG, GIF or WebP comes as a picture. A PDF, an office file or a notebook comes as extracted text, which \
    must not be written back. `patch` edits a notebook by that text; `raw` gives its JSON.";

const DEFAULT_LINES: i64 = 500;
const CUT_MARK: &str = "... [truncated]";
/// The largest file that a script reads whole. It can write as much back in one call.
const MAX_WHOLE_BYTES: usize = 8 << 20;
/// The upper bound for each configured limit. At four bytes per character, this still fits a
/// backend's page.
const MAX_LIMIT: usize = 4_000_000;
const IMAGE_ENDINGS: &[&str] = &["png", "jpg", "jpeg", "gif", "webp", "bmp", "ico", "tif", "tiff"];

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The file: absolute, relative to the working directory, or from `~`.
    path: String,
    /// The first line to read, counted from 1.
    #[serde(default = "first_line")]
    offset: i64,
    /// The most lines to read, up to 2000.
    #[serde(default)]
    #[schemars(extend("default" = DEFAULT_LINES, "x-omitted" = true))]
    limit: i64,
    /// Return the exact text, with no line numbers and no cut lines.
    #[serde(default)]
    raw: bool,
    /// Show a picture to the model though a script asks. `show_image` sets it.
    #[serde(default)]
    #[schemars(extend("x-hidden" = true))]
    show: bool,
}

fn first_line() -> i64 {
    1
}

#[derive(Default, Serialize)]
struct Reply {
    content: String,
    total_lines: u64,
    file_size: u64,
    truncated: bool,
    is_binary: bool,
    is_image: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    extracted_document: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated_by: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Text {
    Numbered,
    Raw,
    /// Numbered text that was extracted from a document.
    Extracted,
}

#[derive(Clone, Copy)]
struct Limits {
    lines: usize,
    line_chars: usize,
    chars: usize,
}

pub(super) fn tool(settings: &Settings, guard: Arc<Guard>) -> Result<Tool> {
    let limit = |key: &Key| match settings.get(key)? {
        value @ 1..=MAX_LIMIT => Ok(value),
        _ => Err(settings.invalid(key, format!("give a number from 1 to {MAX_LIMIT}"))),
    };
    let (lines, line_chars) = (limit(&MAX_LINES)?, limit(&MAX_LINE_LENGTH)?);
    let limits = Limits { lines, line_chars, chars: limit(&MAX_CHARS)? };
    let handler = move |arguments, call| read(arguments, call, limits, guard.clone());
    Ok(Tool::new("read_file", DESCRIPTION, handler)
        .read_only()
        .advice(
            "`read_file` reads files of that same place, and also pictures, PDFs, office files and notebooks.",
        )
        .failure_keys(|_| json!(Reply::default())))
}

async fn read(
    arguments: Arguments,
    call: Call,
    mut limits: Limits,
    guard: Arc<Guard>,
) -> Result<Reply, ToolError> {
    let path = call.resolve(&arguments.path).await?;
    let backend = call.backend().await?;
    guard.admit(&backend, vec![(Access::Read, path.clone())]).await?;
    let skip = arguments.offset.max(1) as u64 - 1;
    if arguments.offset < 1 {
        call.notice("Lines are counted from 1, so the read starts there.");
    }
    if has_ending(&path, "ipynb") {
        // Assume that the read returns JSON. This is undone if it returns the cells.
        call.target.documents.note_json_read(&path);
    }
    if arguments.raw && arguments.limit == 0 && call.origin() == Origin::Script {
        return read_whole(&call, &*backend, &path, skip).await;
    }
    let wanted = if arguments.limit == 0 { DEFAULT_LINES } else { arguments.limit };
    let count = wanted.clamp(1, limits.lines as i64);
    if count != wanted && wanted != DEFAULT_LINES {
        call.notice(format!("`limit` runs from 1 to {}, so {count} was used.", limits.lines));
    }
    limits.line_chars =
        if arguments.raw { limits.chars } else { limits.line_chars.min(limits.chars) };
    let mut request = LinesRequest::new(&path);
    (request.skip, request.count) = (skip, count as usize);
    // Ask for enough bytes that the backend only cuts lines that are too long to show anyway.
    request.line_bytes = (limits.line_chars + 4) * 4;
    request.page_bytes = limits.chars * 4;
    let page = match backend.read_lines(request.clone()).await {
        Ok(page) => page,
        Err(error) => return Err(failure(&*backend, &path, error).await),
    };
    let may_show = arguments.show || call.origin() == Origin::Direct;
    let kind = Kind::of(&path, &page.head).filter(|kind| may_show || *kind != Kind::Picture);
    if let Some(kind) = kind.filter(|_| !arguments.raw) {
        let file_size = page.size;
        match kind.read(&call, &*backend, &path, &page).await? {
            Extracted::Picture(image) => {
                let hint =
                    Some(format!("The picture comes with this result: {}.", image.summary()));
                call.attach(image)?;
                return Ok(Reply {
                    file_size,
                    is_binary: true,
                    is_image: true,
                    hint,
                    ..Reply::default()
                });
            }
            Extracted::Text(document) => {
                let reply = page_of(document, kind, request, limits, &call).await;
                return Ok(Reply { file_size, extracted_document: true, ..reply });
            }
            Extracted::Unreadable(why) if kind == Kind::Notebook => {
                call.notice(format!(
                    "This is the file's own text, since its cells cannot be read: {why}."
                ));
            }
            Extracted::Unreadable(why) => {
                let why = format!(
                    "{path} is not text, and cannot be read: {why}. Convert or inspect it with terminal, or try `raw`."
                );
                return Err(binary(why, file_size, kind == Kind::Picture));
            }
        }
    }
    need_text(&path, &page.head, page.size)?;
    let form = if arguments.raw { Text::Raw } else { Text::Numbered };
    let (bytes, reader) = (page.lines.iter().map(|line| line.len()).sum(), call.clone());
    let (reply, version) = offload_large(bytes, move || {
        (render(&page, &request, limits, form, &reader), Version::of_page(&request, &page))
    })
    .await;
    call.target.seen.record(&path, version);
    Ok(reply)
}

async fn page_of(
    document: Arc<Document>,
    kind: Kind,
    mut request: LinesRequest,
    mut limits: Limits,
    call: &Call,
) -> Reply {
    if kind == Kind::Office {
        // Raise the line limit: a paragraph is one line, and `raw` cannot fetch the rest of it.
        (limits.line_chars, request.line_bytes) = (limits.chars, (limits.chars + 4) * 4);
    }
    call.notice(match kind {
        Kind::Notebook => "This is extracted text: do not write it back. To edit, use patch on it.",
        _ => "This is extracted text: do not write it back.",
    });
    document.gaps.iter().for_each(|gap| call.notice(gap));
    let (first, reader, paged) = (request.skip + 1, call.clone(), document.clone());
    let reply = offload_large(document.text.len(), move || {
        let mut pager = Pager::new(&request);
        pager.feed(paged.text.as_bytes());
        render(&pager.finish(), &request, limits, Text::Extracted, &reader)
    })
    .await;
    let shown = first..reply.next_offset.unwrap_or(u64::MAX);
    if call.origin() == Origin::Direct {
        for (_, picture) in document.pictures.iter().filter(|(line, _)| shown.contains(line)) {
            extracted::show(call, picture).await;
        }
    }
    reply
}

/// Returns all the text after the first `skip` lines. Given only one page, a script could mistake
/// it for the whole file, and lose the rest when it writes the text back.
async fn read_whole(
    call: &Call,
    backend: &dyn Backend,
    path: &str,
    skip: u64,
) -> Result<Reply, ToolError> {
    let bytes = match get(backend, path, MAX_WHOLE_BYTES, true).await {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::TooLarge => {
            let why = format!(
                "{path} is over {} MiB, too large to read whole. Give a `limit`, and go on from \
                 each `next_offset`.",
                MAX_WHOLE_BYTES >> 20
            );
            return Err(ToolError::new(error.kind().as_str(), why));
        }
        Err(error) => return Err(failure(backend, path, error).await),
    };
    let file_size = bytes.len() as u64;
    need_text(path, &bytes[..bytes.len().min(Page::HEAD)], file_size)?;
    let reader = call.clone();
    let (reply, whole) = offload_large(bytes.len(), move || {
        let (mut content, is_exact) = raw_text(&bytes);
        if !is_exact {
            reader.notice("Bytes that are not text show as U+FFFD. Only patch keeps them.");
        }
        let lines = || content.split_inclusive('\n');
        let total_lines = lines().count() as u64;
        content.drain(..lines().take(skip as usize).map(str::len).sum::<usize>());
        let hint = past_the_end(skip, total_lines);
        (
            Reply { content, total_lines, file_size, hint, ..Reply::default() },
            Fingerprint::of(&bytes),
        )
    })
    .await;
    call.target.seen.record(path, Version::Whole(whole));
    Ok(reply)
}

async fn failure(backend: &dyn Backend, path: &str, error: Error) -> ToolError {
    match error.kind() {
        ErrorKind::NotFound => missing(backend, path, error).await,
        _ => explain(backend, error),
    }
}

fn need_text(path: &str, head: &[u8], size: u64) -> Result<(), ToolError> {
    if !is_binary(head) {
        return Ok(());
    }
    let advice = match Kind::of(path, head) {
        Some(Kind::Picture) => {
            "To see it, read it directly with no `raw`, or call show_image in a script."
        }
        Some(Kind::Pdf | Kind::Office) => "Read it with no `raw` for its text.",
        _ if ["doc", "ppt", "odt", "odp"].iter().any(|ending| has_ending(path, ending)) => {
            "Convert it with terminal, as with `soffice --headless --convert-to pdf`, and read that."
        }
        _ => "Inspect it with terminal, as with `file` or `od`.",
    };
    let is_image = IMAGE_ENDINGS.iter().any(|ending| has_ending(path, ending));
    Err(binary(format!("{path} is not text. {advice}"), size, is_image))
}

fn binary(why: String, size: u64, is_image: bool) -> ToolError {
    ToolError::new("binary_file", why)
        .with("file_size", size)
        .with("is_binary", true)
        .with("is_image", is_image)
}

fn past_the_end(skip: u64, total: u64) -> Option<String> {
    (skip >= total.max(1))
        .then(|| format!("The offset is past the end: the file has {total} lines."))
}

fn render(page: &Page, request: &LinesRequest, limits: Limits, form: Text, call: &Call) -> Reply {
    let raw = form == Text::Raw;
    let whole = |line| match line {
        line if <[u8]>::len(line) == request.line_bytes => whole_characters(line),
        line => line,
    };
    let lines: Vec<&[u8]> = page.lines.iter().map(|line| whole(line)).collect();
    let decoder = PageDecoder::new(&page.head, &lines);
    let mut content = String::with_capacity(lines.iter().map(|line| line.len() + 8).sum());
    let (mut chars, mut last, mut cut) = (0, request.skip, Vec::new());
    for line in lines {
        let number = last + 1;
        let line = decoder.decode(line);
        let line = line.strip_prefix(BOM).filter(|_| number == 1 && !raw).unwrap_or(&line);
        if page.total_lines == 1 && !raw && has_cr_lines(line) {
            call.notice("The file has CR but no LF, so it is read and searched as one line.");
        }
        let body = line.strip_suffix('\n').unwrap_or(line);
        let text = body.strip_suffix('\r').unwrap_or(body);
        let may_be_long = text.len() > limits.line_chars;
        let end = may_be_long.then(|| text.char_indices().nth(limits.line_chars)).flatten();
        let kept = end.map(|(end, _)| &body[..end]);
        let start = content.len();
        if !raw {
            let joint = if last == request.skip { "" } else { "\n" };
            content.extend([joint, itoa::Buffer::new().format(number), "|"]);
        }
        match (kept, raw) {
            (None, true) => content.push_str(line),
            (None, false) => content.push_str(body),
            (Some(kept), true) => content.extend([kept, CUT_MARK, "\n"]),
            (Some(kept), false) => content.extend([kept, CUT_MARK]),
        }
        chars += content[start..].chars().count();
        if chars > limits.chars && last > request.skip {
            content.truncate(start);
            break;
        }
        cut.extend(kept.map(|_| number));
        last = number;
    }
    if let Some(first) = cut.first() {
        let (count, most) = (cut.len(), limits.line_chars);
        let remedy = if form != Text::Numbered { "terminal" } else { "`raw`" };
        call.notice(format!(
            "Lines cut at {most} characters: {count}, the first being line {first}. Use {remedy} for more."
        ));
    }
    let total = page.total_lines;
    let mut reply = Reply { content, total_lines: total, file_size: page.size, ..Reply::default() };
    // A script may assume that raw text is the whole file, so a cut line counts as truncation.
    reply.truncated = last < total || (raw && !cut.is_empty());
    if last < total {
        let (first, next) = (request.skip + 1, last + 1);
        reply.hint = Some(format!("Lines {first}-{last} of {total}. Use offset={next} to go on."));
        reply.next_offset = Some(next);
        reply.truncated_by = (last - request.skip < request.count as u64).then_some("bytes");
    } else {
        reply.hint = past_the_end(request.skip, total);
    }
    reply
}
