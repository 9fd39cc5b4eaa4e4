//! The hook that every call passes.

use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::{Map, Value};

use crate::tool::Origin;

pub(crate) type Policy = Arc<dyn Fn(CallRequest) -> BoxFuture<'static, Decision> + Send + Sync>;

/// A call that is about to run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallRequest {
    /// The tool's name.
    pub tool: String,
    /// The arguments, with the types that the tool will see.
    pub arguments: Map<String, Value>,
    /// Who made the call.
    pub origin: Origin,
    /// The id that [`PendingCall::id`](crate::PendingCall::id) set, or else a generated one that is
    /// unique in the session. A script's call has the id of the script, a dot and a number.
    pub id: String,
    /// The directory on the backend in which the call works. It is `None` until the backend is
    /// open. Call [`Session::backend`](crate::Session::backend) to open it beforehand.
    pub cwd: Option<String>,
    /// The target that it acts on: `default`, or a name in `targets`. A call that involves several,
    /// as `copy_files` does, is put to the policy once for each.
    pub target: String,
    /// The text in its arguments that a shell may run.
    pub(super) command: Option<String>,
}

/// A policy's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// The call may run.
    Allow,
    /// The call does not run, and this reason is its `error`.
    Deny(String),
}
