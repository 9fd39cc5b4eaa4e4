//! Reads one request of a script. A fuzz target includes this file, with `json.rs`.

use serde_json::Value;

use crate::json;

pub(super) struct Request {
    pub id: String,
    pub token: String,
    pub tool: String,
    pub args: Value,
    /// A persistent interpreter asks for its next script.
    pub next: bool,
    /// At most this many values are in it.
    pub values: usize,
}

impl Request {
    /// The error is short, whatever was sent.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (Value::Object(mut fields), values) = json::parse(bytes)? else {
            return Err("it is not an object".into());
        };
        let mut word = |name: &str, most: usize| match fields.remove(name) {
            None => Ok(String::new()),
            Some(Value::String(word)) if word.len() <= most => Ok(word),
            Some(_) => Err(format!("its {name} is not a string of up to {most} bytes")),
        };
        let (id, token, tool) = (word("id", 64)?, word("token", 64)?, word("tool", 256)?);
        let Value::Bool(next) = fields.remove("next").unwrap_or(false.into()) else {
            return Err("its next is neither true nor false".into());
        };
        Ok(Self { id, token, tool, args: fields.remove("args").unwrap_or_default(), next, values })
    }
}
