//! Serves a script's requests. Nothing that it sends is trusted, so the token and the budget are
//! enforced here, on the host.

use bytes::Bytes;
use errand_core::mailbox::Letter;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Script;
use super::request::Request;
use super::shortfall::{CallSummary, IncompleteCalls};
use crate::targets::offload::offload;

/// More calls than this wait their turn.
const MAX_IN_FLIGHT: usize = 64;

/// Calls also wait while those in flight hold this many JSON values, which cost far more memory
/// than the bytes that the mailbox counts.
const MAX_VALUES_IN_FLIGHT: usize = crate::json::MAX_VALUES / 2;

/// The prefix of a request that only lists what is available. It does not count against the budget.
pub(crate) const LOOKUP: char = '?';

/// The request that shows a picture. Like printing, it does not count against the budget.
pub(crate) const SHOW: &str = "!show";

/// The request that passes a value or an exception to the caller as structured data.
pub(crate) const DISPLAY: &str = "!display";

const TOO_LARGE: &str = "The call is over 16 MiB. Send less at once.";
const RERUN: &str = "A multiprocessing worker ran the script's top level again, which would repeat this call. Put it under `if __name__ == \"__main__\":`.";

/// Runs one call of a script, until the token fires.
pub(crate) type Dispatcher =
    dyn Fn(&str, Value, &CancellationToken) -> BoxFuture<'static, DispatchResult> + Send + Sync;

/// The dispatcher's answer to one request of a script.
pub(crate) struct DispatchResult {
    pub result: Value,
    /// A request that was turned away does not count against the budget.
    pub turned_away: bool,
}

/// Where the answer to one request goes.
pub(super) struct Answer {
    id: String,
    sender: oneshot::Sender<Bytes>,
}

impl Answer {
    /// Returns the size of the result.
    async fn send(self, result: Value) -> usize {
        offload(crate::json::size(&result), move || self.send_now(&result)).await
    }

    fn send_now(self, result: &Value) -> usize {
        let result = result.to_string();
        // The script may be gone.
        let _ =
            self.sender.send(format!("{{\"id\":{},\"result\":{result}}}", json!(self.id)).into());
        result.len()
    }

    fn refuse(self, kind: &str, why: &str, tally: &mut CallTotals) {
        tally.shortfall.refuse(kind, why);
        self.send_now(&json!({"error": why, "error_kind": kind}));
    }
}

/// The mailbox of one Python process.
pub(super) struct Inbox {
    pub letters: mpsc::Receiver<Letter>,
    pub token: String,
    /// A persistent interpreter's pending request for its next script. It is answered when one
    /// arrives.
    pub idle: Option<Answer>,
}

/// The totals of one script's requests.
#[derive(Default)]
pub(crate) struct CallTotals {
    pub calls: usize,
    /// The total size of their results.
    pub result_bytes: usize,
    pub shortfall: IncompleteCalls,
}

impl Inbox {
    /// Serves calls until `stop` fires, then waits for those in flight to stop too. `order` is
    /// the script for a persistent interpreter, with a guard that is dropped once it is sent.
    pub(super) async fn serve(
        &mut self,
        script: &Script<'_>,
        mut order: Option<(Value, DropGuard)>,
        stop: &CancellationToken,
    ) -> CallTotals {
        let mut tally = CallTotals::default();
        let (mut in_flight, mut values) = (FuturesUnordered::new(), 0);
        loop {
            if let Some(idle) = self.idle.take_if(|_| order.is_some())
                && let Some((order, _sent)) = order.take()
            {
                idle.send(order).await;
            }
            let has_room = in_flight.len() < MAX_IN_FLIGHT && values < MAX_VALUES_IN_FLIGHT;
            tokio::select! {
                biased;
                Some((answer, served, asked, held)) = in_flight.next() => {
                    values -= held;
                    settle(answer, served, asked, &mut tally).await;
                }
                () = stop.cancelled() => break,
                Some(letter) = self.letters.recv(), if has_room => {
                    let Some((request, asked, answer)) = self.open(letter, &mut tally).await else { continue };
                    let asked = (!request.name.starts_with(LOOKUP) && ![SHOW, DISPLAY].contains(&&*request.name)).then_some(asked);
                    if request.next {
                        self.idle = Some(answer);
                    } else if !request.changed.is_empty() {
                        tally.shortfall.changed_modules = Some(request.changed);
                        answer.send_now(&Value::Null);
                    } else if let Some((kind, why)) = asked.as_ref().and(refusal(&request, script, &tally)) {
                        answer.refuse(kind, why, &mut tally);
                    } else {
                        tally.calls += usize::from(asked.is_some());
                        values += request.values;
                        let running = (script.dispatch)(&request.name, request.args, stop);
                        in_flight.push(async move { (answer, running.await, asked, request.values) });
                    }
                }
            }
        }
        while let Some((answer, served, asked, _)) = in_flight.next().await {
            if served.result["error_kind"] == "interrupted" || served.result["exit_code"] == 130 {
                tally.shortfall.abandon();
            }
            settle(answer, served, asked, &mut tally).await;
        }
        tally
    }

    async fn open(
        &self,
        letter: Letter,
        tally: &mut CallTotals,
    ) -> Option<(Request, CallSummary, Answer)> {
        let mut answer = Answer { id: String::new(), sender: letter.reply };
        let bytes = letter.request;
        let parsed = offload(bytes.len(), move || {
            Request::parse(&bytes)
                .map(|request| (CallSummary::of(&request.name, &request.args), request))
        });
        match parsed.await {
            Ok((asked, mut request)) if request.token == self.token => {
                answer.id = std::mem::take(&mut request.id);
                return Some((request, asked, answer));
            }
            Ok(_) => {
                let why = "The request lacks this script's token. Call through hermes_tools.";
                answer.refuse("refused", why, tally);
            }
            Err(why) => {
                answer.refuse(
                    "invalid_argument",
                    &format!("The request cannot be read: {why}."),
                    tally,
                );
            }
        }
        None
    }
}

/// The kind and the text of the error, if a call is not to be dispatched.
fn refusal<'a>(
    request: &Request,
    script: &Script<'a>,
    tally: &CallTotals,
) -> Option<(&'a str, &'a str)> {
    if request.too_large {
        Some(("too_large", TOO_LARGE))
    } else if request.rerun && !script.read_only.contains(&request.name) {
        Some(("refused", RERUN))
    } else {
        let options = script.options;
        (tally.calls >= options.max_calls).then_some(("call_limit", &options.over_budget))
    }
}

/// Sends a result to the script, and updates the totals. `asked` is `None` for a request that is
/// not a tool call.
async fn settle(
    answer: Answer,
    served: DispatchResult,
    asked: Option<CallSummary>,
    tally: &mut CallTotals,
) {
    let is_call = asked.is_some();
    asked.into_iter().for_each(|asked| tally.shortfall.note(asked, &served.result));
    let size = answer.send(served.result).await;
    if is_call {
        tally.calls -= usize::from(served.turned_away);
        tally.result_bytes += size;
    }
}
