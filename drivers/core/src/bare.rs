//! The backend for a target with no resident guest: each process is a POSIX sh script, sent down
//! a channel of its own.
//!
//! A process holds one channel. It takes another for its terminal, for its mailbox, and for its
//! input once there is some.

mod output;
mod process;
mod records;
mod relay;
mod script;
mod start;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::records::Records;
use crate::{
    Backend, Capabilities, Channel, Error, ErrorKind, ExecRequest, Facts, OpenRequest, Process,
    Reader, Result, Transport, Writer,
};

/// A target gets at least this long to answer, since ending a tree alone can take five seconds.
const LEAST_PATIENCE: Duration = Duration::from_secs(15);

/// Serves a probed target. `lifeline` is the probe, which removes the scratch directory at EOF.
pub(crate) fn backend(
    transport: Arc<dyn Transport>,
    facts: Facts,
    request: &OpenRequest,
    lifeline: Channel,
) -> Arc<dyn Backend> {
    let target = Arc::new(Target {
        transport,
        facts,
        patience: request.patience.max(LEAST_PATIENCE),
        lost: CancellationToken::new(),
        closing: CancellationToken::new(),
        processes: TaskTracker::new(),
    });
    let (publish, closed) = watch::channel(None);
    let held = target.clone();
    tokio::spawn(async move { publish.send_replace(Some(held.hold(lifeline).await)) });
    Arc::new(Bare { _close_on_drop: target.closing.clone().drop_guard(), target, closed })
}

struct Bare {
    target: Arc<Target>,
    closed: watch::Receiver<Option<Result<()>>>,
    _close_on_drop: DropGuard,
}

/// What the processes of one backend share.
struct Target {
    transport: Arc<dyn Transport>,
    facts: Facts,
    /// How long an answer that is due may take.
    patience: Duration,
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
    /// Watches the lifeline until the backend closes, and then lets go of everything in order.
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
            let swept = async {
                let _ = stdin.shutdown().await;
                self.lost.cancelled().await;
            };
            let _ = timeout(self.patience, swept).await;
        };
        tokio::select! {
            () = close => {}
            () = async { watch.await; std::future::pending().await } => {}
        }
        self.transport.close().await
    }

    /// Starts `sh` and sends it `script`. Nothing more may be sent before its first record, since
    /// a shell may read ahead.
    async fn shell(&self, script: &str, nonce: &str) -> Result<Shell> {
        let Channel { mut stdin, stdout, stderr, .. } =
            self.transport.spawn(&["sh".into()]).await?;
        let sent = async {
            stdin.write_all(script.as_bytes()).await?;
            stdin.flush().await
        };
        sent.await.map_err(|_| lost().after_start())?;
        Ok(Shell { stdin, stdout: Records::new(stdout, nonce), stderr })
    }

    /// The next record, which is due.
    async fn answer(&self, records: &mut Records) -> Result<String> {
        let record = timeout(self.patience, records.next_record()).await;
        record.ok().flatten().ok_or_else(|| lost().after_start())
    }

    /// Gives the lifeline a moment to show whether a broken channel means a lost backend, so that
    /// the caller's next call already knows.
    async fn suspect_loss(&self) {
        let _ = timeout(Duration::from_secs(1), self.lost.cancelled()).await;
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Lost, "the connection to the target was lost: check that it is up")
}

#[async_trait]
impl Backend for Bare {
    fn facts(&self) -> &Facts {
        &self.target.facts
    }

    fn capabilities(&self) -> Capabilities {
        let transport = &self.target.transport;
        let (pty, buffers_output) = (transport.has_pty(), transport.buffers_output());
        Capabilities { pty, buffers_output, ..Capabilities::default() }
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
        Ok(process::follow(target.clone(), &request, started?))
    }

    async fn close(&self) -> Result<()> {
        self.target.closing.cancel();
        let mut closed = self.closed.clone();
        let result = closed.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Ok(()))
    }
}
