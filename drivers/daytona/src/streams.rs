//! Turns a process's HTTP routes into byte streams: requests carry its input, and events its
//! output.
//!
//! Output has a cursor, so a broken stream is resumed. Input has none, so a write that may have
//! failed breaks the channel. Either way, no byte is repeated or silently skipped.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::streams::{Sink, pipe};
use errand_core::{Channel, PtySize, Resize, Result};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::events::{Event, Parser};
use crate::http::Failure;
use crate::toolbox::Toolbox;

/// The most input in one request.
const CHUNK: usize = 256 << 10;

/// A process in the sandbox.
#[derive(Clone)]
pub(crate) struct RemoteProcess {
    pub toolbox: Arc<Toolbox>,
    pub id: String,
    pub is_pty: bool,
    /// How long its output may be unreachable before the channel fails.
    pub silence_limit: Duration,
    /// Cancelled when the transport closes.
    pub closing: CancellationToken,
}

impl RemoteProcess {
    /// Serves the process's streams from a task in `tasks`.
    pub fn into_channel(self, tasks: &TaskTracker) -> Channel {
        let (stdin, input) = tokio::io::duplex(CHUNK);
        let (out, stdout) = pipe(8);
        let (err, stderr) = pipe(8);
        let mut channel = Channel::new(Box::pin(stdin), stdout, stderr);
        if self.is_pty {
            channel.resize = Some(Box::new(self.clone()));
        }
        tasks.spawn(self.serve(input, out, err));
        channel
    }

    async fn serve(self, input: DuplexStream, out: Sink, err: Sink) {
        let abandoned = async {
            self.send_input(input).await?;
            self.closing.run_until_cancelled(out.closed()).await;
            if !self.is_pty {
                self.closing.run_until_cancelled(err.closed()).await;
            }
            Ok(false)
        };
        let finished = tokio::select! {
            result = self.forward_output(&out, &err) => result.map(|()| true),
            result = abandoned => result,
        };
        drop(err);
        let report = async {
            if let Err(why) = &finished {
                let error = io::Error::new(io::ErrorKind::ConnectionAborted, why.clone());
                self.closing.run_until_cancelled(out.send(Err(error))).await;
            }
            drop(out);
        };
        let let_go = async {
            match finished {
                Ok(true) => self.toolbox.forget(&self.id).await,
                _ if self.is_pty => self.toolbox.hang_up(&self.id).await,
                Ok(false) => Ok(()),
                Err(_) => self.toolbox.end_input(&self.id).await,
            }
        };
        if let ((), Err(failure)) = tokio::join!(report, let_go) {
            tracing::debug!("cannot let go of process {}: {failure}", self.id);
        }
    }

    /// Passes on all the input, and then its end.
    async fn send_input(&self, mut input: DuplexStream) -> Result<(), String> {
        let mut chunk = Vec::with_capacity(CHUNK);
        let result = loop {
            chunk.clear();
            tokio::select! {
                biased;
                _ = input.read_buf(&mut chunk) => {}
                () = self.closing.cancelled() => {}
            }
            if chunk.is_empty() {
                // A terminal's input has no end.
                break if self.is_pty { Ok(()) } else { self.toolbox.end_input(&self.id).await };
            }
            if let Err(failure) = self.toolbox.write(&self.id, &chunk).await {
                break Err(failure);
            }
        };
        match result {
            // The process has stopped reading, and its output is still good.
            Err(no) if matches!(no.code(), "STDIN_CLOSED" | "PROCESS_TERMINAL") => Ok(()),
            result => result.map_err(|failure| format!("input may not have arrived: {failure}")),
        }
    }

    /// Passes on all the output, over as many connections as it takes.
    async fn forward_output(&self, out: &Sink, err: &Sink) -> Result<(), String> {
        let mut progress = Progress { cursor: None, last_ok: Instant::now() };
        loop {
            let failure = match self.forward_from_cursor(&mut progress, out, err).await {
                Ok(StreamProgress::ToTheEnd) => return Ok(()),
                Ok(StreamProgress::UntilQuiet) => continue,
                Ok(StreamProgress::ToAGap) => {
                    return Err("Daytona dropped output that errand had not yet read".to_owned());
                }
                Err(failure) => failure,
            };
            let outage = progress.last_ok.elapsed();
            let backoff = outage.clamp(Duration::from_millis(20), Duration::from_secs(2));
            let pause = backoff.max(failure.retry_after().unwrap_or_default());
            if !failure.is_transient() || outage.saturating_add(pause) > self.silence_limit {
                return Err(format!("the output is out of reach: {failure}"));
            }
            tracing::debug!("{failure}; resuming the output of {} in {pause:?}", self.id);
            sleep(pause).await;
        }
    }

    async fn forward_from_cursor(
        &self,
        progress: &mut Progress,
        out: &Sink,
        err: &Sink,
    ) -> Result<StreamProgress, Failure> {
        // A dead connection looks like a quiet process, so reconnect before the silence limit.
        let quiet = self.silence_limit / 2;
        let cursor = progress.cursor.clone();
        let Ok(response) = timeout(quiet, self.toolbox.follow(&self.id, cursor.as_deref())).await
        else {
            progress.last_ok = Instant::now();
            return Ok(StreamProgress::UntilQuiet);
        };
        let (mut response, mut parser) = (response?, Parser::default());
        while let Ok(chunk) = timeout(quiet, response.chunk()).await {
            let chunk = chunk?.ok_or_else(|| Failure::Unanswered("the stream was cut".into()))?;
            for event in parser.feed(&chunk).map_err(Failure::Malformed)? {
                match event {
                    Event::Output { is_stderr, data, cursor } => {
                        // Output that nobody reads any more is discarded.
                        let _ = if is_stderr { err } else { out }.send(Ok(data)).await;
                        progress.cursor = Some(cursor);
                    }
                    Event::Evicted => return Ok(StreamProgress::ToAGap),
                    Event::Failed(why) => return Err(Failure::Unanswered(why)),
                    Event::End => return Ok(StreamProgress::ToTheEnd),
                }
            }
            progress.last_ok = Instant::now();
        }
        progress.last_ok = Instant::now();
        Ok(StreamProgress::UntilQuiet)
    }
}

#[async_trait]
impl Resize for RemoteProcess {
    async fn resize(&self, size: PtySize) -> Result<()> {
        match self.toolbox.resize(&self.id, size).await {
            Err(no) if matches!(no.code(), "PROCESS_TERMINAL" | "PROCESS_NOT_FOUND") => Ok(()),
            result => result.map_err(|failure| failure.into_error("resize the terminal")),
        }
    }
}

/// How far the output has been read.
struct Progress {
    cursor: Option<String>,
    /// When the stream was last seen to work.
    last_ok: Instant,
}

/// How far one connection got.
enum StreamProgress {
    ToTheEnd,
    ToAGap,
    UntilQuiet,
}
