//! Shows slow work, such as the pull of an image, on stderr.

use std::io::{IsTerminal, Write};

use errand::backend::Progress;
use errand::{Event, Session};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Follows the session's progress until it closes.
pub fn show(session: &Session) {
    let mut events = session.events();
    tokio::spawn(async move {
        let mut current: Option<ProgressBar> = None;
        while let Some(event) = events.next().await {
            let Event::Progress(Progress { task, done, total, .. }) = event else { continue };
            // A bar clears itself on drop. Work that is complete at its first step gets no bar.
            let bar = current.take().filter(|bar| bar.message() == task);
            if total != Some(done) {
                let bar = current.insert(bar.unwrap_or_else(|| start(task)));
                total.into_iter().for_each(|total| bar.set_length(total));
                bar.set_position(done);
            }
        }
    });
}

fn start(task: String) -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        // A log gets no bar, but should still say what takes so long.
        let _ = writeln!(std::io::stderr(), "errand: {task}");
    }
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar =
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(task).with_finish(ProgressFinish::AndClear)
}
