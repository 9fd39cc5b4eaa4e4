//! A session's targets, each made from its own config.

use std::sync::Arc;

use errand_core::{Driver, Error, ErrorKind, Provider, Result, Settings, keys};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::audit::Audit;
use super::events::Events;
use super::masking::Mask;
use super::{Session, instructions};
use crate::config::targets::DEFAULT;
use crate::network::Rules;
use crate::targets::checkpoints::workspaces::{self, Workspaces};
use crate::targets::checkpoints::{self, CheckpointOwner, SessionId};
use crate::targets::snapshots::Snapshots;
use crate::targets::{Egress, Gate, Target, drivers};
use crate::{Config, Tool, tools};

errand_core::define_keys! { KEYS:
    SCRIPT_TARGETS = "terminal.script_targets", List, "",
        "The other `targets` on which this one's scripts may act; `*` is all. By default all for the local backend, and none for any other.";
}

const EVERY: &str = "*";

/// A target, and what the session knows of it from the config.
pub(super) struct Configured {
    pub target: Arc<Target>,
    pub driver: &'static str,
    /// The target's own config, in which its settings are under `terminal`.
    pub config: Config,
    /// A description for the model of where commands run.
    pub place: String,
    /// The built-in tools that act on a target, with this one's settings.
    pub tools: Vec<Tool>,
    pub egress: Option<Arc<Rules>>,
    /// Its driver, and the settings that the driver got.
    pub way: (Driver, Settings),
    script_targets: Vec<String>,
}

/// The inputs needed to choose the providers of a session's targets.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub drivers: &'a [Driver],
    pub audit: Option<&'a Arc<Audit>>,
    pub mask: &'a Mask,
}

/// A target whose provider has been chosen. It becomes a `Configured` once the names of all the
/// targets are known.
pub(super) struct PendingTarget {
    pub name: String,
    config: Config,
    settings: Settings,
    driver: Driver,
    provider: Arc<dyn Provider>,
    egress: Option<Arc<Egress>>,
}

/// The inputs shared by all the targets that a session builds.
pub(super) struct Parts<'a> {
    pub sources: Sources<'a>,
    pub events: &'a Events,
    pub closing: &'a CancellationToken,
    pub names: &'a [String],
    pub party: &'a SessionId,
}

impl Sources<'_> {
    /// The target that a config describes, and then one for each service that comes with it.
    pub(super) fn choose(
        &self,
        name: &str,
        config: Config,
        mut settings: Settings,
    ) -> Result<Vec<PendingTarget>> {
        let driver = drivers::select(self.drivers, &settings)?;
        settings.boundary.config_file = config.path().map(Into::into);
        settings.boundary.audit_log = self.audit.map(|audit| audit.path.clone());
        settings.boundary.has_a_copy = workspaces::is_a_copy(&settings)?;
        let egress_of = |name: &str, settings: &mut Settings| {
            let verdicts = self.audit.map(|it| it.verdicts(self.mask.clone(), name, driver.name));
            config.has_egress().then(|| Egress::new(settings, verdicts).map(Arc::new)).transpose()
        };
        let (egress, provider) = (egress_of(name, &mut settings)?, (driver.build)(&settings)?);
        for key in [&keys::BUILD, &keys::COMPOSE, &keys::SNAPSHOT] {
            let is_given = settings.is_set(key) && settings.get::<Value>(key)? != json!([]);
            if is_given && !provider.takes(key) {
                let why = format!(
                    "the {} backend cannot honour this: use docker, or drop it",
                    driver.name
                );
                return Err(settings.invalid(key, why));
            } else if is_given && key.name == keys::COMPOSE.name {
                settings.set(keys::PERSISTENT.name, false, key.name);
            }
        }
        let mut all = Vec::new();
        for (service, provider) in provider.services() {
            let name = if name == DEFAULT { service } else { format!("{name}-{service}") };
            let (config, mut settings) = (config.clone(), settings.clone());
            let egress = egress_of(&name, &mut settings)?;
            // The copy of the project, and the directory to start in, are the main service's.
            settings.boundary.has_a_copy = false;
            settings.set(keys::CWD.name, ".", keys::COMPOSE.name);
            all.push(PendingTarget { name, config, settings, driver, provider, egress });
        }
        all.insert(
            0,
            PendingTarget { name: name.into(), config, settings, driver, provider, egress },
        );
        Ok(all)
    }
}

impl Configured {
    /// Builds the target without connecting to it.
    pub(super) fn new(chosen: PendingTarget, parts: &Parts<'_>) -> Result<Self> {
        let PendingTarget { name, config, mut settings, driver, mut provider, egress } = chosen;
        let (name, settings, Sources { audit, mask, .. }) = (&*name, &mut settings, parts.sources);
        let (report, way) = (
            parts.events.reporter((parts.names.len() > 1).then_some(name)),
            (driver, settings.clone()),
        );
        let mut checkpoints = checkpoints::State::new(settings, || {
            let steps = audit.map(|it| it.steps(mask.clone(), name, driver.name));
            let observer = steps.unwrap_or_else(|| Arc::new(|_| {}));
            CheckpointOwner { party: parts.party.clone(), place: config.place(), observer }
        })?;
        if let Some(state) = checkpoints.as_mut().filter(|_| way.1.boundary.has_a_copy) {
            let copies = Workspaces::new(
                config.project(),
                settings,
                (parts.party.clone(), report.clone()),
                Vec::new(),
            )?;
            provider = copies.provide((driver.name, provider), egress.clone(), settings, state)?;
        }
        let mut place = instructions::place(&*provider, driver.name);
        if let Some(egress) = &egress {
            egress.check(&*provider, driver.name)?;
            place = format!("{place} {}", egress.description());
        }
        let tools = tools::on_a_target(settings, config.path(), &place, parts.names.len() > 1)?;
        let rules = egress.as_ref().map(|egress| egress.rules.clone());
        let closing = parts.closing.child_token();
        let gate = egress.map(|it| Arc::new(Gate::new(it, report.clone(), closing.clone())));
        let mut target = Target::new(name, provider, settings, gate, report, closing)?;
        target.checkpoints = checkpoints;
        let configured = Self {
            script_targets: script_targets(settings, driver, parts.names)?,
            target: Arc::new(target),
            driver: driver.name,
            egress: rules,
            way,
            config,
            place,
            tools,
        };
        if let Some(id) = settings.get::<Option<String>>(&keys::SNAPSHOT)? {
            let hold = configured.snapshots()?.hold(&id);
            configured
                .target
                .start_from(hold.map_err(|why| settings.invalid(&keys::SNAPSHOT, why))?);
        }
        Ok(configured)
    }

    pub(super) fn snapshots(&self) -> Result<Snapshots> {
        Snapshots::new(&self.way.1, self.driver, self.target.connection.provider.clone())
    }

    pub(super) fn name(&self) -> &str {
        &self.target.name
    }

    /// Whether a script that runs here may act on `other`.
    pub(super) fn lets_scripts_reach(&self, other: &Self) -> bool {
        self.name() == other.name()
            || self.script_targets.iter().any(|name| name == EVERY || name == other.name())
    }
}

fn script_targets(settings: &Settings, driver: Driver, names: &[String]) -> Result<Vec<String>> {
    // A script on the local backend can already do everything that errand can.
    if !settings.is_set(&SCRIPT_TARGETS) && driver.name == errand_local::DRIVER.name {
        return Ok(vec![EVERY.into()]);
    }
    let listed: Vec<String> = settings.get(&SCRIPT_TARGETS)?;
    match listed.iter().find(|name| *name != EVERY && !names.contains(name)) {
        Some(name) => Err(settings.invalid(&SCRIPT_TARGETS, unknown(name, names.iter()))),
        None => Ok(listed),
    }
}

fn unknown(name: &str, names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let names = Vec::from_iter(names.map(|name| name.as_ref().to_owned()));
    format!("there is no target `{name:.64}`: use one of {}", names.join(", "))
}

pub(super) fn find<'a>(all: &'a [Arc<Configured>], name: &str) -> Result<&'a Arc<Configured>> {
    let unknown = || Error::new(ErrorKind::Invalid, unknown(name, all.iter().map(|it| it.name())));
    let by_service =
        || all.first().filter(|it| it.target.connection.provider.service() == Some(name));
    all.iter().find(|it| it.name() == name).or_else(by_service).ok_or_else(unknown)
}

impl Session {
    /// The names of the targets: `default`, and then those in `targets`.
    pub fn targets(&self) -> Vec<&str> {
        self.shared.targets.iter().map(|it| it.name()).collect()
    }

    /// Returns a clone whose default target is `target`. Its methods act there, and so do its calls
    /// that have no `on`. It is still the same session, so closing any clone closes all.
    pub fn on(&self, target: &str) -> Result<Self> {
        Ok(Self { own: find(&self.shared.targets, target)?.clone(), ..self.clone() })
    }
}

/// Removes the other targets from a config, so that a fork does not share them with its parent.
pub(super) fn without_other_targets(config: &Config) -> Config {
    config.without_targets().set(SCRIPT_TARGETS.name, json!([]))
}
