//! Writes a session's calls to its audit log, if it has one.

use std::sync::Arc;

use errand_core::{Error, Result};
use serde_json::{Value, json};

use super::Shared;
use super::audit::Entry;
use super::routing::Route;
use super::targets::Configured;
use crate::tool::Object;
use crate::{Call, Origin, ToolError};

/// The most bytes of an id or a tool's name.
const MAX_NAME: usize = 200;
/// The most bytes of an argument in a checkpoint's label.
const MAX_SUBJECT: usize = 100;

impl Shared {
    /// The label of a call's checkpoint: one line, with secrets masked.
    pub(super) fn label(&self, name: &str, subject: &str) -> String {
        let subject = self.mask().text(subject.trim_start(), MAX_SUBJECT);
        format!("{name}: {}", Vec::from_iter(subject.split_whitespace()).join(" "))
    }

    pub(super) fn log_call(
        &self,
        call: &Call,
        route: &Route,
        tool: &str,
        arguments: &Value,
    ) -> Result<Option<Entry>> {
        let (origin, script) = match call.origin {
            Origin::Script => ("script", call.id.rsplit_once('.').map(|it| it.0)),
            Origin::Direct => ("direct", None),
        };
        self.log_start(|| call.id.to_string(), (origin, script), route, tool, arguments)
    }

    /// Logs the start of an operation that the owner performs directly, without a tool.
    pub(super) fn log_owner(
        &self,
        on: &Arc<Configured>,
        name: &str,
        arguments: &Value,
    ) -> Result<Option<Entry>> {
        let id = || format!("owner_{}", self.new_call_id());
        self.log_start(id, ("owner", None), &Route::to(on), name, arguments)
    }

    fn log_start(
        &self,
        id: impl FnOnce() -> String,
        (origin, script): (&str, Option<&str>),
        route: &Route,
        tool: &str,
        arguments: &Value,
    ) -> Result<Option<Entry>> {
        let Some(audit) = &self.audit else { return Ok(None) };
        let (mask, others) = (self.mask(), Vec::from_iter(route.others.iter().map(|it| it.name())));
        let call = json!({
            "target": route.to.name(),
            "backend": route.to.driver,
            "reads": (!others.is_empty()).then_some(others),
            "id": mask.text(&id(), MAX_NAME),
            "origin": origin,
            "script": script.map(|script| mask.text(script, MAX_NAME)),
            "tool": mask.text(tool, MAX_NAME),
            "arguments": mask.value(arguments),
        });
        audit.begin(mask, call).map(Some)
    }

    pub(super) fn log_end(&self, entry: Option<Entry>, result: &Object) {
        if let Some(Err(why)) = entry.map(|entry| entry.end(result)) {
            self.events.notice(format!("The end of a call is not on record: {why}."));
        }
    }

    /// As [`log_end`](Self::log_end), with the result that a tool would have given.
    pub(super) fn log_outcome(
        &self,
        entry: Option<Entry>,
        outcome: Result<impl serde::Serialize, &Error>,
    ) {
        if entry.is_none() {
            return;
        }
        let result = match outcome.map(|it| json!(it)) {
            Ok(Value::Object(result)) => result,
            Ok(_) => Object::new(),
            Err(why) => ToolError::from(why.clone()).into_object(Value::Null),
        };
        self.log_end(entry, &result);
    }
}
