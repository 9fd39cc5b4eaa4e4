//! Assembles a session from a config and what an embedding program adds.

use std::sync::Arc;

use errand_core::{Driver, Error, ErrorKind, Key, Result, keys};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::audit::{self, Audit};
use super::masking::Mask;
use super::mcp_servers::{self, Servers};
use super::toolsets::{self, Toolsets};
use super::{CallRequest, Decision, Events, Policy, Session, Shared, deny, instructions};
use crate::parser::{self, Parser};
use crate::target::{Egress, Target, checkpoints, drivers, shell};
use crate::{Config, Tool, network, tools};

/// Builds a [`Session`].
#[must_use]
pub struct SessionBuilder {
    pub(super) config: Config,
    tools: Vec<Tool>,
    replacements: Vec<Tool>,
    policies: Vec<Policy>,
    drivers: Vec<Driver>,
    platform: String,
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
        }
    }

    /// The same tools, policies and drivers.
    pub(super) fn with_config(&self, config: Config) -> Self {
        Self {
            config,
            tools: self.tools.clone(),
            replacements: self.replacements.clone(),
            policies: self.policies.clone(),
            drivers: self.drivers.clone(),
            platform: self.platform.clone(),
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

    /// Checks the configuration and the tools. It does not connect to the backend.
    pub fn build(self) -> Result<Session> {
        let (mut settings, mut warnings) =
            self.config.check(&all_keys(&self.drivers), drivers::OPTIONAL)?;
        let driver = drivers::select(&self.drivers, &settings)?;
        settings.boundary.config_file = self.config.path().map(Into::into);
        let builder = self.with_config(self.config.clone());
        let audit = Audit::new(&mut settings, driver.name)?;
        let is_recorded = audit.is_some() || settings.get(&checkpoints::ENABLED)?;
        let mask =
            Mask::default().with(is_recorded.then(|| self.config.secrets()).into_iter().flatten());
        let verdicts = audit.as_ref().map(|audit| audit.verdicts(mask.clone()));
        let egress =
            self.config.has_egress().then(|| Egress::new(&mut settings, verdicts)).transpose()?;
        let (egress, provider) = (egress.map(Arc::new), (driver.build)(&settings)?);
        let mut place = instructions::place(&*provider, driver.name);
        if let Some(egress) = &egress {
            egress.check(&*provider, driver.name)?;
            place = format!("{place} {}", egress.description());
        }
        let rules = egress.as_ref().map(|egress| egress.rules.clone());
        let mut tools = tools::built_in(&settings, self.config.path(), &place, rules)?;
        for tool in self.replacements {
            let Some(old) = tools.iter_mut().find(|old| old.spec.name == tool.spec.name) else {
                let why =
                    format!("no built-in tool is named {:?}: add it as a new one", tool.spec.name);
                return Err(Error::new(ErrorKind::Invalid, why));
            };
            *old = tool.toolset(old.toolset.clone());
        }
        for tool in self.tools {
            check_name(&tool.spec.name, &tools)?;
            tools.push(tool);
        }
        let toolsets = Arc::new(Toolsets::new(&self.config, &self.platform)?);
        warnings.extend(toolsets.warnings(&tools));
        let (events, closing) = (Events::new(), CancellationToken::new());
        let servers =
            Servers::new(&self.config, &settings, &tools, &toolsets, &events, &mut warnings)?;
        let policies = deny::policy(&settings)?.into_iter().chain(self.policies).collect();
        let target =
            Target::new(provider, &settings, egress, events.reporter(), closing.child_token())?;
        let shared = Shared {
            target: Arc::new(target),
            parser: Parser::new(&settings)?,
            place,
            driver: driver.name,
            calls: 1.into(),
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
            builder,
        };
        Ok(Session { shared: Arc::new(shared), _stop_on_drop: Arc::new(closing.drop_guard()) })
    }
}

/// Every setting that errand knows, given its drivers.
pub(crate) fn all_keys(drivers: &[Driver]) -> Vec<&'static Key> {
    let own: [&[&Key]; _] = [
        &[&drivers::BACKEND],
        keys::ALL,
        shell::KEYS,
        shell::login::KEYS,
        parser::KEYS,
        network::KEYS,
        toolsets::KEYS,
        deny::KEYS,
        mcp_servers::KEYS,
        checkpoints::KEYS,
        audit::KEYS,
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
