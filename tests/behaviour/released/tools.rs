//! The tools' arguments, as a model and as a script give them, and the keys of their results.

use errand::{CancellationToken, ToolResult};
use errand_fixtures::{Suite, Target, assert_released};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::harness::{Extra, Place, text};
use crate::web::{Site, reply, sealed};

/// Keys whose value is a word that programs branch on.
const WORDS: &[&str] = &[
    "status",
    "error_kind",
    "type",
    "completion_reason",
    "termination_source",
    "strategy",
    "truncated_by",
    "limit_reason",
    "state",
];

pub fn add(suite: &mut Suite) {
    suite.test("released::tool_arguments_stay", arguments_stay);
    suite.test("released::result_keys_stay", result_keys_stay);
}

async fn arguments_stay() {
    let every = [
        ("$SEARXNG_URL", json!("http://127.0.0.1")),
        ("code_execution.persistent", json!(true)),
        ("checkpoints.enabled", json!(true)),
    ];
    let place = Place::with(Target::Local, &every).await;
    let signatures = place.py(include_str!("signatures.py")).await;
    let mut lines: Vec<_> = signatures.lines().map(String::from).collect();
    for tool in place.tools() {
        let schema = Value::from(tool.input_schema);
        lines.push(format!("{} requires {}", tool.name, schema["required"]));
        for (name, argument) in schema["properties"].as_object().expect("properties") {
            let mut say = |fact: String| lines.push(format!("{} {name}: {fact}", tool.name));
            for (key, value) in argument.as_object().expect("a schema") {
                match (key.as_str(), value) {
                    ("description", _) => {}
                    ("enum", Value::Array(words)) => {
                        words.iter().for_each(|w| say(format!("takes {w}")))
                    }
                    _ => say(format!("{key} {value}")),
                }
            }
        }
    }
    for set in place.toolsets() {
        lines.extend(set.tools.iter().map(|tool| format!("the toolset {} holds {tool}", set.name)));
    }
    assert_released("arguments", lines);
}

/// Makes calls, and lists the keys of their results with the type of each.
struct Tour {
    place: Place,
    lines: Vec<String>,
}

impl Tour {
    async fn move_to(&mut self, settings: Extra<'_>) {
        self.place = Place::with(Target::Local, &sealed(settings)).await;
    }

    async fn call(&mut self, tool: &str, case: &str, arguments: Value) -> ToolResult {
        let result = self.place.call(tool, arguments).await;
        self.list(&format!("{tool}, {case}: "), &result);
        result
    }

    async fn interrupt(&mut self, tool: &str, arguments: Value) {
        let (stop, (sender, mut live)) = (CancellationToken::new(), tokio::sync::mpsc::channel(9));
        let call = self.place.call(tool, arguments).cancel_on(&stop).stream_to(sender);
        let stopping = async { live.recv().await.map(|_| stop.cancel()) };
        let (result, _) = tokio::join!(call.into_future(), stopping);
        self.list(&format!("{tool}, interrupted: "), &result);
    }

    fn list(&mut self, path: &str, value: &Value) {
        let kind = match value {
            Value::Object(_) if path.ends_with(".counts") => "a map".into(),
            Value::Object(members) => {
                return members
                    .iter()
                    .for_each(|(key, it)| self.list(&format!("{path}.{key}"), it));
            }
            Value::Array(items) => {
                items.iter().for_each(|item| self.list(&format!("{path}[]"), item));
                "a list".into()
            }
            Value::String(_) if WORDS.iter().any(|key| path.ends_with(&format!(".{key}"))) => {
                value.to_string()
            }
            Value::String(_) => "a string".into(),
            Value::Number(number) if number.is_f64() => "a number".into(),
            Value::Number(_) => "an integer".into(),
            Value::Bool(_) | Value::Null => value.to_string(),
        };
        self.lines.push(format!("{path} is {kind}"));
    }
}

async fn result_keys_stay() {
    let mut tour = Tour { place: Place::new(Target::Local).await, lines: Vec::new() };
    commands(&mut tour).await;
    jobs(&mut tour).await;
    files(&mut tour).await;
    searches(&mut tour).await;
    scripts(&mut tour).await;
    web(&mut tour).await;
    checkpoints(&mut tour).await;
    assert_released("results", tour.lines);
}

async fn commands(tour: &mut Tour) {
    for (case, arguments) in [
        ("done", json!({"command": "true"})),
        ("a known code", json!({"command": "test a = b"})),
        ("cut", json!({"command": "seq 99999"})),
        ("late", json!({"command": "sleep 600", "timeout": 1})),
        ("a stray argument", json!({"command": "true", "colour": "red"})),
        ("no workdir", json!({"command": "true", "workdir": "none"})),
        ("no command", json!({})),
    ] {
        tour.call("terminal", case, arguments).await;
    }
    tour.interrupt("terminal", json!({"command": "echo up; sleep 600"})).await;
    tour.call("none", "unknown", json!({})).await;
    tour.place.sh("mkdir gone; cd gone; rmdir ../gone").await;
    tour.call("terminal", "no directory", json!({"command": "true"})).await;
    tour.move_to(&[("approvals.deny", json!(["rm *"])), ("toolsets", json!(["terminal"]))]).await;
    tour.call("terminal", "denied", json!({"command": "rm none"})).await;
    tour.call("read_file", "off", json!({"path": "none"})).await;
}

async fn jobs(tour: &mut Tour) {
    let mut events = tour.place.events();
    let watched = json!({"command": "read x; echo hit; sleep 600", "background": true, "pty": true, "watch_patterns": ["hit"]});
    let id = tour.call("terminal", "a watched job", watched).await["session_id"].clone();
    let act = |action: &str| json!({"action": action, "session_id": id, "data": ""});
    tour.call("process", "write", act("write")).await;
    let brief = json!({"action": "wait", "session_id": id, "timeout": 1});
    tour.call("process", "wait, late", brief).await;
    // The notification comes with either of two results, so they are listed as one.
    let release = tour.place.call("process", act("submit")).await;
    events.next().await;
    let listed = tour.place.call("process", act("list")).await;
    for result in [release, listed] {
        tour.list("process, submit and list: ", &result);
    }
    let pattern = json!({"action": "wait", "session_id": id, "pattern": "hit"});
    tour.call("process", "wait, matched", pattern).await;
    for action in ["poll", "log", "close", "kill"] {
        tour.call("process", action, act(action)).await;
    }
    for action in ["poll", "log", "wait", "kill", "write", "list"] {
        tour.call("process", &format!("{action}, ended"), act(action)).await;
    }
    tour.call("process", "no job", json!({"action": "poll", "session_id": "none"})).await;

    let command = "until test -e go; do sleep 0.1; done";
    let awaited = json!({"command": command, "background": true, "notify_on_complete": true, "watch_patterns": ["a"]});
    tour.call("terminal", "an awaited job", awaited).await;
    tour.place.raw("touch go", b"").await;
    events.next().await;
    tour.call("terminal", "after a job's end", json!({"command": "true"})).await;
}

async fn files(tour: &mut Tour) {
    tour.move_to(&[("file_read_max_chars", json!(20))]).await;
    tour.place.sh(r"seq 99 >long; printf '\0' >a.png; echo x >old; echo x >.env").await;
    let v4a = "*** Begin Patch\n*** Add File: new\n+a\n*** Delete File: old\n*** End Patch";
    let replace = |old: &str| json!({"path": "d/f", "old_string": old, "new_string": "c"});
    for (tool, case, arguments) in [
        ("write_file", "done", json!({"path": "d/f", "content": "a\nb\nb\n"})),
        ("write_file", "a directory", json!({"path": "d", "content": ""})),
        ("read_file", "whole", json!({"path": "d/f"})),
        ("read_file", "a page", json!({"path": "long"})),
        ("read_file", "missing", json!({"path": "lung"})),
        ("read_file", "binary", json!({"path": "a.png"})),
        ("read_file", "protected", json!({"path": ".env"})),
        ("patch", "replace", replace("a")),
        ("patch", "no match", replace("z")),
        ("patch", "two matches", replace("b")),
        ("patch", "v4a", json!({"mode": "patch", "patch": v4a})),
    ] {
        tour.call(tool, case, arguments).await;
    }
}

async fn searches(tour: &mut Tour) {
    for (case, arguments) in [
        ("lines", json!({"pattern": "5", "context": 1, "limit": 2})),
        ("files only", json!({"pattern": "5", "output_mode": "files_only"})),
        ("counts", json!({"pattern": "5", "output_mode": "count"})),
        ("names", json!({"pattern": "long", "target": "files"})),
        ("as grep", json!({"pattern": "5", "target": "grep"})),
        ("as find", json!({"pattern": "long", "target": "find"})),
        ("a bad pattern", json!({"pattern": "("})),
    ] {
        tour.call("search_files", case, arguments).await;
    }
}

async fn scripts(tour: &mut Tour) {
    for (case, code) in
        [("done", "pass"), ("failed", "1/0"), ("cut", "print('a' * 99999)"), ("blank", "")]
    {
        tour.call("execute_code", case, json!({"code": code})).await;
    }
    let slow = json!({"code": "import time; print('up'); time.sleep(600)"});
    tour.interrupt("execute_code", slow.clone()).await;
    tour.move_to(&[("code_execution.timeout", json!(0.2))]).await;
    tour.call("execute_code", "late", slow).await;
    tour.move_to(&[("code_execution.python", json!("/none"))]).await;
    tour.call("execute_code", "no Python", json!({"code": "pass"})).await;
    tour.move_to(&[
        ("code_execution.persistent", json!(true)),
        ("code_execution.mode", json!("strict")),
        ("code_execution.max_tool_calls", json!(0)),
    ])
    .await;
    let code = "import hermes_tools, json; print(json.dumps(hermes_tools.terminal('true')))";
    let result = tour.call("execute_code", "strict and persistent", json!({"code": code})).await;
    let refusal = serde_json::from_str(text(&result["output"])).expect("JSON");
    tour.list("a script's call, past the limit: ", &refusal);
}

async fn web(tour: &mut Tour) {
    let hits = json!({"results": [{"title": "T", "url": "http://example.com/", "content": "C"}]});
    let site = Site::start(move |request, _| {
        std::future::ready(match request.uri.path() {
            "/search" => reply(200, &[], hits.to_string()),
            "/moved" => reply(302, &[("location", "/long")], ""),
            "/long" => reply(200, &[], "word ".repeat(9999)),
            "/empty" => reply(200, &[], ""),
            _ => reply(404, &[], ""),
        })
    })
    .await;
    let open = [("$SEARXNG_URL", json!(site.url)), ("security.allow_private_urls", json!(true))];
    tour.move_to(&open).await;
    tour.call("web_search", "done", json!({"query": "a", "limit": 1})).await;
    tour.call("web_search", "blank", json!({"query": ""})).await;
    for page in ["moved", "empty", "missing"] {
        tour.call("web_extract", page, json!({"urls": [site.at(&format!("/{page}"))]})).await;
    }
    tour.call("web_extract", "no URL", json!({"urls": []})).await;
}

async fn checkpoints(tour: &mut Tour) {
    tour.move_to(&[("checkpoints.enabled", json!(true))]).await;
    tour.place.sh("touch a b; mkfifo left-out").await;
    let id = tour.call("checkpoint", "create", json!({"action": "create"})).await["id"].clone();
    tour.place.raw("touch between", b"").await;
    let command = "rm a; echo >b; mkfifo other; for n in $(seq 30); do : >$n; done";
    tour.call("terminal", "with changes", json!({"command": command})).await;
    for action in ["list", "diff", "undo"] {
        tour.call("checkpoint", action, json!({"action": action})).await;
    }
    tour.place.sh("touch later").await;
    tour.call("checkpoint", "restore", json!({"action": "restore", "id": id})).await;
    tour.place.raw("echo >later", b"").await;
    tour.call("checkpoint", "a conflict", json!({"action": "undo"})).await;
    let script = json!({"code": "open('c', 'w'); 1/0", "rollback_on_error": true});
    tour.call("execute_code", "rolled back", script).await;
}
