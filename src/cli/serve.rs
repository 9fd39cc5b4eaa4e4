//! `errand serve`, which the Python package or a named session's first command starts with a socket
//! as its stdin.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use super::failure::{Failure, Outcome};
use crate::serve::rpc::{PROTOCOL, serve};

pub async fn run(protocol: u32, name: Option<String>) -> Outcome {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    if protocol != PROTOCOL || socket.peer_addr().is_err() {
        let why =
            "`serve` is for the Python package of this same release: install both from one wheel";
        return Err(Failure::new(why).with_code(2));
    }
    tokio::spawn(super::keep_a_thread());
    if let Some(name) = name {
        return super::named::serve(&name, socket).await;
    }
    socket.set_nonblocking(true)?;
    serve(tokio::net::UnixStream::from_std(socket)?, super::interruption()?).await;
    Ok(ExitCode::SUCCESS)
}
