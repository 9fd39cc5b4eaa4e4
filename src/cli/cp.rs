//! `errand cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use errand::Session;
use futures::FutureExt;

use super::console::Console;
use super::failure::{Failure, Outcome};

#[derive(clap::Args, serde::Deserialize, serde::Serialize)]
pub struct Options {
    /// Read or write as this user of the target: NAME or UID, with an optional :GID
    #[arg(short, long)]
    user: Option<String>,
    /// A file or a directory; DIR/. stands for what DIR holds
    #[arg(value_name = "SRC")]
    source: OsString,
    /// The copy's name, or a directory to put it in
    #[arg(value_name = "DST")]
    destination: OsString,
}

impl Options {
    /// Makes the host's paths absolute, for a process that has another working directory. A
    /// trailing slash or dot is kept.
    pub fn make_absolute(&mut self) -> Result<(), Failure> {
        for path in [&mut self.source, &mut self.destination] {
            if on_backend(path)?.is_none() && !path.as_bytes().starts_with(b"/") {
                *path = std::env::current_dir()?.join(&path).into();
            }
        }
        Ok(())
    }
}

pub async fn run(session: &Session, options: Options, console: &dyn Console) -> Outcome {
    let Options { user, source, destination } = options;
    let (from, to) = (on_backend(&source)?, on_backend(&destination)?);
    let (session, stop) = session.stoppable();
    let other = user.map(|user| session.as_user(user));
    let mut copy = match (from, to, &other) {
        (None, Some(to), None) => session.upload(&source, to).boxed(),
        (None, Some(to), Some(other)) => other.upload(&source, to).boxed(),
        (Some(from), None, None) => session.download(from, &destination).boxed(),
        (Some(from), None, Some(other)) => other.download(from, &destination).boxed(),
        _ => {
            return Err(misuse(
                "start one of the two paths with ':' to mark the backend's side, as in `errand cp notes.txt :`",
            ));
        }
    };
    let copied = match console.interruption()?.run_until_cancelled(&mut copy).await {
        Some(copied) => {
            let copied = copied?;
            session.backend().await?.facts().notices.iter().for_each(|it| console.warn(it));
            copied
        }
        None => match tokio::join!(async { stop.cancel() }, copy).1 {
            Err(error) if !error.may_have_started() => {
                return Err(Failure::new("interrupted, so nothing was copied").with_code(130));
            }
            copied => {
                copied.inspect(|_| console.warn("interrupted too late: the copy is complete"))?
            }
        },
    };
    if copied.skipped > 0 {
        console.warn(format!("FIFOs and devices were left out: {}", copied.skipped));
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
