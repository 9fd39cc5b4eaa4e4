//! What a program that embeds errand adds: tools and policies.

use std::sync::{Arc, Mutex};

use errand::{Config, Decision, Origin, Session, Tool, ToolError};
use errand_fixtures::{Suite, Target};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::{Place, assert_has, capable, on};

pub fn add(suite: &mut Suite) {
    crate::harness::on!(
        suite,
        crate::harness::spine(),
        a_tool_takes_its_schema_at_run_time,
        a_policy_sees_the_id_and_the_directory,
        a_process_gives_all_its_output
    );
    on!(suite, capable(), a_host_tool_has_a_stub_the_budget_and_the_policy);
    on!(
        suite,
        &[Target::Local],
        a_tool_that_panics_fails_alone,
        schemas_are_flat_and_names_are_checked
    );
    on!(suite, &[Target::Docker], sessions_on_different_backends_share_a_process);
}

#[derive(Deserialize, JsonSchema)]
struct Lookup {
    /// Whose "orders" to find.
    customer: String,
    /// The first year.
    from: Option<u16>,
    kinds: Vec<Kind>,
}

#[derive(Deserialize, JsonSchema, serde::Serialize)]
enum Kind {
    /// Not yet sent.
    Open,
    Closed,
}

fn orders() -> Tool {
    Tool::new("orders", "Find a customer's orders.", |lookup: Lookup, _| async move {
        match lookup.customer.as_str() {
            "nobody" => Err(ToolError::new("not_found", "No such customer.")),
            "panic" => panic!("as the test asked"),
            name => Ok(
                json!({"customer": name, "from": lookup.from, "kinds": lookup.kinds, "host": std::process::id()}),
            ),
        }
    })
}

async fn a_host_tool_has_a_stub_the_budget_and_the_policy(target: Target) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let place = Place::built(
        target.config().await,
        &[("code_execution.max_tool_calls", json!(3))],
        |builder| {
            builder.tool(orders()).policy(move |request| {
                log.lock().expect("the log").push((request.tool, request.origin));
                let private = request.arguments.get("customer") == Some(&json!("private"));
                async move {
                    if private { Decision::Deny("Not that one.".into()) } else { Decision::Allow }
                }
            })
        },
    )
    .await;
    let code = r#"
import inspect
from hermes_tools import orders
print(inspect.signature(orders))
print(orders.__doc__)
print(*orders("ann", "2020", kinds=["Open"]).values())
print([orders(name, kinds=[])["error_kind"] for name in ["nobody", "private", "bob"]])
"#;
    let wanted = [
        "(customer: 'str', from_: 'int | None' = None, *, kinds: 'list[str]') -> 'dict[str, Any]'",
        "Find a customer's orders.\n\ncustomer: Whose \"orders\" to find.\nfrom_: The first year.",
        &format!("ann 2020 ['Open'] {}", std::process::id()),
        "['not_found', 'denied', 'call_limit']\n",
    ];
    assert_eq!(place.py(code).await, wanted.join("\n"));
    let mut calls = vec![("execute_code".to_owned(), Origin::Direct)];
    calls.resize(4, ("orders".to_owned(), Origin::Script));
    assert_eq!(*seen.lock().expect("the log"), calls);
}

async fn a_tool_that_panics_fails_alone(target: Target) {
    let place = Place::built(target.config().await, &[], |builder| builder.tool(orders())).await;
    assert_eq!(
        place.call("orders", json!({"customer": "panic", "kinds": []})).await["error_kind"],
        "failed"
    );
    assert_has(&place.call("nope", json!({})).await["error"], "orders");
    assert_eq!(
        place.ok("orders", json!(r#"{"customer": "ann", "kinds": "Closed"}"#)).await["kinds"],
        json!(["Closed"])
    );
}

async fn schemas_are_flat_and_names_are_checked(_: Target) {
    let session = Session::builder(Config::default()).tool(orders()).build().expect("a session");
    for spec in session.tools() {
        let schema = Value::Object(spec.input_schema).to_string();
        let unwanted = ["$ref", "\"null\"", "\"format\"", "oneOf", "\"x-"];
        assert!(!unwanted.iter().any(|word| schema.contains(word)), "{schema}");
        assert_eq!(spec.programmatic, spec.name == "execute_code");
    }
    for (name, cause) in [("terminal", "taken"), ("my tool", "letters")] {
        let tool = Tool::new(name, "", |_: Lookup, _| async { Ok(1) });
        let error =
            Session::builder(Config::default()).tool(tool).build().err().expect("a refusal");
        assert!(error.to_string().contains(cause), "{error}");
    }
}

async fn sessions_on_different_backends_share_a_process(target: Target) {
    let (here, there) = tokio::join!(Place::new(Target::Local), Place::new(target));
    tokio::join!(here.sh("A=here; touch mark"), there.sh("A=there"));
    let look = format!("echo $A; ls {} 2>/dev/null || :", here.dir);
    assert_eq!(
        tokio::join!(here.sh(&look), there.sh(&look)),
        ("here\nmark".into(), "there".into())
    );
}

async fn a_tool_takes_its_schema_at_run_time(target: Target) {
    let define = |name: &str, schema| {
        Tool::with_schema(name, "", schema, async |arguments, _| Ok(arguments))
    };
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer", "default": 2}}});
    let tools = ["echo", "web_extract"].map(|name| define(name, schema.clone()).expect("a tool"));
    let [echo, fetch] = tools;
    let place =
        Place::built(target.config().await, &[], |builder| builder.tool(echo).replace_tool(fetch))
            .await;
    assert_eq!(place.ok("echo", json!({"n": "7"})).await["n"], 7);
    assert_eq!(
        place.py("import hermes_tools as t; print(t.echo(), t.web_extract(3))").await,
        "{'n': 2} {'n': 3}\n"
    );
    for wrong in [json!([]), json!({"type": "object", "properties": {"a-b": {}, "a_b": {}}})] {
        assert_eq!(define("t", wrong).err().expect("a refusal").kind(), errand::ErrorKind::Invalid);
    }
}

async fn a_policy_sees_the_id_and_the_directory(target: Target) {
    let (sender, seen) = std::sync::mpsc::channel();
    let policy = move |request: errand::CallRequest| {
        sender.send((request.id, request.cwd.expect("an open backend"))).expect("the test listens");
        async { Decision::Allow }
    };
    let place = Place::built(target.config().await, &[], |builder| builder.policy(policy)).await;
    place.sh("mkdir -p a/b; cd a").await;
    let code = "import hermes_tools; hermes_tools.terminal('true', workdir='b')";
    assert!(!place.call("execute_code", json!({"code": code})).id("own").await.is_error());
    let expected = [("call_1", ""), ("own", "/a"), ("own.1", "/a/b")];
    assert_eq!(
        Vec::from_iter(seen.try_iter()),
        expected.map(|(id, below)| (id.into(), place.dir.clone() + below))
    );
}

async fn a_process_gives_all_its_output(target: Target) {
    use errand::backend::{ExecRequest, Exit, Stdin};
    let place = Place::new(target).await;
    let mut request = ExecRequest::new([
        "sh",
        "-c",
        r"cat; head -c 3000000 /dev/zero >&2; printf '\377'; exit 3",
    ]);
    request.stdin = Stdin::Piped;
    let done = place.exec(request).await.expect("it starts").output().await.expect("it ends");
    assert_eq!(
        (done.exit, &done.stdout[..], done.stderr.len()),
        (Exit::Code(3), &[255][..], 3_000_000)
    );
    if target == Target::Local {
        let endless =
            place.exec(ExecRequest::new(["yes"])).await.expect("it starts").output().await;
        assert_eq!(endless.expect_err("a refusal").kind(), errand::ErrorKind::TooLarge);
    }
}
