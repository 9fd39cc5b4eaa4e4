//! The monitor: the process on the host that runs one sandbox.
//!
//! Each session has a connection to it, and sends it the programs to start. The monitor ends the
//! sandbox when the sessions have gone, and cleans up. Its stdin is the first session's connection.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::time::{Duration, Instant};

use errand_contract::plain_cause;
use errand_native::scratch::remove_tree;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, WaitOptions};

use super::{ABOUT, Ids, LOCK, Message, Plan, SOCKET, ids, root};

struct Monitor {
    plan: Plan,
    sessions: Vec<OwnedFd>,
    /// The sandbox's first process.
    init: Option<Pid>,
    /// How many `Run` messages have been forwarded to the first process.
    runs: u64,
    /// Whether any process besides the first may be running in the sandbox.
    has_processes: bool,
}

pub(super) fn run(ids: &Ids) -> io::Result<()> {
    let first = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let Some((Message::Plan(plan), _)) = Message::receive(&first)? else { return Ok(()) };
    let mut monitor =
        Monitor { plan: *plan, sessions: vec![first], init: None, runs: 0, has_processes: true };
    let is_new = !monitor.plan.directory.exists();
    let (lock, outcome) = match monitor.take_directory() {
        Ok(Some(lock)) => (Some(lock), monitor.serve(ids).map(|()| None)),
        Ok(None) => (None, Ok(Some(Message::Busy))),
        Err(why) => (None, Err(why)),
    };
    let last_words = outcome.unwrap_or_else(|why| Some(Message::Failed(plain_cause(&why))));
    if let Some(init) = monitor.init {
        // The kernel ends every other process of the sandbox with this one.
        let _ = rustix::process::kill_process(init, Signal::KILL);
        let _ = rustix::process::waitpid(Some(init), WaitOptions::empty());
    }
    monitor.plan.groups.iter().filter_map(|it| it.parent()).for_each(|it| _ = fs::remove_dir(it));
    if lock.is_some() && (monitor.plan.lifetime.is_none() || is_new && monitor.runs == 0) {
        let _ = remove_tree(&monitor.plan.directory);
    }
    drop(lock);
    for session in &monitor.sessions {
        last_words.iter().for_each(|message| _ = message.send(session, &[]));
    }
    Ok(())
}

impl Monitor {
    /// Enters the sandbox's directory and locks it. Returns `None` if another monitor holds the
    /// lock.
    fn take_directory(&self) -> io::Result<Option<File>> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.plan.directory)?;
        std::env::set_current_dir(&self.plan.directory)?;
        let lock = File::create(LOCK)?;
        if lock.try_lock().is_err() {
            return Ok(None);
        }
        fs::write("about.new", &self.plan.about).and_then(|()| fs::rename("about.new", ABOUT))?;
        Ok(Some(lock))
    }

    /// Returns the socket to the sandbox's first process.
    fn start(&mut self, ids: &Ids) -> io::Result<OwnedFd> {
        // Open these before entering the user namespace: the kernel checks a move between cgroups
        // against the credentials with which the file was opened.
        let open = |entry| File::options().write(true).open(entry).ok();
        let groups = Vec::from_iter(self.plan.groups.iter().filter_map(open));
        ids::enter(ids)?;
        ids::unshare(libc::CLONE_NEWPID)?;
        let (near, far) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        self.init = ids::fork()?;
        if self.init.is_none() {
            let Err(why) = root::enter(&self.plan, &groups, &far);
            let _ = Message::Failed(plain_cause(&why)).send(&far, &[]);
            std::process::exit(1);
        }
        Ok(near)
    }

    fn serve(&mut self, ids: &Ids) -> io::Result<()> {
        let init = self.start(ids)?;
        let _ = fs::remove_file(SOCKET);
        let listener = net::socket_with(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        net::bind(&listener, &SocketAddrUnix::new(SOCKET)?)?;
        net::listen(&listener, 1024)?;
        self.handle_message(&init)?;
        let pid = self.init.map_or(0, |it| it.as_raw_nonzero().get());
        let greeting = Message::Ready(pid, self.plan.fingerprint.clone());
        let _ = greeting.send(&self.sessions[0], &[]);
        let mut last_use = Instant::now();
        loop {
            let is_unused = self.sessions.is_empty() && !self.has_processes;
            let left = match self.plan.lifetime.map(Duration::from_millis) {
                None if self.sessions.is_empty() => return Ok(()),
                Some(lifetime) if is_unused => Some(lifetime.saturating_sub(last_use.elapsed())),
                _ => None,
            };
            let sockets = [&init, &listener].into_iter().chain(&self.sessions);
            let mut watched = Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::IN)));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            if rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))? == 0 {
                return Ok(());
            }
            let is_ready = Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty()));
            last_use = Instant::now();
            if is_ready[0] {
                self.handle_message(&init)?;
            }
            for index in (0..self.sessions.len()).rev().filter(|index| is_ready[index + 2]) {
                if !self.answer(index, &init) {
                    return Ok(());
                }
            }
            if is_ready[1]
                && let Ok(session) = net::accept_with(&listener, SocketFlags::CLOEXEC)
                && greeting.send(&session, &[]).is_ok()
            {
                self.sessions.push(session);
            }
        }
    }

    /// Handles one message from the first process. It is an error if that process has ended.
    fn handle_message(&mut self, init: &OwnedFd) -> io::Result<()> {
        match Message::receive(init)? {
            Some((Message::Idle(runs), _)) => self.has_processes = runs != self.runs,
            Some((Message::Failed(why), _)) => return Err(io::Error::other(why)),
            Some(_) => {}
            None => return Err(io::Error::other("its first process has ended")),
        }
        Ok(())
    }

    /// Handles one message from a session. Returns whether the sandbox should keep running.
    fn answer(&mut self, index: usize, init: &OwnedFd) -> bool {
        let (session, is_alone) = (&self.sessions[index], self.sessions.len() == 1);
        let is_idle = is_alone && !self.has_processes;
        match Message::receive(session) {
            Ok(Some((run @ Message::Run(_), streams))) => {
                if run.send(init, &Vec::from_iter(streams.iter().map(AsFd::as_fd))).is_ok() {
                    (self.runs, self.has_processes) = (self.runs + 1, true);
                }
            }
            Ok(Some((Message::Stop, _))) => return false,
            Ok(Some((Message::Retire, _))) if is_idle => return false,
            Ok(Some((Message::Ask, _))) if is_idle => drop(Message::Idle(0).send(session, &[])),
            Ok(Some(_)) => drop(Message::Busy.send(session, &[])),
            _ => drop(self.sessions.remove(index)),
        }
        true
    }
}
