//! The one path of every call: registry, arguments, policy, handler, result.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{CallRequest, Decision, Origin, Output, Shared, locked};
use crate::tool::Object;
use crate::{Call, Tool, ToolError, ToolResult};

/// A call that runs when awaited. Dropping it while it runs interrupts it.
#[must_use = "a call does nothing until it is awaited"]
pub struct PendingCall {
    call: Call,
    tool: String,
    arguments: Value,
    interrupt: CancellationToken,
}

impl PendingCall {
    pub(crate) fn new(session: Arc<Shared>, tool: &str, arguments: Value, origin: Origin) -> Self {
        let call = Call::new(session, origin);
        Self { call, tool: tool.to_owned(), arguments, interrupt: CancellationToken::new() }
    }

    /// Interrupts the call when `token` fires. It still gives a result, with the output so far.
    pub fn cancel_on(mut self, token: &CancellationToken) -> Self {
        self.interrupt = token.clone();
        self
    }

    /// Sends a command's or a script's output to `sender` as it comes, uncut. A slow receiver
    /// slows the process.
    pub fn stream_to(mut self, sender: mpsc::Sender<Output>) -> Self {
        self.call.live = Some(sender);
        self
    }

    async fn run(self) -> ToolResult {
        let Self { call, tool, arguments, interrupt } = self;
        let session = call.session.clone();
        let span = tracing::info_span!("call", tool, origin = ?call.origin);
        let started = Instant::now();
        let _interrupt_on_drop = call.cancel.clone().drop_guard();
        if interrupt.is_cancelled() {
            call.cancel.cancel();
        }
        // In a task, a handler can finish a write though its caller is gone, and can panic alone.
        let mut task =
            session.tasks.spawn(serve(call.clone(), tool, arguments).instrument(span.clone()));
        let joined = tokio::select! {
            joined = &mut task => joined,
            () = interrupt.cancelled() => {
                call.cancel.cancel();
                task.await
            }
        };
        let mut object = joined.unwrap_or_else(|why| {
            ToolError::new("failed", format!("The tool failed: {why}.")).into_object(Value::Null)
        });
        annotate(&mut object, &call);
        let failure = object.get("error_kind").and_then(Value::as_str);
        let ms = started.elapsed().as_micros() as f64 / 1000.0;
        tracing::info!(parent: &span, ms, failure, "finished");
        ToolResult::new(object)
    }
}

impl IntoFuture for PendingCall {
    type Output = ToolResult;
    type IntoFuture = BoxFuture<'static, ToolResult>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

async fn serve(call: Call, name: String, arguments: Value) -> Object {
    let tool = match find(&call, &name) {
        Ok(tool) => tool,
        Err(error) => return error.into_object(Value::Null),
    };
    attempt(&tool, &call, arguments).await.unwrap_or_else(|error| {
        let keys = (tool.failure_keys)(&error);
        error.into_object(keys)
    })
}

fn find<'a>(call: &'a Call, name: &str) -> Result<Cow<'a, Tool>, ToolError> {
    if call.origin == Origin::Script && name.contains('.') {
        return call.session.servers.tool(&call.session, name).map(Cow::Owned);
    }
    let reachable = |tool: &&Tool| call.origin == Origin::Direct || tool.in_scripts;
    let Some(tool) = call.session.tools.iter().find(|tool| tool.spec.name == name) else {
        let names: Vec<_> =
            call.session.offered().filter(reachable).map(|tool| &*tool.spec.name).collect();
        let message = format!("There is no tool `{name:.64}`. Use one of: {}.", names.join(", "));
        return Err(ToolError::new("unknown_tool", message));
    };
    if let Some(why) = call.session.why_withheld(tool) {
        let message = format!("`{name}` is not available: {}.", why.trim_end_matches('.'));
        return Err(ToolError::new("tool_disabled", message));
    }
    if !reachable(&tool) {
        return Err(ToolError::new(
            "refused",
            format!("A script cannot call `{name}`. Call it directly."),
        ));
    }
    Ok(Cow::Borrowed(tool))
}

async fn attempt(tool: &Tool, call: &Call, arguments: Value) -> Result<Object, ToolError> {
    let arguments = tool.accept(arguments, call)?;
    for policy in &call.session.policies {
        let request = CallRequest {
            tool: tool.spec.name.clone(),
            arguments: arguments.clone(),
            origin: call.origin,
        };
        if let Some(Decision::Deny(reason)) = call.cancel.run_until_cancelled(policy(request)).await
        {
            return Err(ToolError::new("denied", reason));
        }
    }
    if call.session.closing.is_cancelled() {
        return Err(ToolError::new("interrupted", "The session is closed. Open a new one."));
    }
    if call.cancel.is_cancelled() {
        return Err(ToolError::interrupted());
    }
    let running = (tool.handler)(arguments, call.clone());
    if tool.stops_itself {
        return running.await;
    }
    call.cancel.run_until_cancelled(running).await.unwrap_or_else(|| Err(ToolError::interrupted()))
}

/// Adds `notice` and `notifications`. What is meant for the model skips a script's calls.
fn annotate(object: &mut Object, call: &Call) {
    let mut notices = Vec::new();
    if call.origin == Origin::Direct {
        let undelivered = call.session.events.take_undelivered();
        notices = undelivered.notices;
        if !undelivered.notifications.is_empty() {
            object.insert("notifications".into(), Vec::from(undelivered.notifications).into());
        }
    }
    notices.append(&mut locked(&call.notices));
    if !notices.is_empty() {
        object.insert("notice".into(), notices.join(" ").into());
    }
}
