//! The keys of a Hermes Agent config that errand accepts without acting on them.

use errand_core::{Key, KeyKind};
use serde_json::Value;

use super::{Config, OLD_BACKEND};

const BLOCKLIST: &str = "security.website_blocklist";
const NO_PROMPTS: &str = "errand does not prompt; the MCP client or the policy hook asks instead";

/// Features that errand leaves out, each with what happens instead.
pub(crate) const LEFT_OUT: &[(&str, &str)] = &[
    ("approvals.mode", NO_PROMPTS),
    ("approvals.timeout", NO_PROMPTS),
    ("approvals.cron_mode", NO_PROMPTS),
    ("command_allowlist", NO_PROMPTS),
    ("terminal.sudo_password", "no password is given to sudo"),
    ("terminal.credential_files", "no file enters a sandbox unasked; copy it with `errand cp`"),
    ("terminal.daemon_term_grace_seconds", "what is stopped gets TERM, then KILL after 1 s"),
    ("code_execution.kernel_idle_timeout", "the interpreter lives as long as the session"),
    (BLOCKLIST, "the web tools do not enforce it"),
    ("web.extract_backend", "errand fetches and reads pages itself"),
    ("security.redact_secrets", "output is not masked"),
    ("security.tirith_enabled", "commands are not scanned; see `approvals.deny`"),
];

/// Keys in our sections that concern only Hermes's own workings.
pub(crate) const IGNORED: &[&str] = &[
    "terminal.persistent_shell",
    "terminal.degraded_mode",
    "code_execution.max_session_kernels",
    "approvals.mcp_reload_confirm",
    "approvals.destructive_slash_confirm",
    "security.tirith_path",
    "security.tirith_timeout",
    "security.tirith_fail_open",
    "security.acked_advisories",
    "security.allow_lazy_installs",
    "web.use_gateway",
    "checkpoints.auto_prune",
    "checkpoints.delete_orphans",
    "checkpoints.min_interval_hours",
    // Hermes configures password managers here. If this were not listed, it would be reported as a
    // misplaced `egress.secrets`.
    "secrets",
];

pub(crate) fn names<'a>() -> impl Iterator<Item = &'a str> {
    LEFT_OUT.iter().map(|(name, _)| *name).chain(IGNORED.iter().copied()).chain([OLD_BACKEND])
}

impl Config {
    /// The keys that ask for a feature that errand leaves out, each with what happens instead.
    pub fn left_out(&self) -> Vec<String> {
        let describe = |(name, instead): &(&'static str, &str)| {
            let origin = self.origin(name);
            self.asks_for(name).then(|| format!("{origin}: {name} has no effect: {instead}"))
        };
        LEFT_OUT.iter().filter_map(describe).collect()
    }

    fn asks_for(&self, name: &'static str) -> bool {
        let is_off = |name| {
            let key = Key::new(name, KeyKind::Flag, "false", "");
            matches!(self.settings(&[&key]).get(&key), Ok(false))
        };
        match self.value(name) {
            Some(Value::Array(items)) => !items.is_empty(),
            Some(_) if name == BLOCKLIST => !is_off("security.website_blocklist.enabled"),
            Some(_) => !is_off(name),
            None => false,
        }
    }
}

/// A warning for each key that asks for protection which errand does not give. Unlike other ignored
/// keys, these would give a false sense of safety. The defaults that Hermes writes into every
/// config do not count.
pub(super) fn unenforced(config: &Config) -> impl Iterator<Item = String> {
    const FAIL_OPEN: &str = "security.tirith_fail_open";
    let is_manual = config.value("approvals.mode").is_some_and(|mode| mode == "manual");
    let must_scan = config.value(FAIL_OPEN).is_some() && !config.asks_for(FAIL_OPEN);
    let protections = [
        (BLOCKLIST, config.asks_for(BLOCKLIST), "the web tools can reach those sites"),
        (
            "proxy.enabled",
            config.asks_for("proxy.enabled") && !config.has_egress(),
            "commands can reach any host; `egress.allow` limits them",
        ),
        (
            "approvals.mode",
            is_manual,
            "nobody is asked, unless your MCP client or policy hook asks",
        ),
        (FAIL_OPEN, must_scan, "commands run without being scanned"),
    ];
    protections.into_iter().filter(|(_, is_asked, _)| *is_asked).map(|(name, _, so)| {
        format!("{}: {name}: errand does not enforce it, so {so}", config.origin(name))
    })
}
