//! The persistent interpreter: one Python that runs script after script in one scope.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use errand_core::{Control, Error, ErrorKind, Links, Signal, random_hex};
use futures::FutureExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::launch::{Launch, Program};
use super::rpc::Inbox;
use super::streams::Stream;
use super::{Run, Script};
use crate::targets::{Context, Ending, Failure, Output, Target};

/// How long an interrupted script and its children have to stop before the interpreter is killed.
const GRACE: Duration = Duration::from_secs(2);

const MAX_CONTEXTS: usize = 32;

type Slot = Arc<tokio::sync::Mutex<Option<Interpreter>>>;

/// A target's interpreters, by the name of their context.
#[derive(Default)]
pub(crate) struct Persistent(Mutex<HashMap<String, Slot>>);

struct Interpreter {
    control: Arc<dyn Control>,
    stdout: Stream,
    stderr: Stream,
    inbox: Inbox,
    run_dir: String,
    /// The Python candidates, environment and module that the interpreter was last given.
    pythons: Vec<String>,
    env: BTreeMap<String, String>,
    module: String,
}

impl Persistent {
    fn slot(&self, name: &str) -> Result<Slot, Error> {
        let mut slots = self.0.lock();
        slots.retain(|_, it| {
            Arc::strong_count(it) > 1 || !it.try_lock().is_ok_and(|it| it.is_none())
        });
        if slots.len() >= MAX_CONTEXTS && !slots.contains_key(name) {
            let why =
                format!("there are {MAX_CONTEXTS} contexts: end one with `reset` and no code");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        Ok(slots.entry(name.into()).or_default().clone())
    }

    /// The scripts of one context take turns, since they share one scope.
    pub(super) async fn run(
        &self,
        target: &Target,
        context: &Context,
        script: &Script<'_>,
    ) -> Result<Run, Failure> {
        let mut slot =
            context.unless_cancelled(self.slot(&script.cell.context)?.lock_owned()).await?;
        if script.reset && script.code.trim().is_empty() {
            if let Some(old) = slot.take() {
                old.end().await;
            }
            return Ok(Run {
                ending: Ending::Code(0),
                state_kept: Some(true),
                ..Run::new(script.options)
            });
        }
        let mut launch = Launch::plan(target, context, script.options).await?;
        launch.inherited.env.extend(script.cell.env.clone());
        if let Some(cwd) = &script.cell.cwd {
            launch.inherited.cwd = target.shell.resolve(&*launch.backend, cwd);
        }
        let has_files = match slot.as_ref() {
            Some(old) => context.unless_cancelled(has_files(&old.run_dir, &launch)).await?,
            None => false,
        };
        let mut interpreter = match slot.take() {
            Some(old) => {
                match old.why_unfit(&launch, has_files) {
                    None if !script.reset => old,
                    why => {
                        if let Some(why) = why.filter(|_| !script.reset) {
                            context.notice(format!("The interpreter {why}, so the variables of earlier scripts are gone."));
                        }
                        old.end().await;
                        Interpreter::start(target, context, &launch, script).await?
                    }
                }
            }
            None => Interpreter::start(target, context, &launch, script).await?,
        };
        let run = interpreter.run(context, launch, script).await;
        if run.state_kept == Some(true) {
            *slot = Some(interpreter);
        } else {
            context.notice("The interpreter ended, so its variables are gone. The next script starts a new one.");
        }
        Ok(run)
    }
}

/// Whether the interpreter's run directory still exists. A command, or the system's cleanup, may
/// have removed it while the interpreter was idle.
async fn has_files(run_dir: &str, launch: &Launch) -> bool {
    let token = format!("{run_dir}/_errand_token");
    !launch
        .backend
        .stat(&token, Links::Keep)
        .await
        .is_err_and(|why| why.kind() == ErrorKind::NotFound)
}

impl Interpreter {
    async fn start(
        target: &Target,
        context: &Context,
        launch: &Launch,
        script: &Script<'_>,
    ) -> Result<Self, Failure> {
        let (process, inbox, run_dir) =
            launch.start(target, context, script, Program::PersistentInterpreter).await?;
        Ok(Self {
            control: process.control,
            stdout: Stream::new(process.stdout, Output::Stdout),
            stderr: Stream::new(process.stderr, Output::Stderr),
            inbox,
            run_dir,
            pythons: launch.pythons.clone(),
            env: launch.inherited.env.clone(),
            module: script.module.clone(),
        })
    }

    async fn end(self) {
        self.control.kill_tree();
        self.control.wait().await;
    }

    fn why_unfit(&self, launch: &Launch, has_files: bool) -> Option<&'static str> {
        if self.control.wait().now_or_never().is_some() {
            return Some("had ended");
        }
        if !has_files {
            return Some("was restarted, since its temp dir had been removed");
        }
        let same_imports = self.env.get("PYTHONPATH") == launch.inherited.env.get("PYTHONPATH");
        (self.pythons != launch.pythons || !same_imports)
            .then_some("was restarted in the new Python environment")
    }

    /// Builds the message for the interpreter: the script, and what has changed in the shell since
    /// the last script.
    fn order(&mut self, launch: Launch, script: &Script<'_>, marker: &str) -> Value {
        let old = std::mem::replace(&mut self.env, launch.inherited.env);
        let unset: Vec<_> = old.keys().filter(|name| !self.env.contains_key(*name)).collect();
        let set: BTreeMap<_, _> =
            self.env.iter().filter(|(name, value)| old.get(*name) != Some(value)).collect();
        let module = (self.module != script.module).then_some(&script.module);
        self.module.clone_from(&script.module);
        json!({
            "code": script.code,
            "argv": script.argv,
            "echo": script.options.echo,
            "rich": script.cell.is_rich,
            "marker": marker,
            "cwd": launch.inherited.cwd,
            "umask": launch.inherited.umask,
            "set": set,
            "unset": unset,
            "module": module,
        })
    }

    async fn run(&mut self, context: &Context, launch: Launch, script: &Script<'_>) -> Run {
        let marker = format!("\0{}", random_hex(16));
        let order = self.order(launch, script, &marker);
        let options = script.options;
        let mut run = Run::new(options);
        let (fenced, stop_calls) = (CancellationToken::new(), CancellationToken::new());
        let (control, sent) = (&self.control, CancellationToken::new());
        let reading = async {
            let marker = Some(marker.as_bytes());
            let statuses = tokio::join!(
                self.stdout.drain(marker, &mut run.stdout, context),
                self.stderr.drain(marker, &mut run.stderr, context),
            );
            fenced.cancel();
            statuses.0.and(statuses.1)
        };
        let supervising = async {
            let _stop_calls = stop_calls.clone().drop_guard();
            let stopped = tokio::select! {
                biased;
                () = fenced.cancelled() => return None,
                () = context.cancel.cancelled() => Ending::Interrupted,
                () = tokio::time::sleep(script.timeout) => Ending::TimedOut,
            };
            // An interpreter that has not yet asked for this script would ignore the signal, and
            // would then be killed for that.
            let _ = tokio::time::timeout(GRACE, sent.cancelled()).await;
            // A failure here means that the backend is lost, which the streams will show.
            let _ = control.signal(Signal::Interrupt).await;
            // Let the script stop before cancelling its requests, or it would see their errors and
            // carry on.
            let _ = tokio::time::timeout(Duration::from_millis(50), fenced.cancelled()).await;
            stop_calls.cancel();
            let obeyed = tokio::time::timeout(GRACE, fenced.cancelled()).await.is_ok();
            if !obeyed {
                control.kill_tree();
            }
            Some((stopped, obeyed))
        };
        let serving =
            self.inbox.serve(script, Some((order, sent.clone().drop_guard())), &stop_calls);
        let (status, stopped, tally) = tokio::join!(reading, supervising, serving);
        let status = status.filter(|_| stopped.is_none_or(|(_, obeyed)| obeyed));
        let code =
            status.as_ref().and_then(|status| str::from_utf8(&status[..3]).ok()?.parse().ok());
        let ending = match code {
            Some(code) => Ending::Code(code),
            None => {
                control.kill_tree();
                Ending::of(&control.wait().await, false)
            }
        };
        run.ending =
            stopped.filter(|_| ending != Ending::Lost).map_or(ending, |(stopped, _)| stopped);
        run.confined = status.is_some_and(|status| status.ends_with(b"c"));
        run.state_kept = Some(code.is_some());
        run.tally = tally;
        run.report_missing_output(&self.stdout, &self.stderr, context);
        run
    }
}
