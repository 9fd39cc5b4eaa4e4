//! `errand exec`.

use std::io;

use errand::Session;
use errand::backend::{Control, ExecRequest, Exit, PtySize, Reader, Stdin};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use super::failure::{Failure, Outcome, exit_code, warn};

/// The exit code for a failure of errand itself, the same as for `env` and `docker run`.
const FAILED: u8 = 125;

#[derive(clap::Args)]
pub struct Options {
    /// Give it a terminal: `errand exec --tty -- bash` is an interactive shell
    #[arg(short, long)]
    tty: bool,
    /// The program and its arguments. For pipes and the like, run `sh -c '…'`
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

pub async fn run(session: &Session, options: Options) -> Outcome {
    let interrupt = super::interruption()?;
    // Before the size is read, so that a resize while the backend starts is not lost.
    let mut resized = signal(SignalKind::window_change())?;
    let mut request = ExecRequest::new(options.command);
    request.stdin = Stdin::Piped;
    if options.tty {
        request.pty = Some(terminal_size());
        request.env.push(("TERM".into(), std::env::var("TERM").unwrap_or_else(|_| "xterm".into())));
    }
    let Some(started) = interrupt.run_until_cancelled(session.exec(request)).await else {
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
    stdout.and(stderr)?;
    match outcome.exit {
        _ if interrupt.is_cancelled() => Ok(130.into()),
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
