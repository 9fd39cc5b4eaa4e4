//! The code that runs after the fork: the supervisor, and the command's setup before its exec.
//!
//! Other threads may have held any lock at the fork, so nothing here allocates, locks or panics.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::time::{Duration, Instant};

use errand_core::Leftovers;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::process::Command;

#[cfg(target_os = "linux")]
use super::tree::each_group;
use super::{END_TREE, Plan, report};
#[cfg(target_os = "macos")]
use crate::macos::each_group;

/// The time from TERM to KILL.
const GRACE: Duration = Duration::from_secs(1);

/// The time from TERM to giving up on a process that survives KILL, such as another user's.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a dying tree is checked. It is also checked whenever a child dies.
const RECHECK: Duration = Duration::from_millis(25);

/// Without one, an orphan leaves the tree, and is known only by a group that was seen earlier.
const HAS_SUBREAPER: bool = cfg!(target_os = "linux");
const MAX_GROUPS: usize = 512;

/// Where the supervisor holds its lifeline, so that it fits an `fd_set`.
const LIFELINE: RawFd = 0;

/// The descriptors of the side channel.
const SIDE: [RawFd; 2] = [8, 9];

/// A plan, with its strings as `execve` wants them.
struct Launch {
    plan: Plan,
    /// The first place is spare: a script with no `#!` is run as `sh SCRIPT ARGUMENT...`.
    argv: Vec<Cell<*const c_char>>,
    env: Vec<*const c_char>,
    lifeline: RawFd,
}

// SAFETY: the pointers lead into the heap blocks of `plan`, which nothing changes.
unsafe impl Send for Launch {}
// SAFETY: as above, and only the forked child sets a cell.
unsafe impl Sync for Launch {}

/// Makes the child of `command` a supervisor that runs `plan`, instead of executing a program.
pub(super) fn take_over(command: &mut Command, plan: Plan, lifeline: RawFd) {
    let pointers =
        |all: &[CString]| all.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>();
    let argv = [c"sh".as_ptr()].into_iter().chain(pointers(&plan.argv)).map(Cell::new).collect();
    let launch = Launch { argv, env: pointers(&plan.env), plan, lifeline };
    // SAFETY: `supervise` makes only async-signal-safe calls, and leaves by `_exit`.
    unsafe { command.pre_exec(move || supervise(&launch)) };
}

fn supervise(launch: &Launch) -> ! {
    reset_signals();
    let _ = rustix::process::setsid();
    #[cfg(target_os = "linux")]
    {
        let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        // The name must not contain "errand", or `pkill errand` would kill the supervisors too.
        let _ = rustix::thread::set_name(c"keeper");
    }
    let pid = fork_command(launch);
    if pid < 0 {
        give_up(launch.lifeline, report::NO_START, errno());
    }
    // SAFETY: this process uses no descriptor but these two from here on.
    unsafe {
        libc::dup2(launch.lifeline, LIFELINE);
        libc::dup2(launch.plan.hold, 1);
        if !close_range(2, 0) {
            (2..descriptor_limit()).for_each(|fd| _ = libc::close(fd));
        }
    }
    let _ = rustix::process::chdir(c"/");
    let (kind, status) = watch(pid, &launch.plan);
    send_report(LIFELINE, kind, status);
    // SAFETY: it ends the process without running the host's exit handlers.
    unsafe { libc::_exit(0) }
}

/// Waits until the command, and its tree if that must end, is dead. Returns the last report.
fn watch(pid: c_int, plan: &Plan) -> (u8, c_int) {
    let deadline = plan.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut kind = report::ENDED;
    let mut status = None;
    let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    loop {
        let has_children = reap(pid, &mut status);
        if let Some(status) = status {
            if plan.leftovers == Leftovers::Keep || !tree_lives(&[pid], has_children) {
                return (kind, status);
            }
            break;
        }
        if left() == Some(Duration::ZERO) {
            kind = report::TIMED_OUT;
            break;
        }
        if pause(true, left()) {
            match read_order() {
                END_TREE => break,
                signal => signal_group(pid, signal.into()),
            }
        }
    }
    let (began, mut groups) = (Instant::now(), [0; MAX_GROUPS]);
    groups[0] = pid;
    signal_tree(&mut groups, libc::SIGTERM);
    while tree_lives(&groups, reap(pid, &mut status)) && began.elapsed() < KILL_TIMEOUT {
        if began.elapsed() >= GRACE {
            signal_tree(&mut groups, libc::SIGKILL);
        }
        pause(false, Some(RECHECK));
    }
    (kind, status.unwrap_or(libc::SIGKILL))
}

/// Collects dead children, noting the status of `pid`. Returns whether any child is left.
fn reap(pid: c_int, status: &mut Option<c_int>) -> bool {
    loop {
        let mut found = 0;
        // SAFETY: `found` is a valid place to write.
        match unsafe { libc::waitpid(-1, &mut found, libc::WNOHANG) } {
            0 => return true,
            ..0 => return false,
            dead if dead == pid => *status = status.or(Some(found)),
            _ => {}
        }
    }
}

/// `groups` ends at the first 0.
fn tree_lives(groups: &[c_int], has_children: bool) -> bool {
    // SAFETY: signal 0 sends nothing.
    let lives = |group: &c_int| unsafe { libc::killpg(*group, 0) } == 0;
    has_children || !HAS_SUBREAPER && groups.iter().take_while(|group| **group != 0).any(lives)
}

/// Finds all of the tree's process groups first, and then signals each once. Otherwise a shell
/// could see its child die and run its next command. The command's own group is the first.
fn signal_tree(groups: &mut [c_int; MAX_GROUPS], signal: c_int) {
    let send = |group| {
        signal_group(group, signal);
        signal_group(group, libc::SIGCONT);
    };
    if HAS_SUBREAPER {
        groups[1..].fill(0);
    }
    each_group(|group| match groups.iter_mut().find(|known| **known == group || **known == 0) {
        Some(place) => *place = group,
        None => send(group),
    });
    groups.iter().copied().take_while(|group| *group != 0).for_each(send);
}

fn signal_group(group: c_int, signal: c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::killpg(group, signal) };
}

/// Sleeps until a child dies or `limit` passes. If `listening`, an order ends it too (true).
fn pause(listening: bool, limit: Option<Duration>) -> bool {
    // Some systems refuse a longer wait; the caller comes back for the rest.
    let limit = limit.unwrap_or(Duration::MAX).min(Duration::from_secs(86_400));
    // SAFETY: all-zero is a valid value of these C types, and every pointer is to a local.
    unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        (time.tv_sec, time.tv_nsec) = (limit.as_secs() as _, limit.subsec_nanos() as _);
        let mut readable: libc::fd_set = std::mem::zeroed();
        if listening {
            libc::FD_SET(LIFELINE, &mut readable);
        }
        let mut mask: libc::sigset_t = std::mem::zeroed();
        libc::sigfillset(&mut mask);
        libc::sigdelset(&mut mask, libc::SIGCHLD);
        let none = ptr::null_mut();
        libc::pselect(LIFELINE + 1, &mut readable, none, none, &time, &mask) > 0
    }
}

/// Reads the next order. EOF on the lifeline counts as `END_TREE`.
fn read_order() -> u8 {
    let mut order = END_TREE;
    // SAFETY: it writes at most one byte, to `order`.
    unsafe { libc::read(LIFELINE, (&raw mut order).cast(), 1) };
    order
}

fn send_report(lifeline: RawFd, kind: u8, number: c_int) {
    let bytes = report::encode(kind, number);
    // SAFETY: it reads only `bytes`.
    unsafe { libc::write(lifeline, bytes.as_ptr().cast(), bytes.len()) };
}

fn give_up(lifeline: RawFd, kind: u8, errno: c_int) -> ! {
    send_report(lifeline, kind, errno);
    // SAFETY: it ends the process without running the host's exit handlers.
    unsafe { libc::_exit(127) }
}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

/// Blocks every signal, and forgets how the host handled or ignored them.
fn reset_signals() {
    extern "C" fn wake(_: c_int) {}
    // SAFETY: the set is filled before it is read, and the handler does nothing.
    unsafe {
        let mut all = MaybeUninit::uninit();
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
        (1..32).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
        libc::signal(libc::SIGCHLD, wake as extern "C" fn(c_int) as libc::sighandler_t);
    }
}

/// Starts the command in the manner of `vfork`, which saves copying the host's page tables again.
#[cfg(target_os = "linux")]
fn fork_command(launch: &Launch) -> c_int {
    #[repr(align(16))]
    struct Stack(MaybeUninit<[u8; 32 << 10]>);

    extern "C" fn enter(launch: *mut libc::c_void) -> c_int {
        // SAFETY: this is the reference passed below, and its owner sleeps until the exec.
        become_command(unsafe { &*launch.cast::<Launch>() })
    }

    let mut stack = Stack(MaybeUninit::uninit());
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the child has a stack of its own, and this process sleeps while it is in use.
    unsafe {
        let top = stack.0.as_mut_ptr().add(1).cast();
        libc::clone(enter, top, flags, ptr::from_ref(launch).cast_mut().cast())
    }
}

#[cfg(not(target_os = "linux"))]
fn fork_command(launch: &Launch) -> c_int {
    // SAFETY: this process has one thread, and the child makes only async-signal-safe calls.
    match unsafe { libc::fork() } {
        0 => become_command(launch),
        pid => pid,
    }
}

fn become_command(launch: &Launch) -> ! {
    let plan = &launch.plan;
    // SAFETY: the strings and the null-ended arrays belong to `launch`, and the descriptors
    // are this process's own copies.
    unsafe {
        let lift = |fd| libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, SIDE[1] + 1);
        let check = |lifeline, result: c_int| {
            if result < 0 {
                give_up(lifeline, report::NO_START, errno());
            }
            result
        };
        let lifeline = check(launch.lifeline, lift(launch.lifeline));
        check(lifeline, libc::setsid());
        if plan.on_terminal {
            check(lifeline, libc::ioctl(0, libc::TIOCSCTTY as _, 0));
        }
        if libc::chdir(plan.cwd.as_ptr()) < 0 {
            give_up(lifeline, report::NO_DIRECTORY, errno());
        }
        const CLOSE_RANGE_CLOEXEC: c_int = 4;
        if !close_range(3, CLOSE_RANGE_CLOEXEC) {
            (3..descriptor_limit())
                .for_each(|fd| _ = libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC));
        }
        if let Some(files) = plan.side {
            for (file, place) in files.map(|fd| check(lifeline, lift(fd))).into_iter().zip(SIDE) {
                // The pipe on which `spawn` waits for the exec may be here, and must stay open.
                lift(place);
                check(lifeline, libc::dup2(file, place));
            }
        }
        send_report(lifeline, report::STARTING, libc::getpid());
        let mut none = MaybeUninit::uninit();
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
        if let current @ Some(_) = plan.descriptors {
            let _ = setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) });
        }
        let mut cause = libc::ENOENT;
        let (for_sh, env) = (launch.argv.as_ptr().cast::<*const c_char>(), launch.env.as_ptr());
        for path in &plan.candidates {
            libc::execve(path.as_ptr(), for_sh.add(1), env);
            if let (libc::ENOEXEC, Some(script)) = (errno(), launch.argv.get(1)) {
                script.set(path.as_ptr());
                libc::execve(c"/bin/sh".as_ptr(), for_sh, env);
            }
            match errno() {
                libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG => {}
                libc::EACCES => cause = libc::EACCES,
                other => give_up(lifeline, report::NO_START, other),
            }
        }
        give_up(lifeline, report::NO_START, cause)
    }
}

/// Closes or flags every descriptor from `first` up. Returns false where the system cannot.
///
/// # Safety
///
/// Nothing may use a descriptor that this closes.
#[cfg(target_os = "linux")]
unsafe fn close_range(first: c_int, flags: c_int) -> bool {
    // SAFETY: it touches no memory, and the caller guarantees that the descriptors are unused.
    unsafe { libc::syscall(libc::SYS_close_range, first, c_int::MAX, flags) == 0 }
}

#[cfg(not(target_os = "linux"))]
unsafe fn close_range(_first: c_int, _flags: c_int) -> bool {
    false
}

/// Where to stop when descriptors must be tried one by one.
fn descriptor_limit() -> RawFd {
    const MOST: u64 = 1 << 16;
    #[cfg(target_os = "macos")]
    if let Some(size) = crate::macos::descriptor_table_size() {
        return size;
    }
    let limit = getrlimit(Resource::Nofile).current;
    limit.unwrap_or(MOST).min(MOST) as RawFd
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn each_group(_visit: impl FnMut(c_int)) {}
