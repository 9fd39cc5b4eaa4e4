//! The keeper: the parent of a job that outlives errand. It logs the job's output, forwards its
//! input, and records how it ended.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use errand_contract::{Exit, Stderr, Stdin, plain_cause};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::log::Log;
use super::messages::{End, Order};
use super::record::{self, CLOSE_INPUT, CONTROL, INPUT, KILL, Record};
use crate::scratch::make_fifo;
use crate::streams::{self, Ends};
use crate::supervisor::{SIDE, Tree, adopt_orphans, default_signals, exit_of, set_oom_score};

/// How often the record is touched. This keeps another host that shares the home directory from
/// removing it as expired.
const TOUCH_EVERY: Duration = Duration::from_secs(3600);

pub(super) fn ignore_signals(signals: &[c_int]) {
    // SAFETY: it installs no handler.
    signals.iter().for_each(|signal| _ = unsafe { libc::signal(*signal, libc::SIG_IGN) });
}

/// Takes ownership of the inherited side channel. Call it before opening any other descriptor.
pub(super) fn side_channel() -> Vec<OwnedFd> {
    // SAFETY: nothing else in a new process owns them, and one that is closed is left out.
    unsafe {
        let is_open = |fd: &_| rustix::io::fcntl_getfd(BorrowedFd::borrow_raw(*fd)).is_ok();
        SIDE.into_iter().filter(is_open).map(|fd| OwnedFd::from_raw_fd(fd)).collect()
    }
}

/// Forks a keeper, which starts the job. The working directory must be the job's record. Returns
/// the job's pid.
pub(super) fn start(order: Order, cwd: &Path, side: Vec<OwnedFd>) -> io::Result<u32> {
    let (mut report, mut reporter) = io::pipe()?;
    // SAFETY: the helper has one thread, so its child may do anything.
    match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        0 => {
            drop(report);
            if let Err(why) = keep(order, cwd, side, &mut reporter) {
                let _ = reporter.write_all(plain_cause(&why).as_bytes());
            }
            // SAFETY: it ends the process without running exit handlers.
            unsafe { libc::_exit(0) }
        }
        _ => drop(reporter),
    }
    let mut said = [0; 4096];
    let length = report.read(&mut said)?;
    let said = String::from_utf8_lossy(&said[..length]);
    said.parse().map_err(|_| io::Error::other(if length == 0 { "its keeper died" } else { &said }))
}

/// The keeper's main function. It writes the job's pid to `reporter` once the record is complete.
fn keep(order: Order, cwd: &Path, side: Vec<OwnedFd>, reporter: &mut PipeWriter) -> io::Result<()> {
    let inherits_orphans = adopt_orphans();
    ignore_signals(&[libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGXFSZ]);
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(c"errand-keeper");
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    rustix::stdio::dup2_stderr(&nothing)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = runtime.block_on(async {
        let (keeper, pid) = Keeper::start(order, cwd, inherits_orphans)?;
        drop(side);
        let _ = reporter.write_all(pid.to_string().as_bytes());
        keeper.run().await
    })?;
    // This closes the clients' connections, which tells them that the job has ended.
    drop(runtime);
    // Processes that the job left running must not get SIGPIPE, so read and discard their output.
    ignore_signals(&[libc::SIGCHLD]);
    rustix::io::ioctl_fionbio(&output, false)?;
    io::copy(&mut File::from(output), &mut io::sink()).map(drop)
}

/// A running job, as its keeper sees it: the process tree, its output and its log.
struct Keeper {
    tree: Tree,
    began: Instant,
    deaths: Signal,
    log: Log,
    output: Arc<streams::End>,
    shared: Arc<Shared>,
}

/// What the keeper shares with the tasks that serve its clients.
struct Shared {
    logged: watch::Sender<()>,
    kill: CancellationToken,
    /// A write end of the input FIFO. While it is open, the reader sees no EOF between two writers.
    input_holder: Mutex<Option<File>>,
    is_terminal: bool,
}

impl Keeper {
    fn start(order: Order, cwd: &Path, inherits_orphans: bool) -> io::Result<(Self, i32)> {
        record::reserve_end()?;
        let (log, listener) = (Log::create()?, UnixListener::bind(CONTROL)?);
        make_fifo(&CString::new(INPUT)?)?;
        let typed = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(INPUT)?;
        let typed = streams::End::new(typed)?;
        let shared = Arc::new(Shared {
            logged: watch::Sender::new(()),
            kill: CancellationToken::new(),
            input_holder: Mutex::new(Some(File::options().write(true).open(INPUT)?)),
            is_terminal: order.size.is_some(),
        });
        let deaths = signal(SignalKind::child())?;
        let (ours, theirs) = Ends::open(order.size, Stdin::Piped, Stderr::Merged)?;
        let pid = launch(&order, cwd, theirs)?;
        // When a sandbox's memory runs out, the kernel is to kill the job and not its keeper.
        set_oom_score(b"0");
        let mut tree = Tree::of_child(pid, inherits_orphans);
        Record::new(order.about, pid).save().inspect_err(|_| tree.end(std::thread::sleep))?;
        tokio::spawn(pass_input(typed, ours.stdin));
        tokio::spawn(accept(listener, shared.clone()));
        Ok((Self { tree, began: Instant::now(), deaths, log, output: ours.stdout, shared }, pid))
    }

    /// Logs the job's output until the job ends, and records the end. Returns the output's
    /// descriptor, to which leftover processes may still write.
    async fn run(mut self) -> io::Result<OwnedFd> {
        let (mut is_open, mut data) = (true, Vec::new());
        let mut touches = tokio::time::interval(TOUCH_EVERY);
        while self.tree.status.is_none() && !self.shared.kill.is_cancelled() {
            tokio::select! {
                has_more = self.output.read(&mut data), if is_open => {
                    is_open = has_more;
                    self.add_to_log(&mut data);
                }
                _ = self.deaths.recv() => { self.tree.reap(); }
                () = self.shared.kill.cancelled() => { self.tree.reap(); }
                _ = touches.tick() => {
                    let _ = File::open(".").and_then(|dir| dir.set_modified(SystemTime::now()));
                }
            }
        }
        let killed = self.tree.status.is_none();
        if killed {
            self.tree.end(std::thread::sleep);
        }
        self.output.read_tail(&mut data).await;
        self.add_to_log(&mut data);
        let code = match exit_of(self.tree.status.unwrap_or(libc::SIGKILL)) {
            Exit::Code(code) => Some(code),
            Exit::Signal(signal) => Some(-signal),
            Exit::Lost => None,
        };
        let seconds = self.began.elapsed().as_secs_f64();
        let _ = record::save_end(&End { code, killed, seconds, printed: self.log.total });
        self.output.fd().try_clone()
    }

    fn add_to_log(&mut self, data: &mut Vec<u8>) {
        if !data.is_empty() {
            self.log.add(data);
            self.shared.logged.send_replace(());
            data.clear();
        }
    }
}

fn launch(order: &Order, cwd: &Path, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<i32> {
    let (program, arguments) = order.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let (mut command, is_terminal) = (Command::new(program), order.size.is_some());
    command.args(arguments).env_clear().envs(order.env.iter().cloned()).current_dir(cwd);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    // SAFETY: these are plain system calls.
    unsafe {
        command.pre_exec(move || {
            default_signals();
            rustix::process::setsid()?;
            if is_terminal {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            Ok(())
        });
    }
    Ok(command.spawn()?.id() as i32)
}

/// Copies the input FIFO to the job. The job does not get the FIFO itself, since opening
/// `/dev/stdin` would then hang once the input is closed.
async fn pass_input(typed: Arc<streams::End>, job: Option<Arc<streams::End>>) -> Option<()> {
    let (job, mut data) = (job?, Vec::new());
    while typed.read(&mut data).await {
        job.write_all(&data).await.ok()?;
        data.clear();
    }
    None
}

async fn accept(listener: UnixListener, shared: Arc<Shared>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => _ = tokio::spawn(serve(client, shared.clone())),
            // No descriptor is free.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Tells a client whenever the log grows, until it hangs up or its order has been carried out.
async fn serve(mut client: UnixStream, shared: Arc<Shared>) {
    let mut logged = shared.logged.subscribe();
    // The log may have grown since the client connected.
    logged.mark_changed();
    let order = loop {
        tokio::select! {
            order = client.read_u8() => break order,
            // This write may fail if earlier bytes are unread. Those will wake the client anyway.
            _ = logged.changed() => { let _ = rustix::io::write(&client, b"."); }
        }
    };
    match order {
        Ok(KILL) => {
            shared.kill.cancel();
            std::future::pending().await
        }
        Ok(CLOSE_INPUT) if !shared.is_terminal => {
            let _ = fs::remove_file(INPUT);
            shared.input_holder.lock().take();
        }
        _ => {}
    }
}
