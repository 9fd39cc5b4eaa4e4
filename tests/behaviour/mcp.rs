//! `errand mcp`, as its clients see it.

use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::harness::{Place, Sleeper, assert_has, capable, on, spine, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    let python = cache_dir().join("mcp-client/bin/python");
    for (&target, mode) in spine().iter().zip(["auto", "legacy", "legacy"]) {
        let no_sdk = || (!python.exists()).then(|| "the MCP SDK: run scripts/test".into());
        let name = format!("mcp::the_official_sdk_lists_and_calls_the_tools::{}", target.name());
        suite.test_if(target.missing().or_else(no_sdk), &name, move || with_the_sdk(target, mode));
    }
    on!(suite, capable(), a_cancellation_stops_the_work);
    on!(
        suite,
        &[Target::Local],
        a_jobs_end_is_pushed_to_the_client,
        a_silent_call_has_a_heartbeat,
        the_newest_revision_gets_no_log_message,
        with_no_config_the_server_says_that_it_is_unsandboxed,
        the_listing_suits_strict_clients,
        closing_stdin_ends_errand_and_its_work,
        a_line_that_is_not_json_does_not_end_the_server,
        a_request_that_cannot_be_read_gets_an_answer,
        a_notification_outlives_a_cancelled_call,
        what_ten_cancelled_calls_leave_is_told_once,
        a_cancelled_calls_notice_comes_after_stdin_has_closed,
        a_cancellation_that_crosses_the_reply_loses_nothing,
        replies_that_are_not_taken_hold_up_further_calls,
    );
}

async fn with_the_sdk(target: Target, mode: &str) {
    let place = Place::new(target).await;
    let errand = place.errand();
    let errand = errand.as_std();
    let output = tokio::process::Command::new(cache_dir().join("mcp-client/bin/python"))
        .args(["-c", include_str!("mcp_client.py")])
        .args([errand.get_program(), mode.as_ref()])
        .envs(errand.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .output()
        .await
        .expect("the client runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.stdout, place.raw("printf 'from the client'; id -un", b"").await);
    assert!(place.holds("[ -e a ]").await);
}

async fn a_cancellation_stops_the_work(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let sleep = Sleeper::new();
    let code = format!("from hermes_tools import terminal\nterminal('setsid {sleep} & wait')");
    let id = errand.begin("execute_code", json!({"code": code})).await;
    sleep.started(&place).await;
    errand.notify("notifications/cancelled", json!({"requestId": id})).await;
    sleep.gone(&place).await;
    assert_eq!(errand.call("terminal", json!({"command": "echo on"})).await["output"], "on");
}

/// Sends requests in turn, with no handshake. Gives every message that came, and stderr.
async fn exchange(
    errand: &mut tokio::process::Command,
    requests: &[(&str, Value)],
) -> (Vec<Value>, String) {
    let mut child = errand.arg("mcp").stdin(std::process::Stdio::piped()).spawn().expect("errand");
    let mut input = child.stdin.take().expect("its stdin");
    let mut lines = BufReader::new(child.stdout.take().expect("its stdout")).lines();
    let mut messages: Vec<Value> = Vec::new();
    for (id, (method, params)) in requests.iter().enumerate() {
        let mut request = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        request["params"]["_meta"] = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "0"},
            "io.modelcontextprotocol/clientCapabilities": {},
        });
        input.write_all(format!("{request}\n").as_bytes()).await.expect("errand reads");
        while messages.last().is_none_or(|message| message["id"] != id) {
            let line = lines.next_line().await.expect("a line").expect("errand still runs");
            messages.push(serde_json::from_str(&line).expect("JSON"));
        }
    }
    drop(input);
    let output = child.wait_with_output().await.expect("errand ends");
    (messages, String::from_utf8_lossy(&output.stderr).into_owned())
}

async fn the_newest_revision_gets_no_log_message(target: Target) {
    let call = |arguments| ("tools/call", json!({"name": "terminal", "arguments": arguments}));
    let job = json!({"command": "touch ran", "background": true, "notify_on_complete": true});
    let wait = json!({"command": "until [ -e ran ]; do sleep .1; done; sleep 2"});
    let place = Place::new(target).await;
    let (messages, _) = exchange(&mut place.errand(), &[call(job), call(wait)]).await;
    assert_eq!(messages.len(), 2, "{messages:?}");
    assert!(json!(messages).to_string().contains("completion"), "{messages:?}");
}

async fn with_no_config_the_server_says_that_it_is_unsandboxed(target: Target) {
    let (place, discover) = (Place::new(target).await, [("server/discover", json!({}))]);
    let (messages, said) = exchange(&mut place.errand(), &discover).await;
    assert!(!text(&messages[0]["result"]["instructions"]).contains("--config") && said.is_empty());

    let mut stripped = place.errand();
    let (messages, said) = exchange(stripped.env_clear().env("HOME", &place.dir), &discover).await;
    for text in [&messages[0]["result"]["instructions"], &json!(said)] {
        assert_has(text, "commands run unsandboxed");
        assert_has(text, "--config");
    }
}

async fn the_listing_suits_strict_clients(target: Target) {
    fn has_an_open_object(schema: &Value) -> bool {
        match schema {
            Value::Object(map) if schema["type"] == "object" && !map.contains_key("properties") => {
                true
            }
            Value::Object(map) => map.values().any(has_an_open_object),
            Value::Array(items) => items.iter().any(has_an_open_object),
            _ => false,
        }
    }
    let place = Place::new(target).await;
    let (messages, _) = exchange(&mut place.errand(), &[("tools/list", json!({}))]).await;
    let tools = messages[0]["result"]["tools"].as_array().expect("tools");
    assert!(tools.iter().any(|tool| tool["name"] == "web_extract"));
    for tool in tools {
        assert_eq!(tool["_meta"]["anthropic/maxResultSizeChars"], 500_000);
        assert!(!has_an_open_object(&tool["inputSchema"]), "{tool}");
        let length = tool["description"].as_str().expect("text").chars().count();
        assert!(length <= 2048, "{}: {length}", tool["name"]);
    }
}

async fn a_jobs_end_is_pushed_to_the_client(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let command = "until [ -e go ]; do sleep .1; done; echo built";
    let job = json!({"command": command, "background": true, "notify_on_complete": true});
    let job = errand.call("terminal", job).await;
    place.raw("touch go", b"").await;
    let message = errand.next().await;
    assert_eq!(message["method"], "notifications/message");
    let event = &message["params"]["data"];
    assert_eq!((&event["type"], &event["session_id"]), (&json!("completion"), &job["session_id"]));
    let next = errand.call("terminal", json!({"command": "true"})).await;
    assert_eq!(next["notifications"], json!([event]));
}

async fn closing_stdin_ends_errand_and_its_work(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let sleeps = [Sleeper::new(), Sleeper::new()];
    errand.call("terminal", json!({"command": sleeps[0].to_string(), "background": true})).await;
    errand.begin("terminal", json!({"command": sleeps[1].to_string()})).await;
    sleeps[1].started(&place).await;
    assert!(errand.hang_up().await.success());
    assert!(!sleeps[0].runs(&place).await && !sleeps[1].runs(&place).await);
}

async fn a_line_that_is_not_json_does_not_end_the_server(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    errand.write("{not json").await;
    assert_eq!(errand.call("nope", json!({})).await["error_kind"], "unknown_tool");
    assert_eq!(errand.call("terminal", json!({"command": "echo on"})).await["output"], "on");
}

async fn a_request_that_cannot_be_read_gets_an_answer(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let (deep, long) = ("[".repeat(500) + &"]".repeat(500), format!("{:?}", "x".repeat(17 << 20)));
    for extra in [r#""\ud800""#, "1e999", &deep, &long] {
        let params =
            format!(r#"{{"name":"terminal","arguments":{{"command":"touch ran","x":{extra}}}}}"#);
        let id_first =
            format!(r#"{{"jsonrpc":"2.0","id":"a","method":"tools/call","params":{params}}}"#);
        let id_last =
            format!(r#"{{"method":"tools/call","params":{params},"jsonrpc":"2.0","id":7}}"#);
        for (request, id) in [(id_first, json!("a")), (id_last, json!(7))] {
            errand.write(request).await;
            let reply = errand.next().await;
            assert_eq!(reply["id"], id);
            assert_has(&reply["error"]["message"], "Nothing ran");
        }
    }
    assert_eq!(errand.call("terminal", json!({"command": "ls"})).await["output"], "");
}

async fn a_notification_outlives_a_cancelled_call(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let command = "until [ -e go ]; do sleep .1; done";
    let job = json!({"command": command, "background": true, "notify_on_complete": true});
    let job = errand.call("terminal", job).await;
    let sleep = Sleeper::new();
    let id = errand.begin("terminal", json!({"command": format!("touch go; {sleep}")})).await;
    assert_eq!(errand.next().await["method"], "notifications/message");
    errand.notify("notifications/cancelled", json!({"requestId": id})).await;
    sleep.gone(&place).await;
    let next = errand.call("terminal", json!({"command": "true"})).await;
    assert_eq!(next["notifications"][0]["session_id"], job["session_id"], "{next}");
    assert!(!next.to_string().contains("had already finished"), "{next}");
    let last = errand.call("terminal", json!({"command": "true"})).await;
    assert_eq!(last.get("notifications"), None);
}

async fn a_cancellation_that_crosses_the_reply_loses_nothing(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let id = errand.begin("write_file", json!({"path": "a", "content": "four"})).await;
    assert_eq!(errand.next().await["id"], id);
    errand.notify("notifications/cancelled", json!({"requestId": id})).await;
    let next = errand.call("read_file", json!({"path": "a"})).await;
    assert_has(&next["notice"], "`write_file` call that was cancelled had already finished");
    assert_has(&next["notice"], r#""bytes_written":4"#);
}

async fn replies_that_are_not_taken_hold_up_further_calls(target: Target) {
    let place = Place::new(target).await;
    place.raw("cat > big", format!("{}\n", "x".repeat(150)).repeat(500).as_bytes()).await;
    let mut errand = Served::start(place.errand()).await;
    errand.call("read_file", json!({"path": "big"})).await;
    let before = errand.peak_mb();
    for _ in 0..1000 {
        errand.begin("read_file", json!({"path": "big"})).await;
    }
    // Another tool has turns of its own. The wait lets any reads that are not held up pile up.
    errand.begin("terminal", json!({"command": "sleep 3; touch ran"})).await;
    place.raw("until [ -e ran ]; do sleep .1; done", b"").await;
    for _ in 0..=1000 {
        assert_eq!(errand.next().await["result"]["isError"], false);
    }
    assert!(errand.peak_mb() < before + 32, "{before} MB, then {}", errand.peak_mb());
}

async fn a_silent_call_has_a_heartbeat(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let arguments = json!({"command": "until [ -e go ]; do sleep .1; done"});
    let call = json!({"name": "terminal", "arguments": arguments, "_meta": {"progressToken": "t"}});
    let id = errand.request("tools/call", call).await;
    let mut last = 0.0;
    for _ in 0..2 {
        let beat = errand.next().await;
        assert_eq!(beat["params"]["progressToken"], "t", "{beat}");
        let number = beat["params"]["progress"].as_f64().expect("a number");
        assert!(last < number && number < 1.0, "{beat}");
        last = number;
    }
    place.raw("touch go", b"").await;
    assert_eq!(errand.next().await["id"], id);
}

async fn what_ten_cancelled_calls_leave_is_told_once(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    for _ in 0..10 {
        let sleep = Sleeper::new();
        let id = errand.begin("terminal", json!({"command": sleep.to_string()})).await;
        sleep.started(&place).await;
        errand.notify("notifications/cancelled", json!({"requestId": id})).await;
        sleep.gone(&place).await;
    }
    let next = errand.call("terminal", json!({"command": "cd /"})).await;
    let once = "The directory and variables are as they were before the interrupted command.";
    assert_eq!(next["notice"], once);
}

async fn a_cancelled_calls_notice_comes_after_stdin_has_closed(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let id = errand.begin("write_file", json!({"path": "a", "content": "four"})).await;
    assert_eq!(errand.next().await["id"], id);
    errand.notify("notifications/cancelled", json!({"requestId": id})).await;
    errand.begin("terminal", json!({"command": "sleep .3"})).await;
    let last = errand.last_message().await;
    assert_has(&last["result"]["structuredContent"]["notice"], "cancelled had already finished");
}
