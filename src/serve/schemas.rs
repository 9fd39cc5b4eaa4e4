//! A tool's schema, as each API takes it.

use errand::ToolSpec;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Mcp,
    Openai,
    Anthropic,
}

/// `strict` is for OpenAI's strict function calling.
pub fn schema(tool: ToolSpec, format: Format, strict: bool) -> Value {
    match format {
        Format::Mcp => json!(super::mcp::listing(tool)),
        Format::Openai => {
            let mut function = json!({"name": tool.name, "description": tool.description, "parameters": tool.input_schema});
            if strict {
                make_strict(&mut function["parameters"]);
                function["strict"] = true.into();
            }
            json!({"type": "function", "function": function})
        }
        Format::Anthropic => {
            json!({"name": tool.name, "description": tool.description, "input_schema": tool.input_schema})
        }
    }
}

/// Strict objects are closed, require all their properties, and have no defaults. So an optional
/// property takes null, which errand reads as absent.
fn make_strict(schema: &mut Value) {
    let Value::Object(map) = schema else { return };
    if let Some(default) = map.shift_remove("default").filter(|default| default != false) {
        let text = map.get("description").and_then(Value::as_str).unwrap_or_default();
        map.insert("description".into(), format!("{text} Null means {default}.").trim().into());
    }
    map.get_mut("items").into_iter().for_each(make_strict);
    map.get_mut("anyOf").and_then(Value::as_array_mut).into_iter().flatten().for_each(make_strict);
    let required = map.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let Some(Value::Object(properties)) = map.get_mut("properties") else { return };
    for (name, property) in properties.iter_mut() {
        make_strict(property);
        if !required.contains(&json!(name)) {
            allow_null(property);
        }
    }
    let all = properties.keys().cloned().collect();
    map.extend([("required".into(), all), ("additionalProperties".into(), false.into())]);
}

fn allow_null(schema: &mut Value) {
    if let Some(kind) = schema.get_mut("type") {
        *kind = json!([kind, "null"]);
    }
    for (key, null) in [("enum", Value::Null), ("anyOf", json!({"type": "null"}))] {
        if let Some(Value::Array(options)) = schema.get_mut(key) {
            options.push(null);
        }
    }
}
