//! Resolves the settings and the SSH config into a route: the jump hosts and the target.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use errand_core::{Error, ErrorKind, Result};

use crate::algorithms::Allowed;
use crate::config::{Line, Options};
use crate::destination::{Address, Destination};
use crate::keys::{USE_SYSTEM, USER};
use crate::known_hosts::KnownHosts;

const MAX_JUMPS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_KEYS: [&str; 5] =
    ["id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk"];

/// The keys and certificates to offer to one host.
pub(crate) struct Identities {
    /// Private keys, or public ones that stand for a key in the agent.
    pub files: Vec<PathBuf>,
    /// Whether `files` was configured. If not, it holds OpenSSH's default names.
    pub named: bool,
    pub certificates: Vec<PathBuf>,
    pub agent: Option<PathBuf>,
    /// Whether to leave out the agent's keys that are not among `files`.
    pub only_files: bool,
    pub passphrase: Option<String>,
}

/// One host to log in to.
pub(crate) struct Hop {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub identities: Identities,
    pub known_hosts: KnownHosts,
    pub proxy_command: Option<String>,
    pub connect_timeout: Duration,
    pub alive_interval: Option<Duration>,
    pub alive_count: u32,
    pub host_keys: Allowed,
    pub is_of_family: fn(&SocketAddr) -> bool,
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, host, port, .. } = self;
        if host.contains(':') {
            write!(f, "{user}@[{host}]:{port}")
        } else {
            write!(f, "{user}@{host}:{port}")
        }
    }
}

/// The way to the target.
pub(crate) struct Route {
    /// Nearest first.
    pub jumps: Vec<Hop>,
    pub target: Hop,
}

impl Route {
    pub fn resolve(destination: &Destination) -> Result<Self> {
        let options = Options::read(destination, &destination.address)?;
        let target = hop(destination, &options, destination.key.clone())?;
        let mut jumps = Vec::new();
        let list_of = |options: &Options| {
            let line = options.first("proxyjump").filter(|_| !options.is("proxyjump", &["none"]));
            line.map(|line| Ok((options.tokens(line, line.word())?, line.clone()))).transpose()
        };
        let mut next: Result<_> = list_of(&options);
        // Only the first host of a list is reached by its own ProxyJump.
        while let Some((list, line)) = std::mem::replace(&mut next, Ok(None))? {
            for text in list.rsplit(',') {
                if jumps.len() == MAX_JUMPS {
                    return Err(line.invalid(format!(
                        "there are over {MAX_JUMPS} jumps: see whether a jump host is set to jump through itself"
                    )));
                }
                let why = "give ProxyJump as [user@]host[:port], with commas between hosts";
                let address = Address::parse(text).ok_or_else(|| line.invalid(why))?;
                let options = Options::read(destination, &address)?;
                jumps.insert(0, hop(destination, &options, None)?);
                next = list_of(&options);
            }
        }
        Ok(Self { jumps, target })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.target)?;
        self.jumps.iter().rev().try_for_each(|jump| write!(f, " through {jump}"))
    }
}

fn hop(destination: &Destination, options: &Options, key: Option<PathBuf>) -> Result<Hop> {
    let (host, port, user) = (options.host(), options.port()?, options.user());
    if user.is_empty() {
        let why = format!("there is no user name for {host}: set {}", USER.name);
        return Err(Error::new(ErrorKind::Config, why));
    }
    let proxy = options.first("proxycommand").filter(|_| !options.is("proxycommand", &["none"]));
    refuse_what_is_not_honoured(options, &host, proxy.is_some())?;
    Ok(Hop {
        identities: identities(destination, options, key)?,
        known_hosts: known_hosts(destination, options, &host, port)?,
        proxy_command: proxy.map(|line| options.tokens(line, &line.text)).transpose()?,
        connect_timeout: time(options, "connecttimeout")?.unwrap_or(CONNECT_TIMEOUT),
        alive_interval: time(options, "serveraliveinterval")?,
        alive_count: options.first("serveralivecountmax").map_or(Ok(3), count)?,
        host_keys: allowed(options, "hostkeyalgorithms"),
        is_of_family: match options.first("addressfamily").map(|it| it.word().to_lowercase()) {
            Some(family) if family == "inet" => SocketAddr::is_ipv4,
            Some(family) if family == "inet6" => SocketAddr::is_ipv6,
            _ => |_| true,
        },
        host,
        port,
        user,
    })
}

/// Fails on options that the built-in client lacks. Ignoring one could make errand reach or trust a
/// different machine than `ssh` would.
fn refuse_what_is_not_honoured(options: &Options, host: &str, has_command: bool) -> Result<()> {
    let is_on = |keyword: &str| options.turned_on(keyword).is_some();
    let is_direct = !has_command && !is_on("proxyjump");
    let most_dots = options.first("canonicalizemaxdots").map_or(Ok(1), count)?;
    let gets_a_domain = host.parse::<IpAddr>().is_err()
        && (is_on("canonicaldomains") && host.matches('.').count() <= most_dots as usize
            || is_on("canonicalizepermittedcnames"))
        && (is_direct || options.is("canonicalizehostname", &["always"]));
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    for (name, matters) in [
        ("KnownHostsCommand", true),
        ("VerifyHostKeyDNS", true),
        ("CheckHostIP", is_direct),
        ("NoHostAuthenticationForLocalhost", is_loopback),
        ("CanonicalizeHostname", gets_a_domain),
        ("ProxyUseFdpass", has_command),
        ("BindAddress", is_direct),
        ("BindInterface", is_direct),
    ] {
        if let Some(line) = options.turned_on(&name.to_lowercase()).filter(|_| matters) {
            return Err(line.invalid(format!("errand's SSH client lacks {name}: {USE_SYSTEM}")));
        }
    }
    Ok(())
}

fn count(line: &Line) -> Result<u32> {
    line.word().parse().map_err(|_| line.invalid("give a whole number"))
}

fn allowed(options: &Options, keyword: &str) -> Allowed {
    Allowed(options.first(keyword).map(|line| line.word().to_owned()))
}

fn paths<'a>(options: &Options, lines: impl IntoIterator<Item = &'a Line>) -> Result<Vec<PathBuf>> {
    let words = lines.into_iter().flat_map(|line| line.words.iter().map(move |word| (line, word)));
    words.filter(|(_, word)| *word != "none").map(|(line, word)| options.path(line, word)).collect()
}

fn identities(
    destination: &Destination,
    options: &Options,
    key: Option<PathBuf>,
) -> Result<Identities> {
    let named = key.is_some() || options.first("identityfile").is_some();
    let files = if named {
        key.into_iter().chain(paths(options, options.all("identityfile"))?).collect()
    } else {
        DEFAULT_KEYS.iter().map(|name| destination.home.join(".ssh").join(name)).collect()
    };
    let variable = |name| destination.settings.variable(name);
    let agent = match options.first("identityagent").map(|line| (line, line.word())) {
        None | Some((_, "SSH_AUTH_SOCK")) => variable("SSH_AUTH_SOCK").map(PathBuf::from),
        Some((_, "none")) => None,
        Some((line, word)) => match word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
            Some(name) => variable(name).map(PathBuf::from),
            None => Some(options.path(line, word)?),
        },
    };
    Ok(Identities {
        files,
        named,
        certificates: paths(options, options.all("certificatefile"))?,
        agent,
        only_files: options.is("identitiesonly", &["yes", "true"]),
        passphrase: variable("SSH_KEY_PASSPHRASE"),
    })
}

fn known_hosts(
    destination: &Destination,
    options: &Options,
    host: &str,
    port: u16,
) -> Result<KnownHosts> {
    let files = |keyword, usual: PathBuf| match options.first(keyword) {
        Some(line) => paths(options, [line]),
        None => Ok(vec![usual.clone(), format!("{}2", usual.display()).into()]),
    };
    let own = match &destination.known_hosts {
        Some(file) => vec![file.clone()],
        None => files("userknownhostsfile", destination.home.join(".ssh/known_hosts"))?,
    };
    let global = files("globalknownhostsfile", "/etc/ssh/ssh_known_hosts".into())?;
    let alias = options.first("hostkeyalias").map(|line| line.word().to_lowercase());
    // errand cannot prompt, so `ask` counts as `yes`: an unknown key is refused.
    let strict = options.is("stricthostkeychecking", &["yes", "true", "ask"]);
    Ok(KnownHosts {
        port: if alias.is_some() { 22 } else { port },
        host: alias.unwrap_or_else(|| host.to_owned()),
        record_in: own.first().cloned(),
        files: [own, global].concat(),
        strict: destination.strict.unwrap_or(strict),
        hash: options.is("hashknownhosts", &["yes", "true"]),
        revoked: paths(options, options.first("revokedhostkeys"))?.pop(),
        authority_algorithms: allowed(options, "casignaturealgorithms"),
        least_rsa_bits: options.first("requiredrsasize").map_or(Ok(1024), count)? as usize,
    })
}

/// Parses a duration such as `90` or `1m30s`. Zero and `none` give `None`.
fn time(options: &Options, keyword: &str) -> Result<Option<Duration>> {
    let Some(line) = options.first(keyword).filter(|line| line.word() != "none") else {
        return Ok(None);
    };
    let part = |part: &str| {
        let digits = part.trim_end_matches(char::is_alphabetic);
        let unit = match &*part[digits.len()..].to_lowercase() {
            "" | "s" => 1,
            "m" => 60,
            "h" => 3600,
            "d" => 86_400,
            "w" => 604_800,
            _ => return None,
        };
        Some(u64::from(digits.parse::<u16>().ok()?) * unit)
    };
    let seconds: Option<u64> = line.word().split_inclusive(char::is_alphabetic).map(part).sum();
    let seconds = seconds.ok_or_else(|| line.invalid("give a time such as 30 or 2m"))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
}

#[cfg(test)]
mod tests {
    use errand_core::Settings;

    use super::*;
    use crate::keys::{CONFIG, HOST};

    fn resolve(host: &str, files: &[(&str, &str)]) -> Result<Route> {
        let home = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = home.path().join(".ssh").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let mut settings = Settings::default();
        settings.set_variable("HOME", home.path().to_str().unwrap());
        settings.set_variable("USER", "me");
        settings.set(HOST.name, host, "test");
        settings.set(CONFIG.name, "~/.ssh/config", "test");
        Route::resolve(&Destination::new(&settings)?)
    }

    fn route(host: &str, config: &str) -> String {
        resolve(host, &[("config", config)]).map_or_else(|e| e.to_string(), |r| r.to_string())
    }

    #[test]
    fn an_address_may_carry_a_user_and_a_port() {
        assert_eq!(route("Box", ""), "me@box:22");
        assert_eq!(route("ssh://a@b@box:23", "User no\nPort 9"), "a@b@box:23");
        assert_eq!(route("[::1]:23", ""), "me@[::1]:23");
        assert_eq!(route("::1", ""), "me@[::1]:22");
        for bad in [" ", "a b", "$(x)", "-oX", "a:0", "a:65536", "a;b@c", "[a", "@a"] {
            assert!(route(bad, "").starts_with("test: terminal.ssh_host: give"), "{bad}");
        }
    }

    #[test]
    fn the_first_value_wins_and_patterns_can_be_negated() {
        let config = "Host w* !web2\n HostName %h.example\n Port 23\nHost *\n Port 24\n User all";
        assert_eq!(route("web1", config), "all@web1.example:23");
        assert_eq!(route("web2", config), "all@web2:24");
    }

    #[test]
    fn includes_are_globbed_in_order_and_obey_the_block_around_them() {
        let files = [
            ("config", "Include d/*.conf none\nUser top\nHost other\n Include never"),
            ("d/2.conf", "Port 2\nHost other"),
            ("d/1.conf", "Port 1"),
            ("d/.0.conf", "Port 9"),
            ("never", "HostName wrong"),
        ];
        assert_eq!(resolve("box", &files).unwrap().to_string(), "top@box:1");
    }

    #[test]
    fn match_blocks_see_what_is_settled_so_far() {
        let config = "Match final host real\n Port 5\nHost box\n HostName real\n\
                      Match host real exec \"test %n = box\" !user root\n User matched";
        assert_eq!(route("box", config), "matched@real:5");
        assert_eq!(route("real", config), "me@real:5");
    }

    #[test]
    fn jumps_nest_and_the_first_kind_of_proxy_wins() {
        let config = "Host t\n ProxyJump a,u@b:2\nHost a\n ProxyJump z\nHost b\n ProxyJump no\n\
                      Host p\n ProxyCommand nc %h %p\n ProxyJump a";
        let expected = "me@t:22 through u@b:2 through me@a:22 through me@z:22";
        assert_eq!(route("t", config), expected);
        let proxied = resolve("p", &[("config", config)]).unwrap();
        assert_eq!(proxied.target.proxy_command.as_deref(), Some("nc p 22"));
        assert!(proxied.jumps.is_empty());
    }

    #[test]
    fn tokens_are_expanded_in_jumps_and_users() {
        let config = "Host t\n User %u-%n\n ProxyJump %r@gate.%h:%p\n Port 7\nHost p\n User a%z";
        assert_eq!(route("t", config), "me-t@t:7 through me-t@gate.t:7");
        assert_eq!(route("p", config), "a%z@p:22", "OpenSSH before 10 reads no tokens there");
        assert_eq!(route("r", "User x%r"), "x%r@r:22");
    }

    #[test]
    fn an_option_that_changes_nothing_for_this_host_is_no_error() {
        let domains = "CanonicalizeHostname yes\nCanonicalDomains example.org\nProxyUseFdpass yes";
        assert_eq!(route("a.b.c", domains), "me@a.b.c:22");
        assert_eq!(route("10.0.0.1", domains), "me@10.0.0.1:22");
        let again = "CanonicalizeHostname yes\nHost box\n HostName real\nHost real\n Port 5";
        assert_eq!(route("box", again), "me@real:5");
    }

    #[test]
    fn a_config_that_cannot_be_followed_names_its_line() {
        for (config, why) in [
            ("Include config", "includes itself"),
            ("ProxyJump j", "through itself"),
            ("Port http", "1 to 65535"),
            ("ConnectTimeout soon", "give a time"),
            ("IdentityFile %Z", "cannot expand %Z"),
            ("Match localnetwork 10.0.0.0/8", "cannot evaluate"),
            ("KnownHostsCommand /bin/keys %H", "lacks KnownHostsCommand: set terminal.ssh_client"),
            ("VerifyHostKeyDNS ask", "lacks VerifyHostKeyDNS"),
            ("CheckHostIP yes", "lacks CheckHostIP"),
            ("BindAddress 10.0.0.1", "lacks BindAddress"),
            ("CanonicalizeHostname yes\nCanonicalDomains example.org", "lacks Canonicalize"),
            ("ProxyUseFdpass yes\nProxyCommand helper", "lacks ProxyUseFdpass"),
        ] {
            let error = route("box", config);
            assert!(error.contains("config:1: ") && error.contains(why), "{error}");
        }
    }
}
