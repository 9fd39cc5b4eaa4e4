//! Ends a process and all its descendants. A supervisor runs this after its fork, so nothing here
//! allocates.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
use super::tree::each_group;
#[cfg(target_os = "macos")]
use crate::macos::each_group;

/// The time from TERM to KILL.
const GRACE: Duration = Duration::from_secs(1);

/// How long after TERM to give up on a process that survives KILL, such as another user's.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a dying tree is checked.
const RECHECK: Duration = Duration::from_millis(25);

const MAX_GROUPS: usize = 512;

/// A session leader and its descendants.
pub(crate) struct Tree {
    leader: c_int,
    /// The leader's wait status, once this process has collected it.
    pub status: Option<c_int>,
    /// The process whose descendants the tree holds.
    root: c_int,
    /// Whether this process is a subreaper, and so adopts orphans. If not, an orphan can be found
    /// only by its session, or by a group that was seen earlier.
    inherits_orphans: bool,
    /// The process groups found so far, starting with the leader's. A 0 ends the list.
    groups: [c_int; MAX_GROUPS],
}

/// Makes this process a session leader and a subreaper, so that it adopts its orphaned descendants.
/// Returns whether the system supports subreapers.
pub(crate) fn adopt_orphans() -> bool {
    let _ = rustix::process::setsid();
    #[cfg(target_os = "linux")]
    return rustix::process::set_child_subreaper(Some(rustix::process::getpid())).is_ok();
    #[cfg(not(target_os = "linux"))]
    false
}

impl Tree {
    /// The tree of this process's only child. `inherits_orphans` comes from [`adopt_orphans`].
    pub(crate) fn of_child(leader: c_int, inherits_orphans: bool) -> Self {
        let root = rustix::process::getpid().as_raw_pid();
        Self { root, inherits_orphans, ..Self::of_orphan(leader) }
    }

    /// The tree of a process whose parent has been killed.
    pub(crate) fn of_orphan(leader: c_int) -> Self {
        let mut groups = [0; MAX_GROUPS];
        groups[0] = leader;
        Self { leader, status: None, root: leader, inherits_orphans: false, groups }
    }

    /// Collects dead children, and returns whether any child is left.
    pub(crate) fn reap(&mut self) -> bool {
        while self.root != self.leader {
            let mut found = 0;
            // SAFETY: `found` is a valid place to write.
            match unsafe { libc::waitpid(-1, &mut found, libc::WNOHANG) } {
                0 => return true,
                ..0 => break,
                dead if dead == self.leader => self.status = self.status.or(Some(found)),
                _ => {}
            }
        }
        false
    }

    /// Whether any member is known to be alive.
    pub(crate) fn lives(&mut self) -> bool {
        // SAFETY: signal 0 sends nothing.
        let lives = |group| unsafe { libc::killpg(group, 0) } == 0;
        self.reap() || !self.inherits_orphans && self.known_groups().any(lives)
    }

    /// Sends TERM, and KILL after a second. `pause` waits for at most the time that it is given.
    pub(crate) fn end(&mut self, pause: impl Fn(Duration)) {
        let began = Instant::now();
        self.signal(libc::SIGTERM);
        while self.lives() && began.elapsed() < KILL_TIMEOUT {
            if began.elapsed() >= GRACE {
                self.signal(libc::SIGKILL);
            }
            pause(RECHECK);
        }
    }

    /// Finds all of the tree's process groups first, and then signals each once. Otherwise a shell
    /// could see its child die and run its next command.
    pub(crate) fn signal(&mut self, signal: c_int) {
        let send = |group| {
            signal_group(group, signal);
            signal_group(group, libc::SIGCONT);
        };
        if self.inherits_orphans {
            self.groups[1..].fill(0);
        }
        each_group(self.root, |group| {
            match self.groups.iter_mut().find(|known| **known == group || **known == 0) {
                Some(place) => *place = group,
                None => send(group),
            }
        });
        self.known_groups().for_each(send);
    }

    fn known_groups(&self) -> impl Iterator<Item = c_int> {
        self.groups.iter().copied().take_while(|group| *group > 1)
    }
}

pub(super) fn signal_group(group: c_int, signal: c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::killpg(group, signal) };
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn each_group(_root: c_int, _visit: impl FnMut(c_int)) {}
