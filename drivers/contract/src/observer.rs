//! Hooks that run around each request, for a driver whose sandbox shares files with the host.

use std::sync::Arc;

use async_trait::async_trait;

use crate::Result;

/// A guard for a request that may change a file. It is dropped when the request has ended.
pub type UnderWay = Box<dyn Send + Sync>;

/// Checks, on the host, what a sandbox writes.
#[async_trait]
pub trait Observer: Send + Sync {
    /// Called before a process starts or a file is changed.
    fn begin(self: Arc<Self>) -> UnderWay;

    /// Whether the observer can detect running processes itself. If not, the guard from `begin` is
    /// held until each process ends.
    fn sees_processes(&self) -> bool;

    /// Refuses a write to this path of the sandbox, if the observer would undo it anyway.
    async fn admit(self: Arc<Self>, path: &str) -> Result<()>;

    /// Waits until everything written so far has been checked, and the resulting notices are sent.
    async fn settle(self: Arc<Self>);
}
