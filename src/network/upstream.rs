//! The upstream proxies that the host's environment variables name, such as `https_proxy`.

use errand_core::Settings;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

pub(crate) struct Upstreams {
    /// For `http`, then for `https`.
    proxies: [Option<Upstream>; 2],
    no_proxy: String,
}

pub(crate) struct Upstream {
    pub variable: String,
    pub url: String,
}

impl Upstreams {
    pub(crate) fn new(settings: &Settings) -> Self {
        let read = |name: &str| {
            let mut names = [name.to_owned(), name.to_ascii_uppercase()].into_iter();
            names.find_map(|variable| {
                Some(Upstream { url: settings.variable(&variable)?, variable })
            })
        };
        Self {
            proxies: ["http_proxy", "https_proxy"].map(|name| read(name).or(read("all_proxy"))),
            no_proxy: read("no_proxy").map(|hosts| hosts.url).unwrap_or_default(),
        }
    }

    /// The proxy for an origin such as `https://example.com:443`, unless it is reached directly.
    pub(crate) fn to(&self, origin: &str) -> Option<&Upstream> {
        let proxy = self.proxies[usize::from(origin.starts_with("https:"))].as_ref()?;
        let matcher = Matcher::builder().all("http://proxy").no(self.no_proxy.clone()).build();
        let is_exempt = self.no_proxy.trim() == "*"
            || origin.parse().is_ok_and(|origin| matcher.intercept(&origin).is_none());
        (!is_exempt).then_some(proxy)
    }
}

impl Upstream {
    /// Parses the proxy's address and credentials. The error says what is wrong with the variable.
    pub(crate) fn parse(&self) -> Result<Intercept, String> {
        let matcher = Matcher::builder().all(self.url.clone()).build();
        matcher
            .intercept(&hyper::Uri::from_static("http://example.com"))
            .ok_or_else(|| self.fault())
    }

    pub(crate) fn fault(&self) -> String {
        format!(
            "{} is not a proxy's URL. Set it like http://host:3128, or unset it.",
            self.variable
        )
    }
}
