//! A program's streams, over the WebSocket of an exec.
//!
//! kube's own loop serves both directions in turn, and so deadlocks when both are full.

use std::time::Duration;

use async_trait::async_trait;
use errand_core::{Channel, Error, ErrorKind, PtySize, Resize, Result};
use futures::{Sink, SinkExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::core::Status;
use kube::{Client, Resource};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::cluster::Namespace;
use crate::manifest::CONTAINER;

/// The first byte of a message names its stream.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;

const BUFFER: usize = 128 << 10;
const PIECE: usize = 32 << 10;
/// Load balancers drop a connection that is quiet for a minute.
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// How long a silent program whose output was dropped has to read its input and end.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) async fn spawn(
    namespace: &Namespace,
    pod: &str,
    argv: &[String],
    pty: Option<PtySize>,
) -> Result<Channel> {
    let params = AttachParams::default()
        .container(CONTAINER)
        .stdin(true)
        .stderr(pty.is_none())
        .tty(pty.is_some());
    let connect = |client: Client| async move {
        let pods = kube::core::Request::new(Pod::url_path(&(), Some(&namespace.name)));
        let request = pods.exec(pod, argv, &params).map_err(kube::Error::BuildRequest)?;
        client.connect(request).await
    };
    let connection = namespace.call(&format!("run a command in the pod {pod}"), connect).await;
    let connection = connection.map_err(|error| match error.kind() {
        ErrorKind::Permission => error,
        ErrorKind::NotFound => Error::new(ErrorKind::Lost, format!("the pod {pod} was deleted")),
        _ => Error::new(ErrorKind::Lost, error.to_string()),
    })?;
    if !connection.supports_stream_close() {
        let why = format!(
            "the server of {namespace} cannot end a command's input: use Kubernetes 1.30 or later"
        );
        return Err(Error::new(ErrorKind::Unsupported, why));
    }
    let (to_pod, from_pod) = connection.into_stream().split();
    let pipe = || tokio::io::duplex(BUFFER);
    let ((stdin, input), (out, stdout), (err, stderr)) = (pipe(), pipe(), pipe());
    let (window, sizes) = watch::channel(pty);
    let mut channel = Channel::new(Box::pin(stdin), Box::pin(stdout), Box::pin(stderr));
    if pty.is_some() {
        channel.resize = Some(Box::new(Window(window)));
    }
    tokio::spawn(async move {
        let receiving = receive(from_pod, out, err);
        tokio::pin!(receiving);
        tokio::select! {
            () = &mut receiving => {}
            _ = send(to_pod, input, sizes) => receiving.await,
        }
    });
    Ok(channel)
}

/// Sends input, terminal sizes and pings to the pod, until the socket fails.
async fn send(
    mut to_pod: impl Sink<Message, Error = tungstenite::Error> + Unpin,
    mut input: DuplexStream,
    mut sizes: watch::Receiver<Option<PtySize>>,
) -> tungstenite::Result<()> {
    let mut buffer = vec![STDIN; 1 + PIECE];
    let mut input_open = true;
    sizes.mark_changed();
    loop {
        let message = tokio::select! {
            biased;
            Ok(()) = sizes.changed() => {
                let Some(PtySize { rows, cols }) = *sizes.borrow() else { continue };
                let size = serde_json::json!({"Width": cols, "Height": rows}).to_string();
                Message::binary([&[RESIZE], size.as_bytes()].concat())
            }
            read = input.read(&mut buffer[1..]), if input_open => match read {
                Ok(size @ 1..) => Message::binary(buffer[..=size].to_vec()),
                _ => {
                    input_open = false;
                    Message::binary(vec![CLOSE, STDIN])
                }
            },
            () = tokio::time::sleep(PING_INTERVAL) => Message::Ping(Default::default()),
        };
        to_pod.send(message).await?;
    }
}

/// Passes on the pod's output until the program ends, the socket fails, or nobody reads either
/// stream.
async fn receive(
    mut from_pod: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut out: DuplexStream,
    mut err: DuplexStream,
) {
    loop {
        // Nothing is ever written back, so a read ends only when the other end is dropped.
        let abandoned = async {
            let _ = tokio::join!(out.read_u8(), err.read_u8());
            tokio::time::sleep(GRACE).await;
        };
        let message = tokio::select! {
            biased;
            message = from_pod.next() => message,
            () = abandoned => None,
        };
        let bytes = match message {
            Some(Ok(Message::Binary(bytes))) => bytes,
            Some(Ok(_)) => continue,
            _ => return,
        };
        // A write to a stream that was dropped fails, and the bytes are discarded.
        let _ = match &bytes[..] {
            [STDOUT, data @ ..] => out.write_all(data).await,
            [STDERR, data @ ..] => err.write_all(data).await,
            [STATUS, status @ ..] if !status.is_empty() => {
                let status = serde_json::from_slice::<Status>(status).unwrap_or_default();
                if status.is_failure() && status.reason != "NonZeroExitCode" {
                    let _ = err.write_all(status.message.as_bytes()).await;
                }
                return;
            }
            _ => Ok(()),
        };
    }
}

struct Window(watch::Sender<Option<PtySize>>);

#[async_trait]
impl Resize for Window {
    async fn resize(&self, size: PtySize) -> Result<()> {
        self.0.send_replace(Some(size));
        Ok(())
    }
}
