//! Reads a value as its key's type, however a file or a variable spelled it.

use serde_json::{Map, Value};

use super::{KeyKind, Settings};

pub(super) fn coerce(value: &Value, kind: KeyKind, settings: &Settings) -> Result<Value, String> {
    let wrong = |wanted: &str| format!("expected {wanted}, found {}", describe(value));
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
                    None => Err("HOME is not set, so write the path without '~'".into()),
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
            Value::Array(items) => items.iter().map(|item| scalar(item).map(Value::from)).collect(),
            single => scalar(&single).map(|item| Value::from(vec![item])),
        }
        .ok_or_else(|| wrong("a list of strings")),
        KeyKind::Map => match from_json_text(value, '{')? {
            Value::Object(map) => {
                map.into_iter().map(|(name, item)| Some((name, scalar(&item)?))).collect()
            }
            _ => None,
        }
        .ok_or_else(|| wrong("a map of strings")),
        KeyKind::Tree => {
            Some(from_json_text(value, '{')?).filter(Value::is_object).ok_or_else(|| wrong("a map"))
        }
    }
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
