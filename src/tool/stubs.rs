//! Writes the typed Python stub of a tool from its schema.

use serde_json::Value;

use super::Tool;
use super::schema::Parameter;

const KEYWORDS: &str = "False None True and as assert async await break class continue def del elif else except \
    finally for from global if import in is lambda nonlocal not or pass raise return try while with yield";

/// The names that `hermes_tools` itself defines or uses, which a stub must not shadow.
const TAKEN: &str = "os json_parse shell_quote retry isinstance set frozenset list len range int float type TYPE_CHECKING _Default";

/// The source of `hermes_tools`, with a function for each tool.
pub(crate) fn module<'a>(tools: impl Iterator<Item = &'a Tool>) -> String {
    include_str!("hermes_tools.py").to_owned() + &tools.map(stub).collect::<String>()
}

/// The call as a model should write it: `read_file(path, offset=1)`.
pub(crate) fn outline(tool: &Tool) -> String {
    format!("{}({})", global_name(&tool.spec.name), parameter_list(tool, false))
}

fn stub(tool: &Tool) -> String {
    let name = global_name(&tool.spec.name);
    let mut doc =
        tool.script_description.clone().unwrap_or_else(|| tool.spec.description.clone()) + "\n";
    let mut arguments = Vec::new();
    for parameter in in_scripts(tool) {
        let variable = identifier(&parameter.name);
        if let Some(help) = parameter.schema["description"].as_str().filter(|_| !parameter.hidden) {
            doc += &format!("\n{variable}: {help}");
        }
        arguments.push(format!("{}: {variable}", literal(&parameter.name.as_str().into())));
    }
    format!(
        "\n\ndef {name}({}) -> \"dict[str, Any]\":\n    {}\n    return _call(\"{}\", {{{}}})\n\n\n__all__.append(\"{name}\")\n",
        parameter_list(tool, true),
        literal(&doc.into()),
        tool.spec.name,
        arguments.join(", "),
    )
}

fn in_scripts(tool: &Tool) -> impl Iterator<Item = &Parameter> {
    tool.parameters.iter().filter(|parameter| !parameter.direct_only)
}

fn parameter_list(tool: &Tool, typed: bool) -> String {
    let mut parts = Vec::new();
    let (mut after_optional, mut after_hidden, mut by_keyword) = (false, false, false);
    for parameter in in_scripts(tool) {
        // The outline leaves a hidden argument out, so those after it can be given only by name.
        if parameter.hidden && !typed {
            after_hidden = true;
            continue;
        }
        if (after_hidden || parameter.required && after_optional)
            && !std::mem::replace(&mut by_keyword, true)
        {
            parts.push("*".to_owned());
        }
        after_optional |= !parameter.required;
        let default = (!parameter.required).then(|| literal(&parameter.schema["default"]));
        let or_none = if default.as_deref() == Some("None") { " | None" } else { "" };
        let annotation = format!(": \"{}{or_none}\"", annotation(&parameter.schema));
        let default = default.map(|default| match (typed, parameter.sent_only_if_given) {
            (true, true) => format!(" = _Default({default})"),
            (true, false) => format!(" = {default}"),
            (false, _) => format!("={default}"),
        });
        parts.push(
            identifier(&parameter.name)
                + if typed { &annotation } else { "" }
                + &default.unwrap_or_default(),
        );
    }
    parts.join(", ")
}

/// An [`identifier`] that does not shadow any name that `hermes_tools` needs.
pub(crate) fn global_name(name: &str) -> String {
    let name = identifier(name);
    if TAKEN.split(' ').any(|taken| taken == name) { name + "_" } else { name }
}

/// A Python name for `name`: other characters become underscores, and a keyword gains one.
pub(crate) fn identifier(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if name.starts_with(|c: char| c.is_ascii_digit()) || name.is_empty() {
        format!("_{name}")
    } else if name == "_call" || KEYWORDS.split(' ').any(|keyword| keyword == name) {
        name + "_"
    } else {
        name
    }
}

/// The Python type of a flat schema.
pub(crate) fn annotation(schema: &Value) -> String {
    match schema["type"].as_str() {
        Some("string") => "str".into(),
        Some("integer") => "int".into(),
        Some("number") => "float".into(),
        Some("boolean") => "bool".into(),
        Some("array") => format!("list[{}]", annotation(&schema["items"])),
        Some("object") => "dict[str, Any]".into(),
        _ => "Any".into(),
    }
}

/// A JSON value as a Python literal.
pub(crate) fn literal(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(_) | Value::String(_) => value.to_string(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(literal).collect::<Vec<_>>().join(", "))
        }
        Value::Object(map) => {
            let pairs = map
                .iter()
                .map(|(key, item)| format!("{}: {}", literal(&key.as_str().into()), literal(item)));
            format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
        }
    }
}
