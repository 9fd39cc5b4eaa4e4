//! One machine, and everything that errand holds for it: the connection, the shell's state, the
//! jobs, the persistent interpreter, the egress proxy, the checkpoints, the saved output and the
//! versions of files that were seen.

pub(crate) mod checkpoints;
mod command;
mod connection;
mod context;
mod documents;
pub(crate) mod drivers;
mod egress;
mod forward;
pub(crate) mod jobs;
pub(crate) mod locks;
pub(crate) mod offload;
mod oom_kills;
mod paths;
mod reading;
mod saved;
pub(crate) mod scripts;
pub(crate) mod seen;
pub(crate) mod shell;
pub(crate) mod snapshots;
mod sockets;
mod transfer;
mod users;

use std::collections::HashMap;
use std::sync::Arc;

use errand_core::{
    Backend, Error, ErrorKind, Exit, OpenRequest, Outcome, Provider, Result, Settings,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::checkpoints::Checkpoints;
use self::connection::Connection;
pub use self::context::Output;
pub(crate) use self::context::{Context, Failure, Report, Reporter, Secrets};
use self::documents::Documents;
pub(crate) use self::egress::{Egress, Gate, Verdicts};
pub use self::forward::Forward;
use self::jobs::Jobs;
use self::oom_kills::OomKills;
pub(crate) use self::saved::{Saved, Series};
use self::scripts::Persistent;
use self::seen::Seen;
use self::shell::Shell;
pub(crate) use self::transfer::End;

/// One machine, and all the state that errand holds for it.
pub(crate) struct Target {
    /// The name by which a call's `on` argument selects it.
    pub name: String,
    pub connection: Connection,
    pub shell: Shell,
    pub jobs: Jobs,
    pub saved: Saved,
    pub oom_kills: OomKills,
    pub seen: Seen,
    pub documents: Documents,
    interpreter: Persistent,
    pub checkpoints: Option<checkpoints::State>,
    /// The snapshot that it started from.
    origin: Mutex<Option<snapshots::Hold>>,
    for_forks: snapshots::ForkSnapshot,
    /// Targets that act as other users on the same machine, keyed by the user as it was requested.
    users: Mutex<HashMap<String, Arc<Target>>>,
    settings: Settings,
    report: Reporter,
    closing: CancellationToken,
    /// Tracks a task for each running job and each forwarded port.
    tasks: TaskTracker,
}

impl Target {
    /// Checks the settings, and does not connect yet. When `closing` fires, the jobs end.
    pub(crate) fn new(
        name: &str,
        provider: Arc<dyn Provider>,
        settings: &Settings,
        gate: Option<Arc<Gate>>,
        report: Reporter,
        closing: CancellationToken,
    ) -> Result<Self> {
        errand_native::raise_descriptor_limit();
        let (mut request, reporter) = (OpenRequest::new(settings)?, report.clone());
        request.progress = Arc::new(move |step| reporter(Report::Progress(step)));
        let reporter = report.clone();
        request.notices = Arc::new(move |text| reporter(Report::Warning(text)));
        request.closing = closing.clone();
        Ok(Self {
            name: name.into(),
            connection: Connection::new(provider, request, gate.clone(), report.clone()),
            shell: Shell::new(settings, gate, report.clone())?,
            jobs: Jobs::default(),
            saved: Saved::default(),
            oom_kills: OomKills::default(),
            seen: Seen::default(),
            documents: Documents::default(),
            interpreter: Persistent::default(),
            checkpoints: None,
            origin: Mutex::default(),
            for_forks: Default::default(),
            users: Mutex::default(),
            settings: settings.clone(),
            report,
            closing,
            tasks: TaskTracker::new(),
        })
    }

    /// The backend, opened if need be.
    pub(crate) async fn backend(&self, context: &Context) -> Result<Arc<dyn Backend>, Failure> {
        Ok(context.unless_cancelled(self.connection.backend()).await??)
    }

    /// Starts opening the backend and reading the login files in the background. If that fails, the
    /// first request tries again and reports the error.
    pub(crate) fn warm(self: &Arc<Self>) {
        let target = self.clone();
        let warm = async move { target.shell.log_in(&*target.connection.backend().await?).await };
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(warm));
    }

    pub(crate) fn checkpoints(&self) -> Result<Checkpoints<'_>> {
        let off = || {
            Error::new(ErrorKind::Config, "checkpoints are off: set checkpoints.enabled to true")
        };
        let Self { connection, shell, jobs, report, .. } = self;
        Ok(Checkpoints {
            state: self.checkpoints.as_ref().ok_or_else(off)?,
            connection,
            shell,
            jobs,
            report,
        })
    }

    /// The absolute form of a directory's path, if the backend is open.
    pub(crate) fn directory(&self, path: &str) -> Option<String> {
        Some(self.shell.resolve(&*self.connection.open_backend()?, path))
    }

    /// Whether it has been opened, or has jobs from before a loss.
    pub(crate) fn is_in_use(&self) -> bool {
        self.connection.open_backend().is_some() || !self.jobs.list().is_empty()
    }

    /// Ends the jobs, and releases the sandbox.
    pub(crate) async fn close(&self) -> Result<()> {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        if let Ok(checkpoints) = self.checkpoints() {
            checkpoints.close(&Context::new(CancellationToken::new(), Secrets::Shown)).await;
        }
        let users = std::mem::take(&mut *self.users.lock());
        futures::future::join_all(users.values().map(|user| user.connection.close())).await;
        let closed = self.connection.close().await;
        let origin = self.origin.lock().take();
        futures::future::OptionFuture::from(origin.map(snapshots::Hold::release)).await;
        closed
    }
}

/// How a command or a script ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// It exited with this code. A negative code is the number of the signal that killed it.
    Code(i32),
    TimedOut,
    Interrupted,
    Lost,
}

impl Ending {
    fn of(outcome: &Outcome, interrupted: bool) -> Self {
        match outcome.exit {
            Exit::Lost => Self::Lost,
            _ if interrupted => Self::Interrupted,
            _ if outcome.timed_out => Self::TimedOut,
            Exit::Code(code) => Self::Code(code),
            Exit::Signal(signal) => Self::Code(signal.saturating_neg()),
        }
    }
}
