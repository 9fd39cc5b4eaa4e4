//! Commands and terminals. Each runs on whether or not a client listens to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use errand::AsUser;
use errand::backend::{Control, ExecRequest, Exit, PtySize, Reader, Signal, Stdin, Writer};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::Sandbox;
use crate::serve::http::connect::{self, Messages};
use crate::serve::http::refusal::{Answer, Refusal};

const PIECE: usize = 64 << 10;
/// How many pieces a listener may be behind before the process waits for it.
const BACKLOG: usize = 64;
/// How long it then waits. A program that starts a server in the background never reads its output.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Start {
    process: Program,
    pty: Option<Terminal>,
    tag: Option<String>,
    /// Older SDKs leave it out, and expect an open stdin.
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

impl Terminal {
    fn size(&self) -> PtySize {
        PtySize { rows: self.size.rows, cols: self.size.cols }
    }
}

/// A request about a process that runs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    process: Selector,
    pty: Option<Terminal>,
    input: Input,
    signal: Value,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(alias = "pty", default)]
    stdin: String,
}

/// A message of `StreamInput`.
#[derive(Deserialize)]
struct Streamed {
    start: Option<Fields>,
    data: Option<Fields>,
}

struct Running {
    pid: u32,
    program: Program,
    tag: Option<String>,
    control: Arc<dyn Control>,
    stdin: tokio::sync::Mutex<Option<Writer>>,
    listeners: Mutex<Vec<mpsc::Sender<Answer<Value>>>>,
}

/// A sandbox's processes, by pid.
#[derive(Default)]
pub struct Processes(Mutex<BTreeMap<u32, Arc<Running>>>);

pub fn timeout_of(headers: &HeaderMap) -> Option<Duration> {
    let milliseconds: u32 = headers.get("connect-timeout-ms")?.to_str().ok()?.parse().ok()?;
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds.into()))
}

/// As in E2B, the request's timeout ends the process too.
pub async fn start(
    sandbox: &Arc<Sandbox>,
    user: AsUser,
    body: Body,
    timeout: Option<Duration>,
) -> Answer<Messages> {
    let Start { process: program, pty, tag, stdin } = connect::first(body).await?;
    let mut request = ExecRequest::new([&program.cmd].into_iter().chain(&program.args));
    request.env =
        sandbox.record.lock().env.clone().into_iter().chain(program.envs.clone()).collect();
    request.cwd = program.cwd.clone().filter(|it| !it.is_empty());
    request.stdin = if stdin.unwrap_or(true) { Stdin::Piped } else { Stdin::Null };
    (request.pty, request.timeout) = (pty.as_ref().map(Terminal::size), timeout);
    let process = user.exec(request).await.map_err(|why| match Refusal::from(why) {
        missing if missing.status == StatusCode::NOT_FOUND => Refusal::invalid(missing.message),
        other => other,
    })?;
    let (pid, control, stdin) = (process.pid, process.control, process.stdin.into());
    let running =
        Arc::new(Running { pid, program, tag, control, stdin, listeners: Mutex::default() });
    let (messages, sandbox) = (running.listen(), sandbox.clone());
    sandbox.processes.0.lock().insert(pid, running.clone());
    tokio::spawn(async move {
        let name = if pty.is_some() { "pty" } else { "stdout" };
        let passing = async {
            tokio::join!(
                running.pass_on(name, process.stdout),
                running.pass_on("stderr", process.stderr)
            )
        };
        sandbox.gone.run_until_cancelled(passing).await;
        let end = running.end().await;
        sandbox.processes.0.lock().retain(|_, other| !Arc::ptr_eq(other, &running));
        running
            .broadcast(if sandbox.gone.is_cancelled() {
                Err(Refusal::not_running(&sandbox.id))
            } else {
                end
            })
            .await;
    });
    Ok(messages)
}

impl Running {
    /// The stream ends after the process's last event.
    fn listen(&self) -> Messages {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let _ = sender.try_send(Ok(json!({"event": {"start": {"pid": self.pid}}})));
        self.listeners.lock().push(sender);
        let events = futures::stream::unfold(Some(receiver), async |receiver| {
            let mut receiver = receiver?;
            let message: Answer<Value> = receiver.recv().await.unwrap_or_else(|| {
                let why =
                    "the command's output was not read, and the rest is lost: connect to it again";
                Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, why))
            });
            let goes_on = message.as_ref().is_ok_and(|it| it["event"]["end"].is_null());
            Some((message, goes_on.then_some(receiver)))
        });
        events.boxed()
    }

    async fn broadcast(&self, message: Answer<Value>) {
        let listeners = {
            let mut listeners = self.listeners.lock();
            listeners.retain(|it| !it.is_closed());
            listeners.clone()
        };
        let send = async |listener: &mpsc::Sender<_>| {
            if listener.send_timeout(message.clone(), PATIENCE).await.is_err() {
                self.listeners.lock().retain(|other| !other.same_channel(listener));
            }
        };
        futures::future::join_all(listeners.iter().map(send)).await;
    }

    async fn pass_on(&self, name: &str, stream: Reader) {
        let mut pieces = ReaderStream::with_capacity(stream, PIECE);
        while let Some(Ok(piece)) = pieces.next().await {
            self.broadcast(Ok(json!({"event": {"data": {name: BASE64_STANDARD.encode(piece)}}})))
                .await;
        }
    }

    async fn end(&self) -> Answer<Value> {
        let outcome = self.control.wait().await;
        let (code, status) = match outcome.exit {
            _ if outcome.timed_out => {
                return Err(Refusal::new(
                    StatusCode::GATEWAY_TIMEOUT,
                    "the command was ended at its timeout",
                ));
            }
            Exit::Code(code) => (code, format!("exit status {code}")),
            Exit::Signal(number) => (-1, format!("signal: {number}")),
            Exit::Lost => {
                let why = "the sandbox was lost while the command ran, which may have taken effect";
                return Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, why));
            }
        };
        let mut end = json!({"exitCode": code, "exited": code >= 0, "status": status});
        if code != 0 {
            end["error"] = status.into();
        }
        Ok(json!({"event": {"end": end}}))
    }

    async fn write(&self, input: &Input) -> Answer<()> {
        let bytes = BASE64_STANDARD
            .decode(&input.stdin)
            .map_err(|_| Refusal::invalid("the input is not base64"))?;
        let closed = || Refusal::invalid("the process's stdin is closed: start it with stdin on");
        let mut stdin = self.stdin.lock().await;
        let stdin = stdin.as_mut().ok_or_else(closed)?;
        stdin.write_all(&bytes).await.and(stdin.flush().await).map_err(|_| closed())
    }
}

impl Processes {
    fn find(&self, Selector { pid, tag }: &Selector) -> Answer<Arc<Running>> {
        let is_meant = |it: &&Arc<Running>| Some(it.pid) == *pid || tag.is_some() && it.tag == *tag;
        self.0
            .lock()
            .values()
            .find(is_meant)
            .cloned()
            .ok_or_else(|| Refusal::missing("no such process runs"))
    }

    pub fn list(&self) -> Value {
        let describe =
            |it: &Arc<Running>| json!({"pid": it.pid, "tag": it.tag, "config": it.program});
        json!({"processes": Vec::from_iter(self.0.lock().values().map(describe))})
    }

    pub async fn connect(&self, body: Body) -> Answer<Messages> {
        let order: Fields = connect::first(body).await?;
        Ok(self.find(&order.process)?.listen())
    }

    pub async fn stream_input(&self, body: Body) -> Answer<Messages> {
        let (mut messages, mut running) = (connect::messages(body), None);
        while let Some(Streamed { start, data }) = messages.try_next().await? {
            if let Some(start) = start {
                running = Some(self.find(&start.process)?);
            } else if let Some(data) = data {
                let unnamed = || Refusal::invalid("the first message must name the process");
                running.as_ref().ok_or_else(unnamed)?.write(&data.input).await?;
            }
        }
        Ok(futures::stream::iter([Ok(json!({}))]).boxed())
    }

    pub async fn control(&self, method: &str, order: Fields) -> Answer<Value> {
        let running = self.find(&order.process)?;
        match (method, &order.pty) {
            ("SendInput", _) => running.write(&order.input).await?,
            ("CloseStdin", _) => {
                if let Some(mut stdin) = running.stdin.lock().await.take() {
                    let _ = stdin.shutdown().await;
                }
            }
            ("Update", Some(terminal)) => running.control.resize(terminal.size()).await?,
            ("SendSignal", _) if order.signal == "SIGNAL_SIGTERM" || order.signal == 15 => {
                running.control.signal(Signal::Terminate).await?
            }
            ("SendSignal", _) if order.signal == "SIGNAL_SIGKILL" || order.signal == 9 => {
                // A plain SIGKILL would end `sudo`, and leave what that has started.
                running.control.kill_tree();
                running.control.wait().await;
                self.0.lock().retain(|_, other| !Arc::ptr_eq(other, &running));
            }
            _ => return Err(Refusal::unknown_method(method)),
        }
        Ok(json!({}))
    }
}
