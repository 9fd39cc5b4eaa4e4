//! `read_file`.

use std::sync::Arc;

use errand_core::{Backend, ErrorKind, Key, LinesRequest, Page, Result, Settings};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::edit::has_cr_lines;
use super::encoding::{BOM, PageDecoder, is_binary, whole_characters};
use super::guard::Guard;
use super::{MAX_CHARS, MAX_LINE_LENGTH, MAX_LINES, explain};
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "Read a page of a text file. Each line comes as `NUMBER|text`; the \
    number and the bar are not part of the file. When `truncated` is true, go on from \
    `next_offset`. Set `raw` for the exact text, as when a script parses or rewrites it.";

const DEFAULT_LINES: i64 = 500;
const CUT_MARK: &str = "... [truncated]";
const MAX_NEAR_NAMES: usize = 5;
/// The ceiling of each limit; four bytes a character must fit a backend's page.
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
    #[serde(default = "default_lines")]
    limit: i64,
    /// Return the exact text, with no line numbers and no cut lines.
    #[serde(default)]
    raw: bool,
}

fn first_line() -> i64 {
    1
}

fn default_lines() -> i64 {
    DEFAULT_LINES
}

#[derive(Default, Serialize)]
struct Reply {
    content: String,
    total_lines: u64,
    file_size: u64,
    truncated: bool,
    is_binary: bool,
    is_image: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated_by: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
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
    guard.check_read(&*backend, &path)?;
    let offset = arguments.offset.max(1);
    let count = arguments.limit.clamp(1, limits.lines as i64);
    if offset != arguments.offset {
        call.notice("Lines are counted from 1, so the read starts there.");
    }
    if count != arguments.limit && arguments.limit != DEFAULT_LINES {
        call.notice(format!("`limit` runs from 1 to {}, so {count} was used.", limits.lines));
    }
    limits.line_chars =
        if arguments.raw { limits.chars } else { limits.line_chars.min(limits.chars) };
    let mut request = LinesRequest::new(&path);
    (request.skip, request.count) = (offset as u64 - 1, count as usize);
    // With this much, a line that the backend cuts is always one that is too long to show.
    request.line_bytes = (limits.line_chars + 4) * 4;
    request.page_bytes = limits.chars * 4;
    let page = match backend.read_lines(request.clone()).await {
        Ok(page) => page,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(missing(&*backend, &path, error).await);
        }
        Err(error) => return Err(explain(&*backend, error)),
    };
    if is_binary(&page.head) {
        let ending = path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
        let why = format!("{path} is not text. Inspect it with terminal, as with `file` or `od`.");
        return Err(ToolError::new("binary_file", why)
            .with("file_size", page.size)
            .with("is_binary", true)
            .with("is_image", IMAGE_ENDINGS.contains(&ending.as_str())));
    }
    Ok(render(&page, &request, limits, arguments.raw, &call))
}

fn render(page: &Page, request: &LinesRequest, limits: Limits, raw: bool, call: &Call) -> Reply {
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
        let remedy = if raw { "terminal" } else { "`raw`" };
        call.notice(format!(
            "Lines cut at {most} characters: {count}, the first being line {first}. Use {remedy} for more."
        ));
    }
    let total = page.total_lines;
    let mut reply = Reply { content, total_lines: total, file_size: page.size, ..Reply::default() };
    // A script that takes raw text for the whole file must be able to tell that it is not.
    reply.truncated = last < total || (raw && !cut.is_empty());
    if last < total {
        let (first, next) = (request.skip + 1, last + 1);
        reply.hint = Some(format!("Lines {first}-{last} of {total}. Use offset={next} to go on."));
        reply.next_offset = Some(next);
        reply.truncated_by = (last - request.skip < request.count as u64).then_some("bytes");
    } else if request.skip >= total.max(1) {
        reply.hint = Some(format!("The offset is past the end: the file has {total} lines."));
    }
    reply
}

/// The failure for a file that does not exist, with the names most like its own.
pub(super) async fn missing(
    backend: &dyn Backend,
    path: &str,
    error: errand_core::Error,
) -> ToolError {
    let failure = explain(backend, error);
    let Some((dir, name)) = path.rsplit_once('/') else { return failure };
    let names = backend.list(&format!("{dir}/")).await.unwrap_or_default();
    let near: Vec<_> = near_names(name, &names).map(|name| format!("{dir}/{name}")).collect();
    if near.is_empty() { failure } else { failure.with("similar_files", near) }
}

fn near_names<'a>(wanted: &str, names: &'a [String]) -> impl Iterator<Item = &'a String> {
    fn stem(name: &str) -> &str {
        name.rsplit_once('.').map(|(stem, _)| stem).filter(|stem| !stem.is_empty()).unwrap_or(name)
    }
    let lower = wanted.to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let (a, b) = (stem(&lower), stem(&name));
        let holds = a.len().min(b.len()) >= 3 && (a.contains(b) || b.contains(a));
        let spelling = strsim::normalized_damerau_levenshtein(a, b);
        (holds || spelling >= 0.6).then(|| spelling + strsim::jaro(&lower, &name))
    };
    let others = names.iter().filter(|name| *name != wanted);
    let mut near: Vec<_> = others.filter_map(|name| Some((likeness(name)?, name))).collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0));
    near.into_iter().take(MAX_NEAR_NAMES).map(|(_, name)| name)
}
