//! `errand exec`.

use std::io;
use std::time::Duration;

use errand::backend::{Control, ExecRequest, Exit, PtySize, Reader, Stdin};
use errand::{Event, Session};
use futures::{FutureExt, StreamExt};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use super::failure::{Failure, Outcome, exit_code, warn};

/// The exit code for a failure of errand itself, the same as for `env` and `docker run`.
const FAILED: u8 = 125;
/// The exit code after `--timeout`, the same as for `timeout`.
const TIMED_OUT: u8 = 124;

#[derive(clap::Args, Default)]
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

pub async fn run(session: &Session, options: Options) -> Outcome {
    let interrupt = super::interruption()?;
    // Before the size is read, so that a resize while the backend starts is not lost.
    let mut resized = signal(SignalKind::window_change())?;
    let mut events = session.events();
    let mut request = ExecRequest::new(options.command);
    request.stdin = Stdin::Piped;
    if options.tty {
        request.pty = Some(terminal_size());
        request.env.push(("TERM".into(), std::env::var("TERM").unwrap_or_else(|_| "xterm".into())));
    }
    request.env.extend(options.env);
    (request.cwd, request.timeout) = (options.cwd, options.timeout);
    let other = options.user.map(|user| session.as_user(user));
    let starting = match &other {
        Some(other) => other.exec(request).boxed(),
        None => session.exec(request).boxed(),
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
    session.backend().await?.facts().notices.iter().for_each(warn);
    let raw_mode = options.tty.then(RawMode::enter).flatten();
    if let Some(mut stdin) = process.stdin {
        tokio::spawn(async move {
            // The program need not read all of its input.
            let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut stdin).await;
            let _ = stdin.shutdown().await;
        });
    }
    let control = &*process.control;
    let supervising = async {
        loop {
            tokio::select! {
                outcome = control.wait() => return outcome,
                () = interrupt.cancelled() => {
                    control.kill_tree();
                    return control.wait().await;
                }
                _ = resized.recv(), if options.tty => drop(control.resize(terminal_size()).await),
            }
        }
    };
    let (outcome, stdout, stderr) = tokio::join!(
        supervising,
        pass_on(process.stdout, tokio::io::stdout(), control),
        pass_on(process.stderr, tokio::io::stderr(), control),
    );
    drop(raw_mode);
    while let Some(Some(event)) = events.next().now_or_never() {
        if let Event::Refusal(why) = event {
            warn(why);
        }
    }
    stdout.and(stderr)?;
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

/// Only a failure to write is an error here: a lost backend shows in the outcome.
async fn pass_on(
    mut from: Reader,
    mut to: impl AsyncWrite + Unpin,
    control: &dyn Control,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(128 << 10);
    loop {
        match tokio::io::AsyncReadExt::read_buf(&mut from, &mut chunk).await {
            Ok(0) => return Ok(()),
            Ok(_) => {}
            Err(why) => {
                let why = errand::Error::io("the end of the output is missing", &why);
                if why.kind() != errand::ErrorKind::Lost {
                    super::failure::warn(why);
                }
                return Ok(());
            }
        }
        to.write_all(&chunk).await.and(to.flush().await).inspect_err(|_| control.kill_tree())?;
        chunk.clear();
    }
}

fn terminal_size() -> PtySize {
    match termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout())) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            PtySize { rows: size.ws_row, cols: size.ws_col }
        }
        _ => PtySize { rows: 24, cols: 80 },
    }
}

/// While it lives, every key goes to the program, Ctrl-C too.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let saved = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
