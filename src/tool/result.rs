//! What a call gives back.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use errand_core::ErrorKind;
use serde::Serialize;
use serde_json::Value;

use super::Object;

/// A tool's JSON object. It dereferences to that value, and displays as one line of JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct ToolResult(Value);

impl ToolResult {
    pub(crate) fn new(object: Object) -> Self {
        Self(Value::Object(object))
    }

    /// Whether the tool failed. A command that ran and exited non-zero is no failure of the tool.
    pub fn is_error(&self) -> bool {
        !self.0["error"].is_null()
    }

    /// The JSON object.
    pub fn into_json(self) -> Value {
        self.0
    }
}

impl Deref for ToolResult {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Display for ToolResult {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A handler's failure. It becomes a result with `error` and `error_kind`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ToolError {
    kind: Cow<'static, str>,
    message: String,
    keys: Vec<(String, Value)>,
}

impl ToolError {
    /// `kind` is a stable word such as `not_found`; `message` says what to do next.
    pub fn new(kind: impl Into<Cow<'static, str>>, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), keys: Vec::new() }
    }

    /// A failure of the kind `invalid_argument`.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid.as_str(), message)
    }

    pub(crate) fn interrupted() -> Self {
        Self::new("interrupted", "The call was interrupted.")
    }

    /// Adds a key to the result.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.keys.push((key.to_owned(), value.into()));
        self
    }

    /// The stable word.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The result's object, starting from the keys that every failure of its tool has.
    pub(crate) fn into_object(self, base: Value) -> Object {
        let mut object = if let Value::Object(base) = base { base } else { Object::new() };
        object.extend(self.keys);
        object.insert("error".into(), self.message.into());
        object.insert("error_kind".into(), self.kind.into());
        object
    }
}

impl From<errand_core::Error> for ToolError {
    fn from(error: errand_core::Error) -> Self {
        let cause = error.to_string();
        let advice = match (error.kind(), error.may_have_started()) {
            (ErrorKind::Lost, true) => {
                "The call may have taken effect and was not repeated: check before you retry. The next call reconnects."
            }
            (ErrorKind::Lost, false) => {
                "The call did not start. Try again: the next call reconnects."
            }
            (kind, _) => return Self::new(kind.as_str(), cause),
        };
        Self::new(error.kind().as_str(), format!("{}. {advice}", cause.trim_end_matches('.')))
    }
}
