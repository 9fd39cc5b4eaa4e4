//! Assembles a session from a config and what an embedding program adds.

use std::collections::HashSet;
use std::sync::Arc;

use errand_core::{Driver, Error, ErrorKind, Key, Result, keys, random_hex};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::audit::{self, Audit};
use super::masking::Mask;
use super::mcp_servers::{self, Servers};
use super::targets::{self, Configured, Parts, Sources};
use super::toolsets::{self, Toolsets};
use super::{CallRequest, Decision, Events, Policy, Session, Shared, deny, profiles, routing};
use crate::config::targets::{DEFAULT, reword};
use crate::parser::{self, Parser};
use crate::targets::checkpoints::{self, SessionId, workspaces};
use crate::targets::{drivers, shell};
use crate::{Config, Tool, network, tools};

errand_core::define_keys! { KEYS:
    IDLE = "session_idle_seconds", Number, "3600",
        "How long a named session waits with no client and no running job before it closes itself.";
}

/// Builds a [`Session`].
#[derive(Clone)]
#[must_use]
pub struct SessionBuilder {
    config: Config,
    tools: Vec<Tool>,
    replacements: Vec<Tool>,
    policies: Vec<Policy>,
    drivers: Vec<Driver>,
    platform: String,
    name: Option<String>,
    is_brief: bool,
    /// The underlying session, if this builds a view.
    base: Option<Session>,
}

impl SessionBuilder {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            tools: Vec::new(),
            replacements: Vec::new(),
            policies: Vec::new(),
            drivers: drivers::BUILT_IN.to_vec(),
            platform: toolsets::DEFAULT_PLATFORM.into(),
            name: None,
            is_brief: false,
            base: None,
        }
    }

    /// A builder with the same tools, policies and drivers, but another config.
    pub(super) fn with_config(&self, config: Config) -> Self {
        Self {
            config,
            tools: self.tools.clone(),
            replacements: self.replacements.clone(),
            policies: self.policies.clone(),
            drivers: self.drivers.clone(),
            platform: self.platform.clone(),
            name: None,
            is_brief: false,
            base: None,
        }
    }

    /// Adds a tool of your own, for the model and for its scripts.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Puts a tool of your own in the place of the built-in one that has its name.
    pub fn replace_tool(mut self, tool: Tool) -> Self {
        self.replacements.push(tool);
        self
    }

    /// Adds a hook that every call must pass, from the model or from a script. It may take its
    /// time, to ask a person.
    pub fn policy<F>(mut self, policy: impl Fn(CallRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        self.policies.push(Arc::new(move |request| policy(request).boxed()));
        self
    }

    /// Adds a value for `terminal.backend`.
    pub fn driver(mut self, driver: Driver) -> Self {
        self.drivers.push(driver);
        self
    }

    /// Names the entry of `platform_toolsets` that applies, in place of `cli`.
    pub fn platform(mut self, name: impl Into<String>) -> Self {
        self.platform = name.into();
        self
    }

    /// Names the session in its checkpoints and in the audit log. Sessions of one name count as
    /// one, so a later one can undo an earlier one's calls.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Marks the session as one of a series of short sessions, such as those of `errand call`. They
    /// share their `start` checkpoint, and each can undo the others' calls.
    pub fn brief(mut self) -> Self {
        self.is_brief = true;
        self
    }

    /// Checks the configuration and the tools. It does not connect to the backend.
    pub fn build(self) -> Result<Session> {
        if let Some(base) = self.base.clone() {
            return self.build_a_view(base);
        }
        let keys = all_keys(&self.drivers);
        let (settings, mut warnings) = self.config.check(&keys, drivers::OPTIONAL)?;
        let (builder, others) = (self.with_config(self.config.clone()), self.config.targets()?);
        let party = SessionId { run: random_hex(8), name: self.name, is_brief: self.is_brief };
        let audit = Audit::new(&settings, &party, &self.config)?;
        let is_recorded = audit.is_some()
            || settings.get(&checkpoints::ENABLED)?
            || workspaces::is_a_copy(&settings)?
            || !others.is_empty();
        let mask =
            Mask::default().with(is_recorded.then(|| self.config.secrets()).into_iter().flatten());
        let (events, closing) = (Events::new(), CancellationToken::new());
        let sources = Sources { drivers: &self.drivers, audit: audit.as_ref(), mask: &mask };
        let mut chosen = sources.choose(DEFAULT, self.config.clone(), settings)?;
        let reworded =
            |name: &str, why: Error| Error::new(why.kind(), reword(name, &why.to_string()));
        for (name, config) in others {
            let (settings, mut doubts) =
                config.check(&keys, drivers::OPTIONAL).map_err(|why| reworded(&name, why))?;
            doubts.retain(|doubt| !warnings.contains(doubt));
            warnings.extend(doubts.iter().map(|doubt| reword(&name, doubt)));
            chosen.extend(
                sources.choose(&name, config, settings).map_err(|why| reworded(&name, why))?,
            );
        }
        let names = Vec::from_iter(chosen.iter().map(|it| it.name.clone()));
        let parts =
            Parts { sources, events: &events, closing: &closing, names: &names, party: &party };
        let mut targets = Vec::new();
        for (index, one) in chosen.into_iter().enumerate() {
            let name = &names[index];
            if names[..index].contains(name) {
                let why =
                    format!("a Compose service and a target are both named {name}: rename one");
                return Err(Error::new(ErrorKind::Config, why));
            }
            let configured = Configured::new(one, &parts);
            targets.push(Arc::new(
                configured.map_err(|why| if index == 0 { why } else { reworded(name, why) })?,
            ));
        }
        let (own, settings) = (targets[0].clone(), targets[0].way.1.clone());
        let mut tools = offered(&targets);
        tools.extend(tools::web::tools(&settings, own.egress.clone())?);
        builder.add_tools_to(&mut tools)?;
        let toolsets = Arc::new(Toolsets::new(&self.config, &self.platform)?);
        warnings.extend(toolsets.warnings(&tools));
        let servers =
            Servers::new(&self.config, &settings, &tools, &toolsets, &events, &mut warnings)?;
        let policies = deny::policy(&settings)?.into_iter().chain(self.policies).collect();
        let shared = Shared {
            targets,
            parser: Parser::new(&settings)?,
            idle_limit: settings.seconds(&IDLE)?,
            lacks: Default::default(),
            calls: Arc::new(1.into()),
            base: None,
            toolsets,
            servers,
            policies,
            closing: closing.clone(),
            tasks: TaskTracker::new(),
            warnings,
            tools,
            events,
            audit,
            mask,
            party,
            builder,
        };
        let (shared, stop) = (Arc::new(shared), closing.clone());
        Ok(Session { shared, own, stop, _stop_on_drop: Arc::new(closing.drop_guard()) })
    }

    fn add_tools_to(&self, tools: &mut Vec<Tool>) -> Result<()> {
        for tool in &self.replacements {
            let Some(old) = tools.iter_mut().find(|old| old.spec.name == tool.spec.name) else {
                let why =
                    format!("no built-in tool is named {:?}: add it as a new one", tool.spec.name);
                return Err(Error::new(ErrorKind::Invalid, why));
            };
            *old = Tool { behaviour: old.behaviour, ..tool.clone() }.toolset(old.toolset.clone());
        }
        for tool in &self.tools {
            check_name(&tool.spec.name, tools)?;
            tools.push(tool.clone());
        }
        Ok(())
    }

    fn build_a_view(self, base: Session) -> Result<Session> {
        let (old, closing) = (&*base.shared, base.shared.closing.child_token());
        let (mut tools, mut builder) = (old.tools.clone(), old.builder.clone());
        self.add_tools_to(&mut tools)?;
        let policies = [&old.policies[..], &self.policies].concat();
        builder.tools.extend(self.tools);
        builder.replacements.extend(self.replacements);
        builder.policies.extend(self.policies);
        let shared = Shared {
            tools,
            policies,
            builder,
            closing: closing.clone(),
            tasks: TaskTracker::new(),
            base: Some(base.clone()),
            ..old.clone()
        };
        let (shared, stop) = (Arc::new(shared), closing.clone());
        Ok(Session { shared, own: base.own, stop, _stop_on_drop: Arc::new(closing.drop_guard()) })
    }
}

impl Session {
    /// Starts building a view of this session. A view shares the sandboxes, shells, jobs and
    /// interpreters, and can add tools and policies for its own calls. Closing a view interrupts
    /// only its own calls.
    pub fn view(&self) -> SessionBuilder {
        SessionBuilder { base: Some(self.clone()), ..SessionBuilder::new(Config::default()) }
    }
}

/// Merges the targets' tools. Each tool is described by the first target that has it. If there are
/// several targets, the tools gain the arguments that choose one.
fn offered(targets: &[Arc<Configured>]) -> Vec<Tool> {
    let mut names = HashSet::new();
    let all = targets.iter().flat_map(|target| &target.tools);
    let mut tools = Vec::from_iter(all.filter(|tool| names.insert(&tool.spec.name)).cloned());
    if targets.len() > 1 {
        tools.iter_mut().for_each(|tool| routing::offer_choice(tool, targets));
    }
    tools
}

/// Every setting that errand knows, given its drivers.
pub(crate) fn all_keys(drivers: &[Driver]) -> Vec<&'static Key> {
    let own: [&[&Key]; _] = [
        &[&drivers::BACKEND],
        keys::ALL,
        targets::KEYS,
        crate::config::targets::KEYS,
        shell::KEYS,
        shell::login::KEYS,
        parser::KEYS,
        network::KEYS,
        toolsets::KEYS,
        deny::KEYS,
        mcp_servers::KEYS,
        checkpoints::KEYS,
        workspaces::KEYS,
        audit::KEYS,
        profiles::KEYS,
        KEYS,
    ];
    let of_drivers = drivers.iter().map(|driver| driver.keys);
    own.into_iter()
        .chain(tools::KEYS.iter().copied())
        .chain(of_drivers)
        .flatten()
        .copied()
        .collect()
}

fn check_name(name: &str, tools: &[Tool]) -> Result<()> {
    let plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.len() <= 64
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let why = if !plain {
        "use up to 64 letters, digits and underscores, and start with a letter"
    } else if tools.iter().any(|tool| tool.spec.name == name) {
        "that name is taken, so choose another"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Invalid, format!("cannot add the tool {name:?}: {why}")))
}
