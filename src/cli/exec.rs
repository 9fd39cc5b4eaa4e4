//! `errand exec`.

use std::io;
use std::pin::pin;
use std::time::Duration;

use errand::backend::{Control, ExecRequest, Exit, Reader, Stdin, Writer};
use errand::{Event, Session};
use futures::future::FusedFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::console::{Console, Stream, unreadable_input};
use super::failure::{Failure, Outcome, exit_code};
use super::screen::Screen;

/// The exit code for a failure of errand itself, the same as for `env` and `docker run`.
pub const FAILED: u8 = 125;
/// The exit code after `--timeout`, the same as for `timeout`.
const TIMED_OUT: u8 = 124;

#[derive(clap::Args, Default, serde::Deserialize, serde::Serialize)]
pub struct Options {
    /// Give it a terminal: `errand exec --tty -- bash` is an interactive shell
    #[arg(short, long)]
    tty: bool,
    /// Run it as this user of the target: NAME or UID, with an optional :GID
    #[arg(short, long)]
    user: Option<String>,
    /// Set a variable; NAME alone copies errand's own, and keeps the value off the command line
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Start it in this directory of the target
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// End it and all that it started after this long, and exit with 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The program and its arguments. For pipes and the like, run `sh -c '…'`
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
    #[arg(skip = std::env::var("TERM").ok())]
    term: Option<String>,
}

impl Options {
    pub fn of(command: Vec<String>) -> Self {
        Self { command, ..Self::default() }
    }
}

fn variable(text: &str) -> Result<(String, String), String> {
    let own = |name| std::env::var(name).map_err(|why| format!("{why}: write NAME=VALUE"));
    match text.split_once('=') {
        Some(("", _)) => Err("the name is empty: write NAME=VALUE".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), own(text)?)),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0 && *seconds <= 31_536_000.0);
    seconds.map(Duration::from_secs_f64).ok_or("give a number above 0 and up to 31536000")
}

pub async fn run(session: &Session, options: Options, console: &dyn Console) -> Outcome {
    let mut request = ExecRequest::new(options.command);
    (request.env, request.cwd, request.timeout) = (options.env, options.cwd, options.timeout);
    let terminal = options.tty.then(|| options.term.unwrap_or_else(|| "xterm".into()));
    attend(session, request, (terminal, options.user), console).await
}

/// Runs a program with the console's streams. With `terminal`, which is its `TERM`, it gets a terminal.
pub async fn attend(
    session: &Session,
    mut request: ExecRequest,
    (terminal, user): (Option<String>, Option<String>),
    console: &dyn Console,
) -> Outcome {
    let tty = terminal.is_some();
    let interrupt = console.interruption()?;
    let mut sizes = if tty { console.sizes()? } else { futures::stream::empty().boxed() };
    session.take_missed_notices().iter().for_each(|it| console.warn(Screen::line(it)));
    let mut events = session.events();
    request.stdin = Stdin::Piped;
    if let Some(terminal) = terminal {
        request.pty = sizes.next().await;
        request.env.insert(0, ("TERM".into(), terminal));
    }
    let other = user.map(|user| session.as_user(user));
    let starting = match (&other, console.stop_mark()) {
        (Some(other), _) => other.exec(request).boxed(),
        (None, Some(mark)) => session.exec_stoppable(request, mark).boxed(),
        (None, None) => session.exec(request).boxed(),
    };
    let Some(started) = interrupt.run_until_cancelled(starting).await else {
        return Ok(130.into());
    };
    let process = started.map_err(|error| {
        let code = match error.kind() {
            "not_found" => 127,
            "permission_denied" => 126,
            _ => FAILED,
        };
        Failure::new(error).with_code(code)
    })?;
    let backend = session.backend().await?;
    backend.facts().notices.iter().for_each(|it| console.warn(it));
    warn_of(&mut events, console);
    let (raw_mode, mut signals) = (tty.then(|| console.raw_mode()), console.signals());
    let mut feeding = pin!(feed(console.input(), process.stdin).fuse());
    let mut broken_input = None;
    let control = &*process.control;
    let supervising = async {
        loop {
            tokio::select! {
                outcome = control.wait() => return outcome,
                () = interrupt.cancelled() => {
                    control.kill_tree();
                    return control.wait().await;
                }
                fed = &mut feeding, if !feeding.is_terminated() => if let Err((why, _held_open)) = fed {
                    broken_input = Some(why);
                    control.kill_tree();
                    return control.wait().await;
                },
                // Show events at once, so that the user can allow a host while the program runs. On
                // a terminal, do not: the line would disturb what the program draws.
                Some(event) = events.next(), if !tty => show(event, console),
                Some(signal) = signals.next() => drop(control.signal(signal).await),
                Some(size) = sizes.next() => drop(control.resize(size).await),
            }
        }
    };
    let (outcome, stdout, stderr) = tokio::join!(
        supervising,
        pass_on(process.stdout, (console, Stream::Out), control),
        pass_on(process.stderr, (console, Stream::Errors), control),
    );
    drop(raw_mode);
    session.take_missed_notices();
    // Skip the refused hosts of a wrapped program. `wrap` lists them after it ends, when it is too
    // late to allow them.
    let is_listed = |event: &Event| matches!(event, Event::Refusal(why) if console.stop_mark().is_some() && why.contains("egress.allow lacks"));
    warn_of(&mut events.filter(|event| std::future::ready(!is_listed(event))).boxed(), console);
    stdout.and(stderr)?;
    if let Some(why) = broken_input {
        return Err(unreadable_input(&why).with_code(FAILED));
    }
    let is_killed = matches!(outcome.exit, Exit::Signal(9) | Exit::Code(137))
        && !outcome.timed_out
        && !interrupt.is_cancelled();
    if let Some(limit) = backend.facts().limits.memory.filter(|_| is_killed) {
        console.warn(format!("the program was killed, perhaps at the limit of {limit}"));
    }
    match outcome.exit {
        _ if interrupt.is_cancelled() => Ok(130.into()),
        _ if outcome.timed_out => {
            Err(Failure::new("the program was ended at its --timeout").with_code(TIMED_OUT))
        }
        Exit::Code(code) => Ok(exit_code(code.into())),
        Exit::Signal(number) => Ok(exit_code(-i64::from(number))),
        Exit::Lost => {
            Err(Failure::new("the backend was lost while the program ran").with_code(FAILED))
        }
    }
}

/// Copies `input` to the program's stdin. If reading fails, stdin is returned still open, so that
/// the program does not take partial input for complete.
async fn feed(input: Reader, stdin: Option<Writer>) -> Result<(), (io::Error, Writer)> {
    let Some(mut stdin) = stdin else { return Ok(()) };
    let mut pieces = ReaderStream::with_capacity(input, 128 << 10);
    while let Some(piece) = pieces.next().await {
        match piece {
            Err(why) => return Err((why, stdin)),
            // The program need not read all of its input.
            Ok(piece) if stdin.write_all(&piece).await.and(stdin.flush().await).is_err() => break,
            Ok(_) => {}
        }
    }
    let _ = stdin.shutdown().await;
    Ok(())
}

/// Prints the notices and refusals that have arrived since the last call.
pub fn warn_of(events: &mut BoxStream<'_, Event>, console: &dyn Console) {
    while let Some(Some(event)) = events.next().now_or_never() {
        show(event, console);
    }
}

fn show(event: Event, console: &dyn Console) {
    if let Event::Refusal(why) | Event::Notice(why) = event {
        console.warn(Screen::line(&why));
    }
}

/// Only a failure to write is an error here: a lost backend shows in the outcome.
async fn pass_on(
    mut from: Reader,
    (console, to): (&dyn Console, Stream),
    control: &dyn Control,
) -> io::Result<()> {
    let mut chunk = bytes::BytesMut::new();
    loop {
        chunk.reserve(128 << 10);
        match tokio::io::AsyncReadExt::read_buf(&mut from, &mut chunk).await {
            Ok(0) => return Ok(()),
            Ok(_) => {}
            Err(why) => {
                let why = errand::Error::io("the end of the output is missing", &why);
                if why.kind() != errand::ErrorKind::Lost {
                    console.warn(why);
                }
                return Ok(());
            }
        }
        console
            .write_chunk(to, chunk.split().freeze())
            .await
            .inspect_err(|_| control.kill_tree())?;
    }
}
