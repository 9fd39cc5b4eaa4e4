//! The connection to the client. It reads no further while too many requests are unanswered.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use errand::backend::{Reader, Writer};
use futures::stream::BoxStream;
use futures::{SinkExt, StreamExt};
use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ClientNotification, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::async_rw::JsonRpcMessageCodec;
use tokio::io::BufReader;
use tokio::sync::Mutex;
use tokio_util::codec::FramedWrite;

use super::lines::{self, Line};
use super::requests::Requests;

/// How long closing waits for the rest of a message to be written.
const LAST_FLUSH: Duration = Duration::from_secs(1);
/// A write buffer that grew past this is not kept.
const KEPT_BUFFER: usize = 64 << 10;

type Output = Arc<Mutex<FramedWrite<Writer, JsonRpcMessageCodec<ServerJsonRpcMessage>>>>;

pub struct Wire {
    /// A stream, since rmcp drops a `receive` whenever it has something else to do.
    messages: BoxStream<'static, ClientJsonRpcMessage>,
    output: Output,
    requests: Arc<Requests>,
}

impl Wire {
    pub fn new((input, output): (Reader, Writer), requests: Arc<Requests>) -> Self {
        let output = Output::new(FramedWrite::new(output, JsonRpcMessageCodec::default()).into());
        let state = (BufReader::new(input), output.clone(), requests.clone());
        let messages = futures::stream::unfold(state, |(mut input, output, requests)| async {
            loop {
                match lines::read(&mut input).await.ok()?? {
                    Line::Message(message, size) => {
                        record(&requests, &message, size).await;
                        return Some((message, (input, output, requests)));
                    }
                    Line::Refused(reply) => write(&output, reply).await.ok()?,
                    Line::Noise => {}
                }
            }
        });
        Self { messages: messages.fuse().boxed(), output, requests }
    }
}

async fn record(requests: &Requests, message: &ClientJsonRpcMessage, size: usize) {
    match message {
        JsonRpcMessage::Request(request) => requests.admit(&request.id, size).await,
        JsonRpcMessage::Notification(message) => {
            if let ClientNotification::CancelledNotification(cancelled) = &message.notification
                && let Some(id) = &cancelled.params.request_id
            {
                requests.cancel(id);
            }
        }
        JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => {}
    }
}

async fn write(output: &Output, message: ServerJsonRpcMessage) -> io::Result<()> {
    let mut output = output.lock().await;
    output.feed(message).await?;
    let is_large = output.write_buffer().capacity() > KEPT_BUFFER;
    output.flush().await?;
    if is_large {
        std::mem::take(output.write_buffer_mut());
    }
    Ok(())
}

impl Transport<RoleServer> for Wire {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let id = match &message {
            JsonRpcMessage::Response(response) => Some(response.id.clone()),
            JsonRpcMessage::Error(error) => error.id.clone(),
            JsonRpcMessage::Request(_) | JsonRpcMessage::Notification(_) => None,
        };
        let room = id.and_then(|id| self.requests.reply(id));
        let output = self.output.clone();
        async move {
            let _held_until_written = room;
            write(&output, message).await
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        let message = self.messages.next().await;
        if message.is_none() {
            self.requests.end_of_input();
        }
        message
    }

    async fn close(&mut self) -> io::Result<()> {
        // Drop the reader first: if it was writing a refusal, it holds the output's lock.
        self.messages = futures::stream::empty().boxed();
        let flush = async { self.output.lock().await.flush().await };
        Ok(tokio::time::timeout(LAST_FLUSH, flush).await??)
    }
}
