//! Which URLs a model may have the host fetch.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};

use errand_core::{Result, Settings};
use regex::Regex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

use super::ALLOW_PRIVATE;
use crate::network::{Destination, PrivateHosts, Rules, fake_hint, is_public};

/// A refusal, which travels through the HTTP client as an error's source.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refusal(String);

/// A DNS resolver that refuses private addresses, so it checks exactly what the client connects to.
#[derive(Clone)]
pub(super) struct Guard {
    allow_all: bool,
    allowed: PrivateHosts,
    egress: Option<Arc<Rules>>,
    /// A resolver is not told the port, so with `egress` each port needs a client of its own.
    port: u16,
}

impl Guard {
    pub fn new(settings: &Settings, egress: Option<Arc<Rules>>) -> Result<Self> {
        let (allow_all, allowed) = (settings.get(&ALLOW_PRIVATE)?, PrivateHosts::new(settings)?);
        Ok(Self { allow_all, allowed, egress, port: 0 })
    }

    /// Checks `url` without resolving it, and returns the guard to fetch it with. An IP address is
    /// checked here, since it bypasses the resolver.
    pub fn admit(&self, url: &Url) -> Result<Self, Refusal> {
        let mut guard = self.clone();
        if let Some(rules) = &self.egress {
            guard.port = url.port_or_known_default().unwrap_or_default();
            rules
                .check(&guard.destination(url.host_str().unwrap_or_default())?)
                .map_err(Refusal)?;
        }
        let address = match url.host() {
            Some(Host::Ipv4(address)) => IpAddr::from(address),
            Some(Host::Ipv6(address)) => address.into(),
            _ => return Ok(guard),
        };
        guard.check(url.host_str().unwrap_or_default(), [address]).map(|()| guard)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Checks a name that a proxy will resolve. One that does not resolve here is allowed.
    pub async fn check_name(&self, url: &Url) -> Result<(), Refusal> {
        let is_checked = |name: &&str| self.egress.is_some() || !self.allows(name);
        let Some(name) = url.domain().filter(is_checked) else { return Ok(()) };
        let found = tokio::net::lookup_host((name, 0)).await.into_iter().flatten();
        self.check(name, found.map(|address| address.ip()))
    }

    fn destination(&self, host: &str) -> Result<Destination, Refusal> {
        let invalid = || Refusal(format!("{host:.100} is no host that egress.allow can admit."));
        Destination::new(host, self.port).ok_or_else(invalid)
    }

    fn allows(&self, host: &str) -> bool {
        self.allow_all || self.allowed.has(host)
    }

    fn check(
        &self,
        host: &str,
        addresses: impl IntoIterator<Item = IpAddr>,
    ) -> Result<(), Refusal> {
        let mut addresses = addresses.into_iter();
        if let Some(rules) = &self.egress {
            let to = self.destination(host)?;
            return addresses.try_for_each(|it| rules.check_address(&to, it)).map_err(Refusal);
        }
        let is_literal = host.starts_with('[') || host.parse::<IpAddr>().is_ok();
        let name = |address: IpAddr| if is_literal { address.to_string() } else { host.into() };
        let is_open =
            |it| is_public(it) || self.allows(&name(it)) || self.allowed.has_in_a_range(it);
        let Some(address) = addresses.find(|it| !is_open(*it)) else { return Ok(()) };
        let subject = if is_literal { address.to_string() } else { format!("{host} ({address})") };
        Err(Refusal(format!(
            "{subject} is a private or reserved address. The owner can allow it with \
             web.private_hosts or security.allow_private_urls.{}",
            fake_hint(address)
        )))
    }
}

impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            guard.check(name.as_str(), found.iter().map(SocketAddr::ip))?;
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// The part of a URL that looks like a credential, named without its value.
pub(super) fn credential(url: &Url) -> Option<String> {
    const NAMES: &str = "apikey accesstoken authtoken idtoken refreshtoken token secret clientsecret \
        password passwd authorization jwt xamzsignature xamzsecuritytoken xgoogsignature";
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let shapes = r"sk-(?:proj-|ant-[a-z0-9]+-)[\w-]{20}|sk-(?:or-v1-)?[A-Za-z0-9]{20}|gh[pousr]_\w{20}|github_pat_\w{20}|xox[abpr]-[0-9]{6}|AKIA[A-Z0-9]{16}";
        Regex::new(&format!(r"(?-u)\b(?:{shapes})")).expect("the pattern is valid")
    });
    if url.password().is_some() {
        return Some("a password".into());
    }
    for (name, value) in url.query_pairs().filter(|(_, value)| !value.is_empty()) {
        let word = name.to_ascii_lowercase().replace(['_', '-'], "");
        if NAMES.split_whitespace().any(|secret| secret == word) || TOKEN.is_match(&value) {
            return Some(format!("a credential in the parameter `{name:.40}`"));
        }
    }
    TOKEN.is_match(url.as_str()).then(|| "an API token".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(host: &str) -> bool {
        let guard = Guard::new(&Settings::default(), None).unwrap();
        guard.admit(&format!("http://{host}/").parse().unwrap()).is_ok()
    }

    #[test]
    fn only_ordinary_addresses_are_public() {
        let private = "127.0.0.1 127.1 2130706433 0x7f.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 \
            192.168.0.1 169.254.1.1 100.64.0.1 198.18.0.1 192.0.0.8 192.0.2.1 224.0.0.1 255.255.255.255 \
            [::] [::1] [fe80::1] [fd00::1] [ff02::1] [::ffff:10.0.0.1] [::10.0.0.1] [64:ff9b::a00:1] \
            [2002:7f00:1::] [2001::1] [2001:db8::1]";
        let public = "1.2.3.4 172.32.0.1 100.128.0.1 223.1.1.1 [2600::1] [2001:200::1] \
            [::ffff:1.2.3.4] [64:ff9b::102:304]";
        private.split_whitespace().for_each(|host| assert!(!passes(host), "{host}"));
        public.split_whitespace().for_each(|host| assert!(passes(host), "{host}"));
    }

    #[test]
    fn a_name_with_any_private_address_is_refused() {
        let addresses = [[1, 2, 3, 4], [10, 0, 0, 1]].map(IpAddr::from);
        let refusal = Guard::new(&Settings::default(), None).unwrap().check("a.test", addresses);
        assert!(refusal.unwrap_err().to_string().starts_with("a.test (10.0.0.1) is a private"));
    }

    #[test]
    fn credentials_are_told_from_words() {
        let found = |rest: &str| credential(&format!("https://{rest}").parse().unwrap()).is_some();
        let token = format!("a.test/x?q=%20ghp_{}", "a".repeat(36));
        for url in ["a.test/?API_Key=1", "a.test/?a=b&access-token=1", "me:pw@a.test/", &token] {
            assert!(found(url), "{url}");
        }
        for url in ["a.test/token?key=title&token=", "a.test/sk-hynix-announces-a-new-memory-chip"]
        {
            assert!(!found(url), "{url}");
        }
    }
}
