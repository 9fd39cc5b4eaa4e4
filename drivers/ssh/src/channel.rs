//! Turns an SSH channel into three byte streams.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use errand_core::{Channel, Error, ErrorKind, PtySize, Reader, Resize, Result};
use russh::client::Msg;
use russh::{ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::io::StreamReader;

use crate::wire::{Throttle, UnreadBytesGuard};

const INPUT_BUFFER: usize = 64 << 10;
/// The memory that a queued chunk of output takes, besides its bytes.
const PIECE_OVERHEAD: usize = 128;
/// How long a program whose streams were all dropped has to end by itself.
const GRACE: Duration = Duration::from_secs(2);

/// The channel is unbounded because the throttle already limits what is queued.
type Output = UnboundedSender<io::Result<(Bytes, UnreadBytesGuard)>>;

/// Returns the streams of `channel`, and a future that serves them until the channel ends. The
/// future yields true if the server closed the channel, in which case the connection is reusable.
pub(crate) fn pump(
    channel: russh::Channel<Msg>,
    throttle: Arc<Throttle>,
    max_unread: usize,
    on_pty: bool,
) -> (Channel, impl Future<Output = bool>) {
    let (from_server, to_server) = channel.split();
    let to_server = Arc::new(to_server);
    let (stdin, input) = tokio::io::duplex(INPUT_BUFFER);
    let ((out, stdout), (err, stderr)) = (output(), output());
    let mut streams = Channel::new(Box::pin(stdin), stdout, stderr);
    if on_pty {
        streams.resize = Some(Box::new(PtyResizer(to_server.clone())));
    }
    throttle.reset(max_unread);
    let work = async move {
        let abandoned = async {
            send(input, &to_server).await;
            tokio::join!(out.closed(), err.closed());
            // A terminal has no EOF, so its program only ends when the channel is closed.
            if !on_pty {
                tokio::time::sleep(GRACE).await;
            }
        };
        let closed = tokio::select! {
            closed = receive(from_server, &throttle, &out, &err) => closed,
            () = abandoned => false,
        };
        throttle.reset(0);
        closed
    };
    (streams, work)
}

fn output() -> (Output, Reader) {
    let (sender, mut receiver): (Output, _) = unbounded_channel();
    let pieces =
        futures::stream::poll_fn(move |cx| receiver.poll_recv(cx).map_ok(|(bytes, _held)| bytes));
    (sender, Box::pin(StreamReader::new(pieces)))
}

async fn send(mut input: DuplexStream, to_server: &ChannelWriteHalf<Msg>) {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(INPUT_BUFFER / 2);
        let more = input.read_buf(&mut buffer).await.is_ok_and(|size| size > 0);
        if !more || to_server.data_bytes(buffer.split()).await.is_err() {
            break;
        }
    }
    let _ = to_server.eof().await;
}

async fn receive(
    mut channel: ChannelReadHalf,
    throttle: &Arc<Throttle>,
    out: &Output,
    err: &Output,
) -> bool {
    let why = loop {
        let (output, data) = match channel.wait().await {
            Some(ChannelMsg::Data { data }) => (out, data),
            Some(ChannelMsg::ExtendedData { data, .. }) => (err, data),
            Some(ChannelMsg::Close) => return true,
            Some(ChannelMsg::Failure) => break "the SSH server refused to run a command",
            Some(_) => continue,
            None => break "the SSH connection was lost",
        };
        let held = throttle.hold(data.len() + PIECE_OVERHEAD);
        let _ = output.send(Ok((data, held)));
    };
    let _ = out.send(Err(io::Error::new(io::ErrorKind::ConnectionAborted, why)));
    false
}

struct PtyResizer(Arc<ChannelWriteHalf<Msg>>);

#[async_trait]
impl Resize for PtyResizer {
    async fn resize(&self, size: PtySize) -> Result<()> {
        let sent = self.0.window_change(size.cols.into(), size.rows.into(), 0, 0).await;
        sent.map_err(|_| Error::new(ErrorKind::Lost, "the SSH connection was lost"))
    }
}
