//! Runs `_errand_jobs.py` on the target, which does all that concerns a lasting job there.

use errand_core::internal::tail;
use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Process, Result, RunDir, SUPERVISOR_MODULES, Stdin,
};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAIN: &str = "_errand_jobs";
const MODULES: [(&str, &str); 3] = [
    (MAIN, include_str!("python/_errand_jobs.py")),
    ("_errand_keeper", include_str!("python/_errand_keeper.py")),
    ("_errand_record", include_str!("python/_errand_record.py")),
];

const MAX_ANSWER: u64 = 8 << 20;
const MAX_COMPLAINT: usize = 300;

pub(crate) fn request(backend: &dyn Backend, arguments: &[&str]) -> Result<ExecRequest> {
    let why = "a job with `persist_on_release` needs python3 on the target: install it there, lend it one with terminal.guest_python_image, or leave that out";
    let python =
        backend.facts().python.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, why))?;
    let mut run_dir = RunDir::new(&backend.facts().scratch_dir);
    let modules = MODULES.iter().chain(&SUPERVISOR_MODULES);
    run_dir.files =
        modules.map(|(name, source)| (format!("{name}.py"), (*source).into())).collect();
    let main = format!("{}/{MAIN}.py", run_dir.path);
    let mut request =
        ExecRequest::new([python, "-I", "-S", "-B", &main].iter().chain(arguments).copied());
    (request.cwd, request.run_dir, request.stdin) = (Some("/".into()), Some(run_dir), Stdin::Piped);
    Ok(request)
}

pub(crate) async fn ask<T: DeserializeOwned>(
    backend: &dyn Backend,
    arguments: &[&str],
    input: &[u8],
) -> Result<T> {
    answer(backend.exec(request(backend, arguments)?).await?, input).await
}

pub(crate) async fn answer<T: DeserializeOwned>(mut process: Process, input: &[u8]) -> Result<T> {
    let (stdin, mut answer) = (process.stdin.take(), Vec::new());
    let feeding = async {
        // If this fails, there is no answer.
        if let Some(mut stdin) = stdin {
            let _ = stdin.write_all(input).await.and(stdin.shutdown().await);
        }
    };
    let mut stdout = (&mut process.stdout).take(MAX_ANSWER);
    let ((), _) = tokio::join!(feeding, stdout.read_to_end(&mut answer));
    match serde_json::from_slice(&answer) {
        Ok(answer) => {
            // Before its exit, dropping it would end a keeper that it has started.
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
