//! HTTP clients, each built at its first use.

use std::collections::HashMap;
use std::error::Error;

use errand_core::Settings;
use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder, Proxy, Response, redirect};
use url::Url;

use super::address::{Guard, Refusal};
use crate::ToolError;
use crate::network::{Upstream, Upstreams};

const USER_AGENT: &str =
    concat!("Mozilla/5.0 (compatible; errand/", env!("CARGO_PKG_VERSION"), ")");

/// Builds a client that follows no redirects, so that its caller can check each one.
fn client(adjust: impl Fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    // This fails only if the embedding program already chose a provider, which is fine.
    #[allow(deprecated, reason = "ring is the one provider that errand links")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder =
        || adjust(Client::builder().user_agent(USER_AGENT).redirect(redirect::Policy::none()));
    // A machine with no root certificates can still speak plain HTTP.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

/// How many clients are kept for reuse.
const MAX_CLIENTS: usize = 16;

pub(crate) struct Http {
    upstreams: Upstreams,
    guard: Option<Guard>,
    /// The cached clients, keyed by the proxy's environment variable and the guard's port.
    clients: Mutex<HashMap<(Option<String>, u16), Client>>,
}

impl Http {
    /// A separate client for a `url` from the user's config, which the guard does not check.
    pub fn dedicated(
        settings: &Settings,
        url: &Url,
        adjust: impl Fn(ClientBuilder) -> ClientBuilder,
    ) -> Result<Client, String> {
        build(Upstreams::new(settings).to(&url.origin().ascii_serialization()), None, adjust)
    }

    pub(super) fn new(settings: &Settings, guard: Option<Guard>) -> Self {
        Self { upstreams: Upstreams::new(settings), guard, clients: Mutex::default() }
    }

    /// The client for `url`, if the guard lets it be fetched.
    pub(super) async fn client_for(&self, url: &Url) -> Result<Client, ToolError> {
        let proxy = self.upstreams.to(&url.origin().ascii_serialization());
        let guard = self.guard.as_ref().map(|guard| guard.admit(url)).transpose();
        let guard = guard.map_err(|why| refusal(&why))?;
        if let (Some(guard), Some(_)) = (&guard, proxy) {
            guard.check_name(url).await.map_err(|why| refusal(&why))?;
        }
        let key = (proxy.map(|it| it.variable.clone()), guard.as_ref().map_or(0, Guard::port));
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        let client = build(proxy, guard, |builder| builder);
        let client = client.map_err(|why| ToolError::new("invalid_config", why))?;
        if clients.len() < MAX_CLIENTS {
            clients.insert(key, client.clone());
        }
        Ok(client)
    }
}

fn build(
    proxy: Option<&Upstream>,
    guard: Option<Guard>,
    adjust: impl Fn(ClientBuilder) -> ClientBuilder,
) -> Result<Client, String> {
    let built = match (proxy, guard) {
        (Some(upstream), _) => {
            // reqwest would ignore a proxy with an unknown scheme, and connect directly.
            let schemes = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"];
            let url = &upstream.url;
            let known = url.split_once("://").is_none_or(|(scheme, _)| schemes.contains(&scheme));
            let proxy = Proxy::all(url).ok().filter(|_| known).ok_or_else(|| upstream.fault())?;
            client(|builder| adjust(builder).proxy(proxy.clone()))
        }
        (None, Some(guard)) => {
            client(|builder| adjust(builder).no_proxy().dns_resolver(guard.clone()))
        }
        (None, None) => client(|builder| adjust(builder).no_proxy()),
    };
    built.map_err(|why| format!("No HTTP client could be made: {}.", innermost_causes(&why)))
}

/// Reads the decompressed body, and fails as soon as it exceeds `limit` bytes.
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

fn refusal(why: &Refusal) -> ToolError {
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
        innermost_causes(&error)
    );
    ToolError::new("network", message)
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// The two innermost causes, since the outer ones only say that a request failed.
pub(crate) fn innermost_causes(error: &(dyn Error + 'static)) -> String {
    let mut causes: Vec<_> = chain(error).map(ToString::to_string).collect();
    causes.dedup();
    causes[causes.len().saturating_sub(2)..].join(": ")
}
