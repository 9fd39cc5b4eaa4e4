//! Processes that the guest runs.

use std::sync::Arc;

use async_trait::async_trait;
use errand_guest::wire::frame::{Kind, Lane};
use errand_guest::wire::{CancelOnDrop, Download, Request, Stream, Upload};

use super::link::Link;
use super::mail;
use crate::{
    Control, Error, ErrorKind, ExecRequest, Outcome, Process, PtySize, Result, Signal, Stderr,
    Stdin,
};

pub(super) async fn start(link: &Link, request: ExecRequest) -> Result<Process> {
    let terminal = request.pty.is_some();
    let has_errors = !terminal && request.stderr == Stderr::Separate;
    let has_input = terminal || request.stdin == Stdin::Piped;
    let has_mailbox = request.run_dir.as_ref().is_some_and(|dir| dir.mailbox);
    let stream = link.open(&Request::Exec(request))?;

    // Create these before the wait, so that cancelling it kills the process and drops its output.
    let handle = Handle { stream: stream.clone(), terminal, _kill: CancelOnDrop(stream.clone()) };
    let output = |lane| Box::pin(Download::new(stream.clone(), lane));
    let mut process = Process::new(0, output(Lane::Main), Arc::new(handle));
    if has_errors {
        process.stderr = output(Lane::Errors);
    }
    process.pid = stream.started().await?;
    if has_input {
        process.stdin = Some(Box::pin(Upload::like_a_pipe(stream.clone(), Lane::Main)));
    }
    process.letters = has_mailbox.then(|| mail::serve(link.clone(), stream));
    Ok(process)
}

struct Handle {
    stream: Arc<Stream>,
    terminal: bool,
    _kill: CancelOnDrop,
}

#[async_trait]
impl Control for Handle {
    async fn signal(&self, signal: Signal) -> Result<()> {
        self.stream.send(Kind::Signal, Lane::Main, &[signal.number() as u8]);
        Ok(())
    }

    fn kill_tree(&self) {
        self.stream.send(Kind::Cancel, Lane::Main, &[]);
    }

    async fn resize(&self, size: PtySize) -> Result<()> {
        if !self.terminal {
            return Err(Error::new(ErrorKind::Invalid, "the process has no terminal to resize"));
        }
        let size = [size.rows.to_be_bytes(), size.cols.to_be_bytes()];
        self.stream.send(Kind::Resize, Lane::Main, size.as_flattened());
        Ok(())
    }

    async fn wait(&self) -> Outcome {
        self.stream.exited().await
    }
}
