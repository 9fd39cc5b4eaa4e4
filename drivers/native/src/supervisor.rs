//! The supervisor: a small process between errand and each command.
//!
//! It is a fork of errand, or of its guest, that never execs, so it needs no program on disk and works in whatever
//! embeds the library. As a subreaper it inherits every orphan of the command, so none can escape
//! by `setsid`. Its lifeline is a socket that carries errand's orders and its own reports. EOF
//! there means that errand has died, and the supervisor then ends the tree.

mod ending;
mod forked;
#[cfg(target_os = "linux")]
mod tree;

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use errand_contract::{
    DEFAULT_PATH, Error, ErrorKind, ExecRequest, Exit, Leftovers, Outcome, Result, Signal,
};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

pub(crate) use self::ending::{Tree, adopt_orphans};
pub use self::forked::allow_tracing;
pub(crate) use self::forked::{SIDE, default_signals, set_oom_score};
use crate::descriptors::original_descriptor_limit;
use crate::setup::{Role, Setup};

/// An order to a supervisor. It is sent as one byte: a signal's number, `END_TREE` or `END_AFTER`.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    Signal(Signal),
    EndTree,
    /// Sets the timeout, from now. Eight more bytes give its milliseconds.
    EndAfter(Duration),
}

const END_TREE: u8 = 0;
const END_AFTER: u8 = u8::MAX;

/// A supervisor's reports. Each is one of these bytes, followed by the number that it describes.
mod report {
    pub const SIZE: usize = 5;
    /// The command's pid, sent just before the exec.
    pub const STARTING: u8 = 1;
    /// The errno of a failure to enter the working directory.
    pub const NO_DIRECTORY: u8 = 2;
    /// The errno of a failure in any other step, up to and including the exec.
    pub const NO_START: u8 = 3;
    /// The command's pid again, once its exec is over.
    pub const RUNNING: u8 = 6;
    /// The wait status.
    pub const ENDED: u8 = 4;
    /// The wait status, after the timeout ended the tree.
    pub const TIMED_OUT: u8 = 5;

    pub fn encode(kind: u8, number: i32) -> [u8; SIZE] {
        let [a, b, c, d] = number.to_ne_bytes();
        [kind, a, b, c, d]
    }

    pub fn decode([kind, number @ ..]: [u8; SIZE]) -> (u8, i32) {
        (kind, i32::from_ne_bytes(number))
    }
}

/// Everything that a supervisor needs. It is built before the fork, since the child of a threaded
/// program cannot allocate.
pub(crate) struct Plan {
    /// The paths at which to try the program, in order.
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    cwd: CString,
    on_terminal: bool,
    side: Option<[RawFd; 2]>,
    /// The cleaner's pipe. The supervisor holds it open, so that the cleaner waits until the tree
    /// is dead.
    hold: Option<RawFd>,
    /// The name that `ps` shows for the supervisor.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    name: &'static CStr,
    /// Whether the kernel is to kill the command first when memory runs out.
    is_expendable: bool,
    timeout: Option<Duration>,
    leftovers: Leftovers,
    /// The command's soft limit on open files, if that is not errand's.
    descriptors: Option<u64>,
}

impl Plan {
    /// `side` must stay open until the supervisor has started.
    pub(crate) fn new(
        request: &ExecRequest,
        setup: &Setup,
        side: Option<&[File; 2]>,
    ) -> Result<Self> {
        let inherited = setup.env.iter().filter(|_| !request.clear_env);
        let env: std::collections::BTreeMap<&OsStr, &OsStr> = inherited
            .map(|(name, value)| (name.as_os_str(), value.as_os_str()))
            .chain(request.env.iter().map(|(name, value)| (name.as_ref(), value.as_ref())))
            .collect();
        let program = request.argv[0].as_bytes();
        let candidates = if program.contains(&b'/') {
            vec![c_string(&[program])?]
        } else {
            let path =
                env.get(OsStr::new("PATH")).map_or(DEFAULT_PATH.as_bytes(), |p| p.as_bytes());
            path.split(|byte| *byte == b':')
                .map(|dir| c_string(&[if dir.is_empty() { b"." } else { dir }, b"/", program]))
                .collect::<Result<_>>()?
        };
        let pairs = env.iter().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()]);
        let (name, hold, is_expendable) = match &setup.role {
            // This name must not contain "errand", or `pkill errand` would kill the supervisors too.
            Role::Host { hold } => (c"cmd-super", Some(hold.as_raw_fd()), false),
            Role::Guest { has_memory_limit } => (c"errand-super", None, *has_memory_limit),
        };
        Ok(Self {
            candidates,
            argv: request.argv.iter().map(|a| c_string(&[a.as_bytes()])).collect::<Result<_>>()?,
            env: pairs.map(|pair| c_string(&pair)).collect::<Result<_>>()?,
            cwd: c_string(&[request.cwd.as_deref().unwrap_or(&setup.cwd).as_bytes()])?,
            on_terminal: request.pty.is_some(),
            side: side.map(|files| files.each_ref().map(AsRawFd::as_raw_fd)),
            hold,
            name,
            is_expendable,
            timeout: request.timeout,
            leftovers: request.leftovers,
            descriptors: original_descriptor_limit(),
        })
    }
}

fn c_string(parts: &[&[u8]]) -> Result<CString> {
    CString::new(parts.concat())
        .map_err(|_| Error::new(ErrorKind::Invalid, "a variable holds a NUL: remove it"))
}

/// Errand's handle on a supervisor. Dropping it ends the tree.
pub(crate) struct Supervisor {
    process: Child,
    lifeline: UnixStream,
    pid: i32,
}

impl Supervisor {
    /// Returns once the command runs, with `streams` as its stdin, stdout and stderr.
    pub(crate) async fn start(plan: Plan, streams: [OwnedFd; 3]) -> Result<Self> {
        let program = plan.argv[0].to_string_lossy().into_owned();
        let cwd = plan.cwd.to_string_lossy().into_owned();
        let failed = |why: io::Error| Error::io(format_args!("cannot start {program}"), &why);

        let (ours, theirs) = std::os::unix::net::UnixStream::pair().map_err(failed)?;
        ours.set_nonblocking(true).map_err(failed)?;
        let mut lifeline = UnixStream::from_std(ours).map_err(failed)?;
        let mut process = {
            let [stdin, stdout, stderr] = streams;
            let mut command = Command::new("supervisor");
            command.stdin(stdin).stdout(stdout).stderr(stderr);
            forked::take_over(&mut command, plan, theirs.as_raw_fd());
            command.spawn().map_err(failed)?
        };
        drop(theirs);

        let mut started = None;
        let error = loop {
            let mut bytes = [0; report::SIZE];
            let read = lifeline.read_exact(&mut bytes).await;
            match (read.ok().map(|_| report::decode(bytes)), started) {
                (Some((report::STARTING, pid)), _) => started = Some(pid),
                (Some((report::NO_START, errno)), _) => {
                    break failed(io::Error::from_raw_os_error(errno));
                }
                (Some((report::NO_DIRECTORY, errno)), _) => break no_directory(&cwd, errno),
                // If there is no report, the command has already killed its supervisor.
                (_, Some(pid)) => return Ok(Self { process, lifeline, pid }),
                (_, None) => break failed(io::Error::other("it was killed as it started")),
            }
        };
        tokio::spawn(async move { process.wait().await });
        Err(error)
    }

    /// The command's pid.
    pub(crate) fn pid(&self) -> u32 {
        self.pid.unsigned_abs()
    }

    pub(crate) async fn order(&self, order: Order) {
        let bytes = match order {
            Order::Signal(signal) => vec![signal.number() as u8],
            Order::EndTree => vec![END_TREE],
            Order::EndAfter(timeout) => {
                let millis = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX);
                [&[END_AFTER], &millis.to_ne_bytes()[..]].concat()
            }
        };
        let write = || self.lifeline.try_write(&bytes);
        // This fails only if the supervisor is gone, which `outcome` reports.
        let _ = self.lifeline.async_io(tokio::io::Interest::WRITABLE, write).await;
    }

    pub(crate) async fn outcome(&self) -> Outcome {
        let mut bytes = [0; report::SIZE];
        let read = || self.lifeline.try_read(&mut bytes);
        let count = self.lifeline.async_io(tokio::io::Interest::READABLE, read).await;
        if !count.is_ok_and(|count| count == report::SIZE) {
            // Something killed the supervisor, so kill what can still be found of the tree.
            Tree::of_orphan(self.pid).signal(libc::SIGKILL);
            return Outcome::new(Exit::Signal(libc::SIGKILL));
        }
        let (kind, status) = report::decode(bytes);
        let mut outcome = Outcome::new(exit_of(status));
        outcome.timed_out = kind == report::TIMED_OUT;
        outcome
    }

    /// Collects the supervisor, which exits after its last report.
    pub(crate) async fn reap(&mut self) {
        let _ = self.process.wait().await;
    }
}

/// How a process with this wait status ended.
pub(crate) fn exit_of(status: i32) -> Exit {
    if libc::WIFSIGNALED(status) {
        Exit::Signal(libc::WTERMSIG(status))
    } else {
        Exit::Code(libc::WEXITSTATUS(status))
    }
}

fn no_directory(cwd: &str, errno: i32) -> Error {
    if matches!(errno, libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG) {
        let why = format!("the working directory {cwd} is missing or is not a directory");
        return Error::new(ErrorKind::NotDirectory, why);
    }
    Error::io(format_args!("cannot enter {cwd}"), &io::Error::from_raw_os_error(errno))
}
