//! One HTTP exchange with Daytona, how it can fail, and which failures may be tried again.

use std::fmt;
use std::time::Duration;

use errand_core::streams::causes;
use errand_core::{Error, ErrorKind, Result};
use reqwest::{Client, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::config::is_loopback;

/// How long an ordinary request may take.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// The total time for which refused requests are retried.
const RETRY_BUDGET: Duration = Duration::from_secs(60);

/// How many times a request that got no answer is sent again.
const RESENDS: u32 = 3;

const MAX_REPLY: usize = 8 << 20;

pub(crate) fn client(url: &Url) -> Result<Client> {
    // An embedding program may have chosen a provider already, and then its choice stands.
    #[allow(deprecated, reason = "ring is the workspace's one provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = Client::builder()
        .user_agent(concat!("errand/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        // Input cannot be resent, so drop idle connections before the server might close them.
        .pool_idle_timeout(Duration::from_secs(15));
    let builder = if is_loopback(url) { builder.no_proxy() } else { builder };
    let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
    builder.build().map_err(|error| {
        Error::new(ErrorKind::Unavailable, format!("cannot set up HTTPS: {}", causes(&error)))
    })
}

/// `base` with `segments` added, each escaped.
pub(crate) fn join(base: &Url, segments: &[&str]) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

/// Why a request did not succeed.
#[derive(Debug)]
pub(crate) enum Failure {
    /// Nothing was sent.
    Unreached(String),
    /// The request may have taken effect, but no complete answer came.
    Unanswered(String),
    /// The answer was not what the API describes.
    Malformed(String),
    /// Daytona refused the request with this HTTP status.
    Refused(u16, Refusal),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Refusal {
    code: String,
    message: String,
    retry_after_seconds: Option<u64>,
}

impl Failure {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused(status, _) = self { Some(*status) } else { None }
    }

    pub fn code(&self) -> &str {
        if let Self::Refused(_, refusal) = self { &refusal.code } else { "" }
    }

    /// Whether the same request could succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreached(_) | Self::Unanswered(_) => true,
            Self::Malformed(_) => false,
            Self::Refused(429, _) => self.code() != "LIMIT_EXCEEDED",
            Self::Refused(status, _) => matches!(status, 500 | 502..=504),
        }
    }

    /// Whether the request may have taken effect.
    pub fn is_in_doubt(&self) -> bool {
        match self {
            Self::Unreached(_) => false,
            Self::Unanswered(_) | Self::Malformed(_) => true,
            Self::Refused(status, _) => *status >= 500,
        }
    }

    /// How long Daytona asked us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        let Self::Refused(_, refusal) = self else { return None };
        refusal.retry_after_seconds.map(Duration::from_secs)
    }

    /// The error for a failure to do `action`.
    pub fn into_error(self, action: &str) -> Error {
        let (kind, remedy) = match (self.status(), self.code()) {
            (Some(401), _) => (ErrorKind::Config, "check DAYTONA_API_KEY"),
            (Some(403), _) => (ErrorKind::Permission, "check what DAYTONA_API_KEY is allowed"),
            (Some(400 | 422), _) => (ErrorKind::Config, "check the image and the container limits"),
            (Some(402), _) => (ErrorKind::Unavailable, "check the account's billing"),
            (_, "LIMIT_EXCEEDED") => {
                (ErrorKind::Unavailable, "remove a sandbox (`errand sandbox list` shows errand's)")
            }
            (Some(300..400), _) => (ErrorKind::Config, "set DAYTONA_V2_API_URL to the API itself"),
            (None, _) => (ErrorKind::Unavailable, "check the network and DAYTONA_V2_API_URL"),
            _ => (ErrorKind::Unavailable, "try again later"),
        };
        Error::new(kind, format!("cannot {action}: {self}; {remedy}"))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreached(why) => write!(f, "Daytona cannot be reached ({why})"),
            Self::Unanswered(why) => write!(f, "Daytona did not answer ({why})"),
            Self::Malformed(why) => write!(f, "Daytona's answer makes no sense ({why})"),
            Self::Refused(status, Refusal { code, .. }) if code.is_empty() => {
                write!(f, "Daytona answered HTTP {status}")
            }
            Self::Refused(status, Refusal { code, message, .. }) => {
                write!(f, "Daytona answered {status} {code} ({message})")
            }
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let unsent = error.is_connect() || error.is_builder();
        let why = causes(&error.without_url());
        if unsent { Self::Unreached(why) } else { Self::Unanswered(why) }
    }
}

/// Sends `request` once, with `secret` as the bearer token.
pub(crate) async fn send(request: RequestBuilder, secret: &str) -> Result<Response, Failure> {
    let response = request.bearer_auth(secret).send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let header = response.headers().get(reqwest::header::RETRY_AFTER);
    let hint = header.and_then(|value| value.to_str().ok()?.parse().ok());
    let mut refusal: Refusal = json(response).await.unwrap_or_default();
    refusal.message = refusal.message.replace(secret, "[secret]").chars().take(1000).collect();
    refusal.retry_after_seconds = refusal.retry_after_seconds.or(hint);
    Err(Failure::Refused(status.as_u16(), refusal))
}

pub(crate) async fn json<T: DeserializeOwned>(mut response: Response) -> Result<T, Failure> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > MAX_REPLY {
            return Err(Failure::Malformed(format!("it is over {MAX_REPLY} bytes")));
        }
        body.extend_from_slice(&chunk);
    }
    // The parser's own message may quote a value, and a value may be a token.
    serde_json::from_slice(&body)
        .map_err(|error| Failure::Malformed(format!("unexpected JSON at byte {}", error.column())))
}

/// Repeats a request that does no harm if it takes effect twice.
pub(crate) async fn retry<T, F>(attempt: impl FnMut() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    retry_while(Failure::is_transient, attempt).await
}

/// Retries a request only after failures that certainly had no effect.
pub(crate) async fn at_most_once<T, F>(attempt: impl FnMut() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    retry_while(|failure| failure.is_transient() && !failure.is_in_doubt(), attempt).await
}

/// Waits as long as Daytona asks, or else 1 s doubling to 10 s, and gives up at once if the wait
/// would not fit the budget.
async fn retry_while<T, F>(
    may_repeat: fn(&Failure) -> bool,
    mut attempt: impl FnMut() -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let start = Instant::now();
    let (mut refusals, mut resends) = (0, 0);
    loop {
        let failure = match attempt().await {
            Err(failure) if may_repeat(&failure) => failure,
            result => return result,
        };
        let pause = if matches!(failure.status(), Some(429 | 503)) {
            let backoff = Duration::from_secs((1 << refusals.min(4)).min(10));
            refusals += 1;
            failure.retry_after().unwrap_or(backoff).max(Duration::from_millis(100))
        } else {
            resends += 1;
            Duration::from_millis(100 << resends)
        };
        if resends > RESENDS || start.elapsed().saturating_add(pause) > RETRY_BUDGET {
            return Err(failure);
        }
        tracing::debug!("{failure}; trying again in {pause:?}");
        sleep(pause).await;
    }
}
