//! `web_extract`.

use std::sync::Arc;
use std::time::Instant;

use errand_core::Settings;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use url::Url;

use super::address::{Guard, credential};
use super::fetch::{FetchState, Fetched};
use super::http::Http;
use super::{CHAR_LIMIT, document};
use crate::network::Rules;
use crate::parser::{Document, Parser};
use crate::targets::Series;
use crate::{Call, Tool, ToolError};

const MAX_URLS: usize = 5;
const MAX_URL_BYTES: usize = 8192;
const MIN_CHARS: usize = 2_000;
const MAX_CHARS: usize = 500_000;
const MAX_TITLE_CHARS: usize = 500;
/// How much of an error's page is quoted.
const MAX_REASON_CHARS: usize = 500;
/// How many pages a session holds in memory, over all of its calls.
const MAX_IN_FLIGHT: usize = 16;
/// The files that hold the full text of truncated pages.
const PAGES: Series = Series { stem: "page", extension: "md", kept: 32 };

const DESCRIPTION: &str = "Fetch up to 5 URLs in parallel and return their text: HTML as Markdown, \
    and plain text, JSON, PDFs and office files as text. JavaScript is not run. Returns `results` in the order \
    given, each with `url`, `title`, `content` and `error`. A long page keeps its start and its end.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// Up to 5 http or https URLs.
    #[schemars(extend("items" = {"anyOf": [
        {"type": "string"},
        {"type": "object", "properties": {"url": {"type": "string"}, "href": {"type": "string"}}},
    ]}))]
    urls: Vec<Value>,
    /// The most characters to return of each page, from 2000 to 500000.
    char_limit: Option<usize>,
}

#[derive(Serialize)]
struct Results {
    results: Vec<Page>,
}

#[derive(Default, Serialize)]
struct Page {
    url: String,
    title: String,
    content: String,
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    final_url: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    empty: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    notice: Option<String>,
    #[serde(flatten)]
    cut: Option<Cut>,
}

#[derive(Serialize)]
struct Cut {
    truncated: bool,
    total_chars: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    full_content_path: Option<String>,
}

struct Extractor {
    http: Http,
    char_limit: usize,
    parser: Parser,
    in_flight: Semaphore,
}

pub(super) fn tool(settings: &Settings, egress: Option<Arc<Rules>>) -> errand_core::Result<Tool> {
    let extractor = Arc::new(Extractor {
        http: Http::new(settings, Some(Guard::new(settings, egress)?)),
        char_limit: settings.get(&CHAR_LIMIT)?,
        parser: Parser::new(settings)?,
        in_flight: Semaphore::new(MAX_IN_FLIGHT),
    });
    let handler = move |arguments: Arguments, call: Call| {
        let extractor = extractor.clone();
        async move { extractor.run(arguments, &call).await }
    };
    let tool = Tool::new("web_extract", DESCRIPTION, handler)
        .advice("The web tools run on errand's own machine, and use its network.");
    Ok(tool
        .toolset("web")
        .read_only()
        .leaving_the_host()
        .failure_keys(|_| json!({"success": false})))
}

impl Extractor {
    async fn run(&self, arguments: Arguments, call: &Call) -> Result<Results, ToolError> {
        let count = arguments.urls.len();
        if count == 0 {
            return Err(ToolError::invalid("`urls` is empty. Give 1 to 5 URLs."));
        }
        if count > MAX_URLS {
            call.notice(format!("Only the first {MAX_URLS} of {count} URLs were fetched."));
        }
        let asked = arguments.char_limit.unwrap_or(self.char_limit);
        let limit = asked.clamp(MIN_CHARS, MAX_CHARS);
        if limit != asked {
            call.notice(format!("`char_limit` is {limit}, the nearest that is allowed."));
        }
        let items: Vec<_> = arguments.urls.iter().take(MAX_URLS).map(parse).collect();
        for (number, (_, url)) in (1..).zip(&items) {
            if let Some(what) = url.as_ref().ok().and_then(credential) {
                let why =
                    format!("URL {number} holds {what}, so nothing was fetched. Leave it out.");
                return Err(ToolError::new("refused", why));
            }
        }
        let pages = items.into_iter().map(|(given, url)| async move {
            let page = async { self.page(url?, limit, call).await }.await.unwrap_or_else(|why| {
                let (error, error_kind) = (Some(why.to_string()), Some(why.kind().to_owned()));
                Page { error, error_kind, ..Page::default() }
            });
            Page { url: given, ..page }
        });
        Ok(Results { results: futures::future::join_all(pages).await })
    }

    async fn page(&self, url: Url, limit: usize, call: &Call) -> Result<Page, ToolError> {
        let _permit = self.in_flight.acquire().await;
        let (reached, document) = self.document(url.clone()).await?;
        let final_url = (reached != url).then(|| reached.into());
        let title = document.title.chars().take(MAX_TITLE_CHARS).collect();
        let notice = (!document.gaps.is_empty()).then(|| document.gaps.join(" "));
        let page = Page { title, final_url, notice, ..Page::default() };
        if document.text.trim().is_empty() {
            let guess = || "It has no text. It may need JavaScript, or hold only pictures.".into();
            return Ok(Page {
                empty: true,
                notice: Some(page.notice.unwrap_or_else(guess)),
                ..page
            });
        }
        let total_chars = document.text.chars().count();
        if total_chars <= limit {
            return Ok(Page { content: document.text, ..page });
        }
        let copy = save(&document.text, call).await;
        let content = excerpt(&document.text, total_chars, limit, copy.as_deref());
        let cut = Cut { truncated: true, total_chars, full_content_path: copy };
        Ok(Page { content, cut: Some(cut), ..page })
    }

    /// Fetches `url`, and returns the final URL after redirects and the document there.
    async fn document(&self, mut url: Url) -> Result<(Url, Document), ToolError> {
        let (Parser { max_bytes, timeout }, mut visit) = (self.parser, FetchState::default());
        let began = Instant::now();
        loop {
            let fetching = visit.fetch(&self.http, url, max_bytes);
            let fetched = tokio::time::timeout(timeout.saturating_sub(began.elapsed()), fetching)
                .await
                .map_err(|_| {
                    let why = format!("The page did not arrive in {timeout:?}. Try again later.");
                    ToolError::new("timeout", why)
                })??;
            if !fetched.status.is_success() {
                return Err(self.failure(fetched).await);
            }
            let reached = fetched.url.clone();
            let document = document::read(fetched, self.parser).await?;
            match document.moved_to.as_deref().map(Url::parse) {
                Some(Ok(next)) => url = next,
                _ => return Ok((reached, document)),
            }
        }
    }

    async fn failure(&self, fetched: Fetched) -> ToolError {
        let status = fetched.status;
        let advice = match status.as_u16() {
            401 | 403 => "It wants a login or refuses programs; try another source.",
            408 | 429 | 500.. => "Try again later.",
            _ => "Check the URL.",
        };
        let page = document::read(fetched, self.parser).await.unwrap_or_default();
        let reason = page.text.split_whitespace().collect::<Vec<_>>().join(" ");
        let quote = match reason.chars().count() {
            0 => String::new(),
            1..=MAX_REASON_CHARS => format!(" Its page says: {reason}"),
            _ => format!(" Its page begins: {reason:.MAX_REASON_CHARS$}"),
        };
        ToolError::new("http_error", format!("The server answered {status}. {advice}{quote}"))
    }
}

/// Saves `text` on the backend, if the session has a tool to read it with.
async fn save(text: &str, call: &Call) -> Option<String> {
    call.registry.offered().iter().find(|tool| tool.spec.name == "read_file")?;
    let saving =
        async { Ok(call.target.saved.add(&*call.backend().await?, PAGES, text.into()).await?) };
    let unsaved = |why: ToolError| call.notice(format!("The full text could not be saved: {why}"));
    saving.await.map_err(unsaved).ok()
}

/// An item of `urls` as it was given, and as a URL.
fn parse(item: &Value) -> (String, Result<Url, ToolError>) {
    let Some(text) = [item, &item["url"], &item["href"]].into_iter().find_map(Value::as_str) else {
        return (String::new(), Err(ToolError::invalid("Give a URL, or an object with `url`.")));
    };
    if text.len() > MAX_URL_BYTES {
        let why = format!("The URL is over the limit of {MAX_URL_BYTES} bytes.");
        return (format!("{text:.200}"), Err(ToolError::invalid(why)));
    }
    let invalid =
        |why| format!("It is not a URL ({why}). Give a whole one, starting with https://.");
    (text.to_owned(), Url::parse(text).map_err(|why| ToolError::invalid(invalid(why))))
}

/// Cuts `text` to `limit` characters, including the truncation markers. Three quarters of what is
/// kept come from the start, and a quarter from the end.
fn excerpt(text: &str, total: usize, limit: usize, copy: Option<&str>) -> String {
    const GAP: &str = "\n\n[…]\n\n";
    let rest = copy.map_or("Raise char_limit for more".into(), |path| format!("Full text: {path}"));
    let footer = format!("\n\n[TRUNCATED: the middle of {total} characters is left out. {rest}]");
    let room = limit.saturating_sub(GAP.chars().count() + footer.chars().count());
    let head: String = text.chars().take(room - room / 4).collect();
    let tail = text.char_indices().rev().take(room / 4).last().map_or("", |(at, _)| &text[at..]);
    format!("{head}{GAP}{tail}{footer}")
}
