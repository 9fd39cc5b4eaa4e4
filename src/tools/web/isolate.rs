//! Runs a parser on a stranger's bytes in a forked child.
//!
//! The HTML and PDF crates recurse and allocate as their input tells them. A thread cannot be
//! stopped, and its stack overflow ends the whole program; a child can be limited and killed. It
//! is a bare fork because a library has no program of its own to start.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;

const MAX_CHILDREN: usize = 4;
/// What a child may map on top of what it inherits, where the system tells how much that is.
const MAX_MEMORY: u64 = 1 << 30;
const MAX_REPLY: u64 = 64 << 20;
const STACK: usize = 16 << 20;

static TURNS: Semaphore = Semaphore::const_new(MAX_CHILDREN);

#[derive(Debug, thiserror::Error)]
pub(super) enum Stopped {
    #[error("it took too long")]
    TimedOut,
    #[error("it is malformed, or needs too much memory")]
    Crashed,
    #[error("no process could be started for it ({0})")]
    NotStarted(#[from] io::Error),
}

/// What `work` returns. It must not wait for other threads, which the child does not have.
/// Dropping the future kills the child.
pub(super) async fn isolated<T: Serialize + DeserializeOwned>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Stopped> {
    let _turn = TURNS.acquire().await;
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut ours = tokio::net::UnixStream::from_std(ours)?.take(MAX_REPLY);
    let (_wanted, unwanted) = mpsc::channel::<()>();
    let (refuse, refusal) = mpsc::channel();
    std::thread::Builder::new().name("errand-parse".into()).stack_size(STACK).spawn(move || {
        // SAFETY: the child runs only `child`, which never returns. It allocates, which glibc,
        // musl and macOS keep sound across a fork. If it meets another lock that was held at the
        // fork, it stalls, and is killed at the time limit.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            child(theirs, limit, work);
        }
        let Some(pid) = Pid::from_raw(pid.max(0)) else {
            return drop(refuse.send(io::Error::last_os_error()));
        };
        drop((theirs, work));
        let _ = unwanted.recv();
        // The id is still the child's, since only this thread reaps it.
        let _ = rustix::process::kill_process(pid, Signal::KILL);
        let _ =
            rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(pid), WaitOptions::empty()));
    })?;
    let mut reply = Vec::new();
    tokio::time::timeout(limit, ours.read_to_end(&mut reply))
        .await
        .map_err(|_| Stopped::TimedOut)??;
    serde_json::from_slice(&reply)
        .map_err(|_| refusal.try_recv().map_or(Stopped::Crashed, Into::into))
}

fn child<T: Serialize>(mut reply: UnixStream, limit: Duration, work: impl FnOnce() -> T) -> ! {
    close_all_but(reply.as_raw_fd());
    confine(limit);
    let run = || serde_json::to_vec(&work()).map(|json| reply.write_all(&json));
    let _ = catch_unwind(AssertUnwindSafe(run));
    // SAFETY: it ends the process, without the exit handlers that belong to the parent.
    unsafe { libc::_exit(0) }
}

/// An inherited pipe would keep another process from seeing its end.
fn close_all_but(kept: i32) {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: the owners of these descriptors never run again in this process.
        let close =
            |from: i32, to: i32| unsafe { libc::syscall(libc::SYS_close_range, from, to, 0) };
        if (kept == 0 || close(0, kept - 1) == 0) && close(kept + 1, i32::MAX) == 0 {
            return;
        }
    }
    let count = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    for descriptor in (0..count.min(1 << 16) as i32).filter(|descriptor| *descriptor != kept) {
        // SAFETY: as above.
        unsafe { libc::close(descriptor) };
    }
}

fn confine(limit: Duration) {
    let lower = |resource, most| {
        let _ = rustix::process::setrlimit(
            resource,
            Rlimit { current: Some(most), maximum: Some(most) },
        );
    };
    lower(Resource::Core, 0);
    // This ends a child whose parent has died.
    lower(Resource::Cpu, limit.as_secs() + 2);
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.strip_suffix("kB"));
    if let Some(kilobytes) = size.and_then(|size| size.trim().parse::<u64>().ok()) {
        lower(Resource::As, kilobytes * 1024 + MAX_MEMORY);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    const AMPLE: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn only_the_child_suffers() {
        assert_eq!(isolated(AMPLE, || "é".to_owned()).await.unwrap(), "é");
        let aborted = isolated::<()>(AMPLE, || std::process::abort()).await;
        assert!(matches!(aborted, Err(Stopped::Crashed)), "{aborted:?}");
        let stalled = isolated(Duration::from_millis(50), || std::thread::sleep(AMPLE)).await;
        assert!(matches!(stalled, Err(Stopped::TimedOut)), "{stalled:?}");
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn the_child_has_bounded_memory_and_one_descriptor() {
        let greedy = || black_box(Vec::<u8>::new().try_reserve(2 * MAX_MEMORY as usize)).is_ok();
        assert!(!isolated(AMPLE, greedy).await.unwrap());
        // The listing itself holds the other.
        let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        assert_eq!(isolated(AMPLE, open).await.unwrap(), 2);
    }
}
