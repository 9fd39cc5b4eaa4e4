//! A sandbox's outbound network access. Its programs connect to their own loopback, either at the
//! address of an allowed name or at a proxy, and errand makes the real connection from the host.
//!
//! [`gate`] sets this up in a sandbox, and [`names`] answers the sandbox's DNS lookups. Each
//! connection has a [`client_context`], and reaches the outside only through [`dial`]. A [`tunnel`]
//! passes bytes through unchanged. [`proxy`] parses only the heads of requests, and [`intercept`]
//! parses all the traffic to a secret's host.

mod authority;
mod client_context;
mod dial;
mod gate;
mod intercept;
mod names;
mod peek;
mod placeholder;
mod proxy;
mod request;
mod scrub;
mod secrets;
mod tunnel;
mod upload;
mod variables;

use std::sync::Arc;

use errand_core::{Backend, Error, ErrorKind, Provider, ReadRequest, Result, Settings, keys};
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;

use self::authority::Authority;
pub(crate) use self::dial::Verdicts;
use self::dial::{DialFailure, Dialer};
pub(crate) use self::gate::Gate;
pub(super) use self::gate::join_without_network;
use self::placeholder::PlaceholderKey;
use self::secrets::Secret;
use super::paths::absolute;
use super::{Report, Reporter};
use crate::network::{ENFORCE, Pattern, Rules, SECRETS};

/// The most characters that a description spends on the allowed hosts, and on the secrets with
/// their hosts.
const MAX_HOSTS: usize = 80;
const MAX_SECRETS: usize = 200;

/// What a session's `egress` section asks for.
pub(crate) struct Egress {
    pub rules: Arc<Rules>,
    pub is_enforced: bool,
    secrets: Vec<Secret>,
    dialer: Dialer,
    /// The certificate authority for terminating TLS. Only a session with secrets has one.
    authority: Option<Authority>,
    /// `terminal.cwd`.
    start: String,
    /// What the session must be told when its sandbox opens.
    notice: Option<String>,
}

impl Egress {
    /// Also records in `settings` what drivers must keep out of their sandboxes.
    pub(crate) fn new(settings: &mut Settings, verdicts: Option<Verdicts>) -> Result<Self> {
        let (rules, is_enforced) = (Arc::new(Rules::new(settings)?), settings.get(&ENFORCE)?);
        let (mut secrets, mut authority, mut notice) = (Vec::new(), None, None);
        if !rules.secrets.is_empty() {
            let seal = PlaceholderKey::of_this_machine(settings).unwrap_or_else(|why| {
                notice = Some(format!(
                    "The placeholders of egress.secrets will differ in the next session: {why}. \
                     The user can set terminal.sandbox_dir to a directory of theirs."
                ));
                PlaceholderKey::for_one_session()
            });
            for (name, hosts) in &rules.secrets {
                secrets.push(Secret::new(settings, name, hosts, &seal)?);
            }
            authority = Some(Authority::new().map_err(|why| settings.invalid(&SECRETS, why))?);
        }
        let digest = hex::encode(Sha256::digest(rules.summary()));
        settings.boundary.egress = Some(digest).filter(|_| is_enforced);
        settings.boundary.secrets = rules.secrets.keys().cloned().collect();
        Ok(Self {
            dialer: Dialer::new(settings, rules.clone(), verdicts),
            rules,
            is_enforced,
            secrets,
            authority,
            start: settings.get(&keys::CWD)?,
            notice,
        })
    }

    pub(crate) fn check(&self, provider: &dyn Provider, backend: &str) -> Result<()> {
        if !self.is_enforced || provider.can_close_network() {
            return Ok(());
        }
        let why = format!(
            "egress: errand cannot take the network away on the {backend} backend. Use confined, \
             docker or singularity, or set egress.enforce to false to offer the proxy beside it"
        );
        Err(Error::new(ErrorKind::Config, why))
    }

    /// Describes the sandbox's network and secrets to a model.
    pub(crate) fn description(&self) -> String {
        let mut text = self.reach();
        if !self.secrets.is_empty() {
            let all = self.secrets.iter().map(Secret::description);
            text += &format!(
                " These hold secrets' placeholders, which work in request headers and for git, \
                 only to their hosts: {}.",
                listed(all, MAX_SECRETS, "and the rest of $ERRAND_PLACEHOLDERS")
            );
        }
        text
    }

    fn reach(&self) -> String {
        let hosts = self.rules.allowed().into_iter().map(|entry| entry.to_string());
        match (listed(hosts, MAX_HOSTS, "and more"), self.is_enforced) {
            (hosts, true) if hosts.is_empty() => "It has no network.".into(),
            (hosts, true) => format!("Its network leads only to: {hosts}."),
            (hosts, false) => format!("A preset HTTP proxy reaches only: {hosts}."),
        }
    }

    /// A digest of the rules and the secrets, with `listed` as `egress.allow`. Two sessions may
    /// share a sandbox only if their marks are equal.
    fn mark(&self, listed: &[Pattern]) -> String {
        let mut listed = listed.to_vec();
        listed.sort_by_cached_key(Pattern::to_string);
        listed.dedup();
        let values = String::from_iter(self.secrets.iter().map(|secret| &*secret.fingerprint));
        hex::encode(&Sha256::digest(self.rules.summary_with(&listed) + &values)[..16])
    }

    /// Tells the audit log and the model why `to` was not reached.
    fn report_dial_failure(&self, to: &str, why: &DialFailure, report: &Reporter) {
        tracing::info!("egress: {why}");
        // The connection is refused whether or not that can be logged.
        let _ = self.dialer.record(to, Some(why));
        report(Report::Refusal(why.to_string()));
    }

    /// The name of a secret whose value the text holds.
    pub(super) fn secret_in(&self, text: &str) -> Option<&str> {
        self.secrets.iter().find(|secret| secret.is_in(text)).map(|secret| &*secret.name)
    }

    async fn check_secrets_stay_out(&self, backend: &dyn Backend) -> Result<()> {
        let refuse = |why| Err(Error::new(ErrorKind::Config, format!("{}: {why}", SECRETS.name)));
        if self.secrets.is_empty() {
            return Ok(());
        } else if backend.capabilities().has_all_host_files() {
            return refuse(
                "commands on this backend can read all that errand can: use confined".into(),
            );
        }
        let facts = backend.facts();
        for (name, value) in &facts.env {
            if let Some(secret) = self.secret_in(value) {
                return refuse(format!(
                    "the sandbox's variable {name} holds the value of {secret}: stop passing it in"
                ));
            }
        }
        let path = absolute(&self.start, &facts.cwd, &facts.home) + "/.env";
        let mut text = Vec::new();
        if let Ok(file) = backend.read(ReadRequest::new(&path)).await {
            let _ = file.data.take(1 << 20).read_to_end(&mut text).await;
        }
        self.secret_in(&String::from_utf8_lossy(&text)).map_or(Ok(()), |secret| {
            refuse(format!(
                "the sandbox can read {path}, which holds the value of {secret}: take it out, or \
                 on the confined backend list that file in terminal.confined_hidden"
            ))
        })
    }
}

/// As many of the items as fit in `most` characters, and then `rest`.
fn listed(items: impl Iterator<Item = String>, most: usize, rest: &str) -> String {
    let mut kept = Vec::new();
    for item in items {
        if kept.iter().map(String::len).sum::<usize>() + 2 * kept.len() + item.len() > most {
            kept.push(rest.into());
            break;
        }
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept.join(", ")
}
