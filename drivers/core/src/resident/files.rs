//! File operations and searches, each in one round trip.

use bytes::Bytes;
use errand_guest::wire::{Lines, Request, decode};
use tokio::io::AsyncReadExt;

use super::call::{Call, SMALL, value};
use super::link::Link;
use crate::defaults::replies::{MAX_LISTING, garbled, parse_names, send};
use crate::{
    Download, Error, LinesRequest, Page, ReadRequest, Reader, Result, SearchRequest, SearchResult,
    WriteRequest, Written,
};

/// The most bytes of a search's answer. A page may exceed its size by the context of one match.
const MAX_SEARCH_RESULT: usize = 4 * SearchRequest::MAX_PAGE;

pub(super) async fn read(link: &Link, request: ReadRequest) -> Result<Download> {
    let path = request.path.clone();
    let mut data = link.request(&Request::Read(request))?.answer;
    let head = async {
        let mut head = vec![0; SMALL.min(data.read_u32().await? as usize)];
        data.read_exact(&mut head).await.map(|_| head)
    };
    let stat = decode(&head.await.map_err(|error| Error::io(path, &error))?)?;
    Ok(Download::new(stat, Box::pin(data)))
}

pub(super) async fn read_lines(link: &Link, request: LinesRequest) -> Result<Page> {
    request.validate()?;
    let LinesRequest { path, count, line_bytes, page_bytes, .. } = request.clone();
    let most = SMALL + Page::HEAD + page_bytes + line_bytes;
    let Lines { total_lines, size, head, mut text } =
        link.call(Request::ReadLines(request), most, &path).await?;
    if head.len() > Page::HEAD {
        return Err(garbled(&path));
    }
    // A truncated line has no newline, but is exactly `line_bytes` long, which marks its end.
    let next = || {
        let most = &text[..text.len().min(line_bytes)];
        let length = memchr::memchr(b'\n', most).map_or(most.len(), |at| at + 1);
        (length > 0).then(|| text.split_to(length))
    };
    Ok(Page::new(std::iter::from_fn(next).take(count).collect(), total_lines, size, head))
}

pub(super) async fn write(link: &Link, request: WriteRequest, data: Reader) -> Result<Written> {
    let (path, length) = (request.path.clone(), request.length);
    let Call { answer, upload } = link.request(&Request::Write(request))?;
    send(data, length, upload, value(answer, SMALL, &path)).await
}

pub(super) async fn list(link: &Link, path: &str) -> Result<Vec<String>> {
    // Each byte of a name that is not UTF-8 may become a three-byte replacement character.
    parse_names(path, &link.call::<Bytes>(Request::List(path.into()), 3 * MAX_LISTING, path).await?)
}

pub(super) async fn search(link: &Link, request: SearchRequest) -> Result<SearchResult> {
    let path = request.path.clone();
    link.call(Request::Search(request), MAX_SEARCH_RESULT, &path).await
}
