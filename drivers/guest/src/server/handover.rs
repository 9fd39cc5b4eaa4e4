//! Ends the earlier guests of the same session, which may not know that their host has gone.
//!
//! A scratch directory is named `errand-OWNER-RANDOM`. Its guest holds the FIFO `stop` in it open,
//! and shuts down when a byte arrives there.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use errand_native::scratch::{make_fifo, remove_tree};
use tokio::net::unix::pipe::Receiver;

/// How long an earlier guest gets to end its processes.
const HANDOVER: Duration = Duration::from_secs(6);

pub(super) fn open_stop(scratch_dir: &str) -> io::Result<Receiver> {
    let path = format!("{scratch_dir}/stop");
    make_fifo(&CString::new(&*path)?)?;
    Receiver::from_file(File::options().read(true).write(true).open(path)?)
}

pub(super) fn end_predecessors(scratch_dir: &Path) {
    let (Some(parent), Some(own)) = (scratch_dir.parent(), scratch_dir.file_name()) else { return };
    let Some(dash) = memchr::memrchr(b'-', own.as_bytes()) else { return };
    let is_ours =
        |about: fs::Metadata| about.is_dir() && about.uid() == rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name != own
            && name.as_bytes().starts_with(&own.as_bytes()[..=dash])
            && entry.metadata().is_ok_and(is_ours)
        {
            stop_guest(&entry.path());
            remove_if_settled(&entry.path());
        }
    }
}

/// Tells the guest of `scratch_dir` to stop, and waits for it. Writing to its FIFO fails once it
/// has exited.
fn stop_guest(scratch_dir: &Path) {
    let mut options = File::options();
    let opened = options.write(true).custom_flags(libc::O_NONBLOCK).open(scratch_dir.join("stop"));
    let (Ok(mut stop), began) = (opened, Instant::now()) else { return };
    while stop.write(b"!").is_ok() && began.elapsed() < HANDOVER {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Removes the scratch directory, unless it records an unfinished write. In that case the probe
/// undoes the write and removes the directory.
pub(super) fn remove_if_settled(scratch_dir: &Path) {
    let mut entries = fs::read_dir(scratch_dir).into_iter().flatten().flatten();
    if !entries.any(|entry| entry.file_name().as_bytes().starts_with(b"draft-")) {
        let _ = remove_tree(scratch_dir);
    }
}
