//! Builds the Python names, signatures and help texts of a server's tools.

use std::collections::HashSet;

use rmcp::model::Tool;
use serde_json::{Value, json};
use unicode_normalization::is_nfkc;

use crate::tool::Object;
use crate::tool::stubs::{annotation, identifier, literal};

const MAX_SUMMARY_CHARS: usize = 160;

/// Appends underscores to `name` until it is not in `taken`, and then adds it there.
pub(super) fn unique(mut name: String, taken: &mut HashSet<String>) -> String {
    while !taken.insert(name.clone()) {
        name.push('_');
    }
    name
}

/// Like [`identifier`], but keeps non-ASCII words, and avoids `_` and names that start with `__`.
fn python_name(name: &str) -> String {
    // Python normalises identifiers to NFKC, so a name in another form could never be used.
    let is_word = is_nfkc(name)
        && name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphabetic() || c.is_ascii_digit() || c == '_');
    match identifier(name) {
        _ if is_word && !name.is_ascii() => name.to_owned(),
        plain if plain.starts_with("__") || plain == "_" => format!("x{plain}"),
        plain => plain,
    }
}

/// A unique Python name for each of `names`. Those that are already valid stay as they are.
fn python_names(names: &[&str]) -> Vec<String> {
    let mut taken = names.iter().map(|name| (*name).to_owned()).collect();
    let rename = |name: &&str| match python_name(name) {
        same if same == *name => same,
        other => unique(other, &mut taken),
    };
    names.iter().map(rename).collect()
}

/// Each tool under its Python name.
pub(super) fn describe(server: &str, tools: &[Tool]) -> Value {
    let names = python_names(&tools.iter().map(|tool| tool.name.as_ref()).collect::<Vec<_>>());
    let entries = names.into_iter().zip(tools).map(|(name, tool)| {
        let entry = entry(&format!("{server}.{name}"), tool);
        (name, entry)
    });
    entries.collect()
}

fn entry(function: &str, tool: &Tool) -> Value {
    let (schema, none) = (&*tool.input_schema, Object::new());
    let required = schema.get("required").and_then(Value::as_array);
    let is_required =
        |name: &str| required.is_some_and(|names| names.iter().any(|item| item == name));
    let mut properties: Vec<_> =
        schema.get("properties").and_then(Value::as_object).unwrap_or(&none).iter().collect();
    properties.sort_by_key(|(name, _)| !is_required(name));
    let variables =
        python_names(&properties.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>());
    let description = tool.description.as_deref().unwrap_or_default().trim();
    let (mut signature, mut parameters, mut help) =
        (Vec::new(), Vec::new(), format!("{description}\n"));
    for (variable, (name, property)) in variables.iter().zip(properties) {
        let default = if is_required(name) {
            String::new()
        } else {
            format!(" = {}", literal(&property["default"]))
        };
        let (kind, nullable) = kind_of(property);
        signature.push(format!("{variable}: {kind}{default}"));
        parameters.push(json!([variable, name, nullable]));
        help += &parameter_help(variable, property);
    }
    if let Some(definitions) = schema.get("$defs").or(schema.get("definitions")) {
        help += &format!("\n\nDefinitions: {definitions}");
    }
    let summary = description.lines().next().unwrap_or_default();
    json!({
        "name": tool.name,
        "signature": format!("{function}({})", signature.join(", ")),
        "summary": summary.chars().take(MAX_SUMMARY_CHARS).collect::<String>(),
        "help": help,
        "parameters": parameters,
    })
}

/// A schema's Python type, and whether null is one of its values.
fn kind_of(schema: &Value) -> (String, bool) {
    let options = match (
        schema["anyOf"].as_array().or(schema["oneOf"].as_array()),
        schema["type"].as_array(),
    ) {
        (Some(options), _) => options.clone(),
        (None, Some(types)) => {
            types.iter().map(|name| json!({"type": name, "items": schema["items"]})).collect()
        }
        (None, None) => vec![schema.clone()],
    };
    let is_null = |option: &Value| option["type"] == "null";
    let kinds: Vec<_> =
        options.iter().map(|o| if is_null(o) { "None".into() } else { annotation(o) }).collect();
    (kinds.join(" | "), options.iter().any(is_null))
}

/// A parameter's description, plus the parts of its schema that the signature does not show.
fn parameter_help(variable: &str, schema: &Value) -> String {
    let mut rest = schema.as_object().cloned().unwrap_or_default();
    let is_only_type = |option: &Value| *option == json!({"type": option["type"]});
    rest.retain(|key, value| match key.as_str() {
        "anyOf" | "oneOf" => !value.as_array().is_some_and(|all| all.iter().all(is_only_type)),
        key => !matches!(key, "type" | "title" | "default" | "description"),
    });
    let rest = if rest.is_empty() { String::new() } else { Value::from(rest).to_string() };
    match format!("{} {rest}", schema["description"].as_str().unwrap_or_default()).trim() {
        "" => String::new(),
        help => format!("\n{variable}: {help}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_gets_one_of_its_own_that_python_can_type() {
        let names = ["a-b", "a_b", "a.b", "天気", "größe", "ｆ", "☃", "__doc__", "class"];
        let wanted = ["a_b_", "a_b", "a_b__", "天気", "größe", "x_", "x__", "x__doc__", "class_"];
        assert_eq!(python_names(&names), wanted);
    }
}
