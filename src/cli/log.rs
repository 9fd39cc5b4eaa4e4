//! `errand log`.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use errand::{Changes, Session};
use serde_json::Value;

use super::console::warn;
use super::failure::{Failure, Outcome, print};
use super::screen::{Colour, Screen};

const POLL: Duration = Duration::from_millis(200);
/// The length of the longest line that errand writes.
const MAX_LINE: u64 = 1 << 20;
/// The most characters of a call's arguments that are shown.
const MAX_SHOWN: usize = 300;

#[derive(clap::Args)]
pub struct Options {
    /// Go on showing new lines, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    /// Start with only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,
    /// Print the lines as they are, with all their arguments
    #[arg(long)]
    json: bool,
    /// Only the sessions of the project in this directory. `--session` picks one by name or id
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = ".")]
    project: Option<PathBuf>,
    #[arg(skip)]
    pub of_session: Option<String>,
}

impl Options {
    fn wants(&self, line: &str) -> bool {
        if self.project.is_none() && self.of_session.is_none() {
            return true;
        }
        let event: Value = serde_json::from_str(line).unwrap_or_default();
        let project = event["project"].as_str().map(Path::new);
        self.project.as_ref().is_none_or(|dir| project.is_some_and(|it| it.starts_with(dir)))
            && self
                .of_session
                .as_ref()
                .is_none_or(|it| event["name"] == **it || event["session"] == **it)
    }
}

pub async fn run(session: &Session, mut options: Options) -> Outcome {
    if let Some(dir) = &mut options.project {
        *dir = dir.canonicalize().or_else(|_| std::path::absolute(&*dir))?;
    }
    let none = || Failure::new("there is no audit log: set audit.path to a file").with_code(2);
    let path = session.audit_log().ok_or_else(none)?;
    let open = || {
        File::open(path).map(BufReader::new).map_err(|why| errand::Error::io(path.display(), &why))
    };
    let (mut file, mut line, mut last) = (open()?, Vec::new(), VecDeque::new());
    let mut timeline =
        Timeline { screen: Screen::of_stdout(), is_raw: options.json, started: None };
    while let Some(most) = options.lines
        && let Some(whole) = next_line(&mut file, &mut line)?
    {
        last.extend(Some(whole).filter(|it| options.wants(it)));
        last.drain(..last.len().saturating_sub(most));
    }
    last.iter().try_for_each(|whole| timeline.add(whole))?;
    loop {
        // Check before reading, so that the old file's last lines are not missed.
        let is_replaced = is_replaced(path, &mut file)?;
        while let Some(whole) = next_line(&mut file, &mut line)? {
            if options.wants(&whole) {
                timeline.add(&whole)?;
            }
        }
        timeline.flush()?;
        if !options.follow {
            return Ok(ExitCode::SUCCESS);
        } else if is_replaced {
            (file, line) = (open()?, Vec::new());
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Reads one line. At the end of the file it returns `None`, and keeps any partial line in `line`.
fn next_line(file: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<Option<String>> {
    file.take(MAX_LINE).read_until(b'\n', line)?;
    let is_whole = line.ends_with(b"\n") || line.len() as u64 >= MAX_LINE;
    Ok(is_whole.then(|| String::from_utf8_lossy(&std::mem::take(line)).trim_end().into()))
}

/// Whether the log has been rotated or emptied.
fn is_replaced(path: &Path, file: &mut BufReader<File>) -> io::Result<bool> {
    let (inode, position) = (file.get_ref().metadata()?.ino(), file.stream_position()?);
    Ok(path.metadata().is_ok_and(|now| now.ino() != inode || now.len() < position))
}

/// Prints the log's events. A call's start and end share one line if no event comes between them.
struct Timeline {
    screen: Screen,
    is_raw: bool,
    started: Option<Value>,
}

impl Timeline {
    fn add(&mut self, line: &str) -> io::Result<()> {
        if self.is_raw {
            return print(line);
        }
        let Ok(event @ Value::Object(_)) = serde_json::from_str(line) else {
            warn("a damaged line is skipped");
            return Ok(());
        };
        let is_its_start =
            |start: &mut Value| ["session", "id"].iter().all(|key| start[key] == event[key]);
        if event["event"] == "end" {
            self.started.take_if(is_its_start);
        }
        self.flush()?;
        if event["event"] == "start" {
            self.started = Some(event);
            return Ok(());
        }
        self.show(&event)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.started.take().map_or(Ok(()), |start| self.show(&start))
    }

    fn show(&self, event: &Value) -> io::Result<()> {
        let text = |key: &str| Screen::line(event[key].as_str().unwrap_or_default());
        let paint = |colour, text: &str| self.screen.paint(colour, text);
        let session = text(if event["name"].is_string() { "name" } else { "session" });
        let head = paint(Colour::Faint, &format!("{:.19}Z {session}", text("time")));
        let changes = serde_json::from_value::<Changes>(event["changes"].clone());
        let changes = changes.ok().map(|changes| Screen::line(&changes.to_string()));
        if event["event"] == "step" {
            let (cause, changes) = (text("cause"), changes.unwrap_or_default());
            return print(format!("{head} ({cause}) step {} -> {changes}", text("checkpoint")));
        }
        if event["event"] == "egress" {
            let colour = if event["decision"] == "allowed" { Colour::Green } else { Colour::Red };
            let line = format!(
                "{head} egress {} {} {}",
                text("to"),
                paint(colour, &text("decision")),
                text("reason")
            );
            return print(line.trim_end());
        }
        let outcome = match (event["outcome"].as_str(), event["exit_code"].as_i64()) {
            (None, _) => paint(Colour::Yellow, "started"),
            (Some("ok"), None | Some(0)) => paint(Colour::Green, "ok"),
            (Some("ok"), Some(code)) => paint(Colour::Red, &format!("exit {code}")),
            _ => paint(Colour::Red, &text("outcome")),
        };
        let mut remarks = vec![outcome];
        remarks.extend(event["duration_ms"].as_f64().map(|ms| match ms {
            ..1000.0 => format!("{ms:.0} ms"),
            _ => format!("{:.1} s", ms / 1000.0),
        }));
        remarks.extend((event["rolled_back"] == true).then(|| "rolled back".into()));
        remarks.extend(changes);
        let by = match event["origin"].as_str() {
            Some("script") => "  ",
            Some("owner") => "(owner) ",
            _ => "",
        };
        let (tool, subject) = (paint(Colour::Bold, &text("tool")), subject(&event["arguments"]));
        let on = Some(text("target")).filter(|name| !name.is_empty() && name != "default");
        let on = on.map(|name| format!(" on {name}")).unwrap_or_default();
        print(format!("{head} {by}{tool}{on} {subject} -> {}", remarks.join(", ")))
    }
}

/// The text to show for a call: its command, code or path, or else all of its arguments.
fn subject(arguments: &Value) -> String {
    let is_telling = arguments.get("action").is_none() && arguments.get("pattern").is_none();
    let one = ["command", "code", "path"].iter().find_map(|key| arguments.get(key)?.as_str());
    let whole = one.filter(|_| is_telling).map_or_else(|| arguments.to_string(), String::from);
    let shown = Screen::line(&format!("{:.MAX_SHOWN$}", whole.trim()));
    match whole.trim().chars().count().saturating_sub(MAX_SHOWN) {
        0 => shown,
        more => format!("{shown} [{more} more characters]"),
    }
}
