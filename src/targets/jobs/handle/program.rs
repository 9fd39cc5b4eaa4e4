//! Runs errand's helper, which performs every operation on a lasting job on the target.

use errand_core::streams::tail;
use errand_core::{Backend, Error, ErrorKind, ExecRequest, Process, Result, Stdin};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAX_ANSWER: u64 = 8 << 20;
const MAX_COMPLAINT: usize = 300;

pub(crate) async fn request(backend: &dyn Backend, arguments: &[&str]) -> Result<ExecRequest> {
    let helper = backend.helper().await.map_err(|why| {
        let text = format!("a job with `persist_on_release` cannot be kept on this target: {why}");
        Error::new(why.kind(), text)
    })?;
    let words = helper.iter().map(String::as_str).chain(["job"]).chain(arguments.iter().copied());
    let mut request = ExecRequest::new(words);
    (request.cwd, request.stdin) = (Some("/".into()), Stdin::Piped);
    Ok(request)
}

pub(crate) async fn ask<T: DeserializeOwned>(
    backend: &dyn Backend,
    arguments: &[&str],
    input: &[u8],
) -> Result<T> {
    answer(backend.exec(request(backend, arguments).await?).await?, input).await
}

pub(crate) async fn answer<T: DeserializeOwned>(mut process: Process, input: &[u8]) -> Result<T> {
    let (stdin, mut answer) = (process.stdin.take(), Vec::new());
    let feeding = async {
        // A failed write shows up below as a missing answer.
        if let Some(mut stdin) = stdin {
            let _ = stdin.write_all(input).await.and(stdin.shutdown().await);
        }
    };
    let mut stdout = (&mut process.stdout).take(MAX_ANSWER);
    let ((), _) = tokio::join!(feeding, stdout.read_to_end(&mut answer));
    match serde_json::from_slice(&answer) {
        Ok(answer) => {
            // Wait for the helper to exit. Dropping it sooner would kill a keeper that it has
            // started.
            process.control.wait().await;
            Ok(answer)
        }
        Err(_) => Err(failure(process).await),
    }
}

/// Why `process` gave no answer.
pub(crate) async fn failure(process: Process) -> Error {
    process.control.kill_tree();
    drop(process.stdout);
    let (complaint, outcome) =
        tokio::join!(tail(process.stderr, MAX_COMPLAINT), process.control.wait());
    let error = match (outcome.exit, complaint.text.trim().lines().last()) {
        (errand_core::Exit::Lost, _) => Error::new(ErrorKind::Lost, "the backend was lost"),
        (_, said) => {
            let why = said.unwrap_or("errand's helper was killed");
            Error::new(
                ErrorKind::Other,
                format!("the job's record on the target cannot be used: {why}"),
            )
        }
    };
    error.after_start()
}
