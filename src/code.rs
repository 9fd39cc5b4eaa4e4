//! Runs a Python script on the backend, and serves its calls. It is handed a dispatcher and the
//! text of the stubs, and knows no tool by name.

mod bytecode;
mod launch;
mod options;
mod persistent;
mod request;
mod rpc;
mod streams;
pub(crate) mod stubs;

use errand_core::Exit;
use tokio_util::sync::CancellationToken;

use self::bytecode::Bytecode;
use self::launch::{Launch, Program};
pub(crate) use self::options::{KEYS, Mode, Options};
use self::persistent::Persistent;
use self::rpc::Tally;
pub(crate) use self::rpc::{Dispatcher, LOOKUP};
use self::streams::Stream;
use crate::output::ByteExcerpt;
use crate::{Call, Output, ToolError};

/// A script to run.
pub(crate) struct Script<'a> {
    pub code: &'a str,
    /// Python source to append to `hermes_tools`.
    pub stubs: String,
    pub dispatch: &'a Dispatcher,
    /// Whether a persistent interpreter starts afresh.
    pub reset: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// With this code, or minus the number of a signal.
    Code(i32),
    TimedOut,
    Interrupted,
    Lost,
}

impl From<Exit> for Ending {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Code(code) => Self::Code(code),
            Exit::Signal(signal) => Self::Code(signal.saturating_neg()),
            Exit::Lost => Self::Lost,
        }
    }
}

/// What a script that started did.
pub(crate) struct Run {
    pub ending: Ending,
    pub stdout: ByteExcerpt,
    pub stderr: ByteExcerpt,
    pub confined: bool,
    /// For a persistent interpreter, whether it lives on.
    pub state_kept: Option<bool>,
    tally: Tally,
}

impl Run {
    fn new(options: &Options) -> Self {
        Self {
            ending: Ending::Lost,
            stdout: ByteExcerpt::new(options.max_stdout),
            stderr: ByteExcerpt::new(options.max_stderr),
            confined: false,
            state_kept: None,
            tally: Tally::default(),
        }
    }

    pub(crate) fn calls(&self) -> usize {
        self.tally.calls
    }

    /// The size of all that its calls returned.
    pub(crate) fn result_bytes(&self) -> usize {
        self.tally.result_bytes
    }
}

pub(crate) struct Runner {
    pub options: Options,
    persistent: Persistent,
    bytecode: Bytecode,
}

impl Runner {
    pub(crate) fn new(options: Options) -> Self {
        Self { options, persistent: Persistent::default(), bytecode: Bytecode::default() }
    }

    /// An error means that the script never started.
    pub(crate) async fn run(&self, call: &Call, script: &Script<'_>) -> Result<Run, ToolError> {
        let options = &self.options;
        if options.persistent {
            return self.persistent.run(options, call, script).await;
        }
        let backend = call.backend().await?;
        let bytecode = self.bytecode.of(&script.stubs);
        let program = Program::Script { code: script.code, timeout: options.timeout, bytecode };
        let launch = Launch::plan(options, call, &*backend).await?;
        let (process, mut inbox) =
            launch.start(options, call, &*backend, &script.stubs, program).await?;
        let control = process.control;
        let mut run = Run::new(options);
        let stop_calls = CancellationToken::new();
        let supervising = async {
            let _stop_calls = stop_calls.clone().drop_guard();
            if let Some(outcome) = call.cancel.run_until_cancelled(control.wait()).await {
                return (outcome, false);
            }
            control.kill_tree();
            // Its calls stop just after it, so that it does not run on with their results.
            let _ =
                tokio::time::timeout(std::time::Duration::from_millis(50), control.wait()).await;
            stop_calls.cancel();
            (control.wait().await, true)
        };
        let mut stdout = Stream::new(process.stdout, Output::Stdout);
        let mut stderr = Stream::new(process.stderr, Output::Stderr);
        let ((outcome, interrupted), tally, ..) = tokio::join!(
            supervising,
            inbox.serve(script.dispatch, options.max_calls, None, &stop_calls),
            stdout.drain(None, &mut run.stdout, call),
            stderr.drain(None, &mut run.stderr, call),
        );
        run.ending = match outcome.exit {
            Exit::Lost => Ending::Lost,
            _ if interrupted => Ending::Interrupted,
            _ if outcome.timed_out => Ending::TimedOut,
            exit => exit.into(),
        };
        if options.mode == Mode::Confined {
            run.confined = outcome.side == "confined";
        } else {
            self.bytecode.keep(&script.stubs, outcome.side);
        }
        run.tally = tally;
        Ok(run)
    }
}
