//! Searches a remote target. The target lists directories and prefilters files, and the host does
//! the rest. A small tree takes two round trips.
//!
//! **A walk** lists directories breadth first until its budget of entries is spent, and enters no
//! hidden one unasked. The host applies the ignore rules and asks for what is left, so an ignored
//! directory costs at most a share of one budget. The answer is records, each a letter, its text
//! and a NUL:
//!
//! | Record | Meaning |
//! |---|---|
//! | `N`, `P`, `S` | the root is missing, is forbidden, is a special file |
//! | `F` | the root is a regular file |
//! | `A` path | a directory above the root, from the outermost |
//! | `D` path | a directory, with no symlink in its path and a slash at its end; the root is first |
//! | `U` | it cannot be listed |
//! | `g` | it holds `.git` |
//! | `0` to `3` text | it holds that one of the ignore files; the text has its NULs removed |
//! | `f` name, `d` name | it holds that regular file, that directory |
//! | `l` name, `o` name | it holds that symlink to a directory, that entry of any other kind |
//! | `Z` | the end |
//!
//! **A scan** answers with sections, each ended by a random mark. A heading is a letter and the
//! index of a file, and a body follows it as the next section:
//!
//! | Heading | Body |
//! |---|---|
//! | `W` | the whole file |
//! | `L` | the lines that hold a literal and their context, as `grep -n` prints them |
//! | `B`, `U` | empty: whatever came before, the file is binary, is unreadable |
//! | `E` | empty: the file is not UTF-8; whatever came before holds |
//! | `Z` | none: the end |
//!
//! **A survey** answers as a scan does, with only `B` and `E`. It follows a scan that found nothing,
//! since a scan does not look at the files that hold no literal.

mod messages;
mod worker;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use self::messages::RemoteRequest;
pub use self::messages::{Scan, Walk};
pub use super::literals::Literals;
use super::request::validate;
use super::stop::Stop;
use errand_contract::{Error, ErrorKind, Reader, Result, SearchRequest, SearchResult};

/// What a target does for a search. Dropping the answer abandons the work.
#[async_trait]
pub trait Target: Sync {
    /// Lists directories.
    async fn walk(&self, walk: Walk) -> Result<Reader>;

    /// Gives the lines that may match.
    async fn scan(&self, scan: Scan) -> Result<Reader>;

    /// Tells which files are binary, or are not UTF-8.
    async fn survey(&self, scan: Scan) -> Result<Reader>;
}

/// Starts the worker, and passes its questions to the target until it is done or time runs out.
pub async fn search<T: Target>(target: &T, request: &SearchRequest) -> Result<SearchResult> {
    validate(request)?;
    let cancel = CancellationToken::new();
    let _on_drop = cancel.clone().drop_guard();
    let (questions, mut asked) = mpsc::unbounded_channel();
    let (done, outcome) = oneshot::channel();
    let (stop, runtime) =
        (Stop::new(request.timeout, cancel.clone()), tokio::runtime::Handle::current());
    let (limit, request) = (request.timeout, request.clone());
    let failed = |why: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Other, format!("the search's thread on the host failed: {why}"))
    };
    // It mostly waits for the target, so it must not hold a thread of the runtime's blocking pool.
    let started = std::thread::Builder::new().name("search".into()).spawn(move || {
        let _context = runtime.enter();
        let _ = done.send(worker::search(&request, questions, &stop));
    });
    started.map_err(|why| failed(&why))?;

    let serve = async {
        while let Some((ask, reply)) = asked.recv().await {
            let answer = match ask {
                RemoteRequest::Walk(walk) => target.walk(walk).await,
                RemoteRequest::Scan(scan) => target.scan(scan).await,
                RemoteRequest::Survey(scan) => target.survey(scan).await,
            };
            let _ = reply.send(answer);
        }
    };
    let mut serve = std::pin::pin!(serve);
    // `serve` outlives the timeout, so the worker sees the stop and never a missing reply.
    let _ = tokio::time::timeout(limit, &mut serve).await;
    cancel.cancel();
    outcome.await.map_err(|why| failed(&why))?
}

#[cfg(test)]
mod tests;
