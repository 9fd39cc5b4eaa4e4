//! A session holds what one agent works with: its enabled tools, policies and events, and the
//! targets that its calls act on.

mod as_user;
mod audit;
mod builder;
mod call_checkpoints;
mod checkpoints;
mod deny;
mod dispatch;
mod egress;
mod events;
mod files;
mod forks;
mod identity;
mod instructions;
mod logging;
mod masking;
mod mcp_servers;
mod owner_checkpoints;
mod policy;
mod profiles;
mod routing;
mod sandbox;
mod targets;
pub(crate) mod toolsets;
mod workspaces;
mod wrap;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use errand_core::{Backend, Copied, Error, ErrorKind, ExecRequest, Process, Provider, Result};
use futures::future::join_all;
use futures::stream::BoxStream;
use serde_json::Value;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub use self::as_user::AsUser;
use self::audit::Audit;
pub use self::builder::SessionBuilder;
#[cfg(test)]
pub(crate) use self::builder::all_keys;
pub use self::dispatch::PendingCall;
pub use self::egress::EgressChange;
pub use self::events::Event;
use self::events::Events;
use self::masking::Mask;
pub use self::mcp_servers::McpServer;
use self::mcp_servers::Servers;
use self::policy::Policy;
pub use self::policy::{CallRequest, Decision};
use self::targets::Configured;
pub use self::toolsets::Toolset;
use self::toolsets::Toolsets;
pub use self::wrap::{WrapOptions, Wrapped};
use crate::parser::Parser;
use crate::targets::checkpoints::SessionId;
use crate::tool::Registry;
use crate::{Config, Forward, Origin, Tool, ToolError, ToolSpec};

/// One agent's tools on one backend, or on several with `targets`. Clones share the session, and
/// calls may run in parallel.
///
/// The backend opens at the first call that needs it. Dropping the last clone stops all work;
/// [`close`](Self::close) also waits for that, and releases the sandbox.
#[derive(Clone)]
pub struct Session {
    pub(crate) shared: Arc<Shared>,
    /// The target that this handle's methods act on, as do calls that name no target.
    own: Arc<Configured>,
    /// Cancels the owner's direct operations, such as `exec` and copies. It fires when the session
    /// closes, or earlier through `stoppable`.
    stop: CancellationToken,
    _stop_on_drop: Arc<DropGuard>,
}

/// What the calls of a session share.
#[derive(Clone)]
pub(crate) struct Shared {
    pub tools: Vec<Tool>,
    warnings: Vec<String>,
    /// The first is the default.
    targets: Vec<Arc<Configured>>,
    parser: Parser,
    idle_limit: Duration,
    toolsets: Arc<Toolsets>,
    servers: Servers,
    policies: Vec<Policy>,
    events: Events,
    audit: Option<Arc<Audit>>,
    /// Hides the secrets of the config and of errand's environment. It is empty if the session
    /// records nothing.
    mask: Mask,
    party: SessionId,
    /// The builder that made this session. Forks are built from it too.
    builder: SessionBuilder,
    /// In a fork, a sentence that says what it lacks compared with its parent.
    lacks: OnceLock<String>,
    /// The number of the next call.
    calls: Arc<AtomicU64>,
    /// If this session is a view, the underlying session, which owns the targets.
    base: Option<Session>,
    closing: CancellationToken,
    /// Tracks the calls and copies in progress, so that `close` can wait for them.
    tasks: TaskTracker,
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
            Some(describe) => {
                ToolSpec { description: describe(&*self.shared), ..tool.spec.clone() }
            }
            None => tool.spec.clone(),
        };
        self.shared.offered().into_iter().map(spec).collect()
    }

    /// What a model should be told before it starts: where its commands run, and what is closed
    /// there. It comes from the config, and does not open the backend.
    pub fn instructions(&self) -> String {
        let places = self.shared.targets.iter().map(|it| (it.name(), &*it.place));
        instructions::write(&Vec::from_iter(places), &self.shared.offered())
    }

    /// Calls a tool, once awaited. `arguments` is a JSON object, or a string that holds one.
    /// Every failure is a result, fit to hand to the model.
    pub fn call(&self, tool: &str, arguments: impl Into<Value>) -> PendingCall {
        PendingCall::new(
            self.shared.clone(),
            self.own.clone(),
            tool,
            arguments.into(),
            Origin::Direct,
        )
    }

    /// Starts opening the backend and reading the login files in the background, so that the first
    /// call need not wait for them. If this fails, the first call tries again and reports the
    /// error. Like [`tokio::spawn`], it must be called in a runtime.
    pub fn warm(&self) {
        self.own.target.warm();
    }

    /// Subscribes to the session's events from now on. A reader that falls far behind misses the
    /// oldest events.
    pub fn events(&self) -> BoxStream<'static, Event> {
        self.shared.events.subscribe(self.shared.closing.clone())
    }

    /// Takes the notices of [disarmed files](Event::Notice) that no result has carried yet. Each is
    /// returned only once. This is for programs that do not read the events continuously.
    pub fn take_missed_notices(&self) -> Vec<String> {
        self.shared.events.take_warnings()
    }

    /// Lets commands and scripts see these variables of errand's environment from now on, as
    /// `terminal.env_passthrough` does: those that a skill requires, say.
    pub fn admit_variables(&self, names: impl IntoIterator<Item = impl Into<String>>) {
        self.own.target.shell.admit(names.into_iter().map(Into::into).collect());
    }

    /// Whether a variable with this name is treated as a secret, and so hidden from commands and
    /// scripts.
    pub fn withholds_variable(&self, name: &str) -> bool {
        self.own.target.shell.withholds(name)
    }

    /// Starts a program with no shell and no policy, in the directory and the environment that
    /// a `terminal` command would get. The request's own `cwd` and `env` come first.
    pub async fn exec(&self, request: ExecRequest) -> Result<Process, ToolError> {
        self.as_itself().exec(request).await
    }

    /// Like [`exec`](Self::exec), for an interactive program: stdin is always piped to the handle,
    /// whatever the request says. With [`pty`](ExecRequest::pty), the program runs on a terminal
    /// that the handle can resize.
    pub async fn spawn(&self, request: ExecRequest) -> Result<Process, ToolError> {
        self.as_itself().spawn(request).await
    }

    /// Like [`exec`](Self::exec), but Ctrl-Z can suspend a program that runs on a terminal, as in a
    /// shell. When the program stops, `mark` appears in its output. The next interrupt that is sent
    /// to it resumes it. On a bare target it cannot be suspended.
    pub async fn exec_stoppable(
        &self,
        request: ExecRequest,
        mark: &str,
    ) -> Result<Process, ToolError> {
        self.as_itself().start(request, Some(mark)).await
    }

    /// Copies a file or a tree from the host to the backend, and reports as [`Event::Progress`].
    ///
    /// If `to` is a directory or ends with a slash, the copy goes into it under the source's name.
    /// A source that ends with `/.` stands for what it holds. Modes and the symlinks in a tree are
    /// kept. If the transfer breaks or the future is dropped, no file is left half written.
    /// [`close`](Self::close) stops the copy, unless all of it has been sent. No policy sees the
    /// copy.
    pub async fn upload(&self, from: impl AsRef<Path>, to: &str) -> Result<Copied> {
        self.as_itself().upload(from, to).await
    }

    /// Copies a file or a tree from the backend to the host, as [`upload`](Self::upload) does the
    /// other way. Whatever the backend sends, nothing is written outside the destination.
    pub async fn download(&self, from: &str, to: impl AsRef<Path>) -> Result<Copied> {
        self.as_itself().download(from, to).await
    }

    /// Opens a port on the host's loopback that leads to `port` on the backend's, even if the
    /// sandbox has no network. The server there may start later. A bare target is `unsupported`.
    pub async fn forward(&self, port: u16) -> Result<Forward> {
        self.backend().await?;
        self.own.target.forward(port).await
    }

    /// A way to start programs and copy files as another user of the target: `NAME` or `UID`, with
    /// an optional `:GID`. Where the backend cannot honour that, they fail as `unsupported`.
    pub fn as_user(&self, user: impl Into<String>) -> AsUser {
        AsUser::new(self, Some(user.into()))
    }

    /// The methods of [`as_user`](Self::as_user), for the user that the backend already runs as.
    pub fn as_itself(&self) -> AsUser {
        AsUser::new(self, None)
    }

    /// Returns a clone and a token. The token cancels the clone's copies, restores and program
    /// starts, as closing the session would. The session itself stays open.
    pub fn stoppable(&self) -> (Self, CancellationToken) {
        let stop = self.stop.child_token();
        (Self { stop: stop.clone(), ..self.clone() }, stop)
    }

    /// How many jobs are known to run, on all targets.
    pub fn running_jobs(&self) -> usize {
        let jobs = self.shared.targets.iter().flat_map(|it| it.target.jobs.list());
        jobs.filter(|job| job.end().is_none() && job.stale_notice().is_none()).count()
    }

    /// `session_idle_seconds`.
    pub fn idle_limit(&self) -> Duration {
        self.shared.idle_limit
    }

    /// Queues the notices and notifications of a result that was never delivered, so that the next
    /// call's result carries them.
    pub fn tell_later(&self, notices: Vec<String>, notifications: Vec<Value>) {
        self.shared.events.put_back(notices, notifications);
    }

    /// Warnings about the configuration, to show to the user.
    pub fn warnings(&self) -> &[String] {
        &self.shared.warnings
    }

    /// The backend, which is opened if necessary. Policies do not apply to what is run directly on
    /// it.
    pub async fn backend(&self) -> Result<Arc<dyn Backend>> {
        if self.shared.closing.is_cancelled() {
            return Err(closed());
        }
        self.own.target.connection.backend().await
    }

    /// The values of `terminal.backend` and `terminal.sandbox`.
    pub fn names(&self) -> (&str, &str) {
        (self.own.driver, self.own.target.connection.sandbox())
    }

    /// The file of `audit.path`.
    pub fn audit_log(&self) -> Option<&Path> {
        Some(&self.shared.audit.as_ref()?.path)
    }

    /// The provider of the configured backend, which lists and destroys sandboxes.
    pub fn provider(&self) -> Arc<dyn Provider> {
        self.own.target.connection.provider.clone()
    }

    /// Closes this handle's [target](Self::on), and leaves the others open. If the target is a
    /// Compose service, the service stops.
    pub async fn close_target(&self) -> Result<()> {
        self.own.target.close().await
    }

    /// Interrupts calls, ends jobs, and releases the sandbox. Anything persistent is kept.
    pub async fn close(&self) -> Result<()> {
        self.shared.closing.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
        if self.shared.base.is_some() {
            return Ok(());
        }
        let targets = join_all(self.shared.targets.iter().map(|it| it.target.close()));
        tokio::join!(targets, self.shared.servers.close()).0.into_iter().collect()
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the session is closed; open a new one")
}

impl Shared {
    fn new_call_id(&self) -> String {
        format!("call_{}", self.calls.fetch_add(1, Ordering::Relaxed))
    }

    fn mask(&self) -> Mask {
        self.mask.clone().with(self.targets.iter().flat_map(|it| it.target.shell.secrets()))
    }

    /// Why `tool` is not offered, if it is not.
    fn why_withheld(&self, tool: &Tool) -> Option<String> {
        self.toolsets.why_off(tool).or_else(|| tool.unavailable.clone())
    }
}
