//! Runs a command to its end.

use std::collections::VecDeque;
use std::io::Cursor;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use errand_core::{Backend, Error, ErrorKind, Exit, Process, WriteRequest, random_hex};
use tokio::io::AsyncReadExt;

use super::Command;
use crate::output::{CHUNK, Renderer, TextExcerpt, Tokenizer};
use crate::session::locked;
use crate::{Call, Output, ToolError};

/// How much of the start of a cut output goes into its file, besides the end.
const MAX_SPILL: usize = 8 << 20;

/// How many such files a session keeps.
const MAX_SPILLS: usize = 16;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// With this code, or minus the number of a signal.
    Code(i32),
    TimedOut,
    Interrupted,
}

pub(crate) struct Finished {
    pub ending: Ending,
    pub output: String,
    pub full_output_path: Option<String>,
}

/// Runs commands, and keeps the files that hold their cut output.
pub(crate) struct Foreground {
    max_chars: usize,
    spills: Mutex<VecDeque<String>>,
}

impl Foreground {
    pub(crate) fn new(max_chars: usize) -> Self {
        Self { max_chars, spills: Mutex::default() }
    }

    pub(crate) async fn run(
        &self,
        call: &Call,
        command: &Command<'_>,
        timeout: Duration,
    ) -> Result<Finished, ToolError> {
        let (backend, shell) = (call.backend().await?, &call.session.shell);
        let (mut process, before) = shell.start(call, &*backend, command, Some(timeout)).await?;
        // On a terminal this types EOF, so that a command that reads does not wait for ever.
        drop(process.stdin.take());
        let control = process.control.clone();
        let mut interrupted = false;
        let ending = async {
            if let Some(outcome) = call.cancel.run_until_cancelled(control.wait()).await {
                return outcome;
            }
            interrupted = true;
            control.kill_tree();
            control.wait().await
        };
        let (excerpt, outcome) = tokio::join!(self.collect(call, process, command.pty), ending);
        let output = excerpt.text().trim().to_owned();
        let ending = match outcome.exit {
            Exit::Lost => {
                let lost =
                    Error::new(ErrorKind::Lost, "The backend was lost while the command ran");
                return Err(ToolError::from(lost.after_start()).with("output", output));
            }
            _ if interrupted => Ending::Interrupted,
            _ if outcome.timed_out => Ending::TimedOut,
            Exit::Code(code) => Ending::Code(code),
            Exit::Signal(signal) => Ending::Code(signal.saturating_neg()),
        };
        if !matches!(ending, Ending::Code(_)) || !shell.absorb(command, &before, &outcome.side) {
            call.notice("The shell ended before it could save its state: the directory and variables are as before this command.");
        }
        let full_output_path =
            if excerpt.is_cut() { self.spill(call, &*backend, excerpt.kept()).await } else { None };
        Ok(Finished { ending, output, full_output_path })
    }

    async fn collect(&self, call: &Call, mut process: Process, terminal: bool) -> TextExcerpt {
        let mut excerpt = TextExcerpt::new(self.max_chars, MAX_SPILL);
        let (mut tokenizer, mut renderer) = (Tokenizer::default(), Renderer::new(terminal));
        let (mut chunk, mut text) = (Vec::with_capacity(CHUNK), String::new());
        while let Ok(1..) = process.stdout.read_buf(&mut chunk).await {
            tokenizer.feed(&chunk, |token| renderer.feed(token, &mut text));
            excerpt.push(&text);
            call.stream(|| Output::Stdout(Bytes::copy_from_slice(&chunk))).await;
            chunk.clear();
            text.clear();
        }
        tokenizer.finish(|token| renderer.feed(token, &mut text));
        excerpt.push(&(text + &renderer.unsettled()));
        excerpt
    }

    async fn spill(&self, call: &Call, backend: &dyn Backend, text: String) -> Option<String> {
        let path = format!("{}/output-{}.log", backend.facts().scratch_dir, random_hex(8));
        let request = WriteRequest::new(&path, text.len() as u64);
        let writing = backend.write(request, Box::pin(Cursor::new(text)));
        if let Err(error) = call.cancel.run_until_cancelled(writing).await? {
            call.notice(format!("The full output could not be saved: {error}."));
            return None;
        }
        let oldest = {
            let mut spills = locked(&self.spills);
            spills.push_back(path.clone());
            (spills.len() > MAX_SPILLS).then(|| spills.pop_front()).flatten()
        };
        if let Some(oldest) = oldest {
            // It may have gone with a lost backend.
            let _ = backend.remove(&oldest).await;
        }
        Some(path)
    }
}
