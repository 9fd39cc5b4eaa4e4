//! The code that runs after the fork: the supervisor, and the command's setup before its exec.
//!
//! Other threads may have held any lock at the fork, so nothing here allocates, locks or panics.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::time::{Duration, Instant};

use errand_contract::Leftovers;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::process::Command;

use super::ending::{Tree, adopt_orphans, signal_group};
use super::{END_AFTER, END_TREE, Plan, report};

/// The fixed descriptors of the lifeline and of the cleaner's pipe. The lifeline's number must be
/// low enough for an `fd_set`.
const LIFELINE: RawFd = 3;
const HOLD: RawFd = 4;

/// The descriptors of the side channel.
pub(crate) const SIDE: [RawFd; 2] = [8, 9];

/// The first descriptor above all of those.
const UNUSED: RawFd = SIDE[1] + 1;

/// A plan, with its strings as `execve` wants them.
struct Launch {
    plan: Plan,
    /// The arguments, after an extra first entry, `sh`. That lets a script with no `#!` be run as
    /// `sh SCRIPT ARGUMENT...` without allocating.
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
    extern "C" fn wake(_: c_int) {}
    mask_signals(libc::sigfillset);
    default_signals();
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGCHLD, wake as extern "C" fn(c_int) as libc::sighandler_t) };
    let inherits_orphans = adopt_orphans();
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(launch.plan.name);
    arrange_descriptors(launch);
    let pid = check(start_command(launch));
    // SAFETY: these belong to the command alone.
    [0, 1, 2, SIDE[0], SIDE[1]].into_iter().for_each(|fd| _ = unsafe { libc::close(fd) });
    send_report(LIFELINE, report::RUNNING, pid);
    let _ = rustix::process::chdir(c"/");
    let mut tree = Tree::of_child(pid, inherits_orphans);
    let kind = watch(pid, &mut tree, &launch.plan);
    send_report(LIFELINE, kind, tree.status.unwrap_or(libc::SIGKILL));
    // SAFETY: it ends the process without running the host's exit handlers.
    unsafe { libc::_exit(0) }
}

/// Moves the descriptors that are needed to their fixed numbers, and closes all others. That lets
/// the parent's `spawn` return, so a start that hangs on a dead mount holds up no other work.
fn arrange_descriptors(launch: &Launch) {
    let Launch { lifeline, plan: Plan { hold, side, .. }, .. } = *launch;
    let [given, written] = side.map_or([None; 2], |files| files.map(Some));
    let moves = [(Some(lifeline), LIFELINE), (hold, HOLD), (given, SIDE[0]), (written, SIDE[1])];
    // SAFETY: these are the process's own copies, and it uses no other descriptor from here on.
    unsafe {
        let lift = |fd| match if fd < UNUSED { libc::fcntl(fd, libc::F_DUPFD, UNUSED) } else { fd }
        {
            ..0 => give_up(lifeline, report::NO_START, errno()),
            lifted => lifted,
        };
        let moves = moves.map(|(fd, place)| (fd.map(lift), place));
        (LIFELINE..UNUSED).for_each(|fd| _ = libc::close(fd));
        for (fd, place) in moves {
            fd.inspect(|fd| _ = libc::dup2(*fd, place));
        }
        [LIFELINE, HOLD].into_iter().for_each(|fd| _ = libc::fcntl(fd, libc::F_SETFD, 1));
        #[cfg(target_os = "linux")]
        if libc::syscall(libc::SYS_close_range, UNUSED, c_int::MAX, 0) == 0 {
            return;
        }
        (UNUSED..descriptor_limit()).for_each(|fd| _ = libc::close(fd));
    }
}

/// Obeys orders until the command is dead, and its tree too if that must be ended. Returns the kind
/// of report to send.
fn watch(pid: c_int, tree: &mut Tree, plan: &Plan) -> u8 {
    let mut deadline = plan.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let kind = loop {
        tree.reap();
        if tree.status.is_some() {
            if plan.leftovers == Leftovers::Keep || !tree.lives() {
                return report::ENDED;
            }
            break report::ENDED;
        }
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            break report::TIMED_OUT;
        }
        if pause(true, left) {
            match read_order() {
                [END_TREE] => break report::ENDED,
                [END_AFTER] => {
                    let timeout = Duration::from_millis(u64::from_ne_bytes(read_order()));
                    deadline = Instant::now().checked_add(timeout);
                }
                [signal] => signal_group(pid, signal.into()),
            }
        }
    };
    tree.end(|limit| _ = pause(false, Some(limit)));
    kind
}

/// Sleeps until a child dies or `limit` passes. If `listening`, it also wakes when an order
/// arrives, and then returns true.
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

/// Reads the next bytes of an order. EOF on the lifeline counts as `END_TREE`.
fn read_order<const SIZE: usize>() -> [u8; SIZE] {
    let mut bytes = [END_TREE; SIZE];
    // SAFETY: it writes at most `SIZE` bytes, to `bytes`.
    unsafe { libc::read(LIFELINE, bytes.as_mut_ptr().cast(), SIZE) };
    bytes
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

/// Gives up the start if a system call has failed.
fn check(result: c_int) -> c_int {
    if result < 0 {
        give_up(LIFELINE, report::NO_START, errno());
    }
    result
}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

/// Blocks the signals that `fill` puts in a set, and no others.
fn mask_signals(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read.
    unsafe {
        fill(set.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
    }
}

/// Resets the signals to their default actions, however the parent handled or ignored them.
pub(crate) fn default_signals() {
    // SAFETY: it installs no handler.
    (1..32).for_each(|signal| _ = unsafe { libc::signal(signal, libc::SIG_DFL) });
}

/// Starts the command, and waits until it has called exec or given up. Either closes a pipe, which
/// this reads. `vfork` alone would not wait under QEMU, which turns it into a plain fork.
fn start_command(launch: &Launch) -> c_int {
    let Ok((mut closed, held)) = std::io::pipe() else { return -1 };
    let pid = check(fork_command(launch));
    drop(held);
    let _ = closed.read(&mut [0]);
    pid
}

/// Starts the child as `vfork` does, which avoids copying the host's page tables a second time.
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
    // SAFETY: the strings and the null-ended arrays belong to `launch`.
    unsafe {
        check(libc::setsid());
        if plan.on_terminal {
            check(libc::ioctl(0, libc::TIOCSCTTY as _, 0));
        }
        if libc::chdir(plan.cwd.as_ptr()) < 0 {
            give_up(LIFELINE, report::NO_DIRECTORY, errno());
        }
        if plan.is_expendable {
            // While a process is untraceable, its `oom_score_adj` belongs to root and cannot be
            // written.
            allow_tracing(true);
            set_oom_score(b"1000");
        }
        send_report(LIFELINE, report::STARTING, libc::getpid());
        mask_signals(libc::sigemptyset);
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
                other => give_up(LIFELINE, report::NO_START, other),
            }
        }
        give_up(LIFELINE, report::NO_START, cause)
    }
}

/// Sets whether other processes of the user can trace this one and its forks, until they start a
/// program. It does nothing on other systems than Linux.
pub fn allow_tracing(is_allowed: bool) {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::DumpableBehavior::{Dumpable, NotDumpable};
        let _ =
            rustix::process::set_dumpable_behavior(if is_allowed { Dumpable } else { NotDumpable });
    }
    #[cfg(not(target_os = "linux"))]
    let _ = is_allowed;
}

/// Sets `oom_score_adj`, which later children inherit. When memory runs out, Linux kills processes
/// with higher scores first.
pub(crate) fn set_oom_score(score: &[u8]) {
    use rustix::fs::{Mode, OFlags};

    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
        let _ = rustix::io::write(file, score);
    }
}

/// The upper bound for closing descriptors one by one.
fn descriptor_limit() -> RawFd {
    const MOST: u64 = 1 << 16;
    #[cfg(target_os = "macos")]
    if let Some(size) = crate::macos::descriptor_table_size() {
        return size;
    }
    let limit = getrlimit(Resource::Nofile).current;
    limit.unwrap_or(MOST).min(MOST) as RawFd
}
