//! HTTP clients, each built at its first use, and the proxy variables that choose among them.

use std::error::Error;
use std::sync::OnceLock;

use errand_core::Settings;
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::{Client, ClientBuilder, Proxy, Response, redirect};
use url::Url;

use super::address::{Guard, Private};
use crate::ToolError;

const USER_AGENT: &str =
    concat!("Mozilla/5.0 (compatible; errand/", env!("CARGO_PKG_VERSION"), ")");

/// A client that follows no redirect, so that its caller judges where each request goes.
fn client(adjust: impl Fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    // This fails only if the embedding program already chose a provider, which is fine.
    #[allow(deprecated, reason = "ring is the one provider that errand links")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder =
        || adjust(Client::builder().user_agent(USER_AGENT).redirect(redirect::Policy::none()));
    // A machine with no root certificates can still speak plain HTTP.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

pub(crate) struct Http {
    /// Direct, then by proxy for `http`, then for `https`.
    routes: [Route; 3],
    no_proxy: String,
    guard: Option<Guard>,
}

#[derive(Default)]
struct Route {
    /// The variable's name and value.
    proxy: Option<(String, String)>,
    client: OnceLock<Result<Client, String>>,
}

impl Http {
    /// A separate client for a `url` from the user's config, which the guard does not check.
    pub fn dedicated(
        settings: &Settings,
        url: &Url,
        adjust: impl Fn(ClientBuilder) -> ClientBuilder,
    ) -> Result<Client, String> {
        let http = Self::new(settings, None);
        http.build(http.route(url), adjust)
    }

    pub(super) fn new(settings: &Settings, guard: Option<Guard>) -> Self {
        let variable = |name: &str| {
            let mut names = [name.to_owned(), name.to_ascii_uppercase()].into_iter();
            names.find_map(|name| settings.variable(&name).map(|value| (name, value)))
        };
        let by =
            |name| Route { proxy: variable(name).or(variable("all_proxy")), ..Route::default() };
        let no_proxy = variable("no_proxy").map(|(_, hosts)| hosts).unwrap_or_default();
        Self { routes: [Route::default(), by("http_proxy"), by("https_proxy")], no_proxy, guard }
    }

    /// The client for `url`, if the guard lets it be fetched.
    pub(super) async fn client_for(&self, url: &Url) -> Result<&Client, ToolError> {
        let route = self.route(url);
        if let Some(guard) = &self.guard {
            guard.check_literal(url).map_err(|why| refusal(&why))?;
            if route.proxy.is_some() {
                guard.check_name(url).await.map_err(|why| refusal(&why))?;
            }
        }
        let client = route.client.get_or_init(|| self.build(route, |builder| builder)).as_ref();
        client.map_err(|why| ToolError::new("invalid_config", why))
    }

    fn route(&self, url: &Url) -> &Route {
        let proxied = &self.routes[if url.scheme() == "https" { 2 } else { 1 }];
        if proxied.proxy.is_none() || self.is_exempt(url) { &self.routes[0] } else { proxied }
    }

    fn is_exempt(&self, url: &Url) -> bool {
        let matcher = Matcher::builder().all("http://proxy").no(self.no_proxy.clone()).build();
        let origin = url.origin().ascii_serialization().parse();
        self.no_proxy.trim() == "*"
            || origin.is_ok_and(|origin| matcher.intercept(&origin).is_none())
    }

    fn build(
        &self,
        route: &Route,
        adjust: impl Fn(ClientBuilder) -> ClientBuilder,
    ) -> Result<Client, String> {
        let built = match (&route.proxy, &self.guard) {
            (Some((name, value)), _) => {
                // reqwest would ignore a proxy with an unknown scheme, and connect directly.
                let schemes = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"];
                let known =
                    value.split_once("://").is_none_or(|(scheme, _)| schemes.contains(&scheme));
                let proxy = Proxy::all(value).ok().filter(|_| known).ok_or_else(|| {
                    format!(
                        "{name} is not a proxy's URL. Set it like http://host:3128, or unset it."
                    )
                })?;
                client(|builder| adjust(builder).proxy(proxy.clone()))
            }
            (None, Some(guard)) => {
                client(|builder| adjust(builder).no_proxy().dns_resolver(guard.clone()))
            }
            (None, None) => client(|builder| adjust(builder).no_proxy()),
        };
        built.map_err(|why| format!("No HTTP client could be made: {}.", causes(&why)))
    }
}

/// The decompressed body, given up as soon as it passes `limit` bytes.
pub(super) async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>, ToolError> {
    let too_large = || {
        let message =
            format!("The reply is over the limit of {limit} bytes. Download it in the terminal.");
        ToolError::new("too_large", message)
    };
    if response.content_length().is_some_and(|length| length > limit as u64) {
        return Err(too_large());
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failure)? {
        if body.len() + chunk.len() > limit {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

fn refusal(why: &Private) -> ToolError {
    ToolError::new("refused", why.to_string())
}

pub(super) fn failure(error: reqwest::Error) -> ToolError {
    let host = error.url().and_then(Url::host_str).unwrap_or("the server").to_owned();
    let error = error.without_url();
    if let Some(private) = chain(&error).find_map(|cause| cause.downcast_ref()) {
        return refusal(private);
    }
    let message = format!(
        "The request to {host} failed: {}. Check the address, or try later.",
        causes(&error)
    );
    ToolError::new("network", message)
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// The two innermost causes, since the outer ones only say that a request failed.
pub(crate) fn causes(error: &(dyn Error + 'static)) -> String {
    let mut causes: Vec<_> = chain(error).map(ToString::to_string).collect();
    causes.dedup();
    causes[causes.len().saturating_sub(2)..].join(": ")
}
