//! Runs a parser in a process of its own, which can be limited and killed. A thread cannot be
//! stopped, and its stack overflow would end the whole program.
//!
//! The process is [the running program](ThisProgram), started afresh and taken over before its `main`.
#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use errand_native::ThisProgram;
use rustix::process::{Resource, Rlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;

use super::formats::{self, Format};
use super::picture;

/// Set in a parser's process, to its seconds of CPU time. Its stdin is a socket to its parent.
const VARIABLE: &str = "ERRAND_INTERNAL_PARSER";
/// The first byte that a parser sends. Until it arrives, the process may be running some other
/// program's `main`, so nothing is sent to it.
const READY: u8 = 6;

/// How much memory a parser may map beyond its size at startup. The limit applies only where the
/// system reports that size.
const MAX_MEMORY: u64 = 1 << 30;
const MAX_REPLY: u64 = 64 << 20;
const STACK: usize = 16 << 20;

static PARSERS: Semaphore = Semaphore::const_new(4);

/// The loader calls this before `main`, in every program that holds this library.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static BEFORE_MAIN: extern "C" fn() = serve_if_asked;

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    /// A document, and the time after which the parser will be killed.
    Document(Format, Duration),
    Picture,
}

impl Task {
    fn run(self, body: &[u8]) -> serde_json::Result<Vec<u8>> {
        match self {
            Self::Document(format, limit) => {
                serde_json::to_vec(&formats::parse(format, body, limit))
            }
            Self::Picture => serde_json::to_vec(&picture::fit(body)),
        }
    }
}

/// Dropping the future kills the parser.
pub(super) async fn parse<T: DeserializeOwned>(
    task: Task,
    body: &[u8],
    limit: Duration,
) -> Result<T, String> {
    let _permit = PARSERS.acquire().await;
    let not_started = |why| format!("no process could be started for it ({why})");
    let (_child, mut socket) = start(limit).map_err(not_started)?;
    let exchange = async {
        if socket.read_u8().await.ok() != Some(READY) {
            return Err(not_started(io::Error::other("this program did not become a parser")));
        }
        let header = format!("{}\n", serde_json::json!([task, body.len()]));
        let mut reply = Vec::new();
        // Ignore I/O errors: if the parser dies, its incomplete reply fails to parse below.
        let _ = socket.write_all_buf(&mut bytes::Buf::chain(header.as_bytes(), body)).await;
        let _ = socket.take(MAX_REPLY).read_to_end(&mut reply).await;
        serde_json::from_slice(&reply).map_err(|_| "it is malformed, or needs too much memory")?
    };
    tokio::time::timeout(limit, exchange).await.map_err(|_| "it took too long")?
}

fn start(limit: Duration) -> io::Result<(Child, tokio::net::UnixStream)> {
    let ThisProgram { path, preload } = ThisProgram::find(&BEFORE_MAIN)?;
    let mut command = Command::new(path);
    command.envs(preload.map(|libraries| ("LD_PRELOAD", libraries)));
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    command.arg("--errand-parser").process_group(0).kill_on_drop(true);
    // The parser enforces this itself, in case its parent is stopped.
    command.env(VARIABLE, limit.as_secs().saturating_add(2).to_string());
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    Ok((command.spawn()?, tokio::net::UnixStream::from_std(ours)?))
}

extern "C" fn serve_if_asked() {
    if let Some(seconds) = std::env::var(VARIABLE).ok().and_then(|text| text.parse().ok())
        && rustix::net::getpeername(io::stdin()).is_ok()
    {
        confine(seconds);
        let _ = serve();
        exit();
    }
}

/// Returns once the parent has hung up or died.
fn serve() -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.write_all(&[READY])?;
    let (mut input, mut header) = (BufReader::new(socket.try_clone()?), String::new());
    input.read_line(&mut header)?;
    let (task, length): (Task, usize) = serde_json::from_str(&header)?;
    let mut body = vec![0; length];
    input.read_exact(&mut body)?;
    std::thread::Builder::new().stack_size(STACK).spawn(move || {
        let reply = std::panic::catch_unwind(|| task.run(&body));
        let _ = socket.write_all(&reply.ok().and_then(Result::ok).unwrap_or_default());
        exit();
    })?;
    input.read(&mut [0]).map(drop)
}

fn exit() -> ! {
    // SAFETY: it ends the process, without the exit handlers of a program that never started.
    unsafe { libc::_exit(0) }
}

fn confine(seconds: u64) {
    // Close inherited descriptors. An open pipe would keep another process from seeing EOF.
    let names = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open = Vec::from_iter(names.filter_map(|it| it.file_name().to_str()?.parse::<i32>().ok()));
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: the program that might own it never starts.
        unsafe { libc::close(descriptor) };
    }
    let lower = |resource, most| {
        let _ = rustix::process::setrlimit(
            resource,
            Rlimit { current: Some(most), maximum: Some(most) },
        );
    };
    lower(Resource::Core, 0);
    lower(Resource::Cpu, seconds);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.strip_suffix("kB"));
    if let Some(kilobytes) = size.and_then(|size| size.trim().parse::<u64>().ok()) {
        lower(Resource::As, kilobytes * 1024 + MAX_MEMORY);
    }
}
