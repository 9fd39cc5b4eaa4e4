//! What a server says during a login, such as a link that the user must open.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use errand_core::{Progress, ProgressSink};
use parking_lot::Mutex;

const MAX_CHARS: usize = 2000;
/// A login that is over by then needed nothing of the user.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Banner(Arc<Mutex<String>>);

impl Banner {
    /// Keeps the end of the text, less what could steer a terminal.
    pub fn add(&self, text: &str) {
        let mut kept = self.0.lock();
        kept.extend(text.chars().filter(|c| *c == '\n' || !c.is_control()));
        let surplus = kept.char_indices().nth_back(MAX_CHARS).map_or(0, |(at, _)| at);
        kept.drain(..surplus);
    }

    /// It leaves out the line by which `ssh` confirms an answer that the user has just given.
    pub fn text(&self) -> String {
        let kept = self.0.lock();
        let lines = kept.lines().filter(|line| !line.starts_with("Warning: Permanently added"));
        Vec::from_iter(lines).join("\n").trim().to_owned()
    }

    /// Awaits `login`, and shows the text for as long as that keeps the user waiting.
    pub async fn shown_during<F: Future>(&self, progress: &ProgressSink, login: F) -> F::Output {
        let (mut login, mut shown) = (pin!(login), String::new());
        let outcome = loop {
            match tokio::time::timeout(QUIET, &mut login).await {
                Ok(outcome) => break outcome,
                Err(_) if self.text() == shown => {}
                Err(_) => {
                    shown = self.text();
                    progress(Progress::new(&shown, 0, None));
                }
            }
        };
        if !shown.is_empty() {
            progress(Progress::new(shown, 0, Some(0)));
        }
        outcome
    }
}
