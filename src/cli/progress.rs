//! Shows slow work, such as the pull of an image, on stderr.

use std::io::{IsTerminal, Write};

use errand::backend::Progress;
use errand::{Event, Session};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Shows the session's progress until it closes.
pub fn show(session: &Session) {
    let mut events = session.events();
    tokio::spawn(async move {
        let mut display = Display::default();
        while let Some(event) = events.next().await {
            if let Event::Progress(step) = event {
                display.show(step);
            }
        }
    });
}

#[derive(Default)]
pub struct Display {
    /// The task that the last line named.
    named: String,
    bar: Option<ProgressBar>,
}

impl Display {
    pub fn show(&mut self, Progress { task, done, total, .. }: Progress) {
        // A bar clears itself on drop. Work that is complete at its first step shows nothing.
        self.bar = self.bar.take().filter(|bar| bar.message() == task && total != Some(done));
        if total == Some(done) {
            return self.named.clear();
        }
        // Show no bar if stderr is not a terminal. Show none for a step with nothing to count
        // either, since it may be waiting at a prompt.
        let is_counted = (done > 0 || total.is_some()) && std::io::stderr().is_terminal();
        if is_counted {
            let bar = self.bar.get_or_insert_with(|| start(task));
            total.into_iter().for_each(|total| bar.set_length(total));
            bar.set_position(done);
        } else if self.named != task {
            let _ = writeln!(std::io::stderr(), "errand: {task}");
            self.named = task;
        }
    }
}

fn start(task: String) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar =
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(task).with_finish(ProgressFinish::AndClear)
}
