//! Reports of slow work.

use std::sync::Arc;

/// A step of slow work, such as pulling an image or copying a tree.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub task: String,
    /// The bytes done.
    pub done: u64,
    /// The bytes in all, if known. The last step has `done == total`.
    pub total: Option<u64>,
}

impl Progress {
    /// Describes a step.
    pub fn new(task: impl Into<String>, done: u64, total: Option<u64>) -> Self {
        Self { task: task.into(), done, total }
    }
}

/// Receives [`Progress`]. It must not block.
pub type ProgressSink = Arc<dyn Fn(Progress) + Send + Sync>;

/// Receives notices that both the model and the owner must see. It must not block.
pub type NoticeSink = Arc<dyn Fn(String) + Send + Sync>;
