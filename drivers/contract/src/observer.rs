//! What a driver does round each request, if its sandbox shares files with the host.

use std::sync::Arc;

use async_trait::async_trait;

use crate::Result;

/// Stands for a request that may change a file. It is dropped when that has ended.
pub type UnderWay = Box<dyn Send + Sync>;

/// Checks, on the host, what a sandbox writes.
#[async_trait]
pub trait Observer: Send + Sync {
    /// Hears that a process is about to start, or a file to be changed.
    fn begin(self: Arc<Self>) -> UnderWay;

    /// Whether it can see for itself when a process runs. If not, each is under way until its end.
    fn sees_processes(&self) -> bool;

    /// Refuses a write to this path of the sandbox, if that would only be taken back.
    async fn admit(self: Arc<Self>, path: &str) -> Result<()>;

    /// Waits until all that has been written so far is checked, and its notices are given.
    async fn settle(self: Arc<Self>);
}
