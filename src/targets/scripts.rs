//! Runs a Python script on the backend, and passes its requests to the caller's dispatcher.

mod launch;
mod options;
mod persistent;
mod request;
mod rpc;
mod shortfall;
mod streams;

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use self::launch::{Launch, Program};
pub(crate) use self::options::{Mode, Options};
pub(super) use self::persistent::Persistent;
use self::rpc::CallTotals;
pub(crate) use self::rpc::{DISPLAY, DispatchResult, Dispatcher, LOOKUP, SHOW};
use self::streams::Stream;
use super::{Context, Ending, Failure, Output, Target};
use crate::output::ByteExcerpt;

/// A script to run.
pub(crate) struct Script<'a> {
    pub code: &'a str,
    pub options: &'a Options,
    /// The source of the module that it imports.
    pub module: String,
    pub dispatch: &'a Dispatcher,
    /// The tools that change nothing.
    pub read_only: Vec<String>,
    /// Whether a persistent interpreter starts afresh.
    pub reset: bool,
    /// Its arguments. None holds a NUL.
    pub argv: &'a [String],
    pub timeout: Duration,
    pub cell: &'a Cell,
}

/// The options of a script that apply only in the persistent interpreter.
#[derive(Default)]
pub(crate) struct Cell {
    /// The name of the interpreter to use. It is empty for the default one.
    pub context: String,
    /// Where it runs, in place of the shell's directory.
    pub cwd: Option<String>,
    /// Environment variables for this script only.
    pub env: BTreeMap<String, String>,
    /// Whether displayed values and the exception go to the caller as structured data instead of
    /// text.
    pub is_rich: bool,
}

/// The outcome of a script that started.
pub(crate) struct Run {
    pub ending: Ending,
    pub stdout: ByteExcerpt,
    pub stderr: ByteExcerpt,
    pub confined: bool,
    /// For a persistent interpreter, whether it lives on.
    pub state_kept: Option<bool>,
    pub tally: CallTotals,
}

impl Run {
    fn new(options: &Options) -> Self {
        Self {
            ending: Ending::Lost,
            stdout: ByteExcerpt::new(options.max_stdout),
            stderr: ByteExcerpt::new(options.max_stderr),
            confined: false,
            state_kept: None,
            tally: CallTotals::default(),
        }
    }

    /// Adds a notice for each stream that failed. A lost backend is skipped, since it has its own
    /// error.
    fn report_missing_output(&self, stdout: &Stream, stderr: &Stream, context: &Context) {
        if self.ending != Ending::Lost {
            let notices = [stdout.missing("the output"), stderr.missing("stderr")];
            notices.into_iter().flatten().for_each(|notice| context.notice(notice));
        }
    }
}

impl Target {
    /// An error means that the script never started.
    pub(crate) async fn run_script(
        &self,
        context: &Context,
        script: &Script<'_>,
    ) -> Result<Run, Failure> {
        let options = script.options;
        if options.persistent {
            return self.interpreter.run(self, context, script).await;
        }
        let launch = Launch::plan(self, context, options).await?;
        let (process, mut inbox, _) = launch.start(self, context, script, Program::Script).await?;
        let control = process.control;
        let mut run = Run::new(options);
        let stop_calls = CancellationToken::new();
        let supervising = async {
            let _stop_calls = stop_calls.clone().drop_guard();
            if let Ok(outcome) = context.unless_cancelled(control.wait()).await {
                return (outcome, false);
            }
            control.kill_tree();
            // Let it die before cancelling its requests, or it would see their errors and carry on.
            let _ = tokio::time::timeout(Duration::from_millis(50), control.wait()).await;
            stop_calls.cancel();
            (control.wait().await, true)
        };
        let mut stdout = Stream::new(process.stdout, Output::Stdout);
        let mut stderr = Stream::new(process.stderr, Output::Stderr);
        let ((outcome, interrupted), tally, ..) = tokio::join!(
            supervising,
            inbox.serve(script, None, &stop_calls),
            stdout.drain(None, &mut run.stdout, context),
            stderr.drain(None, &mut run.stderr, context),
        );
        run.ending = Ending::of(&outcome, interrupted);
        run.confined = outcome.side == "confined";
        run.tally = tally;
        run.report_missing_output(&stdout, &stderr, context);
        Ok(run)
    }
}
