//! Destinations, and the allow and deny patterns that match them.

use std::fmt;
use std::net::IpAddr;

use url::Host;

const MAX_NAME: usize = 253;

/// A host and a port. The host is normalised, so the name that is checked is the name that is
/// connected to.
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

    pub(super) fn at(&self, address: IpAddr) -> Self {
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

pub(crate) fn parse_host(text: &str) -> Option<Host> {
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

/// One entry of an allow or deny list.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pattern {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    All,
    /// Every name that ends with this suffix. The suffix starts with a dot.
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
            // A bare port number would otherwise parse as an IPv4 address.
            None if hosts.parse::<u32>().is_ok() => return None,
            None => Hosts::One(parse_host(hosts)?),
        };
        Some(Self { hosts, port })
    }

    /// Parses a list. The error is a sentence that names the invalid entry.
    pub(crate) fn list(entries: &[impl AsRef<str>]) -> Result<Vec<Self>, String> {
        let parse = |entry: &str| {
            Self::parse(entry.trim()).ok_or_else(|| {
                format!(
                    "`{entry:.100}` is no host: write example.com, *.example.com, 10.0.0.5 or \
                     [fd00::5], with an optional :PORT, and no scheme, path or range"
                )
            })
        };
        entries.iter().map(AsRef::as_ref).map(parse).collect()
    }

    /// Whether it is `*`, with or without a port.
    pub(crate) fn is_for_all(&self) -> bool {
        self.hosts == Hosts::All
    }

    /// Whether the pattern is an IP address, which a client can reach without a lookup.
    pub(crate) fn is_an_address(&self) -> bool {
        matches!(self.hosts, Hosts::One(Host::Ipv4(_) | Host::Ipv6(_)))
    }

    /// The destinations that the pattern allows. The list is empty for a wildcard.
    pub(crate) fn destinations(&self) -> Vec<Destination> {
        let Hosts::One(host) = &self.hosts else { return Vec::new() };
        self.ports().into_iter().map(|port| Destination { host: host.clone(), port }).collect()
    }

    /// The ports that it admits.
    pub(crate) fn ports(&self) -> Vec<u16> {
        self.port.map_or(vec![80, 443], |port| vec![port])
    }

    pub(super) fn has_host(&self, host: &Host) -> bool {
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

    pub(super) fn denies(&self, to: &Destination) -> bool {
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
