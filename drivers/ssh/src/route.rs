//! Settles the settings and the SSH config into the hosts to pass through, and how.

use std::fmt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use errand_core::{Error, ErrorKind, Result, Settings};

use crate::config::{Line, Options};
use crate::known_hosts::KnownHosts;
use crate::{CONFIG, HOST, HOST_KEY_CHECKING, KEY, KNOWN_HOSTS, PORT, USER};

const MAX_JUMPS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_KEYS: [&str; 5] =
    ["id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk"];

/// A host as a person writes it: `[ssh://][user@]host[:port]`.
#[derive(Debug, PartialEq)]
pub(crate) struct Address {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("ssh://").unwrap_or(text);
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(a, b)| (Some(a), b));
        let (host, port) = match (rest.strip_prefix('['), rest.split_once(':')) {
            (Some(rest), _) => match rest.split_once(']')? {
                (host, "") => (host, None),
                (host, port) => (host, Some(port.strip_prefix(':')?)),
            },
            (None, Some((host, port))) if !port.contains(':') => (host, Some(port)),
            _ => (rest, None),
        };
        let port = port.map(str::parse).transpose().ok().filter(|port| *port != Some(0))?;
        let valid = is_plain(host, "._-:%+/") && user.is_none_or(is_user);
        valid.then(|| Self { user: user.map(str::to_owned), host: host.to_owned(), port })
    }
}

/// Names go into the shell commands of `ProxyCommand` and `Match exec` unquoted.
fn is_plain(name: &str, marks: &str) -> bool {
    let plain = name.chars().all(|c| c.is_alphanumeric() || marks.contains(c));
    plain && !name.is_empty() && !name.starts_with('-')
}

fn is_user(name: &str) -> bool {
    is_plain(name, "._-@+:%=,/\\") && !name.ends_with('\\')
}

/// What the settings ask for, checked. It beats the SSH config.
pub(crate) struct Wishes {
    pub settings: Settings,
    pub home: PathBuf,
    pub config: Option<PathBuf>,
    address: Address,
    key: Option<PathBuf>,
    known_hosts: Option<PathBuf>,
    strict: Option<bool>,
}

impl Wishes {
    pub fn new(settings: &Settings) -> Result<Self> {
        let address =
            Address::parse(settings.get::<Option<String>>(&HOST)?.unwrap_or_default().trim());
        let why = "give an alias from ~/.ssh/config, or [user@]host[:port]";
        let mut address = address.ok_or_else(|| settings.invalid(&HOST, why))?;
        if let Some(user) = settings.get::<Option<String>>(&USER)? {
            if !is_user(&user) {
                return Err(settings.invalid(&USER, "give a name with no spaces or shell syntax"));
            }
            address.user.get_or_insert(user);
        }
        if let Some(port) = settings.get::<Option<u64>>(&PORT)? {
            let port = u16::try_from(port).ok().filter(|&port| port > 0);
            let why = "give a port from 1 to 65535";
            address.port.get_or_insert(port.ok_or_else(|| settings.invalid(&PORT, why))?);
        }
        let existing = |key| match settings.get::<Option<PathBuf>>(key)? {
            Some(path) if !path.exists() || path.is_dir() => {
                Err(settings.invalid(key, format!("{} is not a file: name one", path.display())))
            }
            path => Ok(path),
        };
        Ok(Self {
            settings: settings.clone(),
            home: settings.variable("HOME").unwrap_or_else(|| "/".into()).into(),
            config: existing(&CONFIG)?,
            address,
            key: existing(&KEY)?,
            known_hosts: settings.get(&KNOWN_HOSTS)?,
            strict: settings.get::<Option<String>>(&HOST_KEY_CHECKING)?.map(|how| how == "strict"),
        })
    }

    pub fn local_user(&self) -> String {
        let ask = || {
            let output = Command::new("id").arg("-un").stdin(Stdio::null()).output().ok()?;
            Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
        };
        let named = self.settings.variable("USER").or_else(|| self.settings.variable("LOGNAME"));
        named.or_else(ask).unwrap_or_default()
    }
}

/// What may prove who we are to one host.
pub(crate) struct Identities {
    /// Private keys, or public ones that stand for a key in the agent.
    pub files: Vec<PathBuf>,
    /// Whether somebody named `files`, which are otherwise the usual guesses.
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
    /// Whether the config lets the host sign with SHA-1.
    pub allows_sha1: bool,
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
    pub fn resolve(wishes: &Wishes) -> Result<Self> {
        let options = Options::read(wishes, &wishes.address)?;
        let target = hop(wishes, &options, wishes.key.clone())?;
        let mut jumps = Vec::new();
        let mut next = options.first("proxyjump").cloned();
        // Only the first host of a list is reached by its own ProxyJump.
        while let Some(line) = next.take().filter(|line| !line.word().eq_ignore_ascii_case("none"))
        {
            for text in line.word().rsplit(',') {
                if jumps.len() == MAX_JUMPS {
                    return Err(line.invalid(format!(
                        "there are over {MAX_JUMPS} jumps: see whether a jump host is set to jump through itself"
                    )));
                }
                let why = "give ProxyJump as [user@]host[:port], with commas between hosts";
                let address = Address::parse(text).ok_or_else(|| line.invalid(why))?;
                let options = Options::read(wishes, &address)?;
                jumps.insert(0, hop(wishes, &options, None)?);
                next = options.first("proxyjump").cloned();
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

fn hop(wishes: &Wishes, options: &Options, key: Option<PathBuf>) -> Result<Hop> {
    let (host, port, user) = (options.host(), options.port()?, options.user());
    if user.is_empty() {
        let why = format!("there is no user name for {host}: set {}", USER.name);
        return Err(Error::new(ErrorKind::Config, why));
    }
    let proxy = options.first("proxycommand").filter(|_| !options.is("proxycommand", &["none"]));
    let count = |line: &Line| line.word().parse().map_err(|_| line.invalid("give a whole number"));
    let sha1 = |line: &Line| {
        let mut names = line.word().trim_start_matches(['+', '^']).split(',');
        !line.word().starts_with('-') && names.any(|name| name == "ssh-rsa")
    };
    Ok(Hop {
        identities: identities(wishes, options, key)?,
        known_hosts: known_hosts(wishes, options, &host, port)?,
        proxy_command: proxy.map(|line| options.tokens(line, &line.text)).transpose()?,
        connect_timeout: time(options, "connecttimeout")?.unwrap_or(CONNECT_TIMEOUT),
        alive_interval: time(options, "serveraliveinterval")?,
        alive_count: options.first("serveralivecountmax").map_or(Ok(3), count)?,
        allows_sha1: options.first("hostkeyalgorithms").is_some_and(sha1),
        host,
        port,
        user,
    })
}

fn paths<'a>(options: &Options, lines: impl IntoIterator<Item = &'a Line>) -> Result<Vec<PathBuf>> {
    let words = lines.into_iter().flat_map(|line| line.words.iter().map(move |word| (line, word)));
    words.filter(|(_, word)| *word != "none").map(|(line, word)| options.path(line, word)).collect()
}

fn identities(wishes: &Wishes, options: &Options, key: Option<PathBuf>) -> Result<Identities> {
    let named = key.is_some() || options.first("identityfile").is_some();
    let files = if named {
        key.into_iter().chain(paths(options, options.all("identityfile"))?).collect()
    } else {
        DEFAULT_KEYS.iter().map(|name| wishes.home.join(".ssh").join(name)).collect()
    };
    let variable = |name| wishes.settings.variable(name);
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

fn known_hosts(wishes: &Wishes, options: &Options, host: &str, port: u16) -> Result<KnownHosts> {
    let files = |keyword, usual: PathBuf| match options.first(keyword) {
        Some(line) => paths(options, [line]),
        None => Ok(vec![usual.clone(), format!("{}2", usual.display()).into()]),
    };
    let own = match &wishes.known_hosts {
        Some(file) => vec![file.clone()],
        None => files("userknownhostsfile", wishes.home.join(".ssh/known_hosts"))?,
    };
    let global = files("globalknownhostsfile", "/etc/ssh/ssh_known_hosts".into())?;
    let alias = options.first("hostkeyalias").map(|line| line.word().to_lowercase());
    // There is nobody to ask, and whoever wrote `ask` wants no key taken on trust.
    let strict = options.is("stricthostkeychecking", &["yes", "true", "ask"]);
    Ok(KnownHosts {
        port: if alias.is_some() { 22 } else { port },
        host: alias.unwrap_or_else(|| host.to_owned()),
        record_in: own.first().cloned(),
        files: [own, global].concat(),
        strict: wishes.strict.unwrap_or(strict),
        hash: options.is("hashknownhosts", &["yes", "true"]),
    })
}

/// A time such as `90` or `1m30s`. Zero and `none` are no time.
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
    use super::*;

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
        Route::resolve(&Wishes::new(&settings)?)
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
    fn a_config_that_cannot_be_followed_names_its_line() {
        for (config, why) in [
            ("Include config", "includes itself"),
            ("ProxyJump j", "through itself"),
            ("Port http", "1 to 65535"),
            ("ConnectTimeout soon", "give a time"),
            ("IdentityFile %Z", "cannot expand %Z"),
            ("Match localnetwork 10.0.0.0/8", "cannot evaluate"),
        ] {
            let error = route("box", config);
            assert!(error.contains("config:1: ") && error.contains(why), "{error}");
        }
    }
}
