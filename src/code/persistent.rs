//! The interpreter that remembers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use errand_core::{Backend, Control, Signal, random_hex};
use futures::FutureExt;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::launch::{self, Launch, Program};
use super::rpc::Inbox;
use super::streams::Stream;
use super::{Ending, Options, Run, Script};
use crate::{Call, Output, ToolError};

/// How long an interrupted script has to stop, with its children, before its interpreter goes.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Persistent(tokio::sync::Mutex<Option<Interpreter>>);

struct Interpreter {
    control: Arc<dyn Control>,
    stdout: Stream,
    stderr: Stream,
    inbox: Inbox,
    /// What it was last told.
    pythons: Vec<String>,
    env: BTreeMap<String, String>,
    stubs: String,
}

impl Persistent {
    /// Scripts take turns, since they share one scope.
    pub(super) async fn run(
        &self,
        options: &Options,
        call: &Call,
        script: &Script<'_>,
    ) -> Result<Run, ToolError> {
        let mut slot = call
            .cancel
            .run_until_cancelled(self.0.lock())
            .await
            .ok_or_else(ToolError::interrupted)?;
        let backend = call.backend().await?;
        let launch = Launch::plan(options, call, &*backend).await?;
        let mut interpreter = match slot.take() {
            Some(old) => {
                match old.why_unfit(&launch) {
                    None if !script.reset => old,
                    why => {
                        if let Some(why) = why.filter(|_| !script.reset) {
                            call.notice(format!("The interpreter {why}, so the variables of earlier scripts are gone."));
                        }
                        old.control.kill_tree();
                        old.control.wait().await;
                        Interpreter::start(options, call, &*backend, &launch, script).await?
                    }
                }
            }
            None => Interpreter::start(options, call, &*backend, &launch, script).await?,
        };
        let run = interpreter.run(options, call, launch, script).await;
        if run.state_kept == Some(true) {
            *slot = Some(interpreter);
        } else {
            call.notice("The interpreter ended, so its variables are gone. The next script starts a new one.");
        }
        Ok(run)
    }
}

impl Interpreter {
    async fn start(
        options: &Options,
        call: &Call,
        backend: &dyn Backend,
        launch: &Launch,
        script: &Script<'_>,
    ) -> Result<Self, ToolError> {
        let (process, inbox) =
            launch.start(options, call, backend, &script.stubs, Program::Server).await?;
        Ok(Self {
            control: process.control,
            stdout: Stream::new(process.stdout, Output::Stdout),
            stderr: Stream::new(process.stderr, Output::Stderr),
            inbox,
            pythons: launch.pythons.clone(),
            env: launch.inherited.env.clone(),
            stubs: script.stubs.clone(),
        })
    }

    fn why_unfit(&self, launch: &Launch) -> Option<&'static str> {
        if self.control.wait().now_or_never().is_some() {
            return Some("had ended");
        }
        let same_imports = self.env.get("PYTHONPATH") == launch.inherited.env.get("PYTHONPATH");
        (self.pythons != launch.pythons || !same_imports)
            .then_some("was restarted in the session's new Python environment")
    }

    /// The script, with what has changed in the session since the last one.
    fn order(&mut self, launch: Launch, script: &Script<'_>, marker: &str) -> Value {
        let old = std::mem::replace(&mut self.env, launch.inherited.env);
        let unset: Vec<_> = old.keys().filter(|name| !self.env.contains_key(*name)).collect();
        let set: BTreeMap<_, _> =
            self.env.iter().filter(|(name, value)| old.get(*name) != Some(value)).collect();
        let module = (self.stubs != script.stubs).then(|| launch::module(&script.stubs));
        self.stubs.clone_from(&script.stubs);
        json!({
            "code": script.code,
            "marker": marker,
            "cwd": launch.inherited.cwd,
            "umask": launch.inherited.umask,
            "set": set,
            "unset": unset,
            "module": module,
        })
    }

    async fn run(
        &mut self,
        options: &Options,
        call: &Call,
        launch: Launch,
        script: &Script<'_>,
    ) -> Run {
        let marker = format!("\0{}", random_hex(16));
        let order = self.order(launch, script, &marker);
        let mut run = Run::new(options);
        let (fenced, stop_calls) = (CancellationToken::new(), CancellationToken::new());
        let control = &self.control;
        let reading = async {
            let marker = Some(marker.as_bytes());
            let statuses = tokio::join!(
                self.stdout.drain(marker, &mut run.stdout, call),
                self.stderr.drain(marker, &mut run.stderr, call),
            );
            fenced.cancel();
            statuses.0.and(statuses.1)
        };
        let supervising = async {
            let _stop_calls = stop_calls.clone().drop_guard();
            let stopped = tokio::select! {
                biased;
                () = fenced.cancelled() => return None,
                () = call.cancel.cancelled() => Ending::Interrupted,
                () = tokio::time::sleep(options.timeout) => Ending::TimedOut,
            };
            // A failure here means that the backend is lost, which the streams will show.
            let _ = control.signal(Signal::Interrupt).await;
            // Its calls stop just after it, so that it does not run on with their results.
            let _ = tokio::time::timeout(Duration::from_millis(50), fenced.cancelled()).await;
            stop_calls.cancel();
            let obeyed = tokio::time::timeout(GRACE, fenced.cancelled()).await.is_ok();
            if !obeyed {
                control.kill_tree();
            }
            Some((stopped, obeyed))
        };
        let serving =
            self.inbox.serve(script.dispatch, options.max_calls, Some(order), &stop_calls);
        let (status, stopped, tally) = tokio::join!(reading, supervising, serving);
        let status = status.filter(|_| stopped.is_none_or(|(_, obeyed)| obeyed));
        let code =
            status.as_ref().and_then(|status| str::from_utf8(&status[..3]).ok()?.parse().ok());
        let ending = match code {
            Some(code) => Ending::Code(code),
            None => {
                control.kill_tree();
                Ending::from(control.wait().await.exit)
            }
        };
        run.ending =
            stopped.filter(|_| ending != Ending::Lost).map_or(ending, |(stopped, _)| stopped);
        run.confined = status.is_some_and(|status| status.ends_with(b"c"));
        run.state_kept = Some(code.is_some());
        run.tally = tally;
        run
    }
}
