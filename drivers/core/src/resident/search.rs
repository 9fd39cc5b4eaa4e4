//! The guest as the target of a search. Its side is `guest/search.py`.

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::call::terminated;
use super::link::Link;
use crate::contract::search::remote::{IGNORE_FILES, MAX_IGNORE_FILE, Scan, Target, Walk};
use crate::{Reader, Result, SearchRequest};

#[async_trait]
impl Target for Link {
    async fn walk(&self, walk: Walk) -> Result<Reader> {
        let args = json!({
            "is_first": walk.is_first,
            "budget": walk.budget,
            "ignore_files": IGNORE_FILES,
            "max_ignore_file": MAX_IGNORE_FILE,
        });
        ask(self, "search.walk", args, terminated(walk.dirs)).await
    }

    async fn scan(&self, scan: Scan) -> Result<Reader> {
        let literals = scan.literals.as_ref().map_or(&[][..], |found| &found.strings);
        let args = json!({
            "literals": literals.len(),
            "fold": scan.literals.as_ref().is_some_and(|found| found.fold),
            "context": scan.context,
            "max_line": SearchRequest::MAX_LINE,
            "mark": scan.mark,
            "is_named": scan.is_named,
            "seeks_binary": scan.seeks_binary,
            "seeks_encoding": scan.seeks_encoding,
        });
        ask(self, "search.scan", args, terminated(literals.iter().chain(&scan.files))).await
    }
}

async fn ask(link: &Link, operation: &str, args: Value, words: Vec<u8>) -> Result<Reader> {
    let mut call = link.request(operation, &args)?;
    // If the operation has failed, reading its answer says why.
    if call.upload.write_all(&words).await.is_ok() {
        let _ = call.upload.shutdown().await;
    }
    Ok(Box::pin(call.download))
}
