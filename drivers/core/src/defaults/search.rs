//! Searches a target that has only a POSIX shell. `search.sh`, and the calls of its functions, are
//! sent on the shell's stdin.

use std::io::Cursor;

use async_trait::async_trait;

use super::Executor;
use super::filter::filter;
use crate::{Reader, Result, SearchRequest, SearchResult, quote_into};
use errand_native::search::remote::{self, Scan, Target, Walk};

const SCRIPT: &str = include_str!("search.sh");
/// How many paths go to one `grep`: few enough for the longest to fit in its arguments.
const BATCH: usize = 64;

pub(crate) async fn search<B: Executor + ?Sized>(
    backend: &B,
    request: SearchRequest,
) -> Result<SearchResult> {
    remote::search(&Shell { backend, subject: &request.path }, &request).await
}

struct Shell<'a, B: ?Sized> {
    backend: &'a B,
    subject: &'a str,
}

impl<B: Executor + ?Sized> Shell<'_, B> {
    async fn run(&self, script: Script) -> Result<Reader> {
        let input = Box::pin(Cursor::new(script.0));
        filter(self.backend, self.subject, &["-s"], Some(input)).await
    }
}

#[async_trait]
impl<B: Executor + ?Sized> Target for Shell<'_, B> {
    async fn walk(&self, walk: Walk) -> Result<Reader> {
        let mut script = Script(SCRIPT.into());
        script.call(if walk.is_first { "begin" } else { "enqueue" }, &walk.dirs);
        script.call("walk", &[walk.budget.to_string()]);
        self.run(script).await
    }

    async fn scan(&self, scan: Scan) -> Result<Reader> {
        self.run(Script::over_files("scan", &scan)).await
    }

    async fn survey(&self, scan: Scan) -> Result<Reader> {
        self.run(Script::over_files("survey", &scan)).await
    }
}

/// The text of a shell script. It is bytes, since a file's name need not be UTF-8.
struct Script(Vec<u8>);

impl Script {
    fn over_files(function: &str, scan: &Scan) -> Self {
        let (front, back) = scan.mark.as_bytes().split_at(scan.mark.len() / 2);
        let (context, literals) = (scan.context.to_string(), scan.literals.as_ref());
        let flags = if literals.is_some_and(|found| found.fold) { "-iF" } else { "-F" };
        let strings = literals.map(|found| found.strings.join(&b'\n')).unwrap_or_default();
        let choices = [scan.is_named, scan.seeks_binary, scan.seeks_encoding];
        let mut script = Self(SCRIPT.into());
        script.call("prepare", &[front, back, context.as_bytes(), flags.as_bytes(), &strings]);
        script.call("choose", &choices.map(|choice| choice.to_string()));
        scan.files.chunks(BATCH).for_each(|files| script.call(function, files));
        script.call("finish", &[""; 0]);
        script
    }

    fn call(&mut self, function: &str, words: &[impl AsRef<[u8]>]) {
        self.0.extend(function.as_bytes());
        for word in words {
            self.0.push(b' ');
            quote_into(&mut self.0, word.as_ref());
        }
        self.0.push(b'\n');
    }
}
