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
        let (mut named, mut bar) = (String::new(), None::<ProgressBar>);
        while let Some(event) = events.next().await {
            let Event::Progress(Progress { task, done, total, .. }) = event else { continue };
            // A bar clears itself on drop. Work that is complete at its first step shows nothing.
            bar = bar.filter(|bar| bar.message() == task && total != Some(done));
            if total == Some(done) {
                named.clear();
                continue;
            }
            // A log gets no bar. Nor does a wait with nothing to count, which may be for a prompt.
            let is_counted = (done > 0 || total.is_some()) && std::io::stderr().is_terminal();
            if is_counted {
                let bar = bar.get_or_insert_with(|| start(task));
                total.into_iter().for_each(|total| bar.set_length(total));
                bar.set_position(done);
            } else if named != task {
                let _ = writeln!(std::io::stderr(), "errand: {task}");
                named = task;
            }
        }
    });
}

fn start(task: String) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar =
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(task).with_finish(ProgressFinish::AndClear)
}
