//! A target that has only a POSIX shell: `search.sh` and the calls to it go in on stdin.

use std::io::Cursor;

use async_trait::async_trait;

use super::remote::{self, Scan, Target, Walk};
use super::{SearchRequest, SearchResult};
use crate::names::quote_bytes;
use crate::{Backend, Reader, Result, posix};

const SCRIPT: &str = include_str!("search.sh");
/// How many paths go to one `grep`: few enough for the longest to fit in its arguments.
const BATCH: usize = 64;

pub(crate) async fn search<B: Backend + ?Sized>(
    backend: &B,
    request: SearchRequest,
) -> Result<SearchResult> {
    remote::search(&Shell { backend, subject: &request.path }, &request).await
}

struct Shell<'a, B: ?Sized> {
    backend: &'a B,
    subject: &'a str,
}

impl<B: Backend + ?Sized> Shell<'_, B> {
    async fn run(&self, script: Script) -> Result<Reader> {
        let input = Box::pin(Cursor::new(script.0));
        posix::stream::filter(self.backend, self.subject, &["-s"], Some(input)).await
    }
}

#[async_trait]
impl<B: Backend + ?Sized> Target for Shell<'_, B> {
    async fn walk(&self, walk: Walk<'_>) -> Result<Reader> {
        let mut script = Script(SCRIPT.into());
        script.call(if walk.is_first { "begin" } else { "enqueue" }, &walk.dirs);
        script.call("walk", &[walk.budget.to_string()]);
        self.run(script).await
    }

    async fn scan(&self, scan: Scan<'_>) -> Result<Reader> {
        let (front, back) = scan.mark.as_bytes().split_at(scan.mark.len() / 2);
        let context = scan.context.to_string();
        let flags = if scan.literals.is_some_and(|found| found.fold) { "-iF" } else { "-F" };
        let strings = scan.literals.map(|found| found.strings.join(&b'\n')).unwrap_or_default();
        let mut script = Script(SCRIPT.into());
        script.call("prepare", &[front, back, context.as_bytes(), flags.as_bytes(), &strings]);
        scan.files.chunks(BATCH).for_each(|files| script.call("scan", files));
        script.call("finish", &[""; 0]);
        self.run(script).await
    }
}

/// Bytes, since a file's name need not be UTF-8.
struct Script(Vec<u8>);

impl Script {
    fn call(&mut self, function: &str, words: &[impl AsRef<[u8]>]) {
        self.0.extend(function.as_bytes());
        for word in words {
            self.0.push(b' ');
            self.0.extend(quote_bytes(word.as_ref()));
        }
        self.0.push(b'\n');
    }
}
