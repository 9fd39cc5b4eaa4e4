//! Tells the owner's changes from the sandbox's.
//!
//! The kernel does not say who changed a file. But a process that has not run has changed nothing,
//! and the host can see that in `/proc`, whatever the sandbox claims.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

/// How the host finds a sandbox's processes.
#[derive(Clone)]
pub enum Members {
    /// The processes are this one and its descendants.
    Below(i32),
    /// The processes are listed in this `cgroup.procs`.
    Listed(PathBuf),
    /// The processes are in a virtual machine. Only those that errand started can be counted.
    Unseen,
}

impl Members {
    /// Finds a container's cgroup, given its first process and the id in the cgroup's name.
    pub fn of_container(pid: i64, id: &str) -> Self {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let files = groups.lines().filter(|line| line.contains(id)).filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            Some(PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}/cgroup.procs")))
        });
        files.into_iter().find(|file| file.exists()).map_or(Self::Unseen, Self::Listed)
    }

    fn processes(&self) -> Vec<i32> {
        let ids_in = |file: &PathBuf| {
            let text = fs::read_to_string(file).unwrap_or_default();
            Vec::from_iter(text.split_whitespace().filter_map(|id| id.parse().ok()))
        };
        match self {
            Self::Unseen => Vec::new(),
            Self::Listed(file) => ids_in(file),
            Self::Below(first) => {
                let (mut all, mut next) = (vec![*first], 0);
                while let Some(pid) = all.get(next) {
                    all.extend(threads(*pid).flat_map(|it| ids_in(&it.join("children"))));
                    next += 1;
                }
                all
            }
        }
    }
}

fn threads(pid: i32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|it| it.path())
}

/// Whether it is errand's guest, which wakes to answer pings, and changes files only on request.
fn is_a_guest(pid: &i32) -> bool {
    let read = |name| fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let line = read("cmdline");
    matches!(line.split(|byte| *byte == 0).nth(1), Some(b"serve" | b"init"))
        && read("comm") != b"errand-super\n"
}

#[derive(Default)]
pub struct Activity {
    /// The sandbox's processes, and the ids of the guests among them. The guests are noted before
    /// any command runs, so that a command cannot pose as one.
    members: OnceLock<(Members, Vec<i32>)>,
    /// How many requests that may change a file have begun, and how many have ended.
    pub begun: AtomicU64,
    pub ended: AtomicU64,
    /// A sample from before every change that is yet to be judged.
    pub earlier: Mutex<Option<u64>>,
}

impl Activity {
    pub fn attach(&self, members: Members) {
        let guests = members.processes().into_iter().filter(is_a_guest).collect();
        let _ = self.members.set((members, guests));
    }

    pub fn sees_processes(&self) -> bool {
        self.members.get().is_some_and(|it| !matches!(it.0, Members::Unseen))
    }

    /// A number that changes whenever the sandbox has run. `None` while it runs.
    pub fn sample(&self) -> Option<u64> {
        let ((members, guests), mut hasher) = (self.members.get()?, DefaultHasher::new());
        let ended = self.ended.load(SeqCst);
        (self.begun.load(SeqCst) == ended).then(|| ended.hash(&mut hasher))?;
        let processes = members.processes().into_iter().filter(|pid| !guests.contains(pid));
        for thread in processes.flat_map(threads) {
            let status = fs::read(thread.join("status")).ok()?;
            for line in status.split(|byte| *byte == b'\n') {
                if line.starts_with(b"State:\tR") || line.starts_with(b"State:\tD") {
                    return None;
                } else if line.starts_with(b"voluntary_") || line.starts_with(b"nonvoluntary_") {
                    (&thread, line).hash(&mut hasher);
                }
            }
        }
        Some(hasher.finish())
    }

    /// Whether nothing in the sandbox has run since the earlier sample. Ask after reading a file.
    pub fn has_been_idle(&self) -> bool {
        let earlier = *self.earlier.lock();
        earlier.is_some() && earlier == self.sample()
    }
}
