//! Servers that a test runs on the host.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;

use errand_fixtures::eventually;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::sandbox::no_engine;

/// Why a test that needs the engine and these programs cannot run, if it cannot.
pub fn missing(programs: &[&str]) -> Option<String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = |name: &str| std::env::split_paths(&path).any(|dir| dir.join(name).is_file());
    let absent = programs.iter().find(|name| !found(name));
    no_engine()
        .or(absent.map(|name| format!("{name}: it is not installed; run scripts/test --all")))
}

pub fn free_port() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
    listener.local_addr().expect("an address").port()
}

/// Starts a server that lives as long as the handle.
pub fn spawn(command: &mut Command) -> Child {
    let quiet = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    quiet.kill_on_drop(true).spawn().expect("the server starts")
}

pub async fn wait_for(port: u16) {
    let listens = || async { TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok() };
    eventually("the server listens", listens).await;
}
