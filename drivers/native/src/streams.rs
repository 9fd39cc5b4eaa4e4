//! Copies data between a process's pipes or terminal and the streams of its handle.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use errand_contract::{PtySize, Reader, Stderr, Stdin, Writer};
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cleaner::detached;
use crate::pty;

const CHUNK: usize = 64 << 10;

/// How long after the process exits its descendants' output is still read.
const GRACE: Duration = Duration::from_millis(50);

/// The most that is read after the exit: all that the largest pipe can hold.
const MAX_TAIL: usize = 1 << 20;

/// Errand's end of a pipe or a terminal.
pub(crate) struct End {
    fd: AsyncFd<OwnedFd>,
    /// Set once `cat` has the descriptor, which makes it blocking. Nothing may write to it then.
    given_away: Mutex<bool>,
}

impl End {
    #[allow(deprecated, reason = "`AsyncFd::new` is sound for an `OwnedFd`")]
    pub(crate) fn new(fd: impl Into<OwnedFd>) -> io::Result<Arc<Self>> {
        let fd = fd.into();
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Arc::new(Self { fd: AsyncFd::new(fd)?, given_away: Mutex::new(false) }))
    }

    pub(crate) fn fd(&self) -> &OwnedFd {
        self.fd.get_ref()
    }

    fn read_now(&self, into: &mut Vec<u8>) -> io::Result<usize> {
        into.reserve(CHUNK);
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(self.fd(), spare_capacity(into)))?)
    }

    /// Appends the next chunk. Returns false at EOF, which a terminal reports as an error.
    pub(crate) async fn read(&self, into: &mut Vec<u8>) -> bool {
        let count = self.fd.async_io(Interest::READABLE, |_| self.read_now(into)).await;
        count.is_ok_and(|count| count > 0)
    }

    pub(crate) async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            let mut ready = self.fd.writable().await?;
            let given_away = self.given_away.lock();
            // A terminal that has hung up still polls as writable, but accepts no data.
            if *given_away || ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(count) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                return count;
            }
        }
    }

    pub(crate) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes).await?..];
        }
        Ok(())
    }

    /// Reads what is left after the exit. Returns whether a descendant may still hold the other
    /// end.
    pub(crate) async fn read_tail(&self, tail: &mut Vec<u8>) -> bool {
        let to_the_end = async {
            while tail.len() < MAX_TAIL {
                if !self.read(tail).await {
                    return false;
                }
            }
            true
        };
        if let Ok(held) = tokio::time::timeout(GRACE, to_the_end).await {
            return held;
        }
        // On a busy machine `GRACE` can pass before tokio has polled the pipe, so read it directly.
        while tail.len() < MAX_TAIL {
            match self.read_now(tail) {
                Ok(0) => return false,
                Ok(_) => {}
                Err(why) => return why.kind() == io::ErrorKind::WouldBlock,
            }
        }
        true
    }

    /// Hands the descriptor to a `cat` that outlives errand, so that leftovers get no SIGPIPE.
    fn hand_to_cat(&self) -> io::Result<()> {
        *self.given_away.lock() = true;
        rustix::io::ioctl_fionbio(self.fd(), false)?;
        let mut cat = detached("cat").stdin(self.fd().try_clone()?).spawn()?;
        tokio::spawn(async move { cat.wait().await });
        Ok(())
    }
}

/// Errand's ends of a process's standard streams.
pub(crate) struct Ends {
    pub stdin: Option<Arc<End>>,
    pub stdout: Arc<End>,
    pub stderr: Option<Arc<End>>,
}

impl Ends {
    /// Opens the pipes or the terminal. Returns errand's ends, and the process's stdin, stdout and
    /// stderr.
    pub(crate) fn open(
        terminal: Option<PtySize>,
        stdin: Stdin,
        stderr: Stderr,
    ) -> io::Result<(Self, [OwnedFd; 3])> {
        if let Some(size) = terminal {
            let (master, slave) = pty::open(size)?;
            let master = End::new(master)?;
            let ours = Self { stdin: Some(master.clone()), stdout: master, stderr: None };
            return Ok((ours, [slave.try_clone()?, slave.try_clone()?, slave]));
        }
        let (stdin, input) = match stdin {
            Stdin::Null => (None, File::open("/dev/null")?.into()),
            Stdin::Piped => {
                let (theirs, ours) = io::pipe()?;
                (Some(End::new(ours)?), theirs.into())
            }
        };
        let (stdout, output) = io::pipe()?;
        let (stderr, errors) = match stderr {
            Stderr::Merged => (None, output.try_clone()?),
            Stderr::Separate => {
                let (ours, theirs) = io::pipe()?;
                (Some(End::new(ours)?), theirs)
            }
        };
        Ok((
            Self { stdin, stdout: End::new(stdout)?, stderr },
            [input, output.into(), errors.into()],
        ))
    }
}

/// Returns a reader of `end`. The task that feeds it ends soon after `exited`, whether or not
/// anyone reads.
pub(crate) fn output(end: Arc<End>, exited: CancellationToken, tasks: &TaskTracker) -> Reader {
    let (sender, mut receiver) = mpsc::channel::<Bytes>(3);
    let place_for_tail = sender.clone().try_reserve_owned();
    tasks.spawn(async move {
        let mut buffer = Vec::new();
        let until_the_end = async {
            loop {
                // This fails if the reader is gone, and the output is then discarded.
                let place = sender.reserve().await;
                if !end.read(&mut buffer).await {
                    return;
                }
                if let Ok(place) = place {
                    place.send(Bytes::copy_from_slice(&buffer));
                }
                buffer.clear();
            }
        };
        if exited.run_until_cancelled(until_the_end).await.is_some() {
            drop((sender, place_for_tail));
            // Keep `end` open, or a process that only closed its terminal would get SIGHUP.
            return exited.cancelled().await;
        }
        if end.read_tail(&mut buffer).await
            && let Err(why) = end.hand_to_cat()
        {
            tracing::warn!("cannot start cat, so a leftover process may get SIGPIPE: {why}");
        }
        if let Ok(place) = place_for_tail {
            place.send(Bytes::copy_from_slice(&buffer));
        }
    });
    let chunks = futures::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|chunk| chunk.map(io::Result::Ok))
    });
    Box::pin(StreamReader::new(chunks))
}

/// Returns a writer to `end`. Writes fail once the process has exited or closed its input.
pub(crate) fn input(end: Arc<End>, exited: CancellationToken) -> Writer {
    let (writer, mut source) = tokio::io::duplex(CHUNK);
    tokio::spawn(exited.run_until_cancelled_owned(async move {
        let mut buffer = Vec::with_capacity(CHUNK);
        while source.read_buf(&mut buffer).await? > 0 {
            end.write_all(&buffer).await?;
            buffer.clear();
        }
        if rustix::termios::isatty(end.fd()) {
            end.write_all(&[pty::eof_key(end.fd())]).await?;
        }
        io::Result::Ok(())
    }));
    Box::pin(writer)
}
