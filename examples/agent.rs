//! A small, complete agent for any OpenAI-compatible endpoint. Type a task; type again to
//! interrupt it. The model's commands run on the configured backend with no approval.
//!
//! ```sh
//! OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_MODEL=name cargo run --example agent
//! ```
//!
//! `OPENAI_API_KEY` is sent if it is set.

use std::error::Error;

use errand::{CancellationToken, Config, Event, Session};
use futures::future::join_all;
use futures::stream::{BoxStream, Fuse};
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use tokio::sync::mpsc;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Refunded iterations are not free for ever: a turn ends after this many times its budget.
const REFUND_LIMIT: usize = 4;

/// An endpoint, and the model to ask there.
pub struct Model {
    /// The address up to and including `/v1`.
    pub base_url: String,
    /// The model's name.
    pub name: String,
    /// The bearer token, if the endpoint wants one.
    pub key: Option<String>,
}

/// One conversation.
pub struct Agent {
    session: Session,
    model: Model,
    client: reqwest::Client,
    events: Fuse<BoxStream<'static, Event>>,
    input: mpsc::Receiver<String>,
    messages: Vec<Value>,
    budget: usize,
}

impl Agent {
    /// `budget` is the number of the model's replies that one turn may use.
    pub fn new(
        session: Session,
        model: Model,
        input: mpsc::Receiver<String>,
        budget: usize,
    ) -> Self {
        // Another part of the program may have chosen one already.
        #[allow(deprecated, reason = "ring is the one provider in the build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let (client, events) = (reqwest::Client::new(), session.events().fuse());
        Self { session, model, client, events, input, messages: Vec::new(), budget }
    }

    /// Waits for a line or a job's news, and works until the model answers. `None` is the end of
    /// the input.
    pub async fn turn(&mut self) -> Result<Option<String>> {
        let heard = self.messages.len();
        while self.messages.len() == heard {
            tokio::select! {
                line = self.input.recv() => match line {
                    Some(line) => self.hear(line),
                    None => return Ok(None),
                },
                Some(event) = self.events.next() => self.note(event),
            }
        }
        let mut left = self.budget;
        for _ in 0..self.budget * REFUND_LIMIT {
            while let Some(Some(event)) = self.events.next().now_or_never() {
                self.note(event);
            }
            let request = self.ask();
            let reply = tokio::select! {
                reply = request => reply?,
                Some(line) = self.input.recv() => {
                    self.hear(line);
                    continue;
                }
            };
            let calls = reply["tool_calls"].as_array().cloned().unwrap_or_default();
            let text = reply["content"].as_str().unwrap_or_default().to_owned();
            self.messages.push(reply);
            if calls.is_empty() {
                return Ok(Some(text));
            }
            self.run(&calls).await;
            left -= usize::from(!self.are_programmatic(&calls));
            if left == 0 {
                break;
            }
        }
        Ok(Some("[out of iterations]".into()))
    }

    fn hear(&mut self, line: String) {
        self.messages.push(json!({"role": "user", "content": line}));
    }

    fn note(&mut self, event: Event) {
        if let Event::Job(news) = event {
            self.hear(format!("[background job] {news}"));
        }
    }

    /// Whether the calls only run other tools, so that their iteration is refunded.
    fn are_programmatic(&self, calls: &[Value]) -> bool {
        let tools = self.session.tools();
        calls.iter().all(|call| {
            tools.iter().any(|tool| tool.programmatic && call["function"]["name"] == *tool.name)
        })
    }

    fn ask(&self) -> impl Future<Output = Result<Value>> + use<> {
        let tools = self.session.tools().into_iter().map(|tool| {
            json!({"type": "function", "function": {
                "name": tool.name, "description": tool.description, "parameters": tool.input_schema,
            }})
        });
        let tools: Vec<_> = tools.collect();
        let url = format!("{}/chat/completions", self.model.base_url.trim_end_matches('/'));
        let body = json!({"model": self.model.name, "messages": self.messages, "tools": tools});
        let mut request = self.client.post(url).json(&body);
        if let Some(key) = &self.model.key {
            request = request.bearer_auth(key);
        }
        async move {
            let response = request.send().await?;
            let (status, text) = (response.status(), response.text().await?);
            let body: Value = serde_json::from_str(&text).unwrap_or_default();
            match &body["choices"][0]["message"] {
                message @ Value::Object(_) => Ok(message.clone()),
                _ => Err(format!("the endpoint answered {status}: {text:.500}").into()),
            }
        }
    }

    /// Runs the calls in parallel. A new line interrupts them, and follows their results.
    async fn run(&mut self, calls: &[Value]) {
        let interrupt = CancellationToken::new();
        let mut running = join_all(calls.iter().map(|call| {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let arguments = call["function"]["arguments"].clone();
            self.session.call(name, arguments).cancel_on(&interrupt).into_future()
        }));
        let (results, line) = tokio::select! {
            results = &mut running => (results, None),
            Some(line) = self.input.recv() => {
                interrupt.cancel();
                (running.await, Some(line))
            }
        };
        for (call, result) in calls.iter().zip(results) {
            let mut result = result.into_json();
            // The event stream has told of these, or is about to.
            result.as_object_mut().map(|object| object.shift_remove("notifications"));
            let content = result.to_string();
            self.messages
                .push(json!({"role": "tool", "tool_call_id": call["id"], "content": content}));
        }
        line.into_iter().for_each(|line| self.hear(line));
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let required = |name| std::env::var(name).map_err(|_| format!("set {name}"));
    let model = Model {
        base_url: required("OPENAI_BASE_URL")?,
        name: required("OPENAI_MODEL")?,
        key: std::env::var("OPENAI_API_KEY").ok(),
    };
    let (lines, input) = mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(|line| lines.blocking_send(line.ok()?).ok()).count()
    });
    let session = Session::new(Config::discover()?)?;
    let mut agent = Agent::new(session.clone(), model, input, 30);
    loop {
        match agent.turn().await {
            Ok(Some(answer)) => println!("{answer}"),
            Ok(None) => return Ok(session.close().await?),
            Err(error) => eprintln!("{error}"),
        }
    }
}
