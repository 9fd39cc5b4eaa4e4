//! `foreground MARK PROGRAM ARGUMENT...`: runs a program in the foreground of this terminal, as a
//! shell would. Without that, the program leads its session, and the kernel ignores its Ctrl-Z.
//!
//! When the program stops, this writes MARK to the terminal, and the next SIGINT continues it. At
//! other times SIGINT, SIGTERM and SIGHUP are passed on to it.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use errand_contract::plain_cause;
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::stdio::stdin;
use rustix::termios::tcsetpgrp;

use super::usage::misuse;

const AWAITED: [libc::c_int; 5] =
    [libc::SIGCHLD, libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGTTOU];

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let [mark, program, arguments @ ..] = arguments else { return Err(misuse()) };
    extern "C" fn nothing(_: libc::c_int) {}
    let mut command = Command::new(program);
    command.args(arguments).process_group(0);
    // SAFETY: the set is zeroed before its use, the handler does nothing, and after the fork there
    // are only system calls.
    let awaited = unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        AWAITED.iter().for_each(|signal| _ = libc::sigaddset(&mut set, *signal));
        // Some systems drop a signal that has no handler, even while it is blocked.
        libc::signal(libc::SIGCHLD, nothing as *const () as libc::sighandler_t);
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            let taken = tcsetpgrp(stdin(), process::getpid());
            libc::sigprocmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
            Ok(taken?)
        });
        set
    };
    let child = match command.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(why) => {
            let _ = writeln!(io::stderr(), "errand: {}: {}", program.display(), plain_cause(&why));
            std::process::exit(if why.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    let mut is_stopped = false;
    loop {
        let mut number = 0;
        // SAFETY: both pointers are to values of this function.
        unsafe { libc::sigwait(&awaited, &mut number) };
        let passed = match number {
            libc::SIGINT if !is_stopped => Some(Signal::INT),
            libc::SIGTERM => Some(Signal::TERM),
            libc::SIGHUP => Some(Signal::HUP),
            _ => None,
        };
        let continues = is_stopped && number != libc::SIGCHLD;
        for signal in passed.into_iter().chain(continues.then_some(Signal::CONT)) {
            let _ = process::kill_process_group(child, signal);
        }
        is_stopped &= !continues;
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        let Some((_, status)) = process::waitpid(Some(child), options)? else { continue };
        if let Some(code) = status.exit_status().or(status.terminating_signal().map(|it| 128 + it))
        {
            std::process::exit(code);
        }
        is_stopped = true;
        io::stdout().write_all(mark.as_bytes()).and_then(|()| io::stdout().flush())?;
    }
}
