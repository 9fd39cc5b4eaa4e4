//! Parses JSON that a script or a model wrote, in bounded memory.

use serde_json::Value;

/// A parsed value takes up to a hundred times the room of its text, so values are counted first.
pub(crate) const MAX_VALUES: usize = 100_000;

/// The value and an upper bound on how many it holds, or what is wrong with the text.
pub(crate) fn parse(bytes: &[u8]) -> Result<(Value, usize), String> {
    let count = count_values(bytes);
    if count > MAX_VALUES {
        return Err(format!("it holds more than {MAX_VALUES} values"));
    }
    // Parsing straight into a struct would copy a value of the wrong type into the error.
    Ok((serde_json::from_slice(bytes).map_err(|why| why.to_string())?, count))
}

/// The commas and opening brackets outside strings.
pub(crate) fn count_values(mut bytes: &[u8]) -> usize {
    let mut count = 0;
    while let [byte, rest @ ..] = bytes {
        bytes = rest;
        count += usize::from(matches!(byte, b',' | b'[' | b'{'));
        while *byte == b'"'
            && let Some(index) = memchr::memchr2(b'"', b'\\', bytes)
        {
            let closes = bytes[index] == b'"';
            bytes = bytes.get(index + if closes { 1 } else { 2 }..).unwrap_or_default();
            if closes {
                break;
            }
        }
    }
    count
}

/// About how many bytes `value` takes as text.
pub(crate) fn size(value: &Value) -> usize {
    16 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(members) => members.iter().map(|(key, item)| key.len() + size(item)).sum(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn many_values_are_refused_but_a_long_text_is_not() {
        assert!(parse(json!({"a": "\",[".repeat(MAX_VALUES)}).to_string().as_bytes()).is_ok());
        assert!(parse(json!({"a": vec![0; MAX_VALUES]}).to_string().as_bytes()).is_err());
    }
}
