//! Processes that the guest runs.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;

use super::frame::{Kind, Lane, PROCESS_WINDOW};
use super::link::Link;
use super::mail;
use super::stream::{CancelOnDrop, Download, Stream, Upload};
use crate::{
    Control, Error, ErrorKind, ExecRequest, Facts, Leftovers, Outcome, Process, PtySize, Result,
    Signal, Stderr, Stdin,
};

/// An [`ExecRequest`] for the guest. The contents of `files`, then of `side`, are attached.
#[derive(Serialize)]
struct Job<'a> {
    argv: &'a [String],
    cwd: &'a str,
    env: &'a [(String, String)],
    clear_env: bool,
    stdin: bool,
    merged: bool,
    pty: Option<[u16; 2]>,
    run_dir: Option<&'a str>,
    files: Vec<&'a str>,
    mailbox: bool,
    side: bool,
    timeout: Option<f64>,
    end_leftovers: bool,
    expendable: bool,
}

pub(super) async fn start(link: &Link, facts: &Facts, request: ExecRequest) -> Result<Process> {
    request.validate()?;
    if let Some(run_dir) = &request.run_dir {
        run_dir.validate(&facts.scratch_dir)?;
    }
    let files = request.run_dir.iter().flat_map(|dir| &dir.files);
    let job = Job {
        argv: &request.argv,
        cwd: request.cwd.as_ref().unwrap_or(&facts.cwd),
        env: &request.env,
        clear_env: request.clear_env,
        stdin: request.stdin == Stdin::Piped,
        merged: request.stderr == Stderr::Merged,
        pty: request.pty.map(|size| [size.rows, size.cols]),
        run_dir: request.run_dir.as_ref().map(|dir| dir.path.as_str()),
        files: files.clone().map(|(name, _)| name.as_str()).collect(),
        mailbox: request.run_dir.as_ref().is_some_and(|dir| dir.mailbox),
        side: request.side.is_some(),
        timeout: request.timeout.map(|timeout| timeout.as_secs_f64()),
        end_leftovers: request.leftovers == Leftovers::End,
        expendable: facts.limits.memory.is_some(),
    };
    let attachments: Vec<&[u8]> =
        files.map(|(_, content)| &content[..]).chain(request.side.as_deref()).collect();
    let stream = link.open("exec", &job, &attachments, PROCESS_WINDOW)?;

    // Create these before the wait, so that cancelling it kills the process and drops its output.
    let terminal = job.pty.is_some();
    let handle = Handle { stream: stream.clone(), terminal, _kill: CancelOnDrop(stream.clone()) };
    let output = |lane| Box::pin(Download::of_process(stream.clone(), lane));
    let mut process = Process::new(0, output(Lane::Main), Arc::new(handle));
    if !terminal && !job.merged {
        process.stderr = output(Lane::Errors);
    }
    process.pid = stream.started().await?;
    if terminal || job.stdin {
        process.stdin = Some(Box::pin(Upload::of_process(stream.clone(), Lane::Main)));
    }
    process.letters = job.mailbox.then(|| mail::serve(link.clone(), stream));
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
