//! Appends a job's output to its log, and matches it against the job's watch patterns.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;

use super::Job;
use super::watch::{MatchRateLimit, Watch};
use crate::output::{Token, Tokenizer};
use crate::targets::offload::offload;
use crate::targets::reading::cost;

pub(super) struct Recorder {
    job: Arc<Job>,
    tokenizer: Tokenizer,
    watch: Watch,
    flood: Arc<Mutex<MatchRateLimit>>,
}

impl Recorder {
    pub(super) fn new(job: Arc<Job>, flood: Arc<Mutex<MatchRateLimit>>) -> Self {
        let watch = Watch::new(job.with_progress(|progress| progress.alerts.patterns.clone()));
        Self { job, tokenizer: Tokenizer::default(), watch, flood }
    }

    /// Records `chunk`. It also returns the terminal's answer, if the chunk asks for the cursor's
    /// position. Line editors wait for that answer before they show a prompt.
    pub(super) async fn record(mut self, chunk: Bytes) -> (Self, Option<String>) {
        let job = self.job.clone();
        // Each line is searched for each pattern.
        let cost = cost(&chunk, job.terminal) + chunk.len() * self.watch.pattern_count() * 4;
        let (answer, recorder) = offload(cost, move || (self.feed(&chunk), self)).await;
        if !job.has_begun.is_cancelled() && job.with_progress(|it| !it.tail(1).is_empty()) {
            job.has_begun.cancel();
        }
        (recorder, answer)
    }

    pub(super) fn finish(mut self) {
        self.job.has_begun.cancel();
        self.job
            .progress
            .send_modify(|progress| self.tokenizer.finish(|token| progress.log.feed(token)));
    }

    fn feed(&mut self, chunk: &[u8]) -> Option<String> {
        let Self { job, tokenizer, watch, flood } = self;
        let (mut watched, mut answer) = (String::new(), None);
        // Do not wake the waiters until the watch has seen this chunk.
        job.progress.send_if_modified(|progress| {
            tokenizer.feed(chunk, |token| {
                progress.log.feed(token);
                match token {
                    Token::Text(text) if watch.is_on() => watched.push_str(text),
                    Token::Escape("\x1b[6n") => answer = progress.log.cursor_report(),
                    _ => {}
                }
            });
            false
        });
        let event = watch.feed(&watched, flood, Instant::now());
        job.progress.send_modify(|progress| {
            if let Some(event) = event {
                progress.watch_hit = true;
                progress.alerts.on_complete |= !watch.is_on();
                job.announce(event);
            }
        });
        answer
    }
}
