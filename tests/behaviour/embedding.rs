//! What a program that embeds errand adds: tools and policies.

use std::sync::{Arc, Mutex};

use errand::{Config, Decision, Origin, Session, Tool, ToolError};
use errand_fixtures::{Suite, Target};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::{FULL, Place, assert_has, on};

pub fn add(suite: &mut Suite) {
    on!(suite, FULL, a_host_tool_has_a_stub_the_budget_and_the_policy);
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
