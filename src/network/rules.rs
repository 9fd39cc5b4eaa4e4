//! The lists of `egress`, and what they say of a destination.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use errand_core::{Key, Result, Settings};
use serde_json::Value;
use url::Host;

use super::is_public;

errand_core::define_keys! { KEYS:
    ALLOW = "egress.allow", List, "",
        "The hosts that a sandbox and `web_extract` may reach, such as `example.com`, `*.example.com` or `10.0.0.5:8080`. With no port, an entry admits 80 and 443. `*` is every public host, and `[]` none.";
    DENY = "egress.deny", List, "",
        "Hosts that stay closed whatever allows them. With no port, an entry covers every port.";
    SECRETS = "egress.secrets", Tree, "",
        "`NAME: {hosts: [...]}` gives the sandbox a placeholder in the variable `NAME`, and puts errand's own value of it into the headers of requests to those hosts, which it also allows.";
    ENFORCE = "egress.enforce", Flag, "true",
        "Whether the sandbox loses its own network. If not, the proxy is only offered, which works on every backend.";
    PRIVATE_HOSTS = "web.private_hosts", List, "",
        "Host names and addresses, as URLs spell them, that may be reached though they are private: by `web_extract`, and from a sandbox if `egress.allow` has them too.";
}

const MAX_NAME: usize = 253;

/// A host, in the one spelling that is checked and connected to, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Destination {
    pub(crate) fn new(host: &str, port: u16) -> Option<Self> {
        Some(Self { host: parse_host(host)?, port }).filter(|_| port > 0)
    }

    pub(crate) fn address(&self) -> Option<IpAddr> {
        match self.host {
            Host::Domain(_) => None,
            Host::Ipv4(address) => Some(address.into()),
            Host::Ipv6(address) => Some(address.into()),
        }
    }

    /// The name, or the address with no brackets.
    pub(crate) fn bare_host(&self) -> String {
        self.address().map_or_else(|| self.host.to_string(), |address| address.to_string())
    }

    fn at(&self, address: IpAddr) -> Self {
        Self { host: host_of(address), port: self.port }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

fn host_of(address: IpAddr) -> Host {
    match address.to_canonical() {
        IpAddr::V4(address) => Host::Ipv4(address),
        IpAddr::V6(address) => Host::Ipv6(address),
    }
}

fn parse_host(text: &str) -> Option<Host> {
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    match Host::parse(text).ok()? {
        Host::Domain(name) => {
            let name = name.strip_suffix('.').unwrap_or(&name);
            let is_name = name.len() <= MAX_NAME && name.split('.').all(is_label);
            is_name.then(|| Host::Domain(name.into()))
        }
        Host::Ipv6(address) => Some(host_of(address.into())),
        host => Some(host),
    }
}

/// One entry of a list.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    All,
    /// The names that end with this, which starts with a dot.
    Under(String),
    One(Host),
}

impl Pattern {
    fn parse(entry: &str) -> Option<Self> {
        let (hosts, port) = match entry.rsplit_once(':').filter(|_| !entry.ends_with(']')) {
            Some((hosts, port)) => (hosts, Some(port.parse().ok().filter(|port| *port > 0)?)),
            None => (entry, None),
        };
        let hosts = match hosts.strip_prefix("*.").map(parse_host) {
            Some(Some(Host::Domain(name))) => Hosts::Under(format!(".{name}")),
            Some(_) => return None,
            None if hosts == "*" => Hosts::All,
            // A port alone would read as an address.
            None if hosts.parse::<u32>().is_ok() => return None,
            None => Hosts::One(parse_host(hosts)?),
        };
        Some(Self { hosts, port })
    }

    fn list(settings: &Settings, key: &Key, entries: Vec<String>) -> Result<Vec<Self>> {
        let parse = |entry: String| {
            Self::parse(entry.trim()).ok_or_else(|| {
                let why = format!(
                    "`{entry:.100}` is no host: write example.com, *.example.com, 10.0.0.5 or \
                     [fd00::5], with an optional :PORT, and no scheme, path or range"
                );
                settings.invalid(key, why)
            })
        };
        entries.into_iter().map(parse).collect()
    }

    fn has_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::All, _) => true,
            (Hosts::Under(end), Host::Domain(name)) => name.ends_with(end),
            (Hosts::Under(_), _) => false,
            (Hosts::One(one), _) => one == host,
        }
    }

    pub(crate) fn admits(&self, to: &Destination) -> bool {
        self.has_host(&to.host) && self.port.map_or(matches!(to.port, 80 | 443), |it| it == to.port)
    }

    fn denies(&self, to: &Destination) -> bool {
        self.has_host(&to.host) && self.port.is_none_or(|port| port == to.port)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::All => formatter.write_str("*")?,
            Hosts::Under(end) => write!(formatter, "*{end}")?,
            Hosts::One(host) => host.fmt(formatter)?,
        }
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

/// The value of `web.private_hosts`.
#[derive(Clone, Debug)]
pub(crate) struct PrivateHosts(Vec<String>);

impl PrivateHosts {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        settings.get(&PRIVATE_HOSTS).map(Self)
    }

    pub(crate) fn has(&self, bare_host: &str) -> bool {
        self.0.iter().any(|entry| entry.trim_matches(['[', ']']).eq_ignore_ascii_case(bare_host))
    }
}

/// Each refusal is a sentence for the model.
#[derive(Debug)]
pub(crate) struct Rules {
    /// With the hosts of the secrets.
    pub allow: Vec<Pattern>,
    deny: Vec<Pattern>,
    /// The hosts of each secret, by its variable.
    pub secrets: BTreeMap<String, Vec<Pattern>>,
    private_hosts: PrivateHosts,
}

impl Rules {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let list = |key| Pattern::list(settings, key, settings.get(key)?);
        let (mut allow, deny, mut secrets) = (list(&ALLOW)?, list(&DENY)?, BTreeMap::new());
        for (name, entry) in settings.get::<BTreeMap<String, Value>>(&SECRETS)? {
            let hosts = hosts_of_secret(settings, &name, entry)?;
            allow.extend_from_slice(&hosts);
            secrets.insert(name, hosts);
        }
        if allow.is_empty() && !deny.is_empty() {
            let why =
                r#"it only narrows egress.allow: for every other public host, add `allow: ["*"]`"#;
            return Err(settings.invalid(&DENY, why));
        }
        Ok(Self { allow, deny, secrets, private_hosts: PrivateHosts::new(settings)? })
    }

    /// Judges a destination as it was named. One that is refused must not even be looked up, since
    /// a name can carry data.
    pub(crate) fn check(&self, to: &Destination) -> Result<(), String> {
        if self.is_denied(to) {
            return Err(format!("{to} is refused by egress.deny."));
        }
        if self.allow.iter().any(|entry| entry.admits(to)) {
            return Ok(());
        }
        let entry = if matches!(to.port, 80 | 443) { to.host.to_string() } else { to.to_string() };
        Err(format!(
            "{to} is refused, since egress.allow lacks it. The user can add `{entry}` there."
        ))
    }

    /// Judges an address that the destination resolves to.
    pub(crate) fn check_address(&self, to: &Destination, address: IpAddr) -> Result<(), String> {
        let at = to.at(address);
        let subject = if at == *to { to.to_string() } else { format!("{to} ({})", at.host) };
        if self.is_denied(&at) {
            return Err(format!("{subject} is refused by egress.deny."));
        }
        let is_named = |entry: &Pattern| entry.hosts != Hosts::All && entry.admits(&at);
        if is_public(address)
            || self.allow.iter().any(is_named)
            || self.private_hosts.has(&to.bare_host())
        {
            return Ok(());
        }
        Err(format!(
            "{subject} is refused, since it is a private or reserved address. The user can add `{at}` \
             to egress.allow."
        ))
    }

    /// A text that is the same for the same settings.
    pub(crate) fn summary(&self) -> String {
        let texts = |list: &[Pattern]| Vec::from_iter(list.iter().map(Pattern::to_string));
        let secrets = Vec::from_iter(self.secrets.iter().map(|(name, hosts)| (name, texts(hosts))));
        serde_json::json!([texts(&self.allow), texts(&self.deny), secrets, self.private_hosts.0])
            .to_string()
    }

    fn is_denied(&self, to: &Destination) -> bool {
        self.deny.iter().any(|entry| entry.denies(to))
    }
}

/// No error shows the entry, since someone may have put the value there.
fn hosts_of_secret(settings: &Settings, name: &str, entry: Value) -> Result<Vec<Pattern>> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Entry {
        hosts: Vec<String>,
    }
    let invalid = |why: &str| settings.invalid(&SECRETS, format!("{name:.60}: {why}"));
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_plain || name.starts_with(|c: char| c.is_ascii_digit()) || name.is_empty() {
        return Err(invalid("write the name of a variable, such as API_TOKEN"));
    }
    let entry = serde_json::from_value::<Entry>(entry).ok().filter(|it| !it.hosts.is_empty());
    let entry = entry.ok_or_else(|| {
        invalid("write `{hosts: [api.example.com]}`, and put the value in that variable or in the .env file")
    })?;
    let hosts = Pattern::list(settings, &SECRETS, entry.hosts)?;
    if hosts.iter().any(|entry| entry.hosts == Hosts::All) {
        return Err(invalid("`*` would send it to anyone: name its hosts"));
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(allow: &str, deny: &str) -> Result<Rules> {
        let mut settings = Settings::default();
        settings.set(ALLOW.name, Vec::from_iter(allow.split_whitespace()), "test");
        settings.set(DENY.name, Vec::from_iter(deny.split_whitespace()), "test");
        settings.set(PRIVATE_HOSTS.name, "intranet.test", "test");
        Rules::new(&settings)
    }

    fn to(text: &str) -> Destination {
        let (host, port) = text.rsplit_once(':').unwrap();
        Destination::new(host, port.parse().unwrap()).unwrap()
    }

    #[test]
    fn names_and_ports_match_in_any_spelling() {
        let rules =
            rules("A.test *.b.test c.test:22 10.0.0.1:81 [fd00::1] bücher.test", "up.b.test")
                .unwrap();
        let allowed = "a.test:80 A.TEST.:443 x.b.test:443 y.x.b.test:80 c.test:22 0xa.0.0.1:81 \
            [::ffff:10.0.0.1]:81 [fd00:0::1]:443 xn--bcher-kva.test:443";
        let refused = "a.test:22 xa.test:80 x.a.test:80 a.test.evil.test:80 b.test:443 xb.test:443 \
            c.test:443 10.0.0.1:80 up.b.test:443 UP.b.test.:80 %75p.b.test:80";
        allowed.split_whitespace().for_each(|it| assert!(rules.check(&to(it)).is_ok(), "{it}"));
        refused.split_whitespace().for_each(|it| assert!(rules.check(&to(it)).is_err(), "{it}"));
    }

    #[test]
    fn a_private_address_must_be_named_with_its_port() {
        let rules = rules("* *:81 10.0.0.1:81", "1.2.3.9").unwrap();
        let passes =
            |name, address: &str| rules.check_address(&to(name), address.parse().unwrap()).is_ok();
        assert!(passes("a.test:80", "1.2.3.4") && passes("a.test:81", "10.0.0.1"));
        assert!(passes("intranet.test:80", "10.0.0.2"));
        for address in
            ["10.0.0.1", "127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0", "1.2.3.9", "::ffff:1.2.3.9"]
        {
            assert!(!passes("a.test:80", address), "{address}");
        }
    }

    #[test]
    fn an_entry_that_is_no_host_is_an_error() {
        for entry in "8080 https://a.test a.test/x 10.0.0.0/8 a.test:0 a.test:x ::1 a*.test *.1.2.3.4 .a.test u@a.test"
            .split(' ')
        {
            assert!(rules(entry, "").unwrap_err().to_string().contains("is no host"), "{entry}");
        }
        assert!(rules("", "a.test").unwrap_err().to_string().contains("only narrows"));
    }
}
