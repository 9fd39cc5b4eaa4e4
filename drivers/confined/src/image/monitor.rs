//! The connection to a sandbox's monitor, and the sandbox as a transport.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::host::detached;
use errand_core::keys::MEMORY;
use errand_core::{Channel, Delivery, Error, ErrorKind, Facts, Refusal, Result, Transport};
use errand_guest::sandbox::{GUEST, Launch, Message, Plan, SOCKET};
use parking_lot::Mutex;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::time::timeout;

use super::plan::PlannedSandbox;
use super::tools::Tools;
use crate::cgroup::Groups;
use crate::hints;
use crate::options::PIDS;
use crate::preparation::unavailable;

/// How long to wait for a monitor to answer, or to remove a sandbox's files. The monitor carries on
/// with the removal after the timeout.
const TIMEOUT: Duration = Duration::from_secs(60);
/// How long after a sandbox's streams have ended its monitor may take to say why.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[cfg(target_os = "linux")]
const FLAGS: net::SocketFlags = net::SocketFlags::CLOEXEC;
#[cfg(not(target_os = "linux"))]
const FLAGS: net::SocketFlags = net::SocketFlags::empty();

/// A connection to the host process that runs one sandbox.
pub struct Monitor {
    socket: AsyncFd<OwnedFd>,
    /// The host's id of the sandbox's first process.
    pub first_process: i32,
    pub fingerprint: String,
    /// Why the sandbox has ended, once that has been heard.
    failure: Mutex<Option<String>>,
}

impl Monitor {
    #[allow(deprecated, reason = "`AsyncFd::new` is sound for an `OwnedFd`")]
    fn over(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let (socket, fingerprint, failure) =
            (AsyncFd::new(socket)?, String::new(), Mutex::default());
        Ok(Self { socket, first_process: 0, fingerprint, failure })
    }

    /// Connects to the monitor that owns this directory, if there is one.
    pub async fn join(directory: &Path) -> Option<Self> {
        // The path of a socket may have only 107 bytes.
        let directory = File::open(directory).ok()?;
        let address =
            SocketAddrUnix::new(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()));
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).ok()?;
        let mut monitor = Self::over(socket).ok()?;
        net::connect(&monitor.socket, &address.ok()?).ok()?;
        let Message::Ready(pid, fingerprint) = monitor.next_message().await? else { return None };
        (monitor.first_process, monitor.fingerprint) = (pid, fingerprint);
        Some(monitor)
    }

    /// Starts a monitor. Returns `None` if another monitor has the sandbox's directory.
    pub async fn start(tools: &Tools, plan: Plan, groups: &Groups) -> Result<Option<Self>> {
        let plan = Message::Plan(Box::new(plan));
        let mut direct = detached(&tools.guest);
        direct.args(tools.words("run"));
        let mut ways = vec![direct];
        if !groups.properties.is_empty() {
            let mut scoped = detached("systemd-run");
            scoped.env(
                "XDG_RUNTIME_DIR",
                format!("/run/user/{}", rustix::process::getuid().as_raw()),
            );
            scoped.args(["--user", "--scope", "--quiet", "--collect"]).args(&groups.properties);
            scoped.arg("--").arg(&tools.guest).args(tools.words("run"));
            ways.insert(0, scoped);
        }
        let mut why = String::new();
        // Where systemd makes no group, the caller finds that no limit holds.
        for mut command in ways {
            let launch = || {
                let (near, far) =
                    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
                plan.send(&near, &[])?;
                let mut child = command.stdin(Stdio::from(far)).spawn()?;
                tokio::spawn(async move { child.wait().await });
                Self::over(near)
            };
            let launched = { launch }();
            drop(command);
            match launched {
                Ok(mut monitor) => match monitor.next_message().await {
                    Some(Message::Ready(pid, _)) => {
                        monitor.first_process = pid;
                        return Ok(Some(monitor));
                    }
                    Some(Message::Busy) => return Ok(None),
                    _ => {
                        why = monitor
                            .failure
                            .into_inner()
                            .unwrap_or_else(|| "its monitor has ended".into())
                    }
                },
                Err(error) => why = error.to_string(),
            }
        }
        Err(tools.failure("start the sandbox", &why))
    }

    async fn send(&self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.socket.async_io(Interest::WRITABLE, |socket| message.send(socket, descriptors)).await
    }

    /// Waits for the monitor's next message. Returns `None` once the monitor has ended.
    async fn next_message(&self) -> Option<Message> {
        let receiving = self.socket.async_io(Interest::READABLE, |socket| Message::receive(socket));
        match timeout(TIMEOUT, receiving).await.ok()?.ok()??.0 {
            Message::Failed(why) => self.failure.lock().replace(why).and(None),
            message => Some(message),
        }
    }

    pub async fn ask(&self, message: Message) -> Option<Message> {
        self.send(&message, &[]).await.ok()?;
        self.next_message().await
    }

    /// Why the sandbox has ended by itself, if it has.
    pub async fn exit_error(&self) -> Option<Error> {
        let _ = timeout(LAST_WORDS, self.next_message()).await;
        Some(unavailable(format!("the sandbox cannot start: {}", self.failure.lock().take()?)))
    }
}

#[derive(Clone)]
pub struct Sandbox {
    monitor: Arc<Monitor>,
    id: String,
    user: String,
    is_persistent: bool,
    has_egress: bool,
    /// The names of the limit settings that are in effect.
    applied: Vec<&'static str>,
    notices: Vec<String>,
}

impl Sandbox {
    pub fn new(
        monitor: Arc<Monitor>,
        planned: &PlannedSandbox,
        applied: Vec<&'static str>,
        notices: Vec<String>,
    ) -> Self {
        let PlannedSandbox { id, is_persistent, has_egress, entrypoint, .. } = planned;
        let (id, user) = (id.clone(), entrypoint.user.clone());
        Self {
            monitor,
            id,
            user,
            is_persistent: *is_persistent,
            has_egress: *has_egress,
            applied,
            notices,
        }
    }
}

#[async_trait]
impl Transport for Sandbox {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        let start = async {
            let ((input, stdin), (stdout, output), (stderr, errors)) =
                (io::pipe()?, io::pipe()?, io::pipe()?);
            let run = Message::Run(Launch { user: self.user.clone(), argv: argv.to_vec() });
            self.monitor.send(&run, &[input.as_fd(), output.as_fd(), errors.as_fd()]).await?;
            let [stdout, stderr] = [stdout, stderr].map(|it| Receiver::from_owned_fd(it.into()));
            io::Result::Ok(Channel::over_pipes(
                Sender::from_owned_fd(stdin.into())?,
                stdout?,
                stderr?,
            ))
        };
        start.await.map_err(|why| {
            Error::new(ErrorKind::Lost, format!("the sandbox does not answer: {why}"))
        })
    }

    fn as_user(&self, user: &str) -> Option<Arc<dyn Transport>> {
        Some(Arc::new(Self { user: user.into(), ..self.clone() }))
    }

    fn delivery(&self) -> Delivery {
        Delivery::Placed(GUEST.into())
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.id);
        facts.notices.extend_from_slice(&self.notices);
        facts.limits.memory = Some(MEMORY.name).filter(|it| self.applied.contains(it));
        facts.limits.processes = Some(PIDS.name).filter(|it| self.applied.contains(it));
        facts.limits.disk = Some(hints::FULL);
        facts.limits.network = (!self.has_egress).then_some(hints::OFFLINE);
        let explain = |text: &str| {
            let needs_run =
                "sudo works only with terminal.container_mode: run, which the user can set.";
            let hints =
                [("Bad system call", hints::FILTERED), ("\"no new privileges\" flag", needs_run)];
            hints.into_iter().find(|it| text.contains(it.0)).map(|it| it.1.to_owned())
        };
        facts.limits.refusal = Some(Refusal(Arc::new(explain)));
    }

    async fn can_reconnect(&self) -> Result<bool> {
        Ok(!self.is_persistent && self.monitor.ask(Message::Ask).await.is_some())
    }

    async fn close(&self) -> Result<()> {
        if self.is_persistent {
            let _ = net::shutdown(&self.monitor.socket, Shutdown::Write);
        } else {
            self.monitor.ask(Message::Stop).await;
        }
        Ok(())
    }
}
