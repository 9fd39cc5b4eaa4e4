//! The text that a server sends during a login, such as a link that the user must open.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use errand_core::{Progress, ProgressSink};
use parking_lot::Mutex;

const MAX_CHARS: usize = 2000;
/// How long to wait before showing the banner. A login that ends sooner needed no user action.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Banner(Arc<Mutex<String>>);

impl Banner {
    /// Appends text, without the control characters that could affect a terminal. Only the end of a
    /// long banner is kept.
    pub fn add(&self, text: &str) {
        let mut kept = self.0.lock();
        kept.extend(text.chars().filter(|c| *c == '\n' || !c.is_control()));
        let surplus = kept.char_indices().nth_back(MAX_CHARS).map_or(0, |(at, _)| at);
        kept.drain(..surplus);
    }

    /// The banner, without the line in which `ssh` confirms that it has recorded a new host key.
    pub fn text(&self) -> String {
        let kept = self.0.lock();
        let lines = kept.lines().filter(|line| !line.starts_with("Warning: Permanently added"));
        Vec::from_iter(lines).join("\n").trim().to_owned()
    }

    /// Awaits `login`, and shows the banner as progress while the user waits.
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
