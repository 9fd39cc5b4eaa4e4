//! The streams, the terminal and the signals of whoever gave a command. In a named session, that is
//! another process.

use std::fmt::Display;
use std::io::{self, Write};

use async_trait::async_trait;
use bytes::Bytes;
use errand::CancellationToken;
use errand::backend::{PtySize, Reader, Signal, Writer};
use futures::StreamExt;
use futures::stream::BoxStream;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use super::failure::Failure;
use super::screen::Screen;

#[derive(Clone, Copy)]
pub enum Stream {
    Out,
    Errors,
}

#[async_trait]
pub trait Console: Send + Sync {
    /// Writes output that is already in memory.
    fn write(&self, stream: Stream, bytes: &[u8]) -> io::Result<()>;

    /// Writes one piece of a stream, and waits until the reader has room for it.
    async fn write_chunk(&self, stream: Stream, piece: Bytes) -> io::Result<()>;

    /// Returns stdin. Nothing is read from it until this is called.
    fn input(&self) -> Reader;

    /// Returns stdin and stdout for a long-running protocol, such as MCP.
    fn pipes(&self) -> (Reader, Writer);

    /// Fires at Ctrl-C.
    fn interruption(&self) -> Result<CancellationToken, Failure>;

    /// The signals to forward to a program that has just started. By default there are none, and
    /// Ctrl-C ends the program.
    fn signals(&self) -> BoxStream<'static, Signal> {
        futures::stream::empty().boxed()
    }

    /// The marker that is to appear in a program's output when Ctrl-Z stops the program. `None` if
    /// this console cannot stop along with it.
    fn stop_mark(&self) -> Option<&str> {
        None
    }

    /// Whether nobody is left to read a result.
    fn is_gone(&self) -> bool {
        false
    }

    fn screen(&self) -> Screen;

    /// The terminal's size now, and after each change.
    fn sizes(&self) -> io::Result<BoxStream<'static, PtySize>>;

    /// Puts the terminal in raw mode until the result is dropped. Every key then goes to the
    /// program, including Ctrl-C.
    fn raw_mode(&self) -> Box<dyn Send>;
}

impl dyn Console + '_ {
    /// Writes a line of data.
    pub fn print(&self, line: impl Display) -> io::Result<()> {
        self.write(Stream::Out, format!("{line}\n").as_bytes())
    }

    /// Writes a line to stderr, and ignores a failure.
    pub fn eprint(&self, line: impl Display) {
        let _ = self.write(Stream::Errors, format!("{line}\n").as_bytes());
    }

    pub fn warn(&self, message: impl Display) {
        self.eprint(format_args!("errand: warning: {message}"));
    }
}

pub fn warn(message: impl Display) {
    (&ProcessConsole as &dyn Console).warn(message);
}

/// The console of this process.
pub struct ProcessConsole;

#[async_trait]
impl Console for ProcessConsole {
    fn write(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        match stream {
            Stream::Out => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Stream::Errors => io::stderr().write_all(bytes),
        }
    }

    async fn write_chunk(&self, stream: Stream, piece: Bytes) -> io::Result<()> {
        tokio::task::spawn_blocking(move || Self.write(stream, &piece)).await?
    }

    fn input(&self) -> Reader {
        let is_terminal = termios::isatty(io::stdin());
        let pieces = futures::stream::try_unfold((), move |()| async move {
            match tokio::task::spawn_blocking(read_stdin).await? {
                Ok(piece) => Ok((!piece.is_empty()).then_some((piece, ()))),
                // A read from a terminal fails after a hangup. Treat that as EOF.
                Err(_) if is_terminal => Ok(None),
                Err(why) => Err(why),
            }
        });
        Box::pin(tokio_util::io::StreamReader::new(pieces))
    }

    fn pipes(&self) -> (Reader, Writer) {
        let (input, output) = rmcp::transport::io::stdio_pipes();
        (Box::pin(input), Box::pin(output))
    }

    fn interruption(&self) -> Result<CancellationToken, Failure> {
        super::interruption()
    }

    fn screen(&self) -> Screen {
        Screen::of_stdout()
    }

    fn sizes(&self) -> io::Result<BoxStream<'static, PtySize>> {
        let mut changes = signal(SignalKind::window_change())?;
        let changes = futures::stream::poll_fn(move |context| changes.poll_recv(context));
        Ok(futures::stream::iter([()]).chain(changes).map(|()| terminal_size()).boxed())
    }

    fn raw_mode(&self) -> Box<dyn Send> {
        Box::new(RawMode::enter())
    }
}

/// Blocks until stdin has data, even if a process that shares it has made it non-blocking.
fn read_stdin() -> io::Result<Bytes> {
    let (stdin, mut piece) = (io::stdin(), Vec::with_capacity(128 << 10));
    loop {
        match rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut piece)) {
            // `nohup` leaves a stdin that is open only for writing.
            Ok(_) | Err(Errno::BADF) => return Ok(piece.into()),
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None)
            }
            Err(why) => return Err(why.into()),
        }
    }
}

/// The failure to report when a program was killed because reading its input failed.
pub fn unreadable_input(why: &io::Error) -> Failure {
    let why = errand::Error::io("cannot read stdin", why);
    Failure::new(format!("{why}, so the program was ended before it could take that for the end"))
}

pub fn terminal_size() -> PtySize {
    match termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout())) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            PtySize { rows: size.ws_row, cols: size.ws_col }
        }
        _ => PtySize { rows: 24, cols: 80 },
    }
}

pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> Option<Self> {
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
