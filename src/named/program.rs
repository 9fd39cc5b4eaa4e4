//! A program that runs in a named session.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use errand_core::{
    Control, ExecRequest, Exit, Outcome, Process, PtySize, Result, Signal, Stderr, Stdin,
};
use errand_native::frames::{Kind, PIECE};
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::NamedSession;
use super::link::{Request, decode};

struct Program {
    session: NamedSession,
    /// The id of the request that runs it.
    id: u32,
    outcome: watch::Receiver<Option<Outcome>>,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

pub async fn start(session: &NamedSession, program: ExecRequest) -> Result<Process> {
    let has_input = program.stdin == Stdin::Piped || program.pty.is_some();
    let program = json!({
        "argv": program.argv,
        "cwd": program.cwd,
        "env": BTreeMap::from_iter(program.env),
        "has_input": has_input,
        "merge_stderr": program.stderr == Stderr::Merged,
        "timeout": program.timeout.map(|it| it.as_secs_f64()),
        "terminal": program.pty.map(|it| (it.rows, it.cols)),
        "is_spawned": true,
    });
    let mut request = session.request(json!({"exec": [session.user, program]}), Bytes::new())?;
    let (pid, id) = (decode(&request.next().await?)?, request.id);
    let [(stdin, input), (stdout, output), (stderr, errors)] = [(); 3].map(|()| duplex(PIECE));
    let (ending, outcome) = watch::channel(None);
    let mut tasks = Vec::from_iter(has_input.then(|| tokio::spawn(request.feed(input))));
    tasks.push(tokio::spawn(async move {
        ending.send_replace(forward_output(request, output, errors).await);
    }));
    let _tasks = tasks.into_iter().map(AbortOnDropHandle::new).collect();
    let control = Arc::new(Program { session: session.clone(), id, outcome, _tasks });
    let mut process = Process::new(pid, Box::pin(stdout), control);
    process.stderr = Box::pin(stderr);
    if has_input {
        process.stdin = Some(Box::pin(stdin));
    }
    Ok(process)
}

/// Passes its output on. `None` means that the session was lost.
async fn forward_output(
    mut request: Request,
    mut output: DuplexStream,
    mut errors: DuplexStream,
) -> Option<Outcome> {
    loop {
        let frame = request.next().await.ok()?;
        match frame.kind {
            Kind::Data => drop(output.write_all(&frame.data).await),
            Kind::Errors => drop(errors.write_all(&frame.data).await),
            _ => {
                let end: Value = decode(&frame).ok()?;
                let code = i32::try_from(end["exit_code"].as_i64()?).ok()?;
                let mut outcome =
                    Outcome::new(if code < 0 { Exit::Signal(-code) } else { Exit::Code(code) });
                outcome.timed_out = end["timed_out"] == true;
                return Some(outcome);
            }
        }
    }
}

impl Program {
    async fn order(&self, order: Value) -> Result<()> {
        self.session.ask(json!({"control": [self.id, order]})).await
    }
}

#[async_trait]
impl Control for Program {
    async fn signal(&self, signal: Signal) -> Result<()> {
        self.order(json!({"signal": signal.number()})).await
    }

    fn kill_tree(&self) {
        // The order has no step that dropping its request could cancel.
        let _ = self.session.request(json!({"control": [self.id, {"kill": {}}]}), Bytes::new());
    }

    async fn resize(&self, size: PtySize) -> Result<()> {
        self.order(json!({"resize": [size.rows, size.cols]})).await
    }

    async fn wait(&self) -> Outcome {
        let mut outcome = self.outcome.clone();
        let ended = outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        ended.unwrap_or_else(|| Outcome::new(Exit::Lost))
    }
}
