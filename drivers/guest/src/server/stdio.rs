//! The guest's stdin and stdout, which may be pipes or sockets.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Once};

use bytes::BytesMut;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::wire::Outbox;
use crate::wire::frame::MAX_DATA;

/// One of the two streams.
struct Pipe {
    fd: AsyncFd<OwnedFd>,
    widened: Once,
}

impl Pipe {
    #[allow(deprecated, reason = "`AsyncFd::with_interest` is sound for an `OwnedFd`")]
    fn new(stream: impl AsFd, interest: Interest) -> io::Result<Self> {
        let fd = AsyncFd::with_interest(stream.as_fd().try_clone_to_owned()?, interest)?;
        Ok(Self { fd, widened: Once::new() })
    }

    /// A full data frame does not fit a pipe of the default size. Large pipes count against a
    /// user's quota, so a pipe is enlarged only once bulk data flows.
    fn note_transfer(&self, bytes: usize) {
        if bytes >= MAX_DATA {
            self.widened.call_once(|| {
                #[cfg(target_os = "linux")]
                let _ = rustix::pipe::fcntl_setpipe_size(&self.fd, 512 << 10);
            });
        }
    }
}

pub(super) struct Input {
    pipe: Pipe,
    /// The read buffer. It is reused, and only the pages that a read fills take memory.
    piece: Vec<u8>,
}

impl Input {
    pub fn new() -> io::Result<Self> {
        let pipe = Pipe::new(io::stdin(), Interest::READABLE)?;
        Ok(Self { pipe, piece: Vec::with_capacity(4 * MAX_DATA) })
    }

    /// Appends what has arrived, and returns its size. The descriptor is left in blocking mode,
    /// since other programs share it and read it after the guest.
    pub async fn read(&mut self, buffer: &mut BytesMut) -> io::Result<usize> {
        let Self { pipe, piece } = self;
        piece.clear();
        let read = |fd: &OwnedFd| {
            if poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default()))? == 0 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Ok(rustix::io::read(fd, rustix::buffer::spare_capacity(piece))?)
        };
        let count = pipe.fd.async_io(Interest::READABLE, read).await?;
        pipe.note_transfer(count);
        buffer.extend_from_slice(piece);
        Ok(count)
    }
}

pub(super) struct Output(Pipe);

impl Output {
    pub fn new() -> io::Result<Self> {
        rustix::io::ioctl_fionbio(io::stdout(), true)?;
        Pipe::new(io::stdout(), Interest::WRITABLE).map(Self)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        self.0.note_transfer(bytes.len());
        while !bytes.is_empty() {
            let write = |fd: &OwnedFd| Ok(rustix::io::write(fd, bytes)?);
            bytes = &bytes[self.0.fd.async_io(Interest::WRITABLE, write).await?..];
        }
        Ok(())
    }

    /// Writes the outbox's frames until it is closed.
    pub async fn carry(self, outbox: Arc<Outbox>) -> io::Result<()> {
        let mut written = Vec::new();
        while let Some(batch) = outbox.next_batch(written).await {
            self.write_all(&batch).await?;
            written = batch;
        }
        Ok(())
    }
}
