//! Follows a running process to its outcome: sends it orders, and reads its output and records.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::output::{StreamWriter, Window};
use super::records::{Item, Records};
use super::start::{Started, Terminal};
use super::{Shell, Target};
use crate::{
    Control, Error, ErrorKind, ExecRequest, Exit, Outcome, Process, PtySize, Resize, Result,
    Signal, Stderr, Stdin, Writer,
};

const INPUT_BUFFER: usize = 64 << 10;

/// How long to wait after a signal or a kill before enlarging the output buffers, so that unread
/// output cannot delay the outcome.
const EXIT_DELAY: Duration = Duration::from_millis(1500);

const CTRL_D: u8 = 4;

/// What the tasks of one process, and its handle, share.
struct State {
    /// Lines for the supervisor's listener.
    orders: mpsc::UnboundedSender<String>,
    /// Cancelled to request that the process tree be killed.
    ending: CancellationToken,
    signalled: CancellationToken,
    interrupted: AtomicBool,
    timed_out: AtomicBool,
    finished: CancellationToken,
}

impl State {
    fn order(&self, line: impl Into<String>) {
        let _ = self.orders.send(line.into() + "\n");
    }

    fn until_finished(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.finished.clone().run_until_cancelled_owned(task));
    }
}

/// A guard that the output streams share. When the last stream drops it, the supervisor is ordered
/// to stop copying output.
struct StopOutputGuard(Arc<State>);

impl Drop for StopOutputGuard {
    fn drop(&mut self) {
        self.0.order("cut");
    }
}

pub(super) fn supervise(target: Arc<Target>, request: &ExecRequest, started: Started) -> Process {
    let Started { script, supervisor, pid, group, terminal, relay } = started;
    let Shell { stdin: listener, stdout: mut records, stderr } = supervisor;
    let (orders, queued) = mpsc::unbounded_channel();
    let state = Arc::new(State {
        orders,
        ending: target.closing.child_token(),
        signalled: CancellationToken::new(),
        interrupted: AtomicBool::new(false),
        timed_out: AtomicBool::new(false),
        finished: CancellationToken::new(),
    });
    state.order(format!("pid {pid} {group}"));
    state.until_finished(send_orders(queued, listener));

    let (outlet, stdout) = StreamWriter::new();
    let mut windows = vec![outlet.window.clone()];
    let (input, source) = tokio::io::duplex(INPUT_BUFFER);
    let cut = Arc::new(StopOutputGuard(state.clone()));
    let (mut errors, mut resize, mut on_channel) = (None, None, None);
    if let Some(Terminal { keys, screen, resize: resizer }) = terminal {
        resize = resizer;
        state.order("release");
        tokio::spawn(serve_terminal(state.clone(), target.clone(), screen, outlet, source, keys));
    } else {
        on_channel = Some(outlet);
        if request.stdin == Stdin::Piped {
            let nonce = script.nonce.clone();
            state.until_finished(feed(state.clone(), target.clone(), script.feed(), nonce, source));
        }
        if request.stderr == Stderr::Separate {
            let (outlet, reader) = StreamWriter::new();
            windows.push(outlet.window.clone());
            errors = Some(reader);
            let records = Records::new(stderr, &script.nonce);
            tokio::spawn(forward_stderr(records, outlet, cut.clone(), target.clone()));
        }
    }

    let (publish, outcome) = watch::channel(None);
    let _end_on_drop = state.ending.clone().drop_guard();
    let handle = Handle { state: state.clone(), outcome, resize, _end_on_drop };
    let mut process = Process::new(pid, stdout, Arc::new(handle));
    process.stderr = errors.unwrap_or(process.stderr);
    if request.pty.is_some() || request.stdin == Stdin::Piped {
        process.stdin = Some(Box::pin(input));
    }
    if let Some(relay) = relay {
        let (sender, letters) = mpsc::channel(16);
        process.letters = Some(letters);
        let ending = state.ending.clone();
        state.until_finished(async move {
            // If the relay stops, kill the process: its calls would otherwise wait for ever.
            let _ = relay.serve(sender).await;
            ending.cancel();
        });
    }

    let timeout = request.timeout;
    target.processes.clone().spawn(async move {
        let conclusion = async {
            let closed = match on_channel {
                Some(outlet) => outlet.forward(&mut records).await,
                None => false,
            };
            drop(cut);
            conclude(&state, &mut records, closed).await
        };
        let outcome = tokio::select! {
            biased;
            outcome = conclusion => outcome,
            () = target.lost.cancelled() => None,
            () = enforce(&state, timeout, target.answer_timeout) => None,
            () = unblock_outcome(&state, windows) => None,
        };
        state.finished.cancel();
        if outcome.is_none() {
            target.suspect_loss().await;
        }
        publish.send_replace(Some(outcome.unwrap_or_else(|| Outcome::new(Exit::Lost))));
    });
    process
}

async fn send_orders(mut queued: mpsc::UnboundedReceiver<String>, mut listener: Writer) {
    while let Some(line) = queued.recv().await {
        // A failure shows on the channel's output.
        let _ = listener.write_all(line.as_bytes()).await;
        let _ = listener.flush().await;
    }
}

/// Sends the `end` order on a kill or a timeout, then waits for `answer_timeout` and returns. If
/// this returns, the caller should give up on the target.
async fn enforce(state: &State, timeout: Option<Duration>, answer_timeout: Duration) {
    tokio::select! {
        () = state.ending.cancelled() => {}
        () = sleep(timeout.unwrap_or(Duration::MAX)) => {
            state.timed_out.store(true, Relaxed);
            state.ending.cancel();
        }
    }
    state.order("end");
    sleep(answer_timeout).await;
}

/// After a signal or a kill, keeps unread output from blocking the outcome. It never returns.
async fn unblock_outcome(state: &State, windows: Vec<Window>) {
    state.ending.run_until_cancelled(state.signalled.cancelled()).await;
    sleep(EXIT_DELAY).await;
    windows.iter().for_each(Window::widen);
    state.ending.cancelled().await;
    windows.iter().for_each(Window::stop_blocking);
    pending().await
}

/// Reads the last records: `closed` (if not yet seen), the side channel, and `done`.
async fn conclude(state: &State, records: &mut Records, mut closed: bool) -> Option<Outcome> {
    while !closed {
        closed = records.next_record().await? == "closed";
    }
    let mut side = Vec::new();
    let record = loop {
        match records.next().await? {
            Item::Record(words) => break words,
            Item::Output(bytes) => {
                side.extend_from_slice(
                    &bytes[..bytes.len().min(ExecRequest::MAX_SIDE - side.len())],
                );
            }
        }
    };
    let ["done", manner, status, ended] = record.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let status: u8 = status.parse().ok()?;
    let signal = i32::from(status) - 128;
    // Shells print no message for a death by SIGINT, so go by whether we sent one.
    let interrupted = signal == Signal::Interrupt.number() && state.interrupted.load(Relaxed);
    let by_signal = signal > 0 && (manner == "signal" || interrupted);
    let mut outcome =
        Outcome::new(if by_signal { Exit::Signal(signal) } else { Exit::Code(status.into()) });
    outcome.timed_out = ended == "yes" && state.timed_out.load(Relaxed);
    outcome.side = side.into();
    Some(outcome)
}

async fn forward_stderr(
    mut records: Records,
    outlet: StreamWriter,
    cut: Arc<StopOutputGuard>,
    target: Arc<Target>,
) {
    let finished = cut.0.finished.clone();
    let forward = async {
        records.next_record().await;
        outlet.forward(&mut records).await;
        drop(cut);
        // Keep draining stderr: on a shared connection, unread stderr can block stdout.
        finished.run_until_cancelled(async { while records.next().await.is_some() {} }).await;
    };
    target.lost.run_until_cancelled(forward).await;
}

/// Carries a terminal's keys and output, until the output ends.
async fn serve_terminal(
    state: Arc<State>,
    target: Arc<Target>,
    mut screen: Records,
    outlet: StreamWriter,
    mut source: DuplexStream,
    mut keys: Writer,
) {
    let typing = async {
        tokio::io::copy(&mut source, &mut keys).await?;
        keys.write_u8(CTRL_D).await?;
        keys.flush().await
    };
    let typing = async {
        state.finished.run_until_cancelled(typing).await;
        pending().await
    };
    tokio::select! {
        _ = outlet.forward(&mut screen) => {}
        () = target.lost.cancelled() => {}
        () = typing => {}
    }
}

/// Sends the process's input, on a channel that is opened only once there is input to send.
async fn feed(
    state: Arc<State>,
    target: Arc<Target>,
    script: String,
    nonce: String,
    source: DuplexStream,
) {
    let mut source = BufReader::with_capacity(INPUT_BUFFER, source);
    if !source.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty()) {
        return state.order("release");
    }
    let open = async {
        let mut shell = target.shell(&script, &nonce).await?;
        target.answer(&mut shell.stdout).await.map(|_| shell)
    };
    let Ok(Shell { mut stdin, mut stdout, .. }) = open.await else {
        // Kill the process, since it would mistake an EOF for the end of its input.
        return state.ending.cancel();
    };
    state.order("release");
    let copy = async {
        tokio::io::copy_buf(&mut source, &mut stdin).await?;
        stdin.shutdown().await?;
        pending::<io::Result<()>>().await
    };
    tokio::select! {
        _ = copy => {}
        _ = stdout.next_record() => {}
    }
}

struct Handle {
    state: Arc<State>,
    outcome: watch::Receiver<Option<Outcome>>,
    resize: Option<Box<dyn Resize>>,
    _end_on_drop: DropGuard,
}

#[async_trait]
impl Control for Handle {
    async fn signal(&self, signal: Signal) -> Result<()> {
        self.state.interrupted.fetch_or(signal == Signal::Interrupt, Relaxed);
        self.state.signalled.cancel();
        self.state.order(format!("signal {}", signal.number()));
        Ok(())
    }

    fn kill_tree(&self) {
        self.state.ending.cancel();
    }

    async fn resize(&self, size: PtySize) -> Result<()> {
        match &self.resize {
            Some(_) if self.state.finished.is_cancelled() => Ok(()),
            Some(resizer) => resizer.resize(size).await,
            None => Err(Error::new(ErrorKind::Invalid, "the process has no terminal to resize")),
        }
    }

    async fn wait(&self) -> Outcome {
        let mut outcome = self.outcome.clone();
        let ended = outcome.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        ended.unwrap_or_else(|| Outcome::new(Exit::Lost))
    }
}
