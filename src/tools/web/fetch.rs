//! Fetches one URL, and checks each redirect with the guard.

use reqwest::cookie::{CookieStore, Jar};
use reqwest::header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE, COOKIE, LOCATION, SET_COOKIE};
use reqwest::{Response, StatusCode};
use url::Url;

use super::http::{self, Http};
use crate::ToolError;

const MAX_REDIRECTS: usize = 10;
const WANTED: &str = "text/markdown, text/html;q=0.9, application/xhtml+xml;q=0.9, */*;q=0.5";
/// How much of an error's page is read, and for how long.
const MAX_ERROR_BYTES: usize = 256 << 10;
const ERROR_WAIT: std::time::Duration = std::time::Duration::from_secs(2);

pub(super) struct Fetched {
    /// Where the redirects ended.
    pub url: Url,
    pub status: StatusCode,
    /// The header, in lower case.
    pub content_type: String,
    pub body: Vec<u8>,
}

/// The state of fetching one URL that the caller gave. Cookies last only across its redirects.
#[derive(Default)]
pub(super) struct FetchState {
    cookies: Jar,
    requests: usize,
}

impl FetchState {
    pub(super) async fn fetch(
        &mut self,
        http: &Http,
        mut url: Url,
        limit: usize,
    ) -> Result<Fetched, ToolError> {
        loop {
            let response = self.request(http, &url).await?;
            let header =
                |name| Some(String::from_utf8_lossy(response.headers().get(name)?.as_bytes()));
            let status = response.status();
            if let Some(location) = header(LOCATION).filter(|_| status.is_redirection()) {
                let broken = |why| format!("The server redirects to a broken URL: {why}.");
                url =
                    url.join(&location).map_err(|why| ToolError::new("http_error", broken(why)))?;
                continue;
            }
            let content_type = header(CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
            // The client removes this header when it undoes the compression.
            let packed = |name: &_| matches!(name, "zstd" | "compress" | "x-gzip");
            let packing =
                header(CONTENT_ENCODING).filter(|name| packed(name.as_ref())).map(String::from);
            let body = match (status.is_success(), packing) {
                (true, None) => http::body(response, limit).await?,
                (true, Some(name)) => {
                    let why =
                        format!("The page is compressed with {name}. Download it in the terminal.");
                    return Err(ToolError::new("unsupported", why));
                }
                (false, None) => start_of(response).await,
                (false, Some(_)) => Vec::new(),
            };
            return Ok(Fetched { url, status, content_type, body });
        }
    }

    async fn request(&mut self, http: &Http, url: &Url) -> Result<Response, ToolError> {
        if self.requests > MAX_REDIRECTS {
            let why =
                format!("The server redirected over {MAX_REDIRECTS} times. Try another source.");
            return Err(ToolError::new("http_error", why));
        }
        self.requests += 1;
        if !matches!(url.scheme(), "http" | "https") {
            let why = format!("Only http and https URLs are fetched, not {:.20}:.", url.scheme());
            return Err(ToolError::invalid(why));
        }
        let request = http.client_for(url).await?.get(url.clone()).header(ACCEPT, WANTED);
        let request = request
            .headers(self.cookies.cookies(url).map(|all| (COOKIE, all)).into_iter().collect());
        let response = request.send().await.map_err(http::failure)?;
        self.cookies.set_cookies(&mut response.headers().get_all(SET_COOKIE).iter(), url);
        Ok(response)
    }
}

/// Reads as much of an error page as arrives quickly. The status is reported in any case.
async fn start_of(mut response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    let reading = async {
        while body.len() < MAX_ERROR_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    let _ = tokio::time::timeout(ERROR_WAIT, reading).await;
    body
}
