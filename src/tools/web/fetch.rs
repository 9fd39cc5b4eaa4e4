//! Fetches one URL, and checks each redirect with the guard.

use reqwest::header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use url::Url;

use super::http::{self, Http};
use crate::ToolError;

const MAX_REDIRECTS: usize = 10;
const WANTED: &str = "text/markdown, text/html;q=0.9, application/xhtml+xml;q=0.9, */*;q=0.5";

pub(super) struct Fetched {
    /// Where the redirects ended.
    pub url: Url,
    /// The header, in lower case.
    pub content_type: String,
    pub body: Vec<u8>,
}

pub(super) async fn fetch(http: &Http, mut url: Url, limit: usize) -> Result<Fetched, ToolError> {
    for _ in 0..=MAX_REDIRECTS {
        if !matches!(url.scheme(), "http" | "https") {
            let why = format!("Only http and https URLs are fetched, not {:.20}:.", url.scheme());
            return Err(ToolError::invalid(why));
        }
        let request = http.client_for(&url).await?.get(url.clone()).header(ACCEPT, WANTED);
        let response = request.send().await.map_err(http::failure)?;
        let header = |name| Some(String::from_utf8_lossy(response.headers().get(name)?.as_bytes()));
        let status = response.status();
        if let Some(location) = header(LOCATION).filter(|_| status.is_redirection()) {
            let broken = |why| format!("The server redirects to a broken URL: {why}.");
            url = url.join(&location).map_err(|why| ToolError::new("http_error", broken(why)))?;
            continue;
        }
        if !status.is_success() {
            let advice = match status.as_u16() {
                401 | 403 => "It wants a login or refuses programs; try another source.",
                408 | 429 | 500.. => "Try again later.",
                _ => "Check the URL.",
            };
            return Err(ToolError::new(
                "http_error",
                format!("The server answered {status}. {advice}"),
            ));
        }
        // The client removes this header when it undoes the compression.
        let packed = |name: &_| matches!(name, "zstd" | "compress" | "x-gzip");
        if let Some(name) = header(CONTENT_ENCODING).filter(|name| packed(name.as_ref())) {
            let why = format!("The page is compressed with {name}. Download it in the terminal.");
            return Err(ToolError::new("unsupported", why));
        }
        let content_type = header(CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
        return Ok(Fetched { url, content_type, body: http::body(response, limit).await? });
    }
    let why = format!(
        "The server redirected over {MAX_REDIRECTS} times. It may need cookies; try another source."
    );
    Err(ToolError::new("http_error", why))
}
