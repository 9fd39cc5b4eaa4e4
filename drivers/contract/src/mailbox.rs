//! How a process on a target calls the host: opaque requests, each with one reply.
//!
//! A mailbox lives in a [`RunDir`](crate::RunDir), in one of two forms. [`CLIENT`] speaks both.
//!
//! - **A Unix socket**, `rpc.sock`, on the host. Each message is a four-byte big-endian length
//!   and that many bytes. A connection carries one call at a time.
//! - **Files** in `rpc/`, elsewhere. A caller picks a name of digits and dashes, makes the FIFO
//!   `NAME.wake` and holds it open, publishes `NAME.req` by rename, and writes `NAME` and a
//!   newline to the FIFO `bell`. The relay takes the request away, publishes `NAME.res` by
//!   rename, and writes a byte to `NAME.wake`. It holds that FIFO open meanwhile, so the caller is
//!   woken even if the directory has been removed.
//!
//! An empty reply means that the request was refused, as one past [`MAX_REQUEST`] is.

use bytes::Bytes;
use tokio::sync::oneshot;

/// The source of a Python module whose `Mailbox(run_dir).call(request)` returns the reply.
pub const CLIENT: &str = include_str!("mailbox/client.py");

/// The most bytes in a request.
pub const MAX_REQUEST: usize = 16 << 20;

/// A request from a process. Dropping it sends the empty reply.
#[derive(Debug)]
#[non_exhaustive]
pub struct Letter {
    /// What the process sent. Nothing has checked it.
    pub request: Bytes,
    /// Where the reply goes.
    pub reply: oneshot::Sender<Bytes>,
}

impl Letter {
    /// A letter, and where its reply arrives.
    pub fn new(request: Bytes) -> (Self, oneshot::Receiver<Bytes>) {
        let (reply, answer) = oneshot::channel();
        (Self { request, reply }, answer)
    }
}
