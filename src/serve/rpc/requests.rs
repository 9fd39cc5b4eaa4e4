//! What a client can ask for.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use errand::backend::images::{UNPACKED, lent};
use errand::{ApplyOptions, CancellationToken, Compact, Error, ErrorKind, Event, Output, Session};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::callbacks::Client;
use super::files::{self, Action};
use super::open::{OpenSession, Options, Start};
use super::peer::{Exchange, Failure, Outcome};
use super::programs::{self, ControlRequest, Program};
use crate::serve::schemas::{Format, schema};
use errand_native::frames::{Frame, Kind};

/// The sessions of one client.
#[derive(Default)]
pub struct Sessions {
    /// The open sessions, keyed by the id of their `Open` request.
    open: Mutex<HashMap<u32, OpenSession>>,
    /// The session that the client joins, if this errand holds a named one.
    named: Option<Session>,
}

impl Sessions {
    pub fn joining(named: Session) -> Self {
        Self { named: Some(named), ..Self::default() }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// Opens a session. The request lasts as long as the session: its first event describes the
    /// session, and cancelling it closes the session.
    Open(Options),
    /// A session, one of its targets, and what to do there.
    In(u32, String, Work),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Work {
    /// The frame's bytes are the arguments.
    Call(CallOptions),
    Exec(Option<String>, Program),
    /// The id of the request that spawned a program, and what to do to the program.
    Control(u32, ControlRequest),
    File(Option<String>, String, Action),
    Tools(Format, bool),
    /// Forwards a port. The only event is the host's port, and cancelling the request closes it.
    Forward(u16),
    SetEgress(Vec<String>),
    Checkpoint(String),
    Checkpoints {},
    RemoveCheckpoint(String),
    /// The two checkpoints, the paths, and whether to give one line per file in place of a patch.
    Diff(Option<String>, Option<String>, Vec<String>, bool),
    Restore(String, Vec<String>),
    Undo(Option<String>),
    /// Whether to list the workspaces of all projects.
    Workspaces(bool),
    Workspace(String),
    /// The name, the paths, and whether to give one line per file in place of a patch.
    WorkspaceDiff(String, Vec<String>, bool),
    ApplyWorkspace(String, ApplyOptions),
    DiscardWorkspace(String),
    Snapshot(String),
    Snapshots {},
    RemoveSnapshot(String),
    CloseTarget {},
    Warm {},
    Sandboxes {},
    /// Closes the session, even if others have joined it.
    End {},
    Destroy {},
}

/// The options of a call. They arrive as a JSON list, so the order of the fields matters.
#[derive(Deserialize)]
struct CallOptions {
    tool: String,
    id: String,
    live: bool,
    /// The notices of cancelled calls, to be added to this result.
    notices: Vec<String>,
    notifications: Vec<Value>,
}

pub async fn run(sessions: Arc<Sessions>, mut exchange: Exchange, frame: Frame) -> Outcome {
    let invalid =
        |why| Error::new(ErrorKind::Invalid, format!("an argument cannot be used: {why:.300}"));
    let request = serde_json::from_slice(&frame.json).map_err(|why| invalid(why.to_string()))?;
    let (held, target, work) = match request {
        Request::Open(options) => return hold(&sessions, options, &exchange).await,
        Request::In(id, target, work) => (find(&sessions, id, &target)?, target, work),
    };
    let (session, cancel) = (&held.session, exchange.cancel.clone());
    // Cancel the request when the client leaves. The named session stays open, so nothing else
    // would end this client's programs.
    let _cancelling = held.left.clone().map(|left| {
        let cancel = cancel.clone();
        AbortOnDropHandle::new(tokio::spawn(left.cancelled_owned().map(move |()| cancel.cancel())))
    });
    let user = |name: Option<String>| {
        name.map_or_else(|| session.as_itself(), |name| session.as_user(name))
    };
    let whole =
        || sessions.named.as_ref().filter(|_| held.left.is_some()).unwrap_or(session).on(&target);
    let value = match work {
        Work::Call(options) => return Ok(call(&held, options, &frame.data, &exchange).await),
        Work::Exec(name, program) => {
            programs::exec(user(name), program, &held.running, exchange).await?
        }
        Work::Control(id, order) => json!(programs::control(&held.running, id, order).await?),
        Work::File(name, path, action) => {
            let work = files::run(user(name), &path, action, &mut exchange);
            cancel
                .run_until_cancelled(work)
                .await
                .filter(|_| !cancel.is_cancelled())
                .ok_or_else(Failure::interrupted)??
        }
        Work::Tools(format, strict) => {
            session.tools().into_iter().map(|tool| schema(tool, format, strict)).collect()
        }
        Work::Forward(port) => {
            let opening = cancel.run_until_cancelled(session.forward(port));
            let forward = opening.await.ok_or_else(Failure::interrupted)??;
            exchange.peer.send(Kind::Event, exchange.id, &forward.address().port(), Bytes::new());
            // The events end with the session.
            cancel.run_until_cancelled(session.events().count()).await;
            forward.close().await;
            Value::Null
        }
        Work::SetEgress(allow) => json!(session.set_egress(allow).await?),
        Work::Checkpoint(label) => unless_cancelled(&cancel, session.checkpoint(&label)).await?,
        Work::Checkpoints {} => unless_cancelled(&cancel, session.checkpoints()).await?,
        Work::RemoveCheckpoint(id) => json!(session.remove_checkpoint(&id).await?),
        Work::Diff(from, to, paths, is_stat) => {
            let (from, to, paths) = (from.as_deref(), to.as_deref(), borrowed(&paths));
            match is_stat {
                true => unless_cancelled(&cancel, session.diff_stat(from, to, &paths)).await?,
                false => unless_cancelled(&cancel, session.diff_paths(from, to, &paths)).await?,
            }
        }
        // These run to their end, so that Ctrl-C does not leave the files half restored.
        Work::Restore(id, paths) => json!(session.restore_paths(&id, &borrowed(&paths)).await?),
        Work::Undo(None) => json!(session.undo().await?),
        Work::Undo(Some(id)) => json!(session.undo_step(&id).await?),
        Work::ApplyWorkspace(name, options) => {
            json!(session.apply_workspace(&name, options).await?)
        }
        Work::DiscardWorkspace(name) => json!(session.discard_workspace(&name).await?),
        Work::Workspaces(false) => unless_cancelled(&cancel, session.workspaces()).await?,
        Work::Workspaces(true) => unless_cancelled(&cancel, session.all_workspaces()).await?,
        Work::Workspace(name) => unless_cancelled(&cancel, session.workspace(&name)).await?,
        Work::WorkspaceDiff(name, paths, false) => {
            unless_cancelled(&cancel, session.workspace_diff(&name, &borrowed(&paths))).await?
        }
        Work::WorkspaceDiff(name, paths, true) => {
            unless_cancelled(&cancel, session.workspace_stat(&name, &borrowed(&paths))).await?
        }
        Work::Snapshot(label) => unless_cancelled(&cancel, session.snapshot(&label)).await?,
        Work::Snapshots {} => unless_cancelled(&cancel, session.snapshots()).await?,
        Work::RemoveSnapshot(id) => json!(session.remove_snapshot(&id).await?),
        Work::CloseTarget {} => json!(session.close_target().await?),
        Work::Warm {} => {
            session.warm();
            Value::Null
        }
        Work::Sandboxes {} => {
            let all = session.provider().list().await?.into_iter();
            all.filter(|it| ![lent::STATE, UNPACKED].contains(&&*it.state))
                .map(|it| it.name)
                .collect()
        }
        Work::Destroy {} => json!(whole()?.destroy().await?),
        Work::End {} => json!(whole()?.close().await?),
    };
    Ok((value, Bytes::new()))
}

fn borrowed(paths: &[String]) -> Vec<&str> {
    paths.iter().map(String::as_str).collect()
}

fn find(sessions: &Sessions, id: u32, target: &str) -> Result<OpenSession, Error> {
    let closed = || Error::new(ErrorKind::Unavailable, "the session is closed; open a new one");
    let mut held = sessions.open.lock().get(&id).cloned().ok_or_else(closed)?;
    held.session = held.session.on(target)?;
    Ok(held)
}

async fn unless_cancelled<T: Serialize>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<Value, Failure> {
    Ok(json!(cancel.run_until_cancelled(work).await.ok_or_else(Failure::interrupted)??))
}

async fn hold(sessions: &Sessions, mut options: Options, exchange: &Exchange) -> Outcome {
    let (id, peer) = (exchange.id, &exchange.peer);
    let fork = options.fork.take().map(|(parent, target, checkpoint)| {
        Ok::<_, Error>((find(sessions, parent, &target)?.session, checkpoint))
    });
    let fork = fork.transpose()?;
    let start = match (&fork, &sessions.named) {
        (Some((parent, _)), _) => Start::Fork(parent.config_of_a_fork().into()),
        (None, Some(named)) => Start::Join(named.clone()),
        (None, None) => Start::Anew,
    };
    let held = OpenSession::new(options, start, &Client { peer: peer.clone(), session: id })?;
    if let Some((parent, checkpoint)) = fork {
        let seeding =
            exchange.cancel.run_until_cancelled(parent.seed(&checkpoint, held.session.clone()));
        let Some(seeded) = seeding.await else {
            held.session.close().await?;
            return Err(Failure::interrupted());
        };
        seeded?;
    }
    let (session, mut events) = (held.session.clone(), held.session.events());
    sessions.open.lock().insert(id, held);
    let describe = |name| {
        let on = session.on(name)?;
        let provider = on.provider();
        Ok::<_, Error>((
            name,
            json!([on.names().0, provider.mounts().is_some(), provider.service()]),
        ))
    };
    let targets = session.targets().into_iter().map(describe).collect::<Result<Value, _>>()?;
    let (warnings, instructions) = (session.warnings(), session.instructions());
    let about = json!({"targets": targets, "warnings": warnings, "instructions": instructions, "lacks": session.lacks()});
    peer.send(Kind::Event, id, &about, Bytes::new());
    while let Some(Some(event)) = exchange.cancel.run_until_cancelled(events.next()).await {
        if let Event::Job(job) = event {
            peer.send(Kind::Event, id, &job, Bytes::new());
        }
    }
    sessions.open.lock().remove(&id).and_then(|held| held.left).inspect(|left| left.cancel());
    session.close().await?;
    Ok(Default::default())
}

/// The reply's bytes are the pictures, and then the compact text.
async fn call(
    held: &OpenSession,
    options: CallOptions,
    arguments: &[u8],
    exchange: &Exchange,
) -> (Value, Bytes) {
    let CallOptions { tool, id, live, mut notices, mut notifications } = options;
    if held.needs_directory(&tool, arguments) {
        // Ignore a failure here, since the call below reports it.
        exchange.cancel.run_until_cancelled(held.session.backend()).await;
    }
    let arguments = String::from_utf8_lossy(arguments).into_owned();
    let mut call = held.session.call(&tool, arguments).id(id).cancel_on(&exchange.cancel);
    let (sender, mut receiver) = mpsc::channel(4);
    if let Some(sender) = Some(sender).filter(|_| live) {
        call = call.stream_to(sender);
    }
    let passing = async {
        while let Some(output) = receiver.recv().await {
            match output {
                Output::Stdout(piece) => exchange.output(Kind::Data, piece).await,
                Output::Stderr(piece) => exchange.output(Kind::Errors, piece).await,
                _ => {}
            }
        }
    };
    let (result, ()) = tokio::join!(call.into_future(), passing);
    let mut data: BytesMut = BytesMut::new();
    result.images().iter().for_each(|image| data.extend_from_slice(image.data()));
    let images: Vec<_> =
        result.images().iter().map(|it| json!([it.media_type(), it.data().len()])).collect();
    let mut result = result.into_json();
    if !notices.is_empty() {
        notices.extend(result["notice"].as_str().map(String::from));
        result["notice"] = notices.join(" ").into();
    }
    if !notifications.is_empty() {
        notifications.extend(result["notifications"].as_array().into_iter().flatten().cloned());
        result["notifications"] = notifications.into();
    }
    data.extend_from_slice(Compact::of(&tool, &result).text.as_bytes());
    (Value::Array(vec![result, images.into()]), data.freeze())
}
