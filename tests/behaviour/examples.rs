//! The example agent, against a scripted endpoint, and the example driver.

#[expect(dead_code, reason = "the example's main is not called")]
#[path = "../../examples/agent.rs"]
mod agent;
#[expect(dead_code, reason = "the example's main is not called")]
#[path = "../../examples/driver.rs"]
mod driver;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::{Json, Router, routing};
use errand::backend::conformance;
use errand::{Config, Session};
use errand_fixtures::{Suite, Target};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use self::agent::{Agent, Model};
use crate::harness::{Place, Sleeper, assert_has, on};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Local],
        the_agent_refunds_an_iteration_that_only_ran_a_script,
        new_input_interrupts_the_agents_call,
        a_jobs_end_wakes_the_agent,
    );
    suite.test("examples::the_driver_passes_the_conformance_suite", the_driver_conforms);
}

/// An agent whose model gives fixed replies.
struct Scripted {
    agent: Agent,
    input: mpsc::Sender<String>,
    last_request: Arc<Mutex<Value>>,
}

impl Scripted {
    async fn new(place: &Place, budget: usize, replies: Vec<Value>) -> Self {
        let last_request = Arc::new(Mutex::new(Value::Null));
        let (seen, replies) = (last_request.clone(), Arc::new(Mutex::new(VecDeque::from(replies))));
        let complete = move |Json(request): Json<Value>| async move {
            *seen.lock().expect("the request") = request;
            Json(json!({"choices": [{"message": replies.lock().expect("a reply").pop_front()}]}))
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let base_url = format!("http://{}/v1", listener.local_addr().expect("its address"));
        let router = Router::new().route("/v1/chat/completions", routing::post(complete));
        tokio::spawn(axum::serve(listener, router).into_future());
        let (input, lines) = mpsc::channel(1);
        let model = Model { base_url, name: "scripted".into(), key: None };
        let agent = Agent::new(place.session.clone(), model, lines, budget);
        input.send("go".into()).await.expect("the agent listens");
        Self { agent, input, last_request }
    }

    async fn answer(&mut self) -> String {
        self.agent.turn().await.expect("a turn").expect("an answer")
    }

    /// A message of the last request, counted from its end.
    fn sent(&self, back: usize) -> Value {
        let request = self.last_request.lock().expect("the request");
        let messages = request["messages"].as_array().expect("messages");
        messages[messages.len() - back].clone()
    }
}

fn calling(tool: &str, arguments: Value) -> Value {
    let function = json!({"name": tool, "arguments": arguments.to_string()});
    json!({"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]})
}

fn saying(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

async fn the_agent_refunds_an_iteration_that_only_ran_a_script(target: Target) {
    let place = Place::new(target).await;
    let script = calling("execute_code", json!({"code": "print(6 * 7)"}));
    let mut scripts = Scripted::new(&place, 1, vec![script.clone(), script, saying("done")]).await;
    assert_eq!(scripts.answer().await, "done");
    assert_eq!(scripts.sent(1)["tool_call_id"], "c1");
    assert_has(&scripts.sent(1)["content"], r#""output":"42\n""#);

    let command = calling("terminal", json!({"command": "true"}));
    let mut commands = Scripted::new(&place, 1, vec![command, saying("done")]).await;
    assert_eq!(commands.answer().await, "[out of iterations]");
}

async fn new_input_interrupts_the_agents_call(target: Target) {
    let (place, sleep) = (Place::new(target).await, Sleeper::new());
    let replies = vec![calling("terminal", json!({"command": sleep.to_string()})), saying("ok")];
    let mut scripted = Scripted::new(&place, 5, replies).await;
    let input = scripted.input.clone();
    let (answer, ()) = tokio::join!(scripted.answer(), async {
        sleep.started(&place).await;
        input.send("stop".into()).await.expect("the agent listens");
    });
    assert_eq!(answer, "ok");
    assert_has(&scripted.sent(2)["content"], r#""exit_code":130"#);
    assert_eq!(scripted.sent(1), json!({"role": "user", "content": "stop"}));
    assert!(!sleep.runs(&place).await);
}

async fn a_jobs_end_wakes_the_agent(target: Target) {
    let place = Place::new(target).await;
    let command = "until [ -e go ]; do sleep .1; done; echo built";
    let job = json!({"command": command, "background": true, "notify_on_complete": true});
    let replies = vec![calling("terminal", job), saying("started"), saying("it ended")];
    let mut scripted = Scripted::new(&place, 5, replies).await;
    assert_eq!(scripted.answer().await, "started");
    place.raw("touch go", b"").await;
    assert_eq!(scripted.answer().await, "it ended");
    assert_has(&scripted.sent(1)["content"], r#""type":"completion""#);
}

async fn the_driver_conforms() {
    let config = Config::default()
        .set("terminal.backend", "prefix")
        .set("terminal.prefix_command", json!(["env", "GREETING=hello"]));
    let session = Session::builder(config).driver(driver::DRIVER).build().expect("a session");
    let backend = session.backend().await.expect("it opens");
    assert_eq!(backend.facts().env["GREETING"], "hello");
    let cases = futures::stream::iter(conformance::cases());
    cases.for_each_concurrent(4, |case| (case.run)(backend.clone())).await;
    session.close().await.expect("it closes");
}
