//! A run of the target's shell as a filter: bytes in, bytes out, and its failure as an error.

use std::io;

use futures::{FutureExt, StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::task::AbortOnDropHandle;

use super::Executor;
use super::files::failure;
use crate::{Error, ErrorKind, ExecRequest, Exit, Reader, Result, Stdin};

const CHUNK: usize = 256 << 10;
/// The most bytes of the shell's stderr that are kept.
const MAX_COMPLAINT: u64 = 2000;

/// Runs `sh ARGUMENTS` on `input`. If the shell fails, so does reading the output. Dropping the
/// output kills the shell. `subject` is the path that errors name.
pub(crate) async fn filter<B: Executor + ?Sized>(
    backend: &B,
    subject: &str,
    arguments: &[&str],
    input: Option<Reader>,
) -> Result<Reader> {
    let mut request = ExecRequest::new(["/bin/sh"].iter().chain(arguments).copied());
    request.cwd = Some("/".into());
    request.env = vec![("LC_ALL".into(), "C".into())];
    request.stdin = if input.is_some() { Stdin::Piped } else { Stdin::Null };
    let process = backend.exec(request).await?;
    let (stdin, mut stderr, control) = (process.stdin, process.stderr, process.control);

    let feeding = AbortOnDropHandle::new(tokio::spawn(async move {
        if let Some((input, mut stdin)) = input.zip(stdin) {
            // Ignore write errors: the shell's exit status says whether it got enough input.
            let mut input = BufReader::with_capacity(CHUNK, input);
            let _ = tokio::io::copy_buf(&mut input, &mut stdin).await;
            let _ = stdin.shutdown().await;
        }
    }));
    let complaints = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut text = Vec::new();
        let _ = (&mut stderr).take(MAX_COMPLAINT).read_to_end(&mut text).await;
        text
    }));
    let subject = subject.to_owned();
    let verdict = async move {
        let exit = control.wait().await.exit;
        drop(feeding);
        let error = match exit {
            Exit::Code(0) => return None,
            Exit::Code(_) => cause(&subject, &complaints.await.unwrap_or_default()),
            Exit::Signal(signal) => {
                let why = format!("{subject}: the target's shell was killed by signal {signal}");
                Error::new(ErrorKind::Other, why)
            }
            Exit::Lost => Error::new(ErrorKind::Lost, format!("{subject}: the backend was lost")),
        };
        Some(Err(io::Error::other(error.after_start())))
    };
    // Ignore read errors: the exit status that follows gives the better error.
    let output = ReaderStream::with_capacity(process.stdout, CHUNK)
        .take_while(|chunk| std::future::ready(chunk.is_ok()));
    Ok(Box::pin(StreamReader::new(output.chain(verdict.map(stream::iter).flatten_stream()))))
}

/// Picks the first recognised error. Earlier lines are warnings, and later ones its consequences.
fn cause(subject: &str, complaints: &[u8]) -> Error {
    let read = |line: &str| match failure(subject, line.as_bytes(), b"") {
        // Keep tar's whole message, since it names the file in the tree.
        error if line.starts_with("tar: ") => {
            Error::new(error.kind(), format!("{subject}: {line}"))
        }
        error => error,
    };
    let complaints = String::from_utf8_lossy(complaints);
    let known = complaints.lines().map(read).find(|error| error.kind() != ErrorKind::Other);
    known.unwrap_or_else(|| read(complaints.lines().next().unwrap_or("the target's shell failed")))
}
