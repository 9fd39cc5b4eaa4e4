//! Limits on memory and processes for an errand on this machine, in cgroups below the test's own.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use errand::backend::random_hex;

pub struct Cgroup {
    memory: PathBuf,
    pids: PathBuf,
}

impl Cgroup {
    /// It needs root and cgroup version 1. Version 2 lets no group that has processes limit a child.
    pub fn new(megabytes: u64) -> Option<Self> {
        let (own, name) = (fs::read_to_string("/proc/self/cgroup").ok()?, random_hex(8));
        let below = |controller: &str| {
            let (_, path) =
                own.lines().find_map(|line| line.split_once(&format!(":{controller}:")))?;
            Some(PathBuf::from(format!("/sys/fs/cgroup/{controller}{path}/errand-test-{name}")))
        };
        let group = Self { memory: below("memory")?, pids: below("pids")? };
        fs::create_dir(&group.memory).and_then(|()| fs::create_dir(&group.pids)).ok()?;
        fs::write(group.memory.join("memory.limit_in_bytes"), format!("{megabytes}M")).ok()?;
        Some(group)
    }

    /// A shell command that moves its shell into the group.
    pub fn entry(&self) -> String {
        format!("echo $$ >{}/cgroup.procs; echo $$ >{}", self.memory.display(), self.members())
    }

    /// The file that lists its processes.
    pub fn members(&self) -> String {
        format!("{}/cgroup.procs", self.pids.display())
    }

    pub fn limit_processes(&self, most: Option<u64>) {
        let most = most.map_or("max".into(), |most| most.to_string());
        fs::write(self.pids.join("pids.max"), most).expect("the limit is set");
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for dir in [&self.memory, &self.pids] {
            // errand's helpers end a moment after it does.
            for _ in (0..100).take_while(|_| fs::remove_dir(dir).is_err() && dir.exists()) {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
}
