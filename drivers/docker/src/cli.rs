//! Runs the user's own `docker` and Compose, on the engine that errand uses.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use errand_core::streams::tail;
use errand_core::{Error, ErrorKind, Result, Settings};
use tokio::process::Command;

use crate::discovery::Endpoint;

/// How many of a failed program's last bytes go into the error.
const MAX_COMPLAINT: usize = 3000;

pub fn find(settings: &Settings, name: &str) -> Option<PathBuf> {
    let path = settings.variable("PATH").unwrap_or_else(|| errand_core::DEFAULT_PATH.into());
    let runs = |file: &PathBuf| {
        file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    std::env::split_paths(&path).filter(|it| it.is_absolute()).map(|it| it.join(name)).find(runs)
}

/// Prepares a command with errand's environment. The variables of `egress.secrets` are removed,
/// since a Compose file or Dockerfile could pass them into a container.
pub fn command(program: &Path, settings: &Settings, endpoint: &Endpoint) -> Command {
    let mut command = Command::new(program);
    command.envs(settings.all_variables());
    settings.boundary.secrets.iter().for_each(|name| _ = command.env_remove(name));
    command.envs(["DOCKER_HOST", "CONTAINER_HOST"].map(|name| (name, &endpoint.address)));
    command.env_remove("DOCKER_CONTEXT");
    if let Some(directory) = &endpoint.certificates {
        command.env("DOCKER_CERT_PATH", directory).env("DOCKER_TLS_VERIFY", "1");
    }
    // Attestations contain a timestamp, so the same files would get a new image id on each build.
    command.env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1");
    // Its own process group keeps it from receiving a Ctrl-C that is meant for errand.
    command.stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    command
}

/// A failure's error has the end of what the program printed. `doing` completes "cannot …".
pub async fn run(mut command: Command, doing: &str) -> Result<()> {
    let failed = |why| Error::new(ErrorKind::Unavailable, format!("cannot {doing}: {why}"));
    let ran = async {
        let (output, input) = std::io::pipe()?;
        let mut child = command.stdout(input.try_clone()?).stderr(input).spawn()?;
        drop(command);
        let output = tokio::net::unix::pipe::Receiver::from_owned_fd(output.into())?;
        let said = tail(output, MAX_COMPLAINT).await;
        std::io::Result::Ok((child.wait().await?, said.text))
    };
    match ran.await.map_err(|why| failed(why.to_string()))? {
        (status, _) if status.success() => Ok(()),
        (_, said) => {
            Err(failed(said.replace(|c: char| c.is_control() && c != '\n', "").trim().into()))
        }
    }
}
