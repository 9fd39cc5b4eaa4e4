//! Reads a value as its key's type, however a file or a variable spelled it.

use serde_json::{Map, Value};

use super::{KeyKind, Settings};

/// What is wrong with a value.
pub(super) struct TypeMismatch {
    pub why: String,
    /// The name in a map, or the index in a list, of the entry that is to blame.
    pub entry: Option<String>,
}

impl From<String> for TypeMismatch {
    fn from(why: String) -> Self {
        Self { why, entry: None }
    }
}

pub(super) fn coerce(
    value: &Value,
    kind: KeyKind,
    settings: &Settings,
) -> Result<Value, TypeMismatch> {
    let wrong =
        |wanted: &str| TypeMismatch::from(format!("expected {wanted}, found {}", describe(value)));
    if value == "" {
        return Ok(match kind {
            KeyKind::List => Value::Array(Vec::new()),
            KeyKind::Map | KeyKind::Tree => Value::Object(Map::new()),
            _ => Value::Null,
        });
    }
    let word = scalar(value).map(|text| text.trim().to_ascii_lowercase()).unwrap_or_default();
    let number = word.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
    match kind {
        KeyKind::Text => scalar(value).map(Value::from).ok_or_else(|| wrong("text")),
        KeyKind::Path => {
            let path = scalar(value).ok_or_else(|| wrong("a path"))?;
            match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
                Some(rest) => match settings.variable("HOME") {
                    Some(home) => Ok(format!("{home}{rest}").into()),
                    None => Err("HOME is not set, so write the path without '~'".to_owned().into()),
                },
                None => Ok(path.into()),
            }
        }
        KeyKind::Integer => number
            .filter(|number| number.fract() == 0.0 && *number < 2f64.powi(53))
            .map(|number| Value::from(number as u64))
            .ok_or_else(|| wrong("a whole number, 0 or more")),
        KeyKind::Number => number.map(Value::from).ok_or_else(|| wrong("a number, 0 or more")),
        KeyKind::Flag => match word.as_str() {
            "true" | "1" | "yes" | "on" => Ok(true.into()),
            "false" | "0" | "no" | "off" => Ok(false.into()),
            _ => Err(wrong("true or false")),
        },
        KeyKind::Choice(words) if words.contains(&word.as_str()) => Ok(word.into()),
        KeyKind::Choice(words) => Err(wrong(&format!("one of {}", words.join(", ")))),
        KeyKind::List => match from_json_text(value, '[')? {
            Value::Array(items) => items.iter().enumerate().map(list_item).collect(),
            single => match scalar(&single) {
                Some(item) => Ok(vec![item].into()),
                None => Err(wrong("a list of strings, such as [a, b]")),
            },
        },
        KeyKind::Map => match from_json_text(value, '{')? {
            Value::Object(map) => map.into_iter().map(map_entry).collect(),
            _ => Err(wrong("a map of strings, such as {NAME: value}")),
        },
        KeyKind::Tree => {
            Some(from_json_text(value, '{')?).filter(Value::is_object).ok_or_else(|| wrong("a map"))
        }
    }
}

fn list_item((index, item): (usize, &Value)) -> Result<String, TypeMismatch> {
    scalar(item).ok_or_else(|| {
        let what = match item {
            Value::Null => "is empty; remove it, or put quotes round a `~` or `null`".into(),
            _ => not_text(item),
        };
        TypeMismatch { why: format!("item {} {what}", index + 1), entry: Some(index.to_string()) }
    })
}

/// An entry with no value is refused, since `{A=1}`, `{A:1}` and `{A: x,y}` all give one.
fn map_entry((name, item): (String, Value)) -> Result<(String, String), TypeMismatch> {
    let what = match scalar(&item) {
        Some(text) => return Ok((name, text)),
        None if item.is_null() => {
            "has no value; write one after a colon and a space, or \"\" for an empty one".into()
        }
        None => not_text(&item),
    };
    Err(TypeMismatch { why: format!("`{name:.80}` {what}"), entry: Some(name) })
}

fn not_text(value: &Value) -> String {
    format!("is {}, and must be text; put quotes round it", describe(value))
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Variables and flags carry lists and maps as JSON.
fn from_json_text(value: &Value, opening: char) -> Result<Value, String> {
    match value.as_str().filter(|text| text.trim_start().starts_with(opening)) {
        Some(text) => {
            serde_json::from_str(text).map_err(|why| format!("it is not valid JSON: {why}"))
        }
        None => Ok(value.clone()),
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a map".into(),
        _ => value.to_string(),
    }
}
