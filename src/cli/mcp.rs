//! `errand mcp`: one session, served on stdio.

// Newer revisions of MCP drop log messages, but today's clients have no other way to hear of a job.
#![expect(deprecated)]

mod unreadable;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use errand::{Event, Output, Session, ToolSpec};
use futures::StreamExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, CustomRequest, CustomResult,
    ErrorCode, Implementation, ListToolsResult, LoggingLevel, LoggingMessageNotificationParam,
    PaginatedRequestParams, ProgressNotificationParam, ProgressToken, ServerCapabilities,
    ServerConfig, SetLevelRequestParams, Tool, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, Peer, RoleServer, ServerHandler, ServiceExt};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::failure::{Failure, Outcome};

/// Live output goes out at most this often, and only this much of its end each time.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PROGRESS: usize = 4096;

struct Server {
    session: Session,
    /// Whether the client wants only messages that are graver than a job's.
    quiet: Arc<AtomicBool>,
}

pub async fn serve(session: &Session) -> Outcome {
    let interrupt = crate::interruption()?;
    let mut events = session.events();
    let quiet = Arc::new(AtomicBool::new(false));
    let server = Server { session: session.clone(), quiet: quiet.clone() };
    let (input, output) = rmcp::transport::io::stdio_pipes();
    let transport = (unreadable::replaced(input), output);
    let running = match server.serve_with_ct(transport, interrupt.child_token()).await {
        Ok(running) => running,
        Err(ServerInitializeError::ConnectionClosed(_) | ServerInitializeError::Cancelled) => {
            return Ok(ExitCode::SUCCESS);
        }
        Err(error) => return Err(Failure::new(format!("the MCP handshake failed: {error}"))),
    };
    let peer = running.peer().clone();
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            if let (Event::Job(job), false) = (event, quiet.load(Ordering::Relaxed)) {
                let mut message = LoggingMessageNotificationParam::new(LoggingLevel::Notice, job);
                message.logger = Some("errand.jobs".into());
                // The next result carries it too.
                let _ = peer.notify_logging_message(message).await;
            }
        }
    });
    interrupt.run_until_cancelled(running.waiting()).await.transpose().map_err(Failure::new)?;
    Ok(ExitCode::SUCCESS)
}

/// A tool as MCP lists it.
pub fn listing(spec: ToolSpec) -> Tool {
    Tool::new(spec.name, spec.description, spec.input_schema)
        .annotate(ToolAnnotations::new().read_only(spec.read_only))
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder().enable_logging().enable_tools().build();
        ServerConfig::new(capabilities)
            .with_server_info(Implementation::new("errand", env!("CARGO_PKG_VERSION")))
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

    async fn on_custom_request(
        &self,
        request: CustomRequest,
        _: RequestContext<RoleServer>,
    ) -> Result<CustomResult, ErrorData> {
        let params = request.params.filter(|_| request.method == unreadable::METHOD);
        Err(match params.as_ref().and_then(|params| params["why"].as_str()) {
            Some(why) => ErrorData::parse_error(
                format!(
                    "Nothing ran: the request cannot be read ({why}). Send valid Unicode, and JSON that is nested less than 128 deep."
                ),
                None,
            ),
            None => ErrorData::new(ErrorCode::METHOD_NOT_FOUND, request.method, None),
        })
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
        let build = if result.is_error() {
            CallToolResult::structured_error
        } else {
            CallToolResult::structured
        };
        Ok(build(result.into_json()).into())
    }
}

/// Sends live output as progress. The number is the bytes so far, and the message the newest.
async fn report(
    mut receiver: mpsc::Receiver<Output>,
    token: ProgressToken,
    peer: &Peer<RoleServer>,
) {
    let (mut total, mut pending, mut due) = (0, Vec::new(), Instant::now());
    loop {
        tokio::select! {
            biased;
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
