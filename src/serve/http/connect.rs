//! The Connect protocol in JSON, which the SDKs speak for processes and files.
//!
//! A stream is a row of envelopes: a byte of flags, a 32-bit length, and JSON. The last has [`END`].

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes, BytesMut};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use super::refusal::{Answer, MAX_BODY, Refusal, parse};

const END: u8 = 2;
/// A silent stream sends a message this often, so that no proxy ends it.
const KEEPALIVE: Duration = Duration::from_secs(20);

pub type Messages = BoxStream<'static, Answer<Value>>;

fn error(refusal: &Refusal) -> Value {
    let code = match refusal.status.as_u16() {
        400 | 413 => "invalid_argument",
        403 => "permission_denied",
        404 => "not_found",
        409 => "already_exists",
        429 | 507 => "resource_exhausted",
        501 => "unimplemented",
        502 => "unavailable",
        504 => "deadline_exceeded",
        _ => "internal",
    };
    json!({"code": code, "message": refusal.message})
}

pub fn unary(answer: Answer<Value>) -> Response {
    match answer {
        Ok(message) => Json(message).into_response(),
        Err(refusal) => (refusal.status, Json(error(&refusal))).into_response(),
    }
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let (json, mut bytes) = (message.to_string(), BytesMut::new());
    bytes.put_u8(flags);
    bytes.put_u32(json.len() as u32);
    bytes.put_slice(json.as_bytes());
    bytes.freeze()
}

/// The first error ends the stream.
pub fn stream(messages: Messages, keepalive: Value) -> Response {
    let envelopes = futures::stream::unfold(Some((messages, keepalive)), async |state| {
        let (mut messages, keepalive) = state?;
        let end = match tokio::time::timeout(KEEPALIVE, messages.next()).await {
            Ok(Some(Ok(message))) => {
                return Some((envelope(0, &message), Some((messages, keepalive))));
            }
            Err(_) => return Some((envelope(0, &keepalive), Some((messages, keepalive)))),
            Ok(Some(Err(why))) => json!({"error": error(&why)}),
            Ok(None) => json!({}),
        };
        Some((envelope(END, &end), None))
    });
    let body = Body::from_stream(envelopes.map(Ok::<_, Infallible>));
    ([(CONTENT_TYPE, "application/connect+json")], body).into_response()
}

/// The messages of a client's stream.
pub fn messages<T: DeserializeOwned>(body: Body) -> impl Stream<Item = Answer<T>> + Unpin {
    let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let envelopes = LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .num_skip(5)
        .max_frame_length(MAX_BODY)
        .new_read(bytes);
    envelopes.map(|envelope| {
        let broken = |why| Refusal::invalid(format!("the stream cannot be read: {why}"));
        parse(&envelope.map_err(broken)?)
    })
}

/// The one message that starts a server's stream.
pub async fn first<T: DeserializeOwned>(body: Body) -> Answer<T> {
    let mut messages = messages(body);
    let first =
        messages.try_next().await?.ok_or_else(|| Refusal::invalid("the request is empty"))?;
    // A connection whose request is not read to its end cannot serve another.
    messages.try_next().await.map(|_| first)
}
