//! What a call gives back.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use errand_core::ErrorKind;
use serde::Serialize;
use serde_json::Value;

use super::Object;
use crate::parser::Image;
use crate::targets::Failure;

/// A tool's JSON object, and its pictures. It dereferences to the object, and displays as one line
/// of JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct ToolResult(Value, #[serde(skip)] Vec<Image>);

impl ToolResult {
    pub(crate) fn new(object: Object, images: Vec<Image>) -> Self {
        Self(Value::Object(object), images)
    }

    /// The pictures to hand to the model with it. They are never in the JSON.
    pub fn images(&self) -> &[Image] {
        &self.1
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
    had_no_effect: bool,
}

impl ToolError {
    /// `kind` is a stable word such as `not_found`; `message` says what to do next.
    pub fn new(kind: impl Into<Cow<'static, str>>, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), keys: Vec::new(), had_no_effect: false }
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

    /// The error's kind: a stable word such as `not_found`.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Whether the operation may have taken effect. It is false only if the backend said so.
    pub fn may_have_started(&self) -> bool {
        !self.had_no_effect
    }

    pub(crate) fn followed_by(mut self, advice: &str) -> Self {
        self.message = format!("{}. {advice}", self.message.trim_end_matches('.'));
        self
    }

    /// Prefixes the message with the name of the target on which the failure happened.
    pub(crate) fn on(mut self, target: &str) -> Self {
        self.message = format!("On `{target}`: {}", self.message);
        self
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
        let had_no_effect = !error.may_have_started();
        let plain = Self { had_no_effect, ..Self::new(error.kind().as_str(), error.to_string()) };
        match (error.kind(), had_no_effect) {
            (ErrorKind::Lost, false) => plain.followed_by(
                "The call may have taken effect and was not repeated: check before you retry. The next call reconnects.",
            ),
            (ErrorKind::Lost, true) => {
                plain.followed_by("The call did not start. Try again: the next call reconnects.")
            }
            _ => plain,
        }
    }
}

impl From<Failure> for ToolError {
    fn from(failure: Failure) -> Self {
        let missing_python = |message: String| Self::new("python_missing", message);
        match failure {
            Failure::Backend(error) => error.into(),
            Failure::Interrupted => Self::interrupted(),
            Failure::NoWorkdir(workdir) => {
                let message = format!(
                    "Nothing ran: the workdir {workdir} is missing or cannot be entered. Make it, or name another."
                );
                Self::new(ErrorKind::NotFound.as_str(), message).with("exit_code", 126)
            }
            Failure::DirectoryLost { lost, nearest } => {
                let message = format!(
                    "Nothing ran: the working directory {lost} is gone or cannot be entered. The session is now in {nearest}; run it again if that is the right place."
                );
                Self::new("cwd_lost", message).with("exit_code", 126)
            }
            Failure::TooManyJobs(limit) => {
                let message = format!(
                    "{limit} jobs are running, which is the limit. Kill one, or wait for one, with `process`."
                );
                Self::new(ErrorKind::TooLarge.as_str(), message)
            }
            Failure::InputClosed(written) => {
                let message = "The job's input is closed. Start the job again to send it more.";
                let error = Self::new("stdin_closed", message);
                written.into_iter().fold(error, |error, count| error.with("bytes_written", count))
            }
            Failure::InputFull(written) => {
                let message = "The job is not reading its input. Poll it, then send the rest.";
                Self::new("stdin_full", message).with("bytes_written", written)
            }
            Failure::NoPython(Some(python)) => missing_python(format!(
                "Python 3 is missing: the backend has no {python}. Correct code_execution.python."
            )),
            Failure::NoPython(None) => missing_python(
                "Python 3 is missing on the backend: there is no python3 on its PATH. Install it there, or set \
                code_execution.python. On Docker and Kubernetes, terminal.guest_python_image lends one from another \
                image. The other tools work without it."
                    .into(),
            ),
            Failure::NoMailbox => {
                Self::new(ErrorKind::Unsupported.as_str(), "This backend cannot carry a script's calls.")
            }
            Failure::EnvironmentTooLarge(error) => {
                let message = format!("Nothing ran ({error}). Unset the session's largest exported variables.");
                Self::new(error.kind().as_str(), message)
            }
        }
    }
}
