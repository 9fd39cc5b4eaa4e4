//! `errand cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use errand::Session;

use crate::failure::{Failure, Outcome, warn};

#[derive(clap::Args)]
pub struct Options {
    /// A file or a directory; DIR/. stands for what DIR holds
    #[arg(value_name = "SRC")]
    source: OsString,
    /// The copy's name, or a directory to put it in
    #[arg(value_name = "DST")]
    destination: OsString,
}

pub async fn run(session: &Session, options: Options) -> Outcome {
    let Options { source, destination } = options;
    let copy = async {
        Ok(match (on_backend(&source)?, on_backend(&destination)?) {
            (None, Some(to)) => session.upload(&source, to).await?,
            (Some(from), None) => session.download(from, &destination).await?,
            _ => {
                return Err(misuse(
                    "start one of the two paths with ':' to mark the backend's side, as in `errand cp notes.txt :`",
                ));
            }
        })
    };
    let Some(copied) = crate::interruption()?.run_until_cancelled(copy).await.transpose()? else {
        return Ok(130.into());
    };
    let backend = session.backend().await?;
    backend.facts().notices.iter().for_each(warn);
    if copied.skipped > 0 {
        warn(format!("FIFOs and devices were left out: {}", copied.skipped));
    }
    tracing::info!(files = copied.files, bytes = copied.bytes, "copied");
    Ok(ExitCode::SUCCESS)
}

/// The path on the backend that `argument` names, if it names one.
fn on_backend(argument: &OsStr) -> Result<Option<&str>, Failure> {
    if argument.is_empty() {
        return Err(misuse("a path is empty: write . for the working directory"));
    }
    let path = argument.as_bytes().strip_prefix(b":").map(str::from_utf8).transpose();
    path.map_err(|_| misuse("a path on the backend must be UTF-8: copy its directory instead"))
}

fn misuse(message: &str) -> Failure {
    Failure::new(message).with_code(2)
}
