//! `errand mcp`, as its clients see it.

use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::json;

use crate::harness::{FULL, Place, Sleeper, on};
use crate::served::Served;

const SPINE: &[Target] = &[Target::Local, Target::Docker, Target::Ssh];

pub fn add(suite: &mut Suite) {
    let python = cache_dir().join("mcp-client/bin/python");
    for (&target, mode) in SPINE.iter().zip(["auto", "legacy", "auto"]) {
        let no_sdk = || (!python.exists()).then(|| "the MCP SDK: run scripts/test".into());
        let name = format!("mcp::the_official_sdk_lists_and_calls_the_tools::{}", target.name());
        suite.test_if(target.missing().or_else(no_sdk), &name, move || with_the_sdk(target, mode));
    }
    on!(suite, FULL, a_cancellation_stops_the_work);
    on!(
        suite,
        &[Target::Local],
        a_jobs_end_is_pushed_to_the_client,
        closing_stdin_ends_errand_and_its_work,
        a_line_that_is_not_json_does_not_end_the_server,
        a_request_that_cannot_be_read_gets_an_answer,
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
        errand
            .write(format!(
                r#"{{"jsonrpc":"2.0","id":"a","method":"tools/call","params":{params}}}"#
            ))
            .await;
        let reply = errand.next().await;
        assert!(reply["id"] == "a" && reply["error"]["message"].is_string(), "{reply}");
    }
    assert_eq!(errand.call("terminal", json!({"command": "ls"})).await["output"], "");
}
