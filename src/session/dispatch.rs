//! The path that every call takes: registry, target, audit log, arguments, policy, checkpoint,
//! handler, result.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::routing::Route;
use super::targets::{self, Configured};
use super::{CallRequest, Decision, Shared, call_checkpoints};
use crate::targets::scripts::LOOKUP;
use crate::targets::{Context, Secrets};
use crate::tool::{Object, Registry, Routing, unquoted};
use crate::{Call, Origin, Output, Tool, ToolError, ToolResult};

/// A call that runs when awaited. Dropping it while it runs interrupts it.
#[must_use = "a call does nothing until it is awaited"]
pub struct PendingCall {
    session: Arc<Shared>,
    /// The target to use if the call names none.
    own: Arc<Configured>,
    call: Call,
    tool: String,
    arguments: Value,
    interrupt: CancellationToken,
}

impl PendingCall {
    pub(super) fn new(
        session: Arc<Shared>,
        own: Arc<Configured>,
        tool: &str,
        arguments: Value,
        origin: Origin,
    ) -> Self {
        let secrets = if origin == Origin::Script { Secrets::Hidden } else { Secrets::Shown };
        let context = Context::new(session.closing.child_token(), secrets);
        let call = Call {
            id: session.new_call_id().into(),
            origin,
            context,
            target: own.target.clone(),
            others: Vec::new(),
            is_inner: false,
            watched: None,
            registry: session.clone(),
            parser: session.parser,
            images: Arc::default(),
        };
        Self {
            session,
            own,
            call,
            tool: tool.to_owned(),
            arguments,
            interrupt: CancellationToken::new(),
        }
    }

    /// Gives the call an id, such as the model's own, for policies and tools to see.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.call.id = id.into().into();
        self
    }

    /// Interrupts the call when `token` fires. It still gives a result, with the output so far.
    pub fn cancel_on(mut self, token: &CancellationToken) -> Self {
        self.interrupt = token.clone();
        self
    }

    /// Sends a command's or a script's output to `sender` as it comes, uncut. A slow receiver
    /// slows the process.
    pub fn stream_to(mut self, sender: mpsc::Sender<Output>) -> Self {
        self.call.context.live = Some(sender);
        self
    }

    async fn run(self) -> ToolResult {
        let Self { session, own, call, tool, arguments, interrupt } = self;
        let span = tracing::info_span!("call", tool, origin = ?call.origin);
        let started = Instant::now();
        let _interrupt_on_drop = call.context.cancel.clone().drop_guard();
        if interrupt.is_cancelled() {
            call.context.cancel.cancel();
        }
        // Run the handler in its own task. It can then finish a write if the caller is dropped, and
        // a panic in it stays contained.
        let pending = Arc::new(PendingNotices(session.clone(), call.clone()));
        let serving = serve(pending.clone(), own, tool, arguments);
        let mut task = session.tasks.spawn(serving.instrument(span.clone()));
        let joined = tokio::select! {
            joined = &mut task => joined,
            () = interrupt.cancelled() => {
                call.context.cancel.cancel();
                task.await
            }
        };
        let mut object = joined.unwrap_or_else(|why| {
            ToolError::new("failed", format!("The tool failed: {why}.")).into_object(Value::Null)
        });
        annotate(&mut object, &session, &call);
        let failure = object.get("error_kind").and_then(Value::as_str);
        let ms = started.elapsed().as_micros() as f64 / 1000.0;
        tracing::info!(parent: &span, ms, failure, "finished");
        let images = std::mem::take(&mut *call.images.lock());
        ToolResult::new(object, images)
    }
}

impl IntoFuture for PendingCall {
    type Output = ToolResult;
    type IntoFuture = BoxFuture<'static, ToolResult>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

impl Registry for Shared {
    fn offered(&self) -> Vec<&Tool> {
        self.tools.iter().filter(|tool| self.why_withheld(tool).is_none()).collect()
    }

    fn server_stubs(&self) -> String {
        self.servers.stubs()
    }

    fn describe_servers(&self) -> String {
        self.servers.describe()
    }

    fn serve_script(
        self: Arc<Self>,
        target: &str,
        id: String,
        name: &str,
        arguments: Value,
        stop: &CancellationToken,
    ) -> BoxFuture<'static, ToolResult> {
        let Some(server) = name.strip_prefix(LOOKUP) else {
            let own = targets::find(&self.targets, target).unwrap_or(&self.targets[0]).clone();
            return PendingCall::new(self, own, name, arguments, Origin::Script)
                .id(id)
                .cancel_on(stop)
                .into_future();
        };
        let (server, stop) = (server.to_owned(), stop.clone());
        async move { self.servers.list(&server, &stop).await }.boxed()
    }
}

/// A guard that a call shares with its handler's task. If the caller is dropped before the result
/// is ready, the guard queues the call's notices for the next call.
struct PendingNotices(Arc<Shared>, Call);

impl Drop for PendingNotices {
    fn drop(&mut self) {
        let Self(session, call) = self;
        if call.origin == Origin::Direct {
            let notices = std::mem::take(&mut *call.context.notices.lock());
            notices.into_iter().for_each(|notice| session.events.notice(notice));
        }
    }
}

async fn serve(
    pending: Arc<PendingNotices>,
    own: Arc<Configured>,
    name: String,
    arguments: Value,
) -> Object {
    let PendingNotices(session, call) = &*pending;
    let (found, arguments) = (find(session, call.origin, &name), unquoted(arguments));
    let failure = |error: ToolError| match &found {
        Ok(tool) => failure_of(tool, error),
        Err(_) => error.into_object(Value::Null),
    };
    let routing = found.as_ref().map_or(Routing::Nowhere, |tool| tool.routing);
    let (route, admitted) = match Route::find(&session.targets, &own, routing, &arguments) {
        Ok(route) => {
            let admitted = route.check(&own, call.origin);
            (route, admitted)
        }
        Err(why) => (Route::to(&own), Err(why)),
    };
    let entry = match session.log_call(call, &route, &name, &arguments) {
        Ok(entry) => entry,
        Err(why) => return failure(why.into()),
    };
    let call = Call {
        target: route.to.target.clone(),
        others: route.others.iter().map(|it| it.target.clone()).collect(),
        is_inner: call.origin == Origin::Script && route.to.name() == own.name(),
        ..call.clone()
    };
    let result = match (&found, admitted) {
        (Ok(tool), Ok(())) => {
            attempt(session, tool, &route, &call, arguments).await.unwrap_or_else(failure)
        }
        (Err(error), _) => failure(error.clone()),
        (_, Err(error)) => failure(error),
    };
    session.log_end(entry, &result);
    result
}

fn failure_of(tool: &Tool, error: ToolError) -> Object {
    let keys = (tool.failure_keys)(&error);
    error.into_object(keys)
}

fn find<'a>(session: &'a Shared, origin: Origin, name: &str) -> Result<Cow<'a, Tool>, ToolError> {
    if origin == Origin::Script && name.contains('.') {
        return session.servers.tool(name).map(Cow::Owned);
    }
    let reachable = |tool: &&Tool| origin == Origin::Direct || tool.in_scripts;
    let named = session.tools.iter().find(|tool| tool.spec.name == name);
    let Some(tool) = named.or_else(|| session.tools.iter().find(|tool| tool.alias == Some(name)))
    else {
        let names: Vec<_> =
            session.offered().into_iter().filter(reachable).map(|tool| &*tool.spec.name).collect();
        let message = format!("There is no tool `{name:.64}`. Use one of: {}.", names.join(", "));
        return Err(ToolError::new("unknown_tool", message));
    };
    if let Some(why) = session.why_withheld(tool) {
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

async fn attempt(
    session: &Shared,
    tool: &Tool,
    route: &Route,
    call: &Call,
    arguments: Value,
) -> Result<Object, ToolError> {
    let arguments = tool.accept(arguments, call)?;
    let text_of = |name: Option<&str>| arguments.get(name?)?.as_str();
    let (workdir, command) = (text_of(tool.behaviour.workdir), text_of(tool.behaviour.command));
    for on in route.all() {
        for policy in &session.policies {
            let request = CallRequest {
                tool: tool.spec.name.clone(),
                arguments: arguments.clone(),
                origin: call.origin,
                id: call.id.to_string(),
                cwd: on.target.directory(workdir.unwrap_or(".")),
                target: on.name().into(),
                command: command.map(String::from),
            };
            if let Some(Decision::Deny(reason)) =
                call.context.cancel.run_until_cancelled(policy(request)).await
            {
                return Err(ToolError::new("denied", reason));
            }
        }
    }
    if session.closing.is_cancelled() {
        return Err(ToolError::new("interrupted", "The session is closed. Open a new one."));
    }
    if call.context.cancel.is_cancelled() {
        return Err(ToolError::interrupted());
    }
    // Each target has its own copy of a built-in tool, with its own settings.
    let is_its_copy =
        |own: &&Tool| tool.routing != Routing::Nowhere && own.spec.name == tool.spec.name;
    let handler = &route.to.tools.iter().find(is_its_copy).unwrap_or(tool).handler;
    let watch = call_checkpoints::begin(session, tool, call, &arguments).await?;
    let watched = watch.as_ref().filter(|_| tool.claims_its_files).map(|it| it.watched.clone());
    let running = (handler)(arguments, Call { watched, ..call.clone() });
    let outcome = match tool.stops_itself {
        true => running.await,
        false => call.context.unless_cancelled(running).await.unwrap_or_else(|why| Err(why.into())),
    };
    // A call that fails may have changed files too.
    let mut result = outcome.unwrap_or_else(|error| failure_of(tool, error));
    let backends = route.all().into_iter().filter_map(|on| on.target.connection.open_backend());
    for observer in Vec::from_iter(backends.filter_map(|it| it.transport()?.observer())) {
        observer.settle().await;
    }
    if let Some(watch) = watch {
        watch.end(call, &mut result).await;
    }
    Ok(result)
}

/// Adds `notice` and `notifications` to a result. The session's queued ones are meant for the
/// model, so a script's call gets only its own notices.
fn annotate(object: &mut Object, session: &Shared, call: &Call) {
    let mut notices = Vec::new();
    if call.origin == Origin::Direct {
        let undelivered = session.events.take_undelivered();
        notices = undelivered.notices;
        if !undelivered.notifications.is_empty() {
            object.insert("notifications".into(), Vec::from(undelivered.notifications).into());
        }
    }
    for own in std::mem::take(&mut *call.context.notices.lock()) {
        // A cancelled call may have left the same notice.
        notices.retain(|earlier| *earlier != own);
        notices.push(own);
    }
    if !notices.is_empty() {
        object.insert("notice".into(), notices.join(" ").into());
    }
}
