//! The `egress` allow and deny lists, and the checks of a destination against them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::OnceLock;

use errand_core::{Key, Result, Settings, quote};
use ipnet::IpNet;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use url::Host;

use super::address::{fake_hint, is_fake, is_public};
use super::{Destination, Pattern};

errand_core::define_keys! { KEYS:
    ALLOW = "egress.allow", List, "",
        "The hosts that a sandbox and `web_extract` may reach, such as `example.com`, `*.example.com` or `10.0.0.5:8080`. With no port, an entry admits 80 and 443. `localhost:PORT` is that port of this machine. `*` is every public host, and `[]` none.";
    DENY = "egress.deny", List, "",
        "Hosts that stay closed whatever allows them. With no port, an entry covers every port.";
    SECRETS = "egress.secrets", Tree, "",
        "`NAME: {hosts: [...]}` gives the sandbox a placeholder in the variable `NAME`, and puts errand's own value of it into the requests to those hosts, which it also allows.";
    ENFORCE = "egress.enforce", Flag, "true",
        "Whether the sandbox loses its own network. If not, the proxy is only offered, which works on every backend.";
    PRIVATE_HOSTS = "web.private_hosts", List, "",
        "Host names and addresses, as URLs spell them, and ranges such as `10.1.0.0/16`, that may be reached though they are private: by `web_extract`, and from a sandbox if `egress.allow` has them too.";
}

/// The most entries that `Rules::lacked` remembers.
const MAX_LACKED: usize = 100;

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

    pub(crate) fn has_in_a_range(&self, address: IpAddr) -> bool {
        let mut ranges = self.0.iter().flat_map(|entry| entry.parse::<IpNet>());
        ranges.any(|range| range.contains(&address.to_canonical()))
    }
}

/// Extra lists that a destination must pass, on top of the config's. An entry with no port covers
/// every port.
#[derive(Debug, Default)]
pub(crate) struct Narrowing {
    pub only: Option<Vec<Pattern>>,
    pub deny: Vec<Pattern>,
}

/// Decides which destinations may be reached. Each refusal is a sentence written for the model.
#[derive(Debug)]
pub(crate) struct Rules {
    /// `egress.allow`, which the owner can change while the session runs.
    listed: RwLock<Vec<Pattern>>,
    deny: Vec<Pattern>,
    pub narrowing: RwLock<Narrowing>,
    /// The hosts of each secret, by its variable.
    pub secrets: BTreeMap<String, Vec<Pattern>>,
    private_hosts: PrivateHosts,
    /// The command that the owner can run to allow a host, if there is one.
    pub allow_command: OnceLock<String>,
    /// The hosts that were refused for not being in `egress.allow`, written as entries of that
    /// list.
    pub lacked: Mutex<BTreeSet<String>>,
}

impl Rules {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let list = |key: &Key| {
            let entries: Vec<String> = settings.get(key)?;
            Pattern::list(&entries).map_err(|why| settings.invalid(key, why))
        };
        let (listed, deny, mut secrets) = (list(&ALLOW)?, list(&DENY)?, BTreeMap::new());
        for (name, entry) in settings.get::<BTreeMap<String, Value>>(&SECRETS)? {
            secrets.insert(name.clone(), hosts_of_secret(settings, &name, entry)?);
        }
        if !settings.is_set(&ALLOW) && secrets.is_empty() && !deny.is_empty() {
            let why =
                r#"it only narrows egress.allow: for every other public host, add `allow: ["*"]`"#;
            return Err(settings.invalid(&DENY, why));
        }
        let (listed, private_hosts) = (RwLock::new(listed), PrivateHosts::new(settings)?);
        Ok(Self {
            listed,
            deny,
            narrowing: RwLock::default(),
            secrets,
            private_hosts,
            allow_command: OnceLock::new(),
            lacked: Mutex::default(),
        })
    }

    pub(crate) fn listed(&self) -> Vec<Pattern> {
        self.listed.read().clone()
    }

    pub(crate) fn set_listed(&self, entries: Vec<Pattern>) {
        *self.listed.write() = entries;
    }

    /// `egress.allow` plus the hosts of the secrets.
    pub(crate) fn allowed(&self) -> Vec<Pattern> {
        self.listed.read().iter().chain(self.secrets.values().flatten()).cloned().collect()
    }

    /// Whether any allowed entry passes `test`. The hosts of the secrets count as allowed.
    pub(crate) fn allows(&self, test: impl Fn(&Pattern) -> bool) -> bool {
        self.listed.read().iter().chain(self.secrets.values().flatten()).any(test)
    }

    /// Whether the config's lists allow at least one port of `host`. `narrowing` is ignored.
    pub(crate) fn has_room_for(&self, host: &Host) -> bool {
        let is_open = |entry: &Pattern, port| {
            let to = Destination { host: host.clone(), port };
            (!entry.is_for_all() || to.address().is_none_or(is_public))
                && !self.deny.iter().any(|it| it.denies(&to))
        };
        self.allows(|entry| {
            entry.has_host(host) && entry.ports().into_iter().any(|port| is_open(entry, port))
        })
    }

    /// Checks a destination by name, before any DNS lookup. A refused name must not be looked up,
    /// since the query itself could leak data.
    pub(crate) fn check(&self, to: &Destination) -> Result<(), String> {
        if self.is_left_out(to) {
            return Err(format!("{to} is refused, since this sandbox's own list lacks it."));
        } else if self.is_denied(to) {
            return Err(format!("{to} is refused by egress.deny."));
        }
        if self.allows(|entry| entry.admits(to)) {
            return Ok(());
        }
        let entry = if matches!(to.port, 80 | 443) { to.host.to_string() } else { to.to_string() };
        self.record_missing_entry(&entry);
        Err(format!("{to} is refused, since egress.allow lacks it. {}", self.remedy(&entry)))
    }

    /// The ports on which `host` may be reached. If `is_own` is set, the name is one of the
    /// sandbox's own, and `*` does not match it.
    pub(crate) fn ports_of(&self, host: &Host, is_own: bool) -> Result<Vec<u16>, String> {
        let mut entries = self.allowed();
        entries.retain(|entry| entry.has_host(host) && !(is_own && entry.is_for_all()));
        let is_open = |port: &u16| {
            let to = Destination { host: host.clone(), port: *port };
            !self.is_denied(&to) && !self.is_left_out(&to)
        };
        let ports = BTreeSet::from_iter(entries.iter().flat_map(Pattern::ports).filter(is_open));
        if !ports.is_empty() {
            Ok(ports.into_iter().collect())
        } else if !entries.is_empty() || !is_open(&443) {
            Err(format!("{host} is refused by egress.deny."))
        } else {
            if !is_own {
                self.record_missing_entry(&host.to_string());
            }
            Err(format!(
                "{host} is refused, since egress.allow lacks it. {} A port other than 80 and 443 \
                 goes after a colon.",
                self.remedy(&host.to_string())
            ))
        }
    }

    /// Checks an address that the destination resolves to.
    pub(crate) fn check_address(&self, to: &Destination, address: IpAddr) -> Result<(), String> {
        let at = to.at(address);
        let subject = if at == *to { to.to_string() } else { format!("{to} ({})", at.host) };
        if self.is_denied(&at) {
            return Err(format!("{subject} is refused by egress.deny."));
        }
        let is_named = |to| self.allows(|entry| !entry.is_for_all() && entry.admits(to));
        let is_expected =
            is_fake(address) || address.is_loopback() && to.bare_host() == "localhost";
        if is_public(address)
            || is_named(&at)
            || is_expected && is_named(to)
            || self.private_hosts.has(&to.bare_host())
            || self.private_hosts.has_in_a_range(address)
        {
            return Ok(());
        }
        Err(format!(
            "{subject} is refused, since it is a private or reserved address. {}{}",
            self.remedy(&at.to_string()),
            fake_hint(address)
        ))
    }

    fn record_missing_entry(&self, entry: &str) {
        let mut lacked = self.lacked.lock();
        if lacked.len() < MAX_LACKED {
            lacked.insert(entry.into());
        }
    }

    /// A sentence that tells how the owner can allow `entry`. The model chooses the entry's text,
    /// so the suggested command must treat it as a single argument and never as a flag.
    fn remedy(&self, entry: &str) -> String {
        let Some(command) = self.allow_command.get() else {
            return format!("The user can add `{entry}` to egress.allow.");
        };
        let end_of_flags = if entry.starts_with('-') { "-- " } else { "" };
        let word = if entry.contains('[') { quote(entry) } else { entry.into() };
        format!("The user can run `{command} {end_of_flags}{word}`.")
    }

    /// A stable description of the rules: equal settings give equal text. Container names are
    /// derived from it.
    pub(crate) fn summary(&self) -> String {
        self.summary_with(&self.allowed())
    }

    pub(crate) fn summary_with(&self, allow: &[Pattern]) -> String {
        let texts = |list: &[Pattern]| Vec::from_iter(list.iter().map(Pattern::to_string));
        let secrets = Vec::from_iter(self.secrets.iter().map(|(name, hosts)| (name, texts(hosts))));
        serde_json::json!([texts(allow), texts(&self.deny), secrets, self.private_hosts.0])
            .to_string()
    }

    fn is_denied(&self, to: &Destination) -> bool {
        self.deny.iter().chain(&self.narrowing.read().deny).any(|entry| entry.denies(to))
    }

    fn is_left_out(&self, to: &Destination) -> bool {
        self.narrowing.read().only.as_ref().is_some_and(|only| !only.iter().any(|it| it.denies(to)))
    }
}

/// Parses one entry of `egress.secrets`. Errors do not print the whole entry, since a user may have
/// put the secret's value in it by mistake.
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
    let hosts = Pattern::list(&entry.hosts).map_err(|why| settings.invalid(&SECRETS, why))?;
    if hosts.iter().any(Pattern::is_for_all) {
        return Err(invalid("`*` would send it to anyone: name its hosts"));
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(allow: &str, deny: &str) -> Result<Rules> {
        let mut settings = Settings::default();
        if !allow.is_empty() {
            settings.set(ALLOW.name, Vec::from_iter(allow.split_whitespace()), "test");
        }
        settings.set(DENY.name, Vec::from_iter(deny.split_whitespace()), "test");
        settings.set(PRIVATE_HOSTS.name, vec!["intranet.test", "10.9.0.0/16"], "test");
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
    fn only_an_entry_of_its_own_opens_localhost_or_a_fake_address() {
        let rules = rules("* *:81 localhost:82 a.test", "").unwrap();
        let check = |name, address: &str| rules.check_address(&to(name), address.parse().unwrap());
        assert!(check("localhost:82", "::1").is_ok() && check("a.test:443", "198.18.0.9").is_ok());
        assert!(check("localhost:81", "127.0.0.1").is_err());
        assert!(check("localhost:82", "10.0.0.1").is_err());
        assert!(check("b.test:443", "198.18.0.9").unwrap_err().contains("198.18.0.0/15"));
        assert!(check("b.test:443", "10.9.0.1").is_ok());
        assert_eq!(rules.ports_of(&to("localhost:1").host, true), Ok(vec![82]));
        assert_eq!(rules.ports_of(&to("a.test:1").host, false), Ok(vec![80, 81, 443]));
    }

    #[test]
    fn a_name_stays_one_argument_of_the_owners_command() {
        let rules = rules("", "").unwrap();
        rules.allow_command.set("errand allow".into()).unwrap();
        assert!(rules.check(&to("--save:80")).unwrap_err().ends_with("`errand allow -- --save`."));
        assert!(rules.check(&to("[fd00::1]:22")).unwrap_err().ends_with(" '[fd00::1]:22'`."));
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
