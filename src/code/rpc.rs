//! Serves a script's calls. Nothing that the script sends is trusted: the token, the budget and
//! the list of tools are all enforced here, on the host.

use bytes::Bytes;
use errand_core::mailbox::Letter;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{ToolError, ToolResult};

/// More calls than this wait their turn.
const MAX_IN_FLIGHT: usize = 64;

/// Parsed JSON takes some thirty times the room of `[0,0,0]`, so values are counted first.
const MAX_VALUES: usize = 200_000;

/// What starts the name of a request that only asks which tools there are. It is not a call.
pub(crate) const LOOKUP: char = '?';

/// Runs one call of a script, until the token fires.
pub(crate) type Dispatcher =
    dyn Fn(&str, Value, &CancellationToken) -> BoxFuture<'static, ToolResult> + Send + Sync;

#[derive(Deserialize)]
struct Request {
    id: String,
    token: String,
    #[serde(default)]
    tool: String,
    #[serde(default)]
    args: Value,
    /// A persistent interpreter asks for its next script.
    #[serde(default)]
    next: bool,
}

/// Where the answer to one request goes.
pub(super) struct Answer {
    id: String,
    sender: oneshot::Sender<Bytes>,
}

impl Answer {
    /// Returns the size of the result.
    pub(super) fn send(self, result: &Value) -> usize {
        let result = result.to_string();
        // The script may be gone.
        let _ =
            self.sender.send(format!("{{\"id\":{},\"result\":{result}}}", json!(self.id)).into());
        result.len()
    }

    fn refuse(self, error: ToolError) {
        self.send(&error.into_object(Value::Null).into());
    }
}

/// The mailbox of one Python process.
pub(super) struct Inbox {
    pub letters: mpsc::Receiver<Letter>,
    pub token: String,
    /// A persistent interpreter's request for a script, until there is one.
    pub idle: Option<Answer>,
}

/// What one script's calls came to.
#[derive(Default)]
pub(super) struct Tally {
    pub calls: usize,
    pub result_bytes: usize,
}

impl Inbox {
    /// Serves calls until `stop` fires, then waits for those in flight to stop too. `order` is
    /// the script for a persistent interpreter.
    pub(super) async fn serve(
        &mut self,
        dispatch: &Dispatcher,
        budget: usize,
        mut order: Option<Value>,
        stop: &CancellationToken,
    ) -> Tally {
        let mut tally = Tally::default();
        let mut in_flight = FuturesUnordered::new();
        loop {
            if order.is_some()
                && let Some(idle) = self.idle.take()
            {
                idle.send(&order.take().unwrap_or_default());
            }
            tokio::select! {
                biased;
                Some((answer, result, is_call)) = in_flight.next() => settle(answer, &result, is_call, &mut tally),
                () = stop.cancelled() => break,
                Some(letter) = self.letters.recv(), if in_flight.len() < MAX_IN_FLIGHT => {
                    let Some((request, answer)) = self.open(letter) else { continue };
                    let is_call = !request.tool.starts_with(LOOKUP);
                    if request.next {
                        self.idle = Some(answer);
                    } else if tally.calls < budget || !is_call {
                        tally.calls += usize::from(is_call);
                        let running = dispatch(&request.tool, request.args, stop);
                        in_flight.push(async move { (answer, running.await, is_call) });
                    } else {
                        let message = format!(
                            "This script has reached its limit of {budget} tool calls (code_execution.max_tool_calls). Do the rest in another script."
                        );
                        answer.refuse(ToolError::new("call_limit", message));
                    }
                }
            }
        }
        while let Some((answer, result, is_call)) = in_flight.next().await {
            settle(answer, &result, is_call, &mut tally);
        }
        tally
    }

    fn open(&self, letter: Letter) -> Option<(Request, Answer)> {
        let mut answer = Answer { id: String::new(), sender: letter.reply };
        match parse(&letter.request) {
            Ok(mut request) if request.token == self.token => {
                answer.id = std::mem::take(&mut request.id);
                return Some((request, answer));
            }
            Ok(_) => answer.refuse(ToolError::new(
                "refused",
                "The request lacks this script's token. Call through hermes_tools.",
            )),
            Err(why) => {
                answer.refuse(ToolError::invalid(format!("The request cannot be read: {why}.")))
            }
        }
        None
    }
}

fn settle(answer: Answer, result: &ToolResult, is_call: bool, tally: &mut Tally) {
    let size = answer.send(result);
    if !is_call {
        return;
    }
    let never_ran =
        matches!(result["error_kind"].as_str(), Some("refused" | "unknown_tool" | "tool_disabled"));
    tally.calls -= usize::from(never_ran);
    tally.result_bytes += size;
}

fn parse(bytes: &[u8]) -> Result<Request, String> {
    if bytes.len() > MAX_VALUES && count_values(bytes) > MAX_VALUES {
        return Err(format!("it holds more than {MAX_VALUES} values"));
    }
    let request: Request = serde_json::from_slice(bytes).map_err(|why| format!("{why:.200}"))?;
    if request.id.len() > 64 || request.tool.len() > 256 {
        return Err("its id or its tool's name is too long".into());
    }
    Ok(request)
}

/// An upper bound: the commas and brackets outside strings.
fn count_values(mut bytes: &[u8]) -> usize {
    let mut count = 0;
    while let [byte, rest @ ..] = bytes {
        bytes = rest;
        count += usize::from(matches!(byte, b',' | b'[' | b'{'));
        while *byte == b'"'
            && let Some(index) = memchr::memchr2(b'"', b'\\', bytes)
        {
            let closes = bytes[index] == b'"';
            bytes = bytes.get(index + if closes { 1 } else { 2 }..).unwrap_or_default();
            if closes {
                break;
            }
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_values_are_refused_but_a_long_text_is_not() {
        let request =
            |args: Value| json!({"id": "1", "token": "t", "tool": "x", "args": args}).to_string();
        assert!(parse(request(json!({"a": "\",[".repeat(MAX_VALUES)})).as_bytes()).is_ok());
        assert!(parse(request(json!({"a": vec![0; MAX_VALUES]})).as_bytes()).is_err());
    }
}
