//! File operations, each in one round trip. The guest's side is `guest/files.py`.

use bytes::Bytes;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::call::Call;
use super::link::Link;
use crate::contract::files::exchange::{
    MAX_LISTING, condition_word, garbled, parse_names, parse_stat, send,
};
use crate::{
    Condition, Download, Error, LinesRequest, Links, MAX_NAMES, Page, ReadRequest, Reader, Result,
    Stat, WriteRequest, Written, validate_file_path, validate_path,
};

/// The most bytes of the line that describes a file.
const MAX_HEADER: u64 = 128;

/// Reads a whole download. Fails if the guest sends more than `most` bytes.
async fn gather(download: impl AsyncRead + Unpin, most: usize, path: &str) -> Result<Bytes> {
    // Large enough for most downloads, so that the buffer seldom has to grow.
    let mut bytes = Vec::with_capacity(most.min(32 << 10));
    let read = download.take(most as u64 + 1).read_to_end(&mut bytes).await;
    if read.map_err(|error| Error::io(path, &error))? > most {
        return Err(garbled(path));
    }
    Ok(bytes.into())
}

pub(super) async fn stat(link: &Link, path: &str, links: Links) -> Result<Stat> {
    validate_path(path)?;
    let args = json!({"path": path, "follow": links == Links::Follow});
    let (mode, size, modified) = link.call("files.stat", &args).await?;
    Ok(Stat::new(mode, size, modified))
}

pub(super) async fn read(link: &Link, request: ReadRequest) -> Result<Download> {
    let ReadRequest { path, offset, length } = &request;
    validate_path(path)?;
    let args = json!({"path": path, "offset": offset, "length": length.unwrap_or(u64::MAX)});
    let mut data = BufReader::new(link.request("files.read", &args)?.download);
    let mut header = String::new();
    let read = (&mut data).take(MAX_HEADER).read_line(&mut header).await;
    read.map_err(|error| Error::io(path, &error))?;
    Ok(Download::new(parse_stat(path, &header)?, Box::pin(data)))
}

pub(super) async fn read_lines(link: &Link, request: LinesRequest) -> Result<Page> {
    request.validate()?;
    let &LinesRequest { ref path, skip, count, line_bytes, page_bytes } = &request;
    let args =
        json!({"path": path, "range": [skip, count, line_bytes, page_bytes], "head": Page::HEAD});
    let Call { reply, download, upload: _upload } = link.request("files.lines", &args)?;
    let mut bytes = gather(download, Page::HEAD + page_bytes + line_bytes, path).await?;
    let (total_lines, size, head_bytes): (u64, u64, usize) = reply.get().await?;
    if head_bytes > bytes.len().min(Page::HEAD) {
        return Err(garbled(path));
    }
    let head = bytes.split_to(head_bytes);
    // A truncated line has no newline, but is exactly `line_bytes` long, which marks its end.
    let next = || {
        let most = &bytes[..bytes.len().min(line_bytes)];
        let length = memchr::memchr(b'\n', most).map_or(most.len(), |at| at + 1);
        (length > 0).then(|| bytes.split_to(length))
    };
    let lines = std::iter::from_fn(next).take(count).collect();
    Ok(Page { lines, total_lines, size, head })
}

pub(super) async fn write(
    link: &Link,
    request: WriteRequest,
    data: Reader,
    scratch_dir: &str,
) -> Result<Written> {
    request.validate()?;
    let args = json!({
        "path": request.path,
        "length": request.length,
        "mode": request.mode.map(|mode| mode & 0o7777),
        "condition": condition_word(request.condition),
        "plain_bytes": Condition::PLAIN_BYTES,
        "scratch_dir": scratch_dir,
    });
    let Call { reply, download: _download, upload } = link.request("files.write", &args)?;
    send(data, request.length, upload, reply.get()).await.map(Written::new)
}

pub(super) async fn list(link: &Link, path: &str) -> Result<Vec<String>> {
    validate_path(path)?;
    let call = link.request("files.list", &json!({"path": path, "most": MAX_NAMES + 1}))?;
    parse_names(path, &gather(call.download, MAX_LISTING, path).await?)
}

pub(super) async fn remove(link: &Link, path: &str) -> Result<()> {
    validate_path(path)?;
    link.call("files.remove", &json!({"path": path})).await
}

pub(super) async fn rename(link: &Link, from: &str, to: &str) -> Result<Written> {
    validate_path(from)?;
    validate_file_path(to)?;
    let args = json!({"path": from, "to": to, "subject": format!("{from} -> {to}")});
    link.call("files.rename", &args).await.map(Written::new)
}
