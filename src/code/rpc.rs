//! Serves a script's calls. Nothing that the script sends is trusted: the token, the budget and
//! the list of tools are all enforced here, on the host.

use bytes::Bytes;
use errand_core::mailbox::Letter;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::request::Request;
use crate::{ToolError, ToolResult};

/// More calls than this wait their turn.
const MAX_IN_FLIGHT: usize = 64;

/// Calls also wait while those in flight hold this many JSON values, which cost far more memory
/// than the bytes that the mailbox counts.
const MAX_VALUES_IN_FLIGHT: usize = crate::json::MAX_VALUES / 2;

/// What starts the name of a request that only asks which tools there are. It is not a call.
pub(crate) const LOOKUP: char = '?';

/// Runs one call of a script, until the token fires.
pub(crate) type Dispatcher =
    dyn Fn(&str, Value, &CancellationToken) -> BoxFuture<'static, ToolResult> + Send + Sync;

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
        let (mut in_flight, mut values) = (FuturesUnordered::new(), 0);
        loop {
            if order.is_some()
                && let Some(idle) = self.idle.take()
            {
                idle.send(&order.take().unwrap_or_default());
            }
            let has_room = in_flight.len() < MAX_IN_FLIGHT && values < MAX_VALUES_IN_FLIGHT;
            tokio::select! {
                biased;
                Some((answer, result, is_call, held)) = in_flight.next() => {
                    values -= held;
                    settle(answer, &result, is_call, &mut tally);
                }
                () = stop.cancelled() => break,
                Some(letter) = self.letters.recv(), if has_room => {
                    let Some((request, answer)) = self.open(letter) else { continue };
                    let is_call = !request.tool.starts_with(LOOKUP);
                    if request.next {
                        self.idle = Some(answer);
                    } else if tally.calls < budget || !is_call {
                        tally.calls += usize::from(is_call);
                        values += request.values;
                        let running = dispatch(&request.tool, request.args, stop);
                        in_flight.push(async move { (answer, running.await, is_call, request.values) });
                    } else {
                        let message = format!(
                            "This script has reached its limit of {budget} tool calls (code_execution.max_tool_calls). Do the rest in another script."
                        );
                        answer.refuse(ToolError::new("call_limit", message));
                    }
                }
            }
        }
        while let Some((answer, result, is_call, _)) = in_flight.next().await {
            settle(answer, &result, is_call, &mut tally);
        }
        tally
    }

    fn open(&self, letter: Letter) -> Option<(Request, Answer)> {
        let mut answer = Answer { id: String::new(), sender: letter.reply };
        match Request::parse(&letter.request) {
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
