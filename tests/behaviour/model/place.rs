//! What the descriptions and the instructions say, and how long they are.

use errand::{Session, Tool, ToolError};
use errand_fixtures::{Suite, Target};
use serde_json::{Map, Value, json};

use super::{through_the_sdk, with_the_sdk};
use crate::harness::{Place, assert_has, config_of, errand, on, text};

pub fn add(suite: &mut Suite) {
    with_the_sdk(suite, "place::a_client_is_told_where_it_is", a_client_is_told_where_it_is);
    suite.test(
        "model::place::the_config_alone_says_what_is_closed",
        the_config_alone_says_what_is_closed,
    );
    suite.test("model::place::descriptions_stay_short", descriptions_stay_short);
    on!(suite, &[Target::Local], strict_schemas_are_closed_and_their_nulls_are_taken);
}

async fn a_client_is_told_where_it_is(target: Target) {
    let seen = through_the_sdk(&Place::new(target).await, &[], &json!([])).await;
    let expected = match target {
        Target::Local => "with no sandbox",
        Target::Confined => "in a sandbox on the user's Linux machine",
        Target::Docker => "container of the image errand-test:debian. Its root is read-only",
        _ => "over SSH",
    };
    let tools = seen["tools"].as_array().expect("tools");
    let of = |name: &str| &tools.iter().find(|tool| tool["name"] == name).expect("the tool")["description"];
    for said in [&seen["instructions"], of("terminal"), of("execute_code")] {
        assert_has(said, expected);
    }
    for said in [&seen["instructions"], of("terminal"), of("process")] {
        assert_has(said, "obs end with the session");
    }
    let size = seen["tools"].to_string();
    assert!(size.len() <= 11_500, "{}", size.len());
    assert!(
        !size.contains("cross_profile")
            && !size.contains("process_manage")
            && !size.contains(r#""notify""#)
    );
}

fn session(settings: Value) -> errand::SessionBuilder {
    let entries = settings.as_object().expect("settings").clone().into_iter().collect();
    Session::builder(config_of(&entries))
}

async fn the_config_alone_says_what_is_closed() {
    for (settings, said, unsaid) in [
        (
            json!({"terminal.backend": "docker", "$DOCKER_HOST": "unix:///none", "terminal.docker_network": false,
                "terminal.docker_volumes": ["/srv/private:/data:ro"], "terminal.container_persistent": false}),
            &["no network", "/data (read-only)", "thrown away", "/workspace"][..],
            "/srv/private",
        ),
        (
            json!({"terminal.backend": "docker", "terminal.container_mode": "image"}),
            &["files are not in it"],
            "read-only",
        ),
        (
            json!({"terminal.backend": "kubernetes"}),
            &["Kubernetes pod", "read-only"],
            "network, so",
        ),
        (
            json!({"terminal.backend": "singularity", "terminal.singularity_binds": ["/a:/b:ro"]}),
            &["Apptainer", "/b (read-only)"],
            "root is",
        ),
        (
            json!({"terminal.backend": "ssh", "terminal.ssh_host": "gpu1", "terminal.ssh_client": "system"}),
            &["host gpu1"],
            "container",
        ),
        (
            json!({"terminal.backend": "daytona", "$DAYTONA_API_KEY": "key"}),
            &["Daytona"],
            "read-only",
        ),
        (
            json!({"terminal.backend": "modal", "toolsets": ["terminal"]}),
            &["Modal"],
            "execute_code",
        ),
    ] {
        let instructions = session(settings).build().expect("a session").instructions();
        assert!(
            said.iter().all(|piece| instructions.contains(piece)) && !instructions.contains(unsaid),
            "{instructions}"
        );
    }
}

async fn descriptions_stay_short() {
    let volumes: Vec<_> =
        (0..99).map(|number| format!("/a:/a/rather/long/path/{number}")).collect();
    let mut builder = session(json!({
        "terminal.backend": "docker", "terminal.docker_volumes": volumes, "terminal.docker_network": false,
        "code_execution.persistent": true, "code_execution.echo": true, "code_execution.mode": "strict",
        "mcp_servers": {"github": {"command": "none"}}, "code_execution.mcp_tools": ["*"],
    }));
    for number in 0..99 {
        let handler = async |_: Map<String, Value>, _| Ok::<_, ToolError>(());
        builder = builder.tool(Tool::new(format!("own_{number}"), "", handler));
    }
    let session = builder.build().expect("a session");
    for said in
        session.tools().into_iter().map(|tool| tool.description).chain([session.instructions()])
    {
        assert!(said.chars().count() <= 2048, "{said}");
    }
    assert!(session.instructions().contains("no network"));
    let usual =
        self::session(json!({"terminal.backend": "docker", "$SEARXNG_URL": "http://127.0.0.1"}));
    let tools = usual.build().expect("a session").tools();
    assert!(tools.iter().any(|tool| tool.description.contains("Example:")));
}

fn assert_strict(schema: &Value) {
    let known = [
        "type",
        "description",
        "properties",
        "required",
        "additionalProperties",
        "items",
        "anyOf",
        "enum",
        "minimum",
    ];
    assert!(
        schema.as_object().expect("a schema").keys().all(|key| known.contains(&key.as_str())),
        "{schema}"
    );
    assert!(schema.get("type").or(schema.get("anyOf")).is_some(), "{schema}");
    if let Some(properties) = schema["properties"].as_object() {
        assert_eq!(schema["required"], json!(Vec::from_iter(properties.keys())));
        assert_eq!(schema["additionalProperties"], false);
        properties.values().for_each(assert_strict);
    }
    schema
        .get("items")
        .into_iter()
        .chain(schema["anyOf"].as_array().into_iter().flatten())
        .for_each(assert_strict);
}

async fn strict_schemas_are_closed_and_their_nulls_are_taken(target: Target) {
    let place = Place::new(target).await;
    let printed =
        errand(&place.entries).args(["tools", "--format", "openai", "--strict"]).output().await;
    let tools: Vec<Value> =
        serde_json::from_slice(&printed.expect("it runs").stdout).expect("JSON");
    let given = json!({"command": "true", "action": "list", "code": "pass", "path": "a", "content": "b", "pattern": "b"});
    for function in tools.iter().map(|tool| &tool["function"]) {
        assert_eq!(function["strict"], true);
        assert_strict(&function["parameters"]);
        let properties = function["parameters"]["properties"].as_object().expect("properties");
        let least = |(name, schema): (&String, &Value)| {
            let is_optional = schema["type"][1] == "null";
            assert!(
                !is_optional
                    || schema["enum"].as_array().is_none_or(|words| words.contains(&Value::Null))
            );
            (name.clone(), if is_optional { Value::Null } else { given[name].clone() })
        };
        let result = place
            .call(text(&function["name"]), Value::from_iter(properties.iter().map(least)))
            .await;
        // These two need more than their schemas can require.
        let is_short = ["patch", "web_extract"].contains(&text(&function["name"]));
        assert_eq!(result["error_kind"] == "invalid_argument", is_short, "{result}");
    }
}
