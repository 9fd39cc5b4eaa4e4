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

use crate::wire::{Held, Valve};

const INPUT_BUFFER: usize = 64 << 10;
/// What a piece of output costs to keep, besides its bytes.
const PIECE_OVERHEAD: usize = 128;
/// How long a program whose streams were all dropped has to end by itself.
const GRACE: Duration = Duration::from_secs(2);

/// The valve bounds what is queued.
type Output = UnboundedSender<io::Result<(Bytes, Held)>>;

/// Gives the streams of `channel`, and the work that serves them. That ends with the channel,
/// and tells whether the server closed it, which leaves the connection fit for another.
pub(crate) fn pump(
    channel: russh::Channel<Msg>,
    valve: Arc<Valve>,
    max_unread: usize,
    on_pty: bool,
) -> (Channel, impl Future<Output = bool>) {
    let (from_server, to_server) = channel.split();
    let to_server = Arc::new(to_server);
    let (stdin, input) = tokio::io::duplex(INPUT_BUFFER);
    let ((out, stdout), (err, stderr)) = (output(), output());
    let mut streams = Channel::new(Box::pin(stdin), stdout, stderr);
    if on_pty {
        streams.resize = Some(Box::new(Window(to_server.clone())));
    }
    valve.reset(max_unread);
    let work = async move {
        let abandoned = async {
            send(input, &to_server).await;
            tokio::join!(out.closed(), err.closed());
            // A terminal has no EOF: its program learns of the end only from the hang-up.
            if !on_pty {
                tokio::time::sleep(GRACE).await;
            }
        };
        let closed = tokio::select! {
            closed = receive(from_server, &valve, &out, &err) => closed,
            () = abandoned => false,
        };
        valve.reset(0);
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
    valve: &Arc<Valve>,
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
        let held = valve.hold(data.len() + PIECE_OVERHEAD);
        let _ = output.send(Ok((data, held)));
    };
    let _ = out.send(Err(io::Error::new(io::ErrorKind::ConnectionAborted, why)));
    false
}

struct Window(Arc<ChannelWriteHalf<Msg>>);

#[async_trait]
impl Resize for Window {
    async fn resize(&self, size: PtySize) -> Result<()> {
        let sent = self.0.window_change(size.cols.into(), size.rows.into(), 0, 0).await;
        sent.map_err(|_| Error::new(ErrorKind::Lost, "the SSH connection was lost"))
    }
}
