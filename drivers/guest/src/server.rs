//! `serve VERSION SCRATCH_DIR LEASE COPY`: serves one connection, on stdin and stdout.
//!
//! `LEASE` is how many milliseconds the guest keeps its processes while the host is silent.
//!
//! `COPY` says what this program's file is: `given` if it stays where it is, `cached` if it may be
//! removed at any time, and `temporary` if the guest is to remove it.

mod calls;
mod disk;
mod handover;
mod process;
mod router;
mod sockets;
mod stdio;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use self::router::Router;
use self::stdio::{Input, Output};
use crate::wire::frame::{Kind, Lane};
use crate::wire::{Outbox, VERSION};

/// How long processes and operations get to end when the guest shuts down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(5500);

/// How many file operations and searches run at once. Further ones wait.
const MAX_THREADS: usize = 256;

pub(crate) fn run(arguments: &[OsString]) -> io::Result<u8> {
    let words = Vec::from_iter(arguments.iter().map(|word| word.to_str().unwrap_or_default()));
    let [VERSION, scratch_dir, lease, copy] = words[..] else {
        let wanted = words.first().unwrap_or(&"none");
        return Err(io::Error::other(format!("its version is {VERSION}, and errand's {wanted}")));
    };
    let lease = Duration::from_millis(lease.parse().map_err(io::Error::other)?);
    let own_path = settle_own_file(copy)?;
    std::env::set_current_dir("/")?;
    survive_signals();
    errand_native::raise_descriptor_limit();
    handover::end_predecessors(scratch_dir.as_ref());

    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(MAX_THREADS).thread_name("errand-guest");
    let runtime = runtime.build()?;
    let served = runtime.block_on(serve(scratch_dir, lease, &own_path));
    // Do not wait for the blocking threads, since one may be stuck on a dead mount.
    runtime.shutdown_background();
    served.map(|()| 0)
}

/// Returns a path by which other processes can start this program for as long as it runs.
fn settle_own_file(copy: &str) -> io::Result<String> {
    let given = std::env::args_os().next().unwrap_or_default();
    match std::fs::read_link("/proc/self") {
        Ok(pid) if copy != "given" => {
            if copy == "temporary" {
                std::fs::remove_file(given)?;
            }
            Ok(format!("/proc/{}/exe", pid.display()))
        }
        _ => Ok(std::path::absolute(given)?.to_string_lossy().into()),
    }
}

/// Ignores the usual fatal signals, so that a command's `pkill errand` does not end the guest.
/// Supervisors restore the defaults for their commands.
#[allow(unsafe_code)]
fn survive_signals() {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(c"errand-guest");
    // SAFETY: these install no handler.
    unsafe {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGXFSZ] {
            libc::signal(signal, libc::SIG_IGN);
        }
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}

async fn serve(scratch_dir: &str, lease: Duration, own_path: &str) -> io::Result<()> {
    let (input, output) = (Input::new()?, Output::new()?);
    let mut stop = handover::open_stop(scratch_dir)?;
    output.write_all(format!("guest {own_path}\0").as_bytes()).await?;
    tokio::spawn(errand_native::keep_a_thread());

    let outbox = Arc::new(Outbox::default());
    let mut writing = tokio::spawn(output.carry(outbox.clone()));
    let mut router = Router::new(scratch_dir, outbox.clone());
    let is_heard = tokio::select! {
        said_goodbye = router.listen(input, lease) => said_goodbye,
        _ = stop.read_u8() => false,
        _ = &mut writing => false,
    };
    if !is_heard {
        // The host then reports whatever was running as lost.
        outbox.close();
    }
    let _ = timeout(SHUTDOWN_TIMEOUT, router.close()).await;
    // Release this session's ports and mark before answering the host's goodbye, so that no other
    // session finds them afterwards.
    drop(router);
    handover::remove_if_settled(Path::new(scratch_dir));
    if is_heard {
        outbox.send_last(0, Kind::Bye, Lane::Main);
        let _ = timeout(Duration::from_secs(1), writing).await;
    }
    // Closing the FIFO releases a newer guest that is waiting for this one to exit.
    drop(stop);
    Ok(())
}
