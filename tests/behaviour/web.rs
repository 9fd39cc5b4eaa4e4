//! The web tools, against servers on loopback that the tests start.

pub mod extract;
mod pages;
mod parser;
mod search;

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::request::Parts;
use axum::response::Response;
use errand::Session;
use errand_fixtures::Suite;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{Extra, config_of};

pub fn add(suite: &mut Suite) {
    extract::add(suite);
    pages::add(suite);
    parser::add(suite);
    search::add(suite);
}

/// A server on loopback that remembers what it was asked.
pub struct Site {
    pub url: String,
    requests: Arc<Mutex<Vec<(Parts, Value)>>>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Site {
    /// `answer` gets the request, and how many came before it.
    pub async fn start<F: Future<Output = Response> + Send + 'static>(
        answer: impl Fn(Parts, usize) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let url = format!("http://{}", listener.local_addr().expect("its address"));
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        let handler = move |request: Request| async move {
            let (parts, body) = request.into_parts();
            let body = axum::body::to_bytes(body, 1 << 20).await.expect("a body");
            let count = {
                let mut log = log.lock().expect("the log");
                log.push((parts.clone(), serde_json::from_slice(&body).unwrap_or_default()));
                log.len() - 1
            };
            answer(parts, count).await
        };
        let serving = axum::serve(listener, axum::Router::new().fallback(handler)).into_future();
        Self { url, requests, _task: AbortOnDropHandle::new(tokio::spawn(serving)) }
    }

    pub fn at(&self, path: &str) -> String {
        format!("{}{path}", self.url)
    }

    fn requests(&self) -> Vec<(Parts, Value)> {
        self.requests.lock().expect("the log").clone()
    }
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<axum::body::Body>) -> Response {
    let builder = Response::builder().status(status);
    let builder =
        headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(body.into()).expect("a response")
}

/// `extra`, with the proxies and providers of whoever runs the tests blanked out.
pub fn sealed<'a>(extra: Extra<'a>) -> Vec<(&'a str, Value)> {
    let variables = "$http_proxy $https_proxy $all_proxy $no_proxy $HTTP_PROXY $HTTPS_PROXY $ALL_PROXY \
        $NO_PROXY $TAVILY_API_KEY $EXA_API_KEY $FIRECRAWL_API_KEY $FIRECRAWL_API_URL $SEARXNG_URL \
        $BRAVE_SEARCH_API_KEY";
    variables
        .split_whitespace()
        .map(|name| (name, json!("")))
        .chain(extra.iter().cloned())
        .collect()
}

fn session(extra: Extra) -> Session {
    let entries = sealed(extra).into_iter().map(|(name, value)| (name.to_owned(), value));
    Session::new(config_of(&entries.collect())).expect("a session")
}
