//! The types that a target and its callers exchange.

use std::sync::Arc;

use bytes::Bytes;
use errand_core::{Error, Progress};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// The context of one request: its cancellation token, and where its notices and live output go.
#[derive(Clone)]
pub(crate) struct Context {
    pub cancel: CancellationToken,
    pub secrets: Secrets,
    pub live: Option<mpsc::Sender<Output>>,
    pub notices: Arc<Mutex<Vec<String>>>,
}

/// Whether a request's commands see the secret-named variables that earlier commands set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Secrets {
    Shown,
    Hidden,
}

impl Context {
    pub(crate) fn new(cancel: CancellationToken, secrets: Secrets) -> Self {
        Self { cancel, secrets, live: None, notices: Arc::default() }
    }

    pub(crate) fn notice(&self, text: impl Into<String>) {
        self.notices.lock().push(text.into());
    }

    /// Adds a notice for something that can recur within one request. Duplicates are dropped, and
    /// the number of notices is capped.
    pub(crate) fn notice_once(&self, text: String) {
        const MOST: usize = 16;
        let mut notices = self.notices.lock();
        if notices.len() < MOST && !notices.contains(&text) {
            notices.push(text);
        }
    }

    pub(crate) async fn unless_cancelled<F: Future>(&self, work: F) -> Result<F::Output, Failure> {
        self.cancel.run_until_cancelled(work).await.ok_or(Failure::Interrupted)
    }

    /// Passes live output on, if it was asked for.
    pub(crate) async fn stream(&self, output: impl FnOnce() -> Output) {
        if let Some(live) = &self.live {
            // If the receiver was dropped, it wants no more output, so ignore the error.
            let _ = self.unless_cancelled(live.send(output())).await;
        }
    }
}

/// A piece of a running command's or script's output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// From standard output, or from a command's merged streams.
    Stdout(Bytes),
    /// From a script's standard error.
    Stderr(Bytes),
    /// A value that a script with the argument `rich` displays. Its `data` has a representation for
    /// each media type, as in Jupyter. `is_last_expression` says whether it is the value of the
    /// script's last expression.
    Display(Value),
    /// The exception that ended such a script: its `name`, its `value` and its `traceback`.
    Exception(Value),
}

/// Why a request failed. The layer above turns this into a message.
pub(crate) enum Failure {
    Backend(Error),
    Interrupted,
    /// The directory that was named for one command cannot be entered.
    NoWorkdir(String),
    /// The shell's directory no longer exists, so the shell has moved to its nearest ancestor that
    /// does.
    DirectoryLost {
        lost: String,
        nearest: String,
    },
    TooManyJobs(usize),
    /// A job's input is closed. If it closed during the write, this many bytes went in first.
    InputClosed(Option<usize>),
    /// A job stopped reading its input after this many bytes.
    InputFull(usize),
    /// There is no `python3`, or not the one that the settings name.
    NoPython(Option<String>),
    NoMailbox,
    EnvironmentTooLarge(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Backend(error)
    }
}

/// An event that a target reports on its own, outside the reply to any request.
pub(crate) enum Report {
    /// A change that nobody asked for, such as a reconnection.
    Notice(String),
    /// A notice that the owner must see as well as the model.
    Warning(String),
    /// A connection that the egress proxy did not make. A command can cause any number of these.
    Refusal(String),
    Progress(Progress),
    /// A job ended or matched a pattern.
    Job {
        id: String,
        command: String,
        event: Value,
    },
    /// The end of the job with this id has already been seen, so its queued notification is stale.
    EndSeen(String),
}

/// The callback that receives a target's reports. It must not block.
pub(crate) type Reporter = Arc<dyn Fn(Report) + Send + Sync>;
