//! The handshake with the supervisor that starts a process.

use tokio::io::AsyncWriteExt;

use super::records::Records;
use super::relay::Relay;
use super::script::Script;
use super::{Shell, Target, lost, no_process};
use crate::{Channel, Error, ErrorKind, ExecRequest, Resize, Result, Writer};

/// A process that runs. Dropping this ends it, since its supervisor then reads EOF.
pub(super) struct Started {
    pub script: Script,
    pub supervisor: Shell,
    pub pid: u32,
    pub group: u32,
    pub terminal: Option<Terminal>,
    pub relay: Option<Relay>,
}

/// The channel of a process's terminal.
pub(super) struct Terminal {
    pub keys: Writer,
    pub screen: Records,
    pub resize: Option<Box<dyn Resize>>,
}

pub(super) async fn start(target: &Target, request: &ExecRequest) -> Result<Started> {
    let script = Script::new(request, &target.facts)?;
    if request.pty.is_some() && !target.transport.has_pty() {
        let why = "this target has no terminal without the resident layer: run the command \
                   without a PTY, or turn terminal.resident on";
        return Err(Error::new(ErrorKind::Unsupported, why));
    }
    let mut supervisor = target.shell(&script.text, &script.nonce).await?;
    let mut record = target.answer(&mut supervisor.stdout).await?;
    if record == "no-scratch" {
        record = resume_supervisor(target, &mut supervisor).await?;
    }

    let mut relay = None;
    if let Some(run_dir) = request.run_dir.as_ref().filter(|_| record == "prepared") {
        relay = Some(Relay::start(target, &run_dir.path, &script).await?);
        record = resume_supervisor(target, &mut supervisor).await?;
    }

    let mut terminal = None;
    if let Some(size) = request.pty.filter(|_| record == "ready") {
        let Channel { stdin, stdout, resize, .. } =
            target.transport.spawn_on_pty(&script.terminal_argv(), size).await?;
        let mut screen = Records::new(stdout, &script.nonce);
        record = target.answer(&mut screen).await?;
        terminal = Some(Terminal { keys: stdin, screen, resize });
    }

    match record.split(' ').collect::<Vec<_>>()[..] {
        ["refused", "fork"] | ["exit"] => Err(no_process()),
        ["refused", reason] => Err(refusal(reason, request, target)),
        ["start", pid, group] => match (pid.parse(), group.parse()) {
            (Ok(pid), Ok(group)) => Ok(Started { script, supervisor, pid, group, terminal, relay }),
            _ => Err(lost().after_start()),
        },
        _ => Err(lost().after_start()),
    }
}

/// Tells a waiting supervisor to continue, and returns its next record.
async fn resume_supervisor(target: &Target, supervisor: &mut Shell) -> Result<String> {
    let go = async {
        supervisor.stdin.write_all(b"go\n").await?;
        supervisor.stdin.flush().await
    };
    go.await.map_err(|_| lost().after_start())?;
    target.answer(&mut supervisor.stdout).await
}

fn refusal(reason: &str, request: &ExecRequest, target: &Target) -> Error {
    let program = &request.argv[0];
    let cwd = request.cwd.as_ref().unwrap_or(&target.facts.cwd);
    let scratch = &target.facts.scratch_dir;
    let (kind, why) = match reason {
        "directory" => (
            ErrorKind::NotDirectory,
            format!("the working directory {cwd} is missing or is not a directory"),
        ),
        "entry" => (ErrorKind::Permission, format!("cannot enter {cwd}: Permission denied")),
        "missing" => {
            (ErrorKind::NotFound, format!("cannot start {program}: No such file or directory"))
        }
        "denied" => (ErrorKind::Permission, format!("cannot start {program}: Permission denied")),
        "taken" => (ErrorKind::AlreadyExists, "the run directory exists: pick a new name".into()),
        _ => (
            ErrorKind::NoSpace,
            format!("cannot make files and FIFOs in {scratch}: free some space there"),
        ),
    };
    Error::new(kind, why)
}
