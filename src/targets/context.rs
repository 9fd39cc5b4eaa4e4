//! The types that a target and its callers exchange.

use std::sync::Arc;

use bytes::Bytes;
use errand_core::{Error, Progress};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// What one request brings along: its cancellation, and where its notices and live output go.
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

    /// For what may happen any number of times in one request.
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
            // A receiver that is gone wants no more.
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
    /// What a script with the argument `rich` shows. Its `data` has a form of the value for each media
    /// type, as in Jupyter, and `is_last_expression` says whether it is that.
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
    /// The shell's directory is gone, and the shell has moved to the nearest that is left.
    DirectoryLost {
        lost: String,
        nearest: String,
    },
    TooManyJobs(usize),
    /// A job's input is closed. If it closed during the write, this many bytes went in first.
    InputClosed(Option<usize>),
    /// A job stopped reading after this much.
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
    /// The same, if the owner must hear of it too.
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
    /// The end of the job with this id has been seen, so the report of it is stale.
    EndSeen(String),
}

/// It must not block.
pub(crate) type Reporter = Arc<dyn Fn(Report) + Send + Sync>;
