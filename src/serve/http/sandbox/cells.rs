//! The code interpreter: its contexts, and cells whose output is streamed as lines of JSON.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use errand::backend::{FileKind, random_hex};
use errand::{CancellationToken, Output, ToolResult};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Sandbox;
use crate::serve::http::refusal::{Answer, Refusal, read};

const DEFAULT: &str = "default";
const MAX_CONTEXTS: usize = 32;
/// Output is held this long, so that a line which `print` writes in parts comes as one message.
const GATHER: Duration = Duration::from_millis(50);
const MAX_GATHERED: usize = 256 << 10;
/// The SDK's name for each media type. Any other goes into `extra`.
const FORMS: [(&str, &str); 10] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("text/latex", "latex"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
    cwd: Option<String>,
}

/// For each context that has run a cell: how many, and what interrupts those under way.
#[derive(Default)]
pub struct Contexts(Mutex<HashMap<String, (u64, CancellationToken)>>);

pub async fn serve(sandbox: Arc<Sandbox>, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let order: Fields = read(body).await?;
    if let Some(language) = order.language.as_ref().filter(|it| !it.eq_ignore_ascii_case("python"))
    {
        let remedy = "cells are Python, so run it as a command";
        return Err(Refusal::unsupported(&format!("the language {language:.40}"), remedy));
    }
    let home = sandbox.session.as_itself().locate(".").await?.1;
    let mut contexts = sandbox.record.lock().contexts.clone();
    contexts.insert(DEFAULT.into(), home);
    let describe = |id: &String, cwd: &String| json!({"id": id, "language": "python", "cwd": cwd});
    let find = |id: &str| {
        contexts.get(id).ok_or_else(|| Refusal::missing(format!("there is no context {id:.40}")))
    };
    match (head.method, &Vec::from_iter(head.uri.path().split('/').skip(1))[..]) {
        (Method::GET, ["health"]) => {}
        (Method::POST, ["execute"]) => {
            let id = order.context_id.clone().unwrap_or_else(|| DEFAULT.into());
            return Ok(execute(&sandbox, &id, find(&id)?, order));
        }
        (Method::GET, ["contexts"]) => {
            return Ok(Json(Vec::from_iter(contexts.iter().map(|it| describe(it.0, it.1))))
                .into_response());
        }
        (Method::POST, ["contexts"]) if contexts.len() >= MAX_CONTEXTS => {
            return Err(Refusal::invalid(format!(
                "the sandbox has {MAX_CONTEXTS} contexts: remove one"
            )));
        }
        (Method::POST, ["contexts"]) => {
            let found =
                sandbox.session.as_itself().describe(order.cwd.as_deref().unwrap_or(".")).await?;
            if found.stat.kind != FileKind::Directory {
                return Err(Refusal::invalid(format!("{} is no directory", found.path)));
            }
            let id = random_hex(16);
            sandbox.change(|it| drop(it.contexts.insert(id.clone(), found.path.clone())))?;
            return Ok(Json(describe(&id, &found.path)).into_response());
        }
        (Method::POST, ["contexts", id, "restart"]) => {
            find(id)?;
            reset(&sandbox, id).await?;
        }
        (Method::DELETE, ["contexts", id]) => {
            find(id)?;
            sandbox.change(|it| drop(it.contexts.remove(*id)))?;
            reset(&sandbox, id).await?;
        }
        _ => return Err(Refusal::missing(format!("there is no route {:.100}", head.uri.path()))),
    }
    Ok(StatusCode::OK.into_response())
}

async fn reset(sandbox: &Sandbox, id: &str) -> Answer<()> {
    sandbox.contexts.0.lock().remove(id).inspect(|it| it.1.cancel());
    let result = sandbox
        .session
        .call("execute_code", json!({"code": "", "reset": true, "context": id}))
        .await;
    let failed = |why: &str| Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, why));
    result["error"].as_str().map_or(Ok(()), failed)
}

/// The SDK ends a cell at its timeout by leaving, which interrupts the cell and keeps the variables.
fn execute(sandbox: &Arc<Sandbox>, id: &str, cwd: &str, order: Fields) -> axum::response::Response {
    let (count, interrupt) = {
        let mut contexts = sandbox.contexts.0.lock();
        let context = contexts.entry(id.into()).or_default();
        context.0 += 1;
        context.clone()
    };
    let mut env = sandbox.record.lock().env.clone();
    env.extend(order.env_vars.unwrap_or_default());
    // A notebook takes an empty cell.
    let code = if order.code.trim().is_empty() { "pass".into() } else { order.code };
    let arguments = json!({"code": code, "context": id, "cwd": cwd, "env": env, "rich": true});
    let ((live, outputs), (lines, mut body)) = (mpsc::channel(4), mpsc::channel(4));
    let call =
        sandbox.session.call("execute_code", arguments).stream_to(live).cancel_on(&interrupt);
    let (client, gone) = (lines.clone(), sandbox.gone.clone());
    let running = async move {
        let mut cell = Cell { lines, gathered: Default::default(), exception: None };
        cell.send(json!({"type": "number_of_executions", "execution_count": count})).await;
        let (result, ()) = tokio::join!(call.into_future(), cell.forward_output(outputs));
        cell.end(&result, gone.is_cancelled()).await;
    };
    tokio::spawn(async move {
        tokio::select! {
            () = running => {}
            () = client.closed() => {}
        }
    });
    let body = futures::stream::poll_fn(move |context| {
        body.poll_recv(context).map(|it| it.map(Ok::<_, Infallible>))
    });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(body)).into_response()
}

struct Cell {
    lines: mpsc::Sender<String>,
    /// Of stdout and of stderr.
    gathered: [Vec<u8>; 2],
    exception: Option<Value>,
}

impl Cell {
    async fn send(&self, message: Value) {
        // The SDK also splits lines at these, which JSON leaves as they are.
        let line = message.to_string().replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028");
        let _ = self.lines.send(line.replace('\u{2029}', "\\u2029") + "\n").await;
    }

    /// Sends the gathered output. An incomplete UTF-8 character at the end is held back, unless
    /// `is_last` is set.
    async fn flush(&mut self, is_last: bool) {
        for (index, name) in ["stdout", "stderr"].into_iter().enumerate() {
            let bytes = &mut self.gathered[index];
            let cut =
                bytes.utf8_chunks().last().filter(|_| !is_last).map_or(0, |it| it.invalid().len());
            let text =
                String::from_utf8_lossy(bytes.drain(..bytes.len() - cut).as_slice()).into_owned();
            if !text.is_empty() {
                self.send(output(name, &text)).await;
            }
        }
    }

    async fn forward_output(&mut self, mut outputs: mpsc::Receiver<Output>) {
        let mut due = None;
        loop {
            let output = tokio::select! {
                output = outputs.recv() => output,
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    due = None;
                    self.flush(false).await;
                    continue;
                }
            };
            match output {
                Some(Output::Stdout(bytes)) => self.gathered[0].extend(bytes),
                Some(Output::Stderr(bytes)) => self.gathered[1].extend(bytes),
                Some(Output::Display(shown)) => {
                    self.flush(false).await;
                    self.send(result_of(shown)).await;
                }
                Some(Output::Exception(exception)) => self.exception = Some(exception),
                Some(_) => {}
                None => return self.flush(true).await,
            }
            due.get_or_insert_with(|| Instant::now() + GATHER);
            if self.gathered.iter().any(|it| it.len() > MAX_GATHERED) {
                self.flush(false).await;
            }
        }
    }

    /// A notice, such as of a refused host, often explains an error, and so follows its traceback.
    async fn end(&self, result: &ToolResult, is_gone: bool) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let notice = text(&result["notice"]);
        let [name, value, traceback] = match &self.exception {
            _ if is_gone => ["SandboxEnded", "The sandbox was removed while the cell ran.", ""]
                .map(String::from),
            Some(raised) if result["state"] != "lost" => {
                ["name", "value", "traceback"].map(|it| text(&raised[it]))
            }
            _ if result["state"] == "lost" => {
                // The error says why, as when the kernel has killed it for lack of memory.
                let why = format!("{} {notice}", text(&result["error"]));
                ["InterpreterEnded".into(), why.trim().into(), String::new()]
            }
            _ if result["status"] == "interrupted" => {
                ["KeyboardInterrupt", "", ""].map(String::from)
            }
            _ if result.is_error() => ["CellFailed".into(), text(&result["error"]), String::new()],
            // An earlier cell that would not stop has ended the interpreter.
            _ if notice.contains("variables") && notice.contains("gone") => {
                return self.send(output("stderr", &format!("{notice}\n"))).await;
            }
            _ => return,
        };
        let traceback = traceback + &notice;
        self.send(json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
            .await;
    }
}

fn output(stream: &str, text: &str) -> Value {
    json!({"type": stream, "text": text, "timestamp": chrono::Utc::now().timestamp_nanos_opt()})
}

fn result_of(mut shown: Value) -> Value {
    let mut result =
        json!({"type": "result", "is_main_result": shown["is_last_expression"] == true});
    let mut forms =
        shown.get_mut("data").and_then(Value::as_object_mut).map_or_else(Map::new, std::mem::take);
    for (media_type, name) in FORMS {
        result[name] = forms.shift_remove(media_type).unwrap_or_default();
    }
    result["extra"] = forms.into();
    result
}
