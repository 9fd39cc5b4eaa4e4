//! Runs a command to its end.

use std::time::Duration;

use super::offload::offload;
use super::reading::Chunks;
use super::shell::Command;
use super::{Context, Ending, Failure, Output, Series, Target};
use crate::output::{Form, REDRAWN, TextExcerpt, Transcript};

/// When output is truncated, the file that saves it holds this many bytes of its start, plus its
/// end.
const MAX_SAVED: usize = 8 << 20;

const OUTPUTS: Series = Series { stem: "output", extension: "log", kept: 16 };

pub(crate) struct Finished {
    pub ending: Ending,
    pub output: String,
    pub full_output_path: Option<String>,
    /// Whether the output's stream failed before its end.
    pub is_incomplete: bool,
}

impl Target {
    /// Output past `max_chars` is cut, and saved in a file.
    pub(crate) async fn run_command(
        &self,
        context: &Context,
        command: &Command<'_>,
        timeout: Duration,
        form: Form,
        max_chars: usize,
    ) -> Result<Finished, Failure> {
        let backend = self.backend(context).await?;
        let (process, before) = self.shell.start(context, &backend, command, Some(timeout)).await?;
        // On a terminal this types EOF, so that a command that reads does not wait for ever.
        drop(process.stdin);
        let (control, mut chunks) = (process.control, Chunks::new(process.stdout, command.pty));
        let waiting = async {
            if let Ok(outcome) = context.unless_cancelled(control.wait()).await {
                return (outcome, false);
            }
            control.kill_tree();
            (control.wait().await, true)
        };
        let transcript = Transcript::new(form, TextExcerpt::new(max_chars, MAX_SAVED));
        let (transcript, (outcome, interrupted)) =
            tokio::join!(collect(context, &mut chunks, transcript), waiting);
        let (ending, missing) = (Ending::of(&outcome, interrupted), chunks.missing("the output"));
        let text = offload(transcript.size(), move || transcript.finish()).await;
        let is_incomplete = missing.is_some();
        let mut finished =
            Finished { ending, output: text.shown, full_output_path: None, is_incomplete };
        match ending {
            Ending::Lost => return Ok(finished),
            Ending::Code(_) if self.shell.absorb(command, before, outcome.side).await => {}
            // If the call was cancelled, this notice is delivered with the next call's result.
            Ending::Interrupted => context.notice("The directory and variables are as they were before the interrupted command."),
            _ => context.notice("The shell ended before it could save its state: the directory and variables are as before this command."),
        }
        missing.into_iter().for_each(|notice| context.notice(notice));
        if text.is_inexact {
            context.notice("Bytes that are not UTF-8 became U+FFFD. To get them, pipe the output through base64.");
        }
        if text.was_redrawn {
            context.notice(format!("{REDRAWN} `raw` keeps them all."));
        }
        if let Some(full) = text.full {
            match context.unless_cancelled(self.saved.add(&*backend, OUTPUTS, full)).await {
                Ok(Err(why)) => {
                    context.notice(format!("The full output could not be saved: {why}."))
                }
                saved => finished.full_output_path = saved.ok().and_then(Result::ok),
            }
        }
        Ok(finished)
    }
}

async fn collect(context: &Context, chunks: &mut Chunks, mut transcript: Transcript) -> Transcript {
    while let Some(chunk) = chunks.next().await {
        let bytes = chunk.clone();
        let feed = move || {
            transcript.feed(&bytes);
            transcript
        };
        transcript = offload(chunks.cost(&chunk), feed).await;
        context.stream(|| Output::Stdout(chunk)).await;
    }
    transcript
}
