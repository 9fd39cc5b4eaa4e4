//! What a script sends to its mailbox.

#![no_main]

#[path = "../../src/json.rs"]
mod json;
#[path = "../../src/targets/scripts/request.rs"]
mod request;

use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match request::Request::parse(bytes) {
        Ok(request) => assert!(request.id.len() <= 64 && held(&request.args) <= request.values),
        Err(why) => assert!(why.chars().count() <= 200, "the refusal repeats the request"),
    }
    // The count that guards the host's memory is never too low.
    if let Ok(value) = serde_json::from_slice::<Value>(bytes) {
        assert!(held(&value) <= json::count_values(bytes));
        assert!(held(&value) < json::size(&value));
    }
});

/// How many values are inside `value`.
fn held(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(|item| 1 + held(item)).sum(),
        Value::Object(members) => members.values().map(|member| 1 + held(member)).sum(),
        _ => 0,
    }
}
