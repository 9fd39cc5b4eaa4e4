//! Errors as E2B's SDKs read them, and the reading of small bodies.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use errand::{Error, ErrorKind, ToolError};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The most bytes of a request that is no upload.
pub const MAX_BODY: usize = 8 << 20;

pub type Answer<T = Response> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn unknown_method(method: &str) -> Self {
        Self::invalid(format!("{method:.40} is no request that errand knows"))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn missing(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    /// For what E2B has, and errand does not.
    pub fn unsupported(what: &str, remedy: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("errand does not support {what}: {remedy}"))
    }

    pub fn too_large(limit: u64) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request is over {limit} bytes: send less"),
        )
    }

    /// The SDKs know a sandbox's end by this status and the words "was not found".
    pub fn not_running(id: &str) -> Self {
        let why = format!("the sandbox {id:.40} was not found: it has ended, or it is paused");
        Self::new(StatusCode::BAD_GATEWAY, why)
    }

    pub fn json(&self) -> Value {
        json!({"code": self.status.as_u16(), "message": self.message})
    }

    fn of_kind(kind: ErrorKind, message: String) -> Self {
        use ErrorKind::*;
        let status = match kind {
            NotFound => StatusCode::NOT_FOUND,
            Permission | ReadOnly => StatusCode::FORBIDDEN,
            AlreadyExists => StatusCode::CONFLICT,
            Invalid | IsDirectory | NotDirectory | NotRegular | Config => StatusCode::BAD_REQUEST,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Unsupported => StatusCode::NOT_IMPLEMENTED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, message.replace("--set: ", ""))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::of_kind(error.kind(), error.to_string())
    }
}

impl From<ToolError> for Refusal {
    fn from(error: ToolError) -> Self {
        Self::of_kind(ErrorKind::from_word(error.kind()), error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(self.json())).into_response()
    }
}

/// No bytes count as an empty object.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Answer<T> {
    serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes }).map_err(|why| {
        Refusal::invalid(format!("the request cannot be read: {:.300}", why.to_string()))
    })
}

pub async fn read<T: DeserializeOwned>(body: Body) -> Answer<T> {
    let bytes = axum::body::to_bytes(body, MAX_BODY).await;
    parse(&bytes.map_err(|_| Refusal::too_large(MAX_BODY as u64))?)
}

pub fn query<T: DeserializeOwned>(uri: &axum::http::Uri) -> Answer<T> {
    let query = axum::extract::Query::try_from_uri(uri);
    query.map(|it| it.0).map_err(|why| Refusal::invalid(format!("{:.300}", why.body_text())))
}

/// Runs work that must not stop half way if its client goes.
pub async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Answer<T>> + Send + 'static,
) -> Answer<T> {
    let failed =
        |why| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, format!("errand failed: {why}"));
    tokio::spawn(work).await.map_err(failed)?
}
