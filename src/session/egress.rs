//! The owner's changes to `egress.allow`, both in a running session and in the config file.

use errand_core::{Error, ErrorKind, Result};

use super::Session;
use crate::Config;
use crate::config::ListEdit;
use crate::config::targets::DEFAULT;
use crate::network::{ALLOW, Narrowing, Pattern, parse_host};

/// A change to some entries of `egress.allow`, which leaves the others.
#[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
pub enum EgressChange {
    /// Adds the entries that are not yet in the list.
    Add(Vec<String>),
    /// Removes the entries from the list.
    Remove(Vec<String>),
}

impl EgressChange {
    /// Returns `list` with this change applied. It fails if an entry is not a valid host pattern.
    pub fn applied_to(&self, list: &[String]) -> Result<Vec<String>> {
        let (Self::Add(entries) | Self::Remove(entries)) = self;
        let (changed, old) = (parse(entries)?, parse(list)?);
        let mut kept = Vec::from_iter(old.into_iter().zip(list.iter().cloned()));
        for entry in changed {
            match self {
                Self::Remove(_) => kept.retain(|other| other.0 != entry),
                Self::Add(_) if kept.iter().any(|other| other.0 == entry) => {}
                Self::Add(_) => kept.push((entry.clone(), entry.to_string())),
            }
        }
        Ok(kept.into_iter().map(|(_, text)| text).collect())
    }
}

fn parse(entries: &[String]) -> Result<Vec<Pattern>> {
    Pattern::list(entries).map_err(|why| Error::new(ErrorKind::Config, why))
}

impl Session {
    /// `egress.allow` as it is now, without the hosts of secrets. `None` if there is no `egress`.
    pub fn egress(&self) -> Option<Vec<String>> {
        Some(self.own.egress.as_ref()?.listed().iter().map(Pattern::to_string).collect())
    }

    /// The first 100 hosts that were refused for not being in `egress.allow`, each written as an
    /// entry of that list.
    pub fn refused_hosts(&self) -> Vec<String> {
        self.own.egress.iter().flat_map(|it| it.lacked.lock().clone()).collect()
    }

    /// Replaces `egress.allow` for the rest of the session. A connection that it no longer allows
    /// ends at once, and the model is told. The hosts of secrets stay allowed.
    ///
    /// If another session uses the same sandbox, removals take effect but additions do not, and the
    /// call fails.
    pub async fn set_egress(
        &self,
        allow: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        self.set_shared_egress(allow.into_iter().map(Into::into).collect(), 1).await
    }

    /// Like [`set_egress`](Self::set_egress), for a sandbox that `sessions` sessions share. The
    /// caller must give the same list to each of them.
    pub async fn set_shared_egress(&self, allow: Vec<String>, sessions: usize) -> Result<()> {
        let Some(gate) = &self.own.target.connection.gate else {
            let why = "the session has no list to change: start it with an `egress` section, such \
                as `egress: {allow: []}`";
            return Err(Error::new(ErrorKind::Config, why));
        };
        if self.shared.closing.is_cancelled() {
            return Err(super::closed());
        }
        // Run in a task, so that a caller who drops the future does not leave the change half made.
        let (gate, wanted) = (gate.clone(), parse(&allow)?);
        let changing = tokio::spawn(async move { gate.set_list(wanted, sessions.max(1)).await });
        changing.await.map_err(|why| Error::new(ErrorKind::Other, why.to_string()))?
    }

    /// Restricts what `egress` allows, for a user of the sandbox who must not be able to widen it.
    /// If `only` is given, only its hosts stay reachable. The hosts in `deny` are blocked. An entry
    /// with no port covers every port. Each call replaces the previous restriction.
    pub async fn narrow_egress(&self, only: Option<&[String]>, deny: &[String]) -> Result<()> {
        let gate = self.own.target.connection.gate.as_ref().filter(|it| it.egress.is_enforced);
        let why = format!(
            "this {} sandbox has a network of its own, which `egress` does not limit",
            self.own.driver
        );
        let gate = gate.ok_or_else(|| Error::new(ErrorKind::Unsupported, why))?;
        let narrowing = Narrowing { only: only.map(parse).transpose()?, deny: parse(deny)? };
        *gate.egress.rules.narrowing.write() = narrowing;
        gate.enforce_rules().await;
        Ok(())
    }

    /// Whether the config's `egress` allows at least one port of `host`. It also returns true if
    /// `host` is a pattern or an invalid name, or if there is no `egress` section.
    pub fn may_reach(&self, host: &str) -> bool {
        self.own
            .egress
            .as_ref()
            .zip(parse_host(host))
            .is_none_or(|(rules, host)| rules.has_room_for(&host))
    }

    /// Returns a sentence for each host in `change` that another entry overrules. The change must
    /// already have been applied.
    pub fn overruled(&self, change: &EgressChange) -> Vec<String> {
        let (EgressChange::Add(entries) | EgressChange::Remove(entries)) = change;
        let judge = |entry: Pattern| {
            let rules = self.own.egress.as_ref()?;
            entry.destinations().iter().find_map(|to| match (change, rules.check(to)) {
                (EgressChange::Add(_), Err(why)) => Some(why),
                (EgressChange::Remove(_), Ok(())) => {
                    let by = rules.allowed().into_iter().find(|other| other.admits(to))?;
                    Some(format!(
                        "{to} is still allowed, by `{by}` in egress.allow or egress.secrets."
                    ))
                }
                _ => None,
            })
        };
        parse(entries).unwrap_or_default().into_iter().filter_map(judge).collect()
    }

    /// The id of the sandbox, if it is open now and other sessions may share it and its list.
    pub fn shared_sandbox(&self) -> Option<String> {
        let connection = &self.own.target.connection;
        connection.gate.as_ref().filter(|gate| gate.is_shared())?;
        Some(connection.open_backend()?.facts().id.clone())
    }

    /// Makes refusals name a command, such as `errand allow`, to which the owner gives a host to
    /// allow it. `--on TARGET` is added where that is needed. Only the first call counts.
    pub fn name_allow_command(&self, command: &str) {
        for target in &self.shared.targets {
            let on = if target.name() == DEFAULT {
                String::new()
            } else {
                format!(" --on {}", target.name())
            };
            target
                .egress
                .iter()
                .for_each(|rules| drop(rules.allow_command.set(format!("{command}{on}"))));
        }
    }
}

impl Config {
    /// Edits `egress.allow` in the config file, for this one of the [targets](Session::targets).
    /// The rest of the file stays as it is. Returns whether the file had to change.
    pub fn save_egress(&self, target: &str, change: &EgressChange) -> Result<bool> {
        let refuse = |why: String| Error::new(ErrorKind::Config, why);
        if self.path().is_none() {
            return Err(refuse(
                "there is no config file to save the list in: give --config FILE".into(),
            ));
        }
        let mut is_changed = false;
        self.edit(|saved| {
            let own = match target {
                DEFAULT => Some(saved.clone()),
                _ => saved.targets()?.into_iter().find(|it| it.0 == target).map(|it| it.1),
            };
            let own = own.ok_or_else(|| refuse(format!("the config has no target `{target:.64}`")))?;
            // Adding the section would cut the sandbox off from every other host.
            if !own.has_egress() && own.backend().as_deref() != Some("confined") {
                let why = "the config file has no `egress` section to save the list in: add `egress: {allow: []}`";
                return Err(refuse(why.into()));
            }
            let old: Vec<String> = own.settings(&[&ALLOW]).get(&ALLOW)?;
            let new = change.applied_to(&old)?;
            is_changed = new != old;
            let prefix = if target == DEFAULT { String::new() } else { format!("targets.{target}.") };
            let edit = |item: &String| {
                let (setting, present) = (format!("{prefix}{}", ALLOW.name), new.contains(item));
                ListEdit { setting, item: item.clone(), present }
            };
            // If the target inherits its list, write out the inherited entries first.
            let kept = old.iter().chain(&new).map(|item| ListEdit { present: true, ..edit(item) });
            Ok(kept.chain(old.iter().map(edit)).filter(|_| is_changed).collect())
        })?;
        Ok(is_changed)
    }
}
