//! The state of a rendering in progress: the keys not yet rendered, and the text so far.

use serde::Deserialize;
use serde_json::Value;

use crate::Changes;
use crate::tool::Object;

pub(super) struct Text {
    left: Object,
    text: String,
}

impl Text {
    pub(super) fn new(left: Object) -> Self {
        Self { left, text: String::new() }
    }

    pub(super) fn peek(&self, key: &str) -> &Value {
        self.left.get(key).unwrap_or(&Value::Null)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        !self.peek(key).is_null()
    }

    pub(super) fn take(&mut self, key: &str) -> Value {
        self.left.shift_remove(key).unwrap_or_default()
    }

    pub(super) fn string(&mut self, key: &str) -> String {
        words(self.take(key))
    }

    pub(super) fn list(&mut self, key: &str) -> Vec<Value> {
        serde_json::from_value(self.take(key)).unwrap_or_default()
    }

    pub(super) fn skip(&mut self, keys: &[&str]) {
        self.left.retain(|key, _| !keys.contains(&key.as_str()));
    }

    pub(super) fn take_all_but(&mut self, keys: &[&str]) -> Object {
        let kept = keys.iter().map(|key| ((*key).to_owned(), self.take(key))).collect();
        std::mem::replace(&mut self.left, kept)
    }

    /// Takes `changes` and formats it as one line. Outside the `checkpoint` tool, the key is taken
    /// only if `checkpoint_before` is there too, since otherwise it is the tool's own key.
    pub(super) fn changes(&mut self, is_of_checkpoints: bool) -> Option<String> {
        if !is_of_checkpoints && !self.has("checkpoint_before") {
            return None;
        }
        let changes = Changes::deserialize(self.peek("changes")).ok()?;
        self.take("changes");
        Some(match self.string("checkpoint_before") {
            id if id.is_empty() => changes.to_string(),
            id => format!("{changes}; checkpoint_before: {id}"),
        })
    }

    /// Adds output, on a line of its own.
    pub(super) fn body(&mut self, text: &str) {
        if !(text.is_empty() || self.text.is_empty() || self.text.ends_with('\n')) {
            self.text.push('\n');
        }
        self.text += text;
    }

    /// Adds a remark from errand in square brackets, unless it is empty.
    pub(super) fn remark(&mut self, text: &str) {
        if !text.is_empty() {
            self.body(&format!("[{text}]"));
        }
    }

    /// Renders an object that the result holds.
    pub(super) fn part(&mut self, object: Value, render: impl FnOnce(&mut Self)) {
        let Value::Object(object) = object else { return };
        let outer = std::mem::replace(&mut self.left, object);
        render(self);
        self.rest();
        self.left = outer;
    }

    /// Adds the error, and the keys that no renderer took, unless they are false or empty.
    pub(super) fn rest(&mut self) {
        let (kind, error) = (self.string("error_kind"), self.string("error"));
        if !error.is_empty() {
            self.remark(&format!("error {kind}: {error}"));
        }
        for (key, value) in std::mem::take(&mut self.left) {
            let is_empty = value == false || value.as_array().is_some_and(Vec::is_empty);
            let value = words(value);
            if !is_empty && !value.is_empty() {
                self.remark(&format!("{key}: {value}"));
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.text.trim().is_empty()
    }

    pub(super) fn finish(self) -> String {
        self.text
    }
}

/// Converts a value to text. A string is unchanged, null is empty, and the rest become JSON.
pub(super) fn words(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}
