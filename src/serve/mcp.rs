//! `errand mcp`: one session, served on a pair of streams.

// Newer MCP revisions drop log messages, but clients have no other way to get job events yet.
#![expect(deprecated)]

mod lines;
mod requests;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use errand::backend::{Reader, Writer};
use errand::{CancellationToken, Compact, Event, Image, Output, Session, ToolSpec};
use futures::StreamExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, LoggingLevel, LoggingMessageNotificationParam, MetaObject,
    PaginatedRequestParams, ProgressNotificationParam, ProgressToken, ProtocolVersion,
    ServerCapabilities, ServerConfig, SetLevelRequestParams, Tool, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, Peer, RoleServer, ServerHandler, ServiceExt};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::requests::Requests;
use self::wire::Wire;

/// Live output is sent at most this often. Each message has at most the last `MAX_PROGRESS` bytes.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PROGRESS: usize = 4096;

/// Claude Code shows a model only the start of a result over 50,000 characters, unless the tool
/// names a higher limit. This is the highest that it takes; errand's own limits cut first.
const RESULT_LIMIT: (&str, u32) = ("anthropic/maxResultSizeChars", 500_000);

/// A silent call still sends progress this often, since clients give up on one after a minute.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// How results are sent.
#[derive(Clone, Copy)]
pub enum Rendering {
    Json,
    Compact,
}

pub struct Server {
    session: Session,
    instructions: String,
    rendering: Rendering,
    /// Tracks and limits unanswered requests. `None` over HTTP, where the HTTP server limits them.
    requests: Option<Arc<Requests>>,
    /// Whether the client's log level is too high for job notifications.
    quiet: Arc<AtomicBool>,
}

/// Serves until the client leaves or `interrupt` fires.
pub async fn serve(
    session: &Session,
    instructions: String,
    rendering: Rendering,
    streams: (Reader, Writer),
    interrupt: CancellationToken,
) -> Result<(), String> {
    let mut events = session.events();
    let quiet = Arc::new(AtomicBool::new(false));
    let requests = Arc::new(Requests::new(session.clone()));
    let transport = Wire::new(streams, requests.clone());
    let server = Server {
        session: session.clone(),
        instructions,
        rendering,
        requests: Some(requests),
        quiet: quiet.clone(),
    };
    // The session may outlive this client, but the client's calls must end with it.
    let serving = interrupt.child_token();
    let _stop_calls = serving.clone().drop_guard();
    let running = match server.serve_with_ct(transport, serving).await {
        Ok(running) => running,
        Err(ServerInitializeError::ConnectionClosed(_) | ServerInitializeError::Cancelled) => {
            return Ok(());
        }
        Err(error) => return Err(format!("the MCP handshake failed: {error}")),
    };
    let peer = running.peer().clone();
    // From protocol 2026-07-28, a log message must belong to a request that asked for it. A job
    // outlives its request, so send no job events.
    if peer.peer_info().is_none_or(|it| it.protocol_version >= ProtocolVersion::V_2026_07_28) {
        events = futures::stream::empty().boxed();
    }
    let _logging = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Some(event) = events.next().await {
            if let (Event::Job(job), false) = (event, quiet.load(Ordering::Relaxed)) {
                let mut message = LoggingMessageNotificationParam::new(LoggingLevel::Notice, job);
                message.logger = Some("errand.jobs".into());
                // A failure is fine: the next tool result carries the notification too.
                let _ = peer.notify_logging_message(message).await;
            }
        }
    }));
    let ended = interrupt.run_until_cancelled(running.waiting()).await;
    ended.transpose().map(drop).map_err(|why| why.to_string())
}

/// The MCP handler for one client that connects over HTTP.
#[cfg(feature = "http")]
pub fn handler(session: Session) -> Server {
    let (instructions, quiet) = (session.instructions(), Arc::default());
    Server { session, instructions, rendering: Rendering::Json, requests: None, quiet }
}

/// A tool as MCP lists it.
pub fn listing(spec: ToolSpec) -> Tool {
    let limit = serde_json::Map::from_iter([(RESULT_LIMIT.0.into(), RESULT_LIMIT.1.into())]);
    Tool::new(spec.name, spec.description, spec.input_schema)
        .with_meta(MetaObject(limit))
        // Clients run a read-only tool without asking, and a URL can carry data out.
        .annotate(ToolAnnotations::new().read_only(spec.read_only && !spec.leaves_the_host))
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder().enable_logging().enable_tools().build();
        let mut config = ServerConfig::new(capabilities)
            .with_server_info(Implementation::new("errand", env!("CARGO_PKG_VERSION")));
        config.instructions = Some(self.instructions.clone());
        config
    }

    async fn set_level(
        &self,
        request: SetLevelRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        let wanted = matches!(
            request.level,
            LoggingLevel::Debug | LoggingLevel::Info | LoggingLevel::Notice
        );
        self.quiet.store(!wanted, Ordering::Relaxed);
        Ok(())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.session.tools().into_iter().map(listing).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if let Some(requests) = &self.requests {
            context.ct.run_until_cancelled(requests.take_turn(&context.id, &request.name)).await;
        }
        let call = self
            .session
            .call(&request.name, request.arguments.unwrap_or_default())
            .cancel_on(&context.ct);
        let result = match context.meta.get_progress_token() {
            Some(token) => {
                let (sender, receiver) = mpsc::channel(4);
                tokio::join!(
                    call.stream_to(sender).into_future(),
                    report(receiver, token, &context.peer)
                )
                .0
            }
            None => call.await,
        };
        let block = |image: &Image| {
            ContentBlock::image(BASE64_STANDARD.encode(image.data()), image.media_type())
        };
        let images: Vec<_> = result.images().iter().map(block).collect();
        let (has_error, mut result) = (result.is_error(), result.into_json());
        self.requests.iter().for_each(|it| it.finish(&context.id, &request.name, &mut result));
        let mut reply = match self.rendering {
            Rendering::Json if has_error => CallToolResult::structured_error(result),
            Rendering::Json => CallToolResult::structured(result),
            Rendering::Compact => {
                let Compact { text, is_error, .. } = Compact::of(&request.name, &result);
                let build = if is_error { CallToolResult::error } else { CallToolResult::success };
                build(vec![ContentBlock::text(text)])
            }
        };
        // Some clients give a model only the structured part, if there is one.
        reply.structured_content.take_if(|_| !images.is_empty());
        reply.content.extend(images);
        Ok(reply.into())
    }
}

/// Sends live output as progress notifications. The progress number is the count of bytes so far,
/// and the message is the newest output.
async fn report(
    mut receiver: mpsc::Receiver<Output>,
    token: ProgressToken,
    peer: &Peer<RoleServer>,
) {
    let (mut total, mut pending, mut due) = (0, Vec::new(), Instant::now());
    let mut beats = 0.0;
    loop {
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(due + HEARTBEAT), if pending.is_empty() => {
                // MCP requires the number to rise each time, so add a growing fraction of a byte.
                beats += 1.0;
                let number = total as f64 + beats / (beats + 1000.0);
                let _ = peer.notify_progress(ProgressNotificationParam::new(token.clone(), number)).await;
                due = Instant::now();
            }
            () = tokio::time::sleep_until(due), if !pending.is_empty() => {
                let mut progress = ProgressNotificationParam::new(token.clone(), total as f64);
                progress.message = Some(String::from_utf8_lossy(&std::mem::take(&mut pending)).into_owned());
                // The result has the output in any case.
                let _ = peer.notify_progress(progress).await;
                due = Instant::now() + PROGRESS_INTERVAL;
            }
            output = receiver.recv() => match output {
                Some(Output::Stdout(bytes) | Output::Stderr(bytes)) => {
                    total += bytes.len();
                    pending.extend_from_slice(&bytes);
                    pending.drain(..pending.len().saturating_sub(MAX_PROGRESS));
                }
                Some(_) => {}
                None => return,
            },
        }
    }
}
