//! Coerces the arguments that a model sent to the types in the tool's schema.

use serde_json::Value;

use super::{Call, Object, Origin, Tool, ToolError};

/// From this magnitude on, several integers round to the same float.
const EXACT_INTEGERS: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

impl Tool {
    /// Coerces and checks `given`, which has already been through [`unquoted`]. A null argument
    /// counts as absent. Unknown arguments are named in a notice.
    pub(crate) fn accept(&self, given: Value, call: &Call) -> Result<Object, ToolError> {
        let tool = &self.spec.name;
        let given = match given {
            Value::String(text) if text.trim().is_empty() => Value::Null,
            // `unquoted` has already parsed any valid object, so this only produces the error.
            Value::String(text) => from_text(&text).map_err(|why| {
                ToolError::invalid(format!(
                    "The arguments are not valid JSON, or cannot be passed on ({why}). Send a JSON object."
                ))
            })?,
            other => other,
        };
        let mut given = match given {
            Value::Object(object) => object,
            Value::Null => Object::new(),
            _ => return Err(ToolError::invalid("The arguments must be a JSON object.")),
        };
        if self.any_arguments {
            return Ok(given);
        }
        let mut accepted = Object::new();
        for parameter in &self.parameters {
            let name = &parameter.name;
            let Some(value) = given.shift_remove(name).filter(|value| !value.is_null()) else {
                if parameter.required {
                    return Err(ToolError::invalid(format!("{tool} needs the argument `{name}`.")));
                }
                continue;
            };
            let value = coerce(value, &parameter.schema)
                .map_err(|wanted| ToolError::invalid(format!("`{name}` must be {wanted}.")))?;
            let idle = value == false || value.as_array().is_some_and(Vec::is_empty);
            if parameter.direct_only && call.origin() == Origin::Script && !idle {
                let message =
                    format!("A script cannot use `{name}`. Call {tool} directly for that.");
                return Err(ToolError::new("refused", message));
            }
            accepted.insert(name.clone(), value);
        }
        if !given.is_empty() {
            let names: Vec<String> =
                given.keys().take(10).map(|name| name.chars().take(64).collect()).collect();
            call.notice(format!(
                "Ignored arguments that {tool} does not have: {}.",
                names.join(", ")
            ));
        }
        Ok(accepted)
    }
}

/// If `given` is a string that holds a JSON object, returns that object. Any other value is
/// returned unchanged.
pub(crate) fn unquoted(given: Value) -> Value {
    given.as_str().and_then(|text| from_text(text).ok()).filter(Value::is_object).unwrap_or(given)
}

fn from_text(text: &str) -> Result<Value, String> {
    crate::json::parse(text.as_bytes()).map(|(value, _)| value)
}

/// Converts `value` to the type in `schema`. The error describes what was expected.
pub(crate) fn coerce(value: Value, schema: &Value) -> Result<Value, String> {
    let parsed = |value: Value| match &value {
        Value::String(text) => from_text(text.trim()).unwrap_or(value),
        _ => value,
    };
    match schema.get("type").and_then(Value::as_str) {
        Some("string") => match value {
            Value::String(_) => Ok(value),
            // Parsing has lost the number's spelling: `1.10` would become "1.1".
            Value::Number(number) if number.is_f64() => Err("a string: put it in quotes".into()),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string().into()),
            _ => Err("a string".into()),
        },
        Some("integer") => {
            let value = parsed(value);
            let number =
                value.as_f64().filter(|number| number.fract() == 0.0).ok_or("a whole number")?;
            if value.is_f64() && number.abs() >= EXACT_INTEGERS {
                return Err("a whole number of at most 64 bits, with no point or exponent".into());
            }
            check_minimum(number, schema)?;
            Ok(if value.is_f64() { (number as i64).into() } else { value })
        }
        Some("number") => {
            let value = parsed(value);
            check_minimum(value.as_f64().ok_or("a number")?, schema)?;
            Ok(value)
        }
        Some("boolean") => {
            let word =
                value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
            match word.as_str() {
                "true" | "1" | "yes" => Ok(true.into()),
                "false" | "0" | "no" => Ok(false.into()),
                _ => Err("true or false".into()),
            }
        }
        Some("array") => {
            let list = value.as_str().and_then(|text| from_text(text.trim()).ok());
            let items = match list.filter(Value::is_array).unwrap_or(value) {
                Value::Array(items) => items,
                other => vec![other],
            };
            let each = schema.get("items").unwrap_or(&Value::Null);
            let items: Result<Value, _> =
                items.into_iter().map(|item| coerce(item, each)).collect();
            items.map_err(|wanted| format!("a list in which each item is {wanted}"))
        }
        Some("object") => {
            Some(parsed(value)).filter(Value::is_object).ok_or_else(|| "an object".into())
        }
        _ => Ok(value),
    }
}

fn check_minimum(number: f64, schema: &Value) -> Result<(), String> {
    match schema.get("minimum").and_then(Value::as_f64) {
        Some(least) if number < least => Err(format!("{least} or more")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn strings_become_numbers_booleans_and_lists() {
        let list = json!({"type": "array", "items": {"type": "string"}});
        assert_eq!(coerce(json!(" 12 "), &json!({"type": "integer"})), Ok(json!(12)));
        assert_eq!(coerce(json!(3.0), &json!({"type": "integer"})), Ok(json!(3)));
        assert_eq!(coerce(json!("True"), &json!({"type": "boolean"})), Ok(json!(true)));
        assert_eq!(coerce(json!(r#"["a", 1]"#), &list), Ok(json!(["a", "1"])));
        assert_eq!(coerce(json!("[ERROR]"), &list), Ok(json!(["[ERROR]"])));
    }

    #[test]
    fn a_value_of_another_kind_says_what_was_wanted() {
        assert_eq!(coerce(json!("1.5"), &json!({"type": "integer"})), Err("a whole number".into()));
        assert_eq!(
            coerce(json!(-1), &json!({"type": "integer", "minimum": 0})),
            Err("0 or more".into())
        );
        assert_eq!(coerce(json!({}), &json!({"type": "string"})), Err("a string".into()));
    }
}
