//! Starts the background errand that serves a named session, and holds that process's entry point.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;

use bytes::Bytes;
use errand::backend::host::keep_descriptors_from;
use errand::{Config, Event, Session};
use futures::StreamExt;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::remote::RemoteConsole;
use super::{ConsoleRequest, Invocation, Origin};
use crate::cli::console::Console;
use crate::cli::failure::{Failure, Outcome};
use crate::serve::allow;
use crate::serve::named::{Address, Lock, Server};
use crate::serve::rpc::{self, Exchange, PROTOCOL};

/// Starts the server, and returns once it listens. The lock is passed as its stdout. Its stdin is a
/// socket, on which it gets the flags (which may hold secrets) and reports whether it started.
pub(super) async fn start(address: &Address, lock: Lock, source: &Origin) -> Result<(), Failure> {
    let (mut socket, theirs) = UnixStream::pair()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", &PROTOCOL.to_string(), &address.name]);
    command.stdin(OwnedFd::from(theirs)).stdout(lock.0).stderr(Stdio::null());
    detach(&mut command);
    command.spawn()?.wait()?;
    drop(command);
    socket.write_all(&serde_json::to_vec(source).map_err(Failure::new)?)?;
    socket.shutdown(std::net::Shutdown::Write)?;
    let died =
        |_| Failure::new(format!("the server of the session {} died as it started", address.name));
    let answer = tokio::task::spawn_blocking(move || {
        serde_json::from_reader::<_, Result<(), Failure>>(socket)
    });
    answer.await.map_err(Failure::new)?.map_err(died)?
}

/// Detaches the server from the terminal, and from the process tree that a client may kill.
#[allow(unsafe_code, reason = "the second fork must happen between the first and the exec")]
fn detach(command: &mut Command) {
    keep_descriptors_from(command);
    // SAFETY: these are plain system calls, which are safe after a fork.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => Ok(()),
                _ => libc::_exit(0),
            }
        });
    }
}

pub async fn serve(name: &str, mut starter: UnixStream) -> Outcome {
    let mut lock = Lock(io::stdout().as_fd().try_clone_to_owned()?.into());
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)
        .and(rustix::stdio::dup2_stdout(&nothing))
        .map_err(io::Error::from)?;
    let address = Address::of(name)?;
    let mut open = || {
        let mut flags = Vec::new();
        starter.read_to_end(&mut flags)?;
        let source = Arc::new(serde_json::from_slice::<Origin>(&flags).map_err(Failure::new)?);
        let config = source.config()?;
        let session = Session::builder(config.clone()).name(name).build()?;
        let server = Server::new(name, session.clone(), &config, crate::cli::interruption()?)?;
        let (saver, own, served) = (server.clone(), config.clone(), session.clone());
        let take_allows = move || {
            let (saver, source, saved) = (saver.clone(), source.clone(), own.clone());
            allow::listen_as(name, &served, &own, move |target, change| {
                saver.while_saving(|| source.config(), || saved.save_egress(target, change))
            })
        };
        let allows = (take_allows(), take_allows);
        Ok::<_, Failure>((server, address.listen(&lock)?, Arc::new((session, config)), allows))
    };
    let opened = open();
    // If the process that started the server is gone, keep serving for the next command.
    let _ = starter.write_all(json!(opened.as_ref().map(drop)).to_string().as_bytes());
    let _ = starter.shutdown(std::net::Shutdown::Both);
    if let Ok((server, listener, held, (mut allows, take_allows))) = opened {
        let listen_again = || {
            let new = address.listen_again(&mut lock)?;
            // The socket for `errand allow` was in the same directory, so recreate it too.
            if new.is_some() && allows.is_some() {
                allows = take_allows();
            }
            Ok(new)
        };
        server
            .serve(listener, listen_again, move |order, exchange| {
                obey(held.clone(), order, exchange)
            })
            .await;
    }
    address.clear(lock);
    Ok(ExitCode::SUCCESS)
}

async fn obey(held: Arc<(Session, Config)>, order: Invocation, exchange: Exchange) -> rpc::Outcome {
    let ((session, config), remote) =
        (&*held, RemoteConsole::new(exchange, order.screen, order.size));
    let (mut events, requests) = (session.events(), remote.requests());
    let _progress = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Some(event) = events.next().await {
            if let Event::Progress(step) = event {
                requests.send(&ConsoleRequest::Progress(step.task, step.done, step.total));
            }
        }
    }));
    let console: &dyn Console = &remote;
    session.warnings().iter().for_each(|warning| console.warn(warning));
    let outcome =
        crate::cli::work(session, config, order.on.as_deref(), order.command, console).await;
    remote.flush().await;
    let number = |code| (0..=u8::MAX).find(|number| ExitCode::from(*number) == code).unwrap_or(1);
    Ok((json!(outcome.map(number)), Bytes::new()))
}
