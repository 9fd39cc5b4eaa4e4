//! Flat JSON schemas from argument structs. Null unions, `uint` formats and `$ref` break some
//! MCP clients, so none is left in.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::Object;

/// `#[schemars(extend("x-direct" = true))]` marks an argument that scripts may not give.
const DIRECT: &str = "x-direct";
/// `#[schemars(extend("x-hidden" = true))]` marks one that is accepted but not advertised.
const HIDDEN: &str = "x-hidden";
/// `#[schemars(extend("x-omitted" = true))]` marks an integer argument that the stub leaves out
/// unless the script passes it. The tool can then tell an explicit value from the default.
const OMITTED: &str = "x-omitted";

/// One argument of a tool.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub schema: Value,
    pub required: bool,
    pub direct_only: bool,
    pub hidden: bool,
    pub sent_only_if_given: bool,
}

pub(super) fn of<A: JsonSchema>() -> (Object, Vec<Parameter>) {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    read(settings.into_generator().into_root_schema_for::<A>().to_value())
}

/// Takes the schema of an object, and returns the schema to advertise and the list of arguments.
pub(super) fn read(mut root: Value) -> (Object, Vec<Parameter>) {
    flatten(&mut root);
    let required = root.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let properties = root.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
    let mut advertised = Object::new();
    let mut parameters = Vec::new();
    for (name, schema) in properties {
        let mut schema = if let Value::Object(schema) = schema { schema } else { Object::new() };
        let direct_only = schema.shift_remove(DIRECT).is_some();
        let sent_only_if_given = schema.shift_remove(OMITTED).is_some();
        let hidden = schema.shift_remove(HIDDEN).is_some();
        if !hidden {
            advertised.insert(name.clone(), schema.clone().into());
        }
        let required = required.iter().any(|item| *item == name);
        let schema = schema.into();
        parameters.push(Parameter {
            name,
            schema,
            required,
            direct_only,
            hidden,
            sent_only_if_given,
        });
    }
    let mut schema = Object::from_iter([
        ("type".into(), json!("object")),
        ("properties".into(), advertised.into()),
    ]);
    if !required.is_empty() {
        schema.insert("required".into(), required.into());
    }
    // Keep the definitions of recursive types, which are the only ones that cannot be inlined.
    for key in ["definitions", "$defs"] {
        schema.extend(root.get(key).map(|definitions| (key.into(), definitions.clone())));
    }
    (schema, parameters)
}

fn flatten(schema: &mut Value) {
    let Value::Object(map) = schema else { return };
    for union in ["anyOf", "oneOf"] {
        let Some(Value::Array(mut options)) = map.shift_remove(union) else { continue };
        options.retain(|option| option.get("type") != Some(&json!("null")));
        options.iter_mut().for_each(flatten);
        let words: Option<Vec<Vec<Value>>> = options.iter().map(words_of).collect();
        match (words, options.as_slice()) {
            (Some(words), _) => {
                map.insert("type".into(), json!("string"));
                map.insert("enum".into(), words.concat().into());
            }
            (None, [Value::Object(only)]) => {
                for (key, value) in only {
                    map.entry(key).or_insert_with(|| value.clone());
                }
            }
            (None, _) => drop(map.insert("anyOf".into(), options.into())),
        }
    }
    if let Some(Value::Array(types)) = map.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = types.as_slice() {
            let only = only.clone();
            map.insert("type".into(), only);
        }
    }
    if let Some(Value::Array(words)) = map.get_mut("enum") {
        words.retain(|word| !word.is_null());
    }
    if let Some(Value::String(text)) = map.get_mut("description") {
        *text = text.replace('\n', " ");
    }
    map.retain(|key, value| {
        !matches!(key.as_str(), "format" | "title" | "$schema") && !value.is_null()
    });
    if let Some(Value::Object(properties)) = map.get_mut("properties") {
        properties.values_mut().for_each(flatten);
    }
    for nested in ["items", "additionalProperties"] {
        map.get_mut(nested).into_iter().for_each(flatten);
    }
}

fn words_of(option: &Value) -> Option<Vec<Value>> {
    let words = option.get("const").map(|word| vec![word.clone()]);
    let words = words.or_else(|| option.get("enum")?.as_array().cloned())?;
    words.iter().all(Value::is_string).then_some(words)
}
