//! `/files`: downloads and uploads, and the signatures that let a URL make one.

use std::io::{self, Seek, Write};

use axum::Json;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use errand::backend::{ReadRequest, Reader};
use errand::{AsUser, Error};
use flate2::write::MultiGzDecoder;
use futures::{Stream, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{SpooledData, SpooledTempFile};
use tokio_util::io::ReaderStream;

use super::Sandbox;
use super::files::name_of;
use crate::serve::http::refusal::{Answer, Refusal, query};

/// A longer upload waits in a temporary file until all of it has come.
const IN_MEMORY: usize = 1 << 20;

/// The query of a request for `/files`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Transfer {
    path: String,
    username: String,
    pub signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Transfer {
    /// The signature that the holder of a sandbox's token would make. `None` once it has expired.
    pub fn signed_with(&self, token: &str, operation: &str) -> Option<String> {
        let expiry = match self.signature_expiration {
            Some(time) if time < chrono::Utc::now().timestamp() => return None,
            time => time.map(|it| format!(":{it}")).unwrap_or_default(),
        };
        let text = format!("{}:{operation}:{}:{token}{expiry}", self.path, self.username);
        Some(format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text))))
    }
}

pub async fn download(sandbox: &Sandbox, request: Request) -> Answer {
    let Transfer { path, username, .. } = query(request.uri())?;
    let (backend, path) = sandbox.user(Some(&username)).locate(&path).await?;
    let file = backend.read(ReadRequest::new(path)).await?;
    // A browser must not run a sandbox's file as a page of this server.
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(file.data, 256 << 10)))
        .into_response())
}

pub async fn upload(sandbox: &Sandbox, mut request: Request, limit: u64) -> Answer {
    let Transfer { path, username, .. } = query(request.uri())?;
    let (user, headers) = (sandbox.user(Some(&username)), request.headers());
    if headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(Refusal::unsupported("metadata on files", "leave it out"));
    }
    let has = |name, start: &str| {
        headers.get(name).is_some_and(|it| it.as_bytes().starts_with(start.as_bytes()))
    };
    let mut room = limit;
    if !has(CONTENT_TYPE, "multipart/") {
        let is_packed = has(CONTENT_ENCODING, "gzip");
        let content =
            collect(request.into_body().into_data_stream(), is_packed, &mut room, limit).await?;
        return Ok(Json([write(&user, &path, content).await?]).into_response());
    }
    DefaultBodyLimit::max(limit as usize).apply(&mut request);
    let form = Multipart::from_request(request, &()).await;
    let (mut form, mut written) =
        (form.map_err(|why| Refusal::invalid(why.body_text()))?, Vec::new());
    while let Some(part) =
        form.next_field().await.map_err(|why| Refusal::new(why.status(), why.body_text()))?
    {
        if part.name() == Some("file") {
            let named = part.file_name().unwrap_or_default().replace("\\\\", "\\");
            // A form has a quote or a line break as %22 or %0A, and a percent sign as it is.
            if path.is_empty() && ["%22", "%09", "%0A", "%0D"].iter().any(|it| named.contains(it)) {
                let why =
                    format!("the name {named:.200} is ambiguous in a form: write that file alone");
                return Err(Refusal::invalid(why));
            }
            let path = if path.is_empty() { named } else { path.clone() };
            written.push(write(&user, &path, collect(part, false, &mut room, limit).await?).await?);
        }
    }
    if written.is_empty() {
        return Err(Refusal::invalid("the form has no part named `file`"));
    }
    Ok(Json(written).into_response())
}

/// Takes bytes while there is room for them.
struct Spool<'a> {
    file: SpooledTempFile,
    room: &'a mut u64,
}

impl Write for Spool<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        *self.room =
            self.room.checked_sub(bytes.len() as u64).ok_or(io::ErrorKind::QuotaExceeded)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file is written whole or not at all, and so needs its length first.
async fn collect<E: std::fmt::Display>(
    pieces: impl Stream<Item = Result<Bytes, E>>,
    is_packed: bool,
    room: &mut u64,
    limit: u64,
) -> Answer<SpooledTempFile> {
    let refusal = |why: io::Error| match why.kind() {
        io::ErrorKind::QuotaExceeded => Refusal::too_large(limit),
        _ if why.raw_os_error().is_some() => Error::io("the server's temporary file", &why).into(),
        _ => Refusal::invalid(format!("the upload is not whole gzip: {why}")),
    };
    let (mut pieces, spool) =
        (std::pin::pin!(pieces), Spool { file: SpooledTempFile::new(IN_MEMORY), room });
    let mut unpacker = MultiGzDecoder::new(spool);
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|why| {
            Refusal::invalid(format!("the upload broke off, or is too large: {why}"))
        })?;
        // A small piece can unpack to a thousand times its size, and other requests must not wait.
        for part in piece.chunks(if is_packed { 4 << 10 } else { 1 << 20 }) {
            if is_packed { unpacker.write_all(part) } else { unpacker.get_mut().write_all(part) }
                .map_err(refusal)?;
            tokio::task::yield_now().await;
        }
    }
    if is_packed {
        unpacker.try_finish().map_err(refusal)?;
    }
    Ok(std::mem::replace(&mut unpacker.get_mut().file, SpooledTempFile::new(0)))
}

async fn write(user: &AsUser, path: &str, mut content: SpooledTempFile) -> Answer<Value> {
    if path.is_empty() {
        return Err(Refusal::invalid("the upload names no path"));
    }
    let length = content.stream_position().and_then(|length| content.rewind().map(|()| length));
    let length = length.map_err(|why| Error::io("the server's temporary file", &why))?;
    let data: Reader = match content.into_inner() {
        SpooledData::InMemory(bytes) => Box::pin(bytes),
        SpooledData::OnDisk(file) => Box::pin(tokio::fs::File::from_std(file)),
    };
    user.write(path, length, data).await?;
    let path = user.locate(path).await?.1;
    Ok(json!({"name": name_of(&path), "type": "file", "path": path}))
}
