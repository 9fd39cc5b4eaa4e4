//! The console of a wrapped program, which gets the signals and the Ctrl-Z that it would get in a shell.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use errand::CancellationToken;
use errand::backend::host::finish_commits;
use errand::backend::{PtySize, Reader, Signal, Writer, random_hex};
use futures::StreamExt;
use futures::channel::mpsc;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::io::StreamReader;

use crate::cli::console::{Console, ProcessConsole, RawMode, Stream};
use crate::cli::failure::Failure;
use crate::cli::screen::Screen;

pub struct Foreground {
    mark: String,
    /// The last bytes of the output so far, since the mark may be split between two pieces.
    tail: Mutex<Vec<u8>>,
    raw_mode: Arc<Mutex<Option<RawMode>>>,
    /// Where signals go, while the program runs.
    program: Arc<Mutex<Option<mpsc::UnboundedSender<Signal>>>>,
    /// Fires at a signal while no program runs, or at any signal after a TERM or HUP that the
    /// program ignored.
    interrupt: CancellationToken,
}

impl Foreground {
    pub fn new() -> io::Result<Self> {
        // The mark resets two random terminal modes. Terminals ignore unknown modes, so it need not
        // be removed from the output.
        let mode = || u16::from_str_radix(&random_hex(4), 16).unwrap_or(0) / 2 + 20_000;
        let (mark, (tail, raw_mode, program, interrupt)) =
            (format!("\x1b[?{};{}l", mode(), mode()), Default::default());
        let console = Self { mark, tail, raw_mode, program, interrupt };
        for passed in [Signal::Interrupt, Signal::Terminate, Signal::Hangup] {
            let mut signals = signal(SignalKind::from_raw(passed.number()))?;
            let (program, interrupt) = (console.program.clone(), console.interrupt.clone());
            tokio::spawn(async move {
                let mut was_signalled = false;
                while signals.recv().await.is_some() {
                    if interrupt.is_cancelled() {
                        finish_commits();
                        std::process::exit(130);
                    } else if was_signalled
                        || program
                            .lock()
                            .as_ref()
                            .is_none_or(|it| it.unbounded_send(passed).is_err())
                    {
                        interrupt.cancel();
                    }
                    // After SIGTERM or SIGHUP, the next signal interrupts errand. Ctrl-C does not
                    // have that effect, since agents give repeated presses their own meanings.
                    was_signalled = passed != Signal::Interrupt;
                }
            });
        }
        Ok(console)
    }

    /// Suspends errand because the program has stopped. When errand resumes, so does the program.
    fn stop_too(&self) {
        let was_raw = self.raw_mode.lock().take().is_some();
        let _ = process::kill_current_process_group(process::Signal::TSTP);
        *self.raw_mode.lock() = was_raw.then(RawMode::enter).flatten();
        // The window may have been resized while errand was stopped.
        let _ = process::kill_process(process::getpid(), process::Signal::WINCH);
        self.program.lock().iter().for_each(|it| _ = it.unbounded_send(Signal::Interrupt));
    }
}

#[async_trait]
impl Console for Foreground {
    fn write(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        ProcessConsole.write(stream, bytes)
    }

    async fn write_chunk(&self, stream: Stream, piece: Bytes) -> io::Result<()> {
        let has_stopped = {
            let (mut tail, mark) = (self.tail.lock(), self.mark.as_bytes());
            tail.extend_from_slice(&piece);
            let has_stopped = memchr::memmem::find(&tail, mark).is_some();
            *tail = tail[tail.len().saturating_sub(mark.len() - 1)..].into();
            has_stopped
        };
        ProcessConsole.write_chunk(stream, piece).await?;
        if has_stopped {
            self.stop_too();
        }
        Ok(())
    }

    /// Reads stdin only when data is ready, so that the reader can stop without consuming the
    /// answer to a later prompt.
    fn input(&self) -> Reader {
        let Ok((lifeline, ended)) = UnixStream::pair() else { return ProcessConsole.input() };
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
        std::thread::spawn(move || {
            let (stdin, mut buffer) = (io::stdin(), vec![0; 64 << 10]);
            loop {
                let mut both =
                    [PollFd::new(&ended, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
                let read = match poll(&mut both, None) {
                    Ok(_) if !both[0].revents().is_empty() => return,
                    ready => ready.and_then(|_| rustix::io::read(&stdin, &mut buffer)),
                };
                match read {
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    Ok(count @ 1..)
                        if sender
                            .blocking_send(io::Result::Ok(Bytes::copy_from_slice(&buffer[..count])))
                            .is_ok() => {}
                    _ => return,
                }
            }
        });
        Box::pin(StreamReader::new(futures::stream::poll_fn(move |context| {
            let _held = &lifeline;
            receiver.poll_recv(context)
        })))
    }

    fn pipes(&self) -> (Reader, Writer) {
        ProcessConsole.pipes()
    }

    fn interruption(&self) -> Result<CancellationToken, Failure> {
        Ok(self.interrupt.clone())
    }

    fn signals(&self) -> BoxStream<'static, Signal> {
        let (sender, receiver) = mpsc::unbounded();
        *self.program.lock() = Some(sender);
        receiver.boxed()
    }

    fn stop_mark(&self) -> Option<&str> {
        Some(&self.mark)
    }

    fn screen(&self) -> Screen {
        ProcessConsole.screen()
    }

    fn sizes(&self) -> io::Result<BoxStream<'static, PtySize>> {
        ProcessConsole.sizes()
    }

    fn raw_mode(&self) -> Box<dyn Send> {
        struct RawModeGuard(Arc<Mutex<Option<RawMode>>>);
        impl Drop for RawModeGuard {
            fn drop(&mut self) {
                self.0.lock().take();
            }
        }
        *self.raw_mode.lock() = RawMode::enter();
        Box::new(RawModeGuard(self.raw_mode.clone()))
    }
}
