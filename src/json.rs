//! Parses JSON that a script or a model wrote, in bounded memory and with no number changed.

use serde_json::Value;

/// The most values in one text. A parsed value takes up to a hundred times the memory of its text,
/// so values are counted before parsing.
pub(crate) const MAX_VALUES: usize = 100_000;

/// Returns the parsed value and an upper bound on how many values it contains. The error says what
/// is wrong with the text.
pub(crate) fn parse(bytes: &[u8]) -> Result<(Value, usize), String> {
    let count = count_values(bytes);
    if count > MAX_VALUES {
        return Err(format!("it holds more than {MAX_VALUES} values"));
    }
    check_numbers(bytes)?;
    // Parsing straight into a struct would copy a value of the wrong type into the error.
    Ok((serde_json::from_slice(bytes).map_err(|why| why.to_string())?, count))
}

/// Refuses a JSON text with an integer that does not fit in 64 bits, which `serde_json` would round
/// with no error. The error is a clause that names the number.
pub fn check_numbers(json: &[u8]) -> Result<(), String> {
    let is_too_large = |number: &&str| {
        number.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit())
            && number.parse::<i64>().is_err()
            && number.parse::<u64>().is_err()
    };
    // Any integer of 18 digits fits.
    match numbers(json).filter(|number| number.len() > 18).find(is_too_large) {
        Some(number) => Err(format!(
            "the integer {number:.40}{} does not fit in 64 bits, and must be sent as a string",
            if number.len() > 40 { "…" } else { "" }
        )),
        None => Ok(()),
    }
}

/// The numbers of a JSON text, as they are written.
pub(crate) fn numbers(json: &[u8]) -> impl Iterator<Item = &str> {
    let words = outside_strings(json).flat_map(|part| {
        part.split(|byte| !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E'))
    });
    words.filter(|word| word.last().is_some_and(u8::is_ascii_digit)).flat_map(str::from_utf8)
}

/// Estimates the number of values by counting commas and opening brackets outside strings.
pub(crate) fn count_values(json: &[u8]) -> usize {
    outside_strings(json).flatten().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count()
}

/// The parts of a JSON text that lie between its strings.
fn outside_strings(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let Some(quote) = memchr::memchr(b'"', rest) else {
            return Some(std::mem::take(&mut rest)).filter(|last| !last.is_empty());
        };
        let part = &rest[..quote];
        rest = &rest[quote + 1..];
        loop {
            let index = memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
            let is_escape = rest.get(index) == Some(&b'\\');
            rest = rest.get(index + 1 + usize::from(is_escape)..).unwrap_or_default();
            if !is_escape {
                return Some(part);
            }
        }
    })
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
