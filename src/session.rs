//! One agent's view: a backend, shell state, jobs, enabled tools and events.

mod builder;
mod dispatch;
mod events;
mod link;
mod policy;
mod transfer;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use errand_core::{Backend, ExecRequest, Process, Provider, Result};
use futures::stream::BoxStream;
use serde_json::Value;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub use self::builder::SessionBuilder;
#[cfg(test)]
pub(crate) use self::builder::all_keys;
pub use self::dispatch::PendingCall;
pub(crate) use self::events::Events;
pub use self::events::{Event, Output};
use self::link::Link;
pub(crate) use self::policy::Policy;
pub use self::policy::{CallRequest, Decision, Origin};
use crate::mcp_servers::Servers;
use crate::shell::Shell;
use crate::toolsets::Toolsets;
use crate::{Call, Config, Tool, ToolError, ToolSpec};

/// One agent's tools on one backend. Clones share it, and calls may run in parallel.
///
/// The backend opens at the first call that needs it. Dropping the last clone stops all work;
/// [`close`](Self::close) also waits for that, and releases the sandbox.
#[derive(Clone)]
pub struct Session {
    pub(crate) shared: Arc<Shared>,
    _stop_on_drop: Arc<DropGuard>,
}

/// What the calls of a session share.
pub(crate) struct Shared {
    pub warnings: Vec<String>,
    pub config_path: Option<std::path::PathBuf>,
    pub link: Link,
    pub shell: Shell,
    pub tools: Vec<Tool>,
    pub toolsets: Toolsets,
    pub servers: Servers,
    pub policies: Vec<Policy>,
    pub events: Events,
    pub closing: CancellationToken,
    pub tasks: TaskTracker,
}

impl Session {
    /// A session with the built-in tools.
    pub fn new(config: Config) -> Result<Self> {
        Self::builder(config).build()
    }

    /// Starts a session to which you add tools, a policy or a driver.
    pub fn builder(config: Config) -> SessionBuilder {
        SessionBuilder::new(config)
    }

    /// The tools that are offered now.
    pub fn tools(&self) -> Vec<ToolSpec> {
        let spec = |tool: &Tool| match &tool.describe {
            Some(describe) => ToolSpec { description: describe(&self.shared), ..tool.spec.clone() },
            None => tool.spec.clone(),
        };
        self.shared.offered().map(spec).collect()
    }

    /// Calls a tool, once awaited. `arguments` is a JSON object, or a string that holds one.
    /// Every failure is a result, fit to hand to the model.
    pub fn call(&self, tool: &str, arguments: impl Into<Value>) -> PendingCall {
        PendingCall::new(self.shared.clone(), tool, arguments.into(), Origin::Direct)
    }

    /// What happens from now on, apart from any call's result. A reader that falls far behind
    /// misses the oldest events.
    pub fn events(&self) -> BoxStream<'static, Event> {
        self.shared.events.subscribe(self.shared.closing.clone())
    }

    /// Lets commands and scripts see these variables of errand's environment from now on, as
    /// `terminal.env_passthrough` does: those that a skill requires, say.
    pub fn admit_variables(&self, names: impl IntoIterator<Item = impl Into<String>>) {
        self.shared.shell.admit(names.into_iter().map(Into::into).collect());
    }

    /// Whether a variable of this name is taken for a secret, and kept from commands and scripts.
    pub fn withholds_variable(&self, name: &str) -> bool {
        self.shared.shell.withholds(name)
    }

    /// Starts a program with no shell and no policy, in the directory and the environment that
    /// a `terminal` command would get. The request's own `cwd` and `env` come first.
    pub async fn exec(&self, request: ExecRequest) -> Result<Process, ToolError> {
        let call = Call::new(self.shared.clone(), Origin::Direct);
        self.shared.shell.exec(&call, request).await
    }

    /// What is doubtful in the configuration, for its owner to read.
    pub fn warnings(&self) -> &[String] {
        &self.shared.warnings
    }

    /// The backend, opened if need be. What runs on it this way passes no policy.
    pub async fn backend(&self) -> Result<Arc<dyn Backend>> {
        self.shared.link.backend().await
    }

    /// The provider of the configured backend, which lists and destroys sandboxes.
    pub fn provider(&self) -> Arc<dyn Provider> {
        self.shared.link.provider.clone()
    }

    /// Interrupts calls, ends jobs, and lets go of the sandbox. What is persistent stays.
    pub async fn close(&self) -> Result<()> {
        self.shared.closing.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
        tokio::join!(self.shared.link.close(), self.shared.servers.close()).0
    }
}

impl Shared {
    /// Why `tool` is not offered, if it is not.
    pub(crate) fn why_withheld(&self, tool: &Tool) -> Option<String> {
        self.toolsets.why_off(tool).or_else(|| tool.unavailable.clone())
    }

    pub(crate) fn offered_to_scripts(&self) -> impl Iterator<Item = &Tool> {
        self.offered().filter(|tool| tool.in_scripts)
    }

    pub(crate) fn offered(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| self.why_withheld(tool).is_none())
    }
}

/// Locks state that stays sound even if another holder panicked.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
