//! Reads one request of a script. A fuzz target includes this file, with `json.rs`.

use serde_json::Value;

use crate::json;

pub(super) struct Request {
    pub id: String,
    pub token: String,
    pub name: String,
    pub args: Value,
    /// A persistent interpreter asks for its next script.
    pub next: bool,
    /// A persistent interpreter names the modules that have changed since it imported them.
    pub changed: String,
    /// The request stands in for a call that was too large to send.
    pub too_large: bool,
    /// It comes from a `multiprocessing` worker that is running the script's top level again.
    pub rerun: bool,
    /// An upper bound on the number of JSON values in the request.
    pub values: usize,
}

impl Request {
    /// Parses a request. The error's length is bounded, whatever the script sent.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (Value::Object(mut fields), values) = json::parse(bytes)? else {
            return Err("it is not an object".into());
        };
        let mut word = |name: &str, most: usize| match fields.remove(name) {
            None => Ok(String::new()),
            Some(Value::String(word)) if word.len() <= most => Ok(word),
            Some(_) => Err(format!("its {name} is not a string of up to {most} bytes")),
        };
        let (id, token, name) = (word("id", 64)?, word("token", 64)?, word("tool", 256)?);
        let changed = word("changed", 1024)?;
        let mut flag = |name: &str| match fields.remove(name) {
            None => Ok(false),
            Some(Value::Bool(flag)) => Ok(flag),
            Some(_) => Err(format!("its {name} is neither true nor false")),
        };
        let (next, too_large, rerun) = (flag("next")?, flag("too_large")?, flag("rerun")?);
        let args = fields.remove("args").unwrap_or_default();
        Ok(Self { id, token, name, args, next, changed, too_large, rerun, values })
    }
}
