//! `init MARK [PROGRAM ARGUMENT...]`: the first process of a container.
//!
//! It reaps orphans, as any init does. It also saves the container's first session an exec, which
//! costs the engine tens of milliseconds: once bytes arrive on the container's stdin, it starts
//! `sh` on the container's own streams. The engine keeps those open until the container ends, so
//! the session would see no EOF. Instead, this prints `MARK` on stderr when the shell has ended.
//!
//! The container lives as long as `PROGRAM` does. Without one, it lives until its stdin ends.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, WaitOptions};

/// The state of the container's stdin.
#[derive(PartialEq)]
enum Input {
    /// No session has written to it yet.
    Unused,
    /// The shell with this pid reads it.
    InUseBy(Pid),
    /// The shell has ended. Input is discarded until EOF.
    Used,
    Ended,
}

pub(crate) fn run(arguments: &[OsString]) -> io::Result<u8> {
    let (mark, program) = arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let _ = rustix::thread::set_name(c"errand-init");
    // Programs that log to /proc/1/fd/1 must not write into the session's stream.
    let (mut stdin, stdout) = (take(io::stdin())?, take(io::stdout())?);
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    let mut signals = signals()?;
    let main = program.split_first().map(|(name, rest)| start(Command::new(name).args(rest)));
    let (main, mut input) = (main.transpose()?, Input::Unused);
    let end_session = || io::stderr().write_all(mark.as_bytes());

    while main.is_some() || input != Input::Ended {
        let mut watched =
            [PollFd::new(&signals, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        let count = if matches!(input, Input::Unused | Input::Used) { 2 } else { 1 };
        rustix::io::retry_on_intr(|| poll(&mut watched[..count], None))?;
        let [has_signal, has_input] = watched.map(|it| !it.revents().is_empty());
        if has_signal && is_told_to_stop(&mut signals)? {
            break;
        }
        while let Ok(Some((dead, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if Some(dead) == main {
                return Ok(status.exit_status().unwrap_or(1) as u8);
            } else if input == Input::InUseBy(dead) {
                input = end_session().map(|()| Input::Used)?;
            }
        }
        if has_input && input == Input::Unused {
            let (given, printed) = (stdin.try_clone()?, stdout.try_clone()?);
            input = Input::InUseBy(start(Command::new("sh").stdin(given).stdout(printed))?);
        } else if has_input && stdin.read(&mut [0; 4096])? == 0 {
            input = Input::Ended;
        }
    }
    Ok(0)
}

fn take(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

pub(crate) fn start(command: &mut Command) -> io::Result<Pid> {
    // SAFETY: it only unblocks the child's signals, with a set that is emptied before it is used.
    unsafe {
        command.pre_exec(|| {
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
            Ok(())
        });
    }
    let child = command.spawn().map_err(|why| {
        io::Error::other(format!("cannot run {}: {why}", command.get_program().display()))
    })?;
    Ok(Pid::from_child(&child))
}

/// Blocks SIGCHLD and SIGTERM, and returns a signalfd that reports them.
pub(crate) fn signals() -> io::Result<File> {
    // SAFETY: the set is emptied before it is used, and nothing else owns the new descriptor.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::sigaddset(&mut set, libc::SIGTERM);
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd)),
        }
    }
}

/// Reads one signal, and returns whether it is a TERM from outside the container, such as the
/// engine's. A TERM from a command inside has a sender's pid, and does not count.
pub(crate) fn is_told_to_stop(signals: &mut File) -> io::Result<bool> {
    let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
    signals.read_exact(&mut bytes)?;
    // SAFETY: the struct is plain numbers, and the kernel has filled all of it.
    let signal: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
    Ok(signal.ssi_signo == libc::SIGTERM as u32 && signal.ssi_pid == 0)
}
