//! The requests that run a program, or control a running one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use errand::backend::{Control, ExecRequest, Exit, PtySize, Signal, Stderr, Stdin};
use errand::{AsUser, Error, ErrorKind};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::peer::{Exchange, Failure};
use errand_native::frames::Kind;

/// A session's spawned programs, by the id of the request that runs each.
pub type Running = Arc<Mutex<HashMap<u32, Arc<dyn Control>>>>;

#[derive(Deserialize)]
pub struct Program {
    argv: Vec<String>,
    cwd: Option<String>,
    env: BTreeMap<String, String>,
    has_input: bool,
    merge_stderr: bool,
    timeout: Option<f64>,
    /// Whether the client has a handle on the program. If so, its pid is sent as the only event.
    #[serde(default)]
    is_spawned: bool,
    /// The rows and the columns.
    terminal: Option<(u16, u16)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    Signal(i32),
    Resize(u16, u16),
    Kill {},
}

/// Signals, resizes or kills a spawned program. Does nothing if the program has ended.
pub async fn control(running: &Running, id: u32, order: ControlRequest) -> Result<(), Error> {
    let Some(control) = running.lock().get(&id).cloned() else { return Ok(()) };
    match order {
        ControlRequest::Signal(number) => {
            let unknown = || Error::new(ErrorKind::Invalid, format!("there is no signal {number}"));
            control.signal(Signal::from_number(number).ok_or_else(unknown)?).await
        }
        ControlRequest::Resize(rows, cols) => control.resize(PtySize { rows, cols }).await,
        ControlRequest::Kill {} => {
            control.kill_tree();
            Ok(())
        }
    }
}

pub async fn exec(
    user: AsUser,
    program: Program,
    running: &Running,
    mut exchange: Exchange,
) -> Result<Value, Failure> {
    let mut request = ExecRequest::new(program.argv);
    (request.cwd, request.env) = (program.cwd, program.env.into_iter().collect());
    request.stdin = if program.has_input { Stdin::Piped } else { Stdin::Null };
    request.stderr = if program.merge_stderr { Stderr::Merged } else { Stderr::Separate };
    request.timeout = program.timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    request.pty = program.terminal.map(|(rows, cols)| PtySize { rows, cols });
    let starting = exchange.cancel.run_until_cancelled(user.exec(request));
    let process = starting.await.ok_or_else(Failure::interrupted)??;
    if program.is_spawned {
        running.lock().insert(exchange.id, process.control.clone());
        exchange.peer.send(Kind::Event, exchange.id, &process.pid, Bytes::new());
    }
    let (mut input, control) = (exchange.input(), &process.control);
    let mut stdin = process.stdin;
    let feeding = async {
        // The program need not read all of its input. If the input was cancelled, keep stdin open,
        // so that the program does not take partial input for complete.
        if let Some(pipe) = &mut stdin
            && tokio::io::copy(&mut input, pipe).await.is_ok()
        {
            let _ = pipe.shutdown().await;
            stdin = None;
        }
        // Discard the remaining input, or the client would wait for ever for room to send it.
        let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
        std::future::pending::<()>().await;
    };
    let supervising = async {
        tokio::select! {
            outcome = control.wait() => return outcome,
            () = exchange.cancel.cancelled() => control.kill_tree(),
            () = feeding => {}
        }
        control.wait().await
    };
    let (outcome, stdout, stderr) = tokio::join!(
        supervising,
        exchange.output_all(Kind::Data, process.stdout),
        exchange.output_all(Kind::Errors, process.stderr),
    );
    running.lock().remove(&exchange.id);
    let exit_code = match outcome.exit {
        _ if exchange.cancel.is_cancelled() => return Err(Failure::interrupted()),
        Exit::Code(code) => code,
        Exit::Signal(number) => number.saturating_neg(),
        Exit::Lost => {
            let why = "the backend was lost, or the session closed, while the program ran";
            return Err(Error::new(ErrorKind::Lost, why).after_start().into());
        }
    };
    stdout.and(stderr).map_err(|why| Error::io("the program's output", &why).after_start())?;
    Ok(json!({"exit_code": exit_code, "timed_out": outcome.timed_out}))
}
