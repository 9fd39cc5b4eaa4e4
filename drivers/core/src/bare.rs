//! The backend for a target with no resident guest: each process is a POSIX sh script, sent down
//! a channel of its own.
//!
//! Each process uses one channel. A terminal and a mailbox each need one more, and so does stdin
//! once there is input to send.

mod helper;
mod output;
mod process;
mod records;
mod relay;
mod script;
mod start;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub(crate) use self::helper::Helper;
use self::helper::LazyHelper;
use self::records::{Item, Records};
use crate::{
    Backend, Capabilities, Channel, Error, ErrorKind, ExecRequest, Facts, OpenRequest, Process,
    Reader, Result, Transport, Writer,
};

/// A target gets at least this long to answer, since ending a tree alone can take five seconds.
const MIN_TIMEOUT: Duration = Duration::from_secs(15);

/// What a container engine prints in place of a program that it could not start.
const NO_EXEC: &[u8] = b"OCI runtime exec failed";

/// Serves a probed target. `lifeline` is the probe, which removes the scratch directory at EOF.
pub(crate) fn backend(
    transport: Arc<dyn Transport>,
    facts: Facts,
    request: &OpenRequest,
    lifeline: Channel,
    helper: Helper,
) -> Arc<dyn Backend> {
    let target = Arc::new(Target {
        transport,
        owns_transport: AtomicBool::new(true),
        facts,
        helper: LazyHelper::new(helper),
        answer_timeout: request.patience.max(MIN_TIMEOUT),
        lost: CancellationToken::new(),
        closing: CancellationToken::new(),
        processes: TaskTracker::new(),
    });
    let (publish, closed) = watch::channel(None);
    let held = target.clone();
    tokio::spawn(async move { publish.send_replace(Some(held.hold(lifeline).await)) });
    Arc::new(Bare { _close_on_drop: target.closing.clone().drop_guard(), target, closed })
}

/// A backend that is served through `sh` alone.
struct Bare {
    target: Arc<Target>,
    closed: watch::Receiver<Option<Result<()>>>,
    _close_on_drop: DropGuard,
}

/// What the processes of one backend share.
struct Target {
    transport: Arc<dyn Transport>,
    owns_transport: AtomicBool,
    facts: Facts,
    helper: LazyHelper,
    /// How long to wait for a record that the target should send promptly.
    answer_timeout: Duration,
    lost: CancellationToken,
    closing: CancellationToken,
    processes: TaskTracker,
}

/// A shell that has been sent its script.
struct Shell {
    stdin: Writer,
    stdout: Records,
    stderr: Reader,
}

impl Target {
    /// Watches the lifeline. On close, waits for the processes, then ends lifeline and transport.
    async fn hold(&self, lifeline: Channel) -> Result<()> {
        let Channel { mut stdin, mut stdout, .. } = lifeline;
        let watch = async {
            let _ = tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await;
            self.lost.cancel();
        };
        let close = async {
            self.closing.cancelled().await;
            self.processes.close();
            self.processes.wait().await;
            self.helper.release().await;
            let swept = async {
                let _ = stdin.shutdown().await;
                self.lost.cancelled().await;
            };
            let _ = timeout(self.answer_timeout, swept).await;
        };
        tokio::select! {
            () = close => {}
            () = async { watch.await; std::future::pending().await } => {}
        }
        let Some(transport) = self.take_transport() else { return Ok(()) };
        transport.close().await
    }

    fn take_transport(&self) -> Option<Arc<dyn Transport>> {
        self.owns_transport.swap(false, Ordering::Relaxed).then(|| self.transport.clone())
    }

    /// Starts `sh` and sends it `script`. Nothing more may be sent before its first record, since
    /// a shell may read ahead.
    async fn shell(&self, script: &str, nonce: &str) -> Result<Shell> {
        let Channel { mut stdin, stdout, stderr, .. } =
            self.transport.spawn(&["sh".into()]).await?;
        // Ignore write errors: if the shell did not start or has died, reading its answer shows
        // that.
        let _ = stdin.write_all(script.as_bytes()).await;
        let _ = stdin.flush().await;
        Ok(Shell { stdin, stdout: Records::new(stdout, nonce), stderr })
    }

    /// Waits up to `answer_timeout` for the next record.
    async fn answer(&self, records: &mut Records) -> Result<String> {
        let answer = async {
            let mut noise = Vec::new();
            loop {
                match records.next().await {
                    Some(Item::Record(words)) => return Ok(words),
                    Some(Item::Output(bytes)) if noise.len() < NO_EXEC.len() => noise.extend(bytes),
                    Some(Item::Output(_)) => {}
                    None if noise.starts_with(NO_EXEC) => return Err(no_process()),
                    None => return Err(lost().after_start()),
                }
            }
        };
        timeout(self.answer_timeout, answer).await.map_err(|_| lost().after_start())?
    }

    /// After a channel breaks, waits briefly to see whether the lifeline ends too. If it does, the
    /// backend is already marked as lost when the caller makes its next call.
    async fn suspect_loss(&self) {
        let _ = timeout(Duration::from_secs(1), self.lost.cancelled()).await;
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Lost, "the connection to the target was lost: check that it is up")
}

fn no_process() -> Error {
    Error::new(ErrorKind::Unavailable, "the target could not start a process")
}

#[async_trait]
impl Backend for Bare {
    fn facts(&self) -> &Facts {
        &self.target.facts
    }

    fn capabilities(&self) -> Capabilities {
        let transport = &self.target.transport;
        let mut capabilities = Capabilities::default();
        capabilities.pty = transport.has_pty();
        capabilities.buffers_output = transport.buffers_output();
        capabilities
    }

    fn is_lost(&self) -> bool {
        self.target.lost.is_cancelled()
    }

    async fn exec(&self, request: ExecRequest) -> Result<Process> {
        let target = &self.target;
        let _counted = target.processes.token();
        if target.closing.is_cancelled() || self.is_lost() {
            return Err(lost());
        }
        let started = tokio::select! {
            biased;
            started = start::start(target, &request) => started,
            () = target.lost.cancelled() => Err(lost().after_start()),
            () = target.closing.cancelled() => return Err(lost().after_start()),
        };
        let broken = |why: &Error| matches!(why.kind(), ErrorKind::Lost | ErrorKind::Unavailable);
        if started.as_ref().is_err_and(broken) {
            target.suspect_loss().await;
        }
        Ok(process::supervise(target.clone(), &request, started?))
    }

    async fn helper(&self) -> Result<Vec<String>> {
        Ok(vec![self.target.helper.path().await?])
    }

    fn transport(&self) -> Option<Arc<dyn Transport>> {
        Some(self.target.transport.clone())
    }

    fn take_transport(&self) -> Option<Arc<dyn Transport>> {
        self.target.take_transport()
    }

    async fn close(&self) -> Result<()> {
        self.target.closing.cancel();
        let mut closed = self.closed.clone();
        let result = closed.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Ok(()))
    }
}
