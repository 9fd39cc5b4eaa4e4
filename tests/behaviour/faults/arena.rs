//! A target of one test's own, the faults that can strike it, and a view of it past errand.

use std::process::Stdio;
use std::time::Duration;

use errand::backend::random_hex;
use errand_fixtures::{
    Config, Proxy, Sshd, SshdOptions, Target, eventually, sandbox_name, scratch_dir,
};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::Dice;
use super::cgroup::Cgroup;
use crate::harness::{config_of, errand_after};
use crate::served::Served;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillErrand,
    /// SIGINT to errand.
    Interrupt,
    KillGuest,
    KillContainer,
    /// The server's process for this connection.
    KillSshd,
    Cut,
    /// The network stops for a moment.
    Stall,
    /// The network stops until errand has given up on it.
    Silence,
    /// The disk of the edited files and of the temp dir fills up.
    FullDisk,
    /// A command takes memory until the kernel kills it.
    OutOfMemory,
    /// The limit on processes drops to about as many as run.
    ProcessLimit,
}

pub const MEMORY_MB: u64 = 400;

enum Site {
    /// The process holds the mount namespace of the small disk.
    Host {
        _mounter: Child,
    },
    /// A throwaway Singularity container, whose directories are the host's.
    Apptainer,
    Container(String),
    Server(Box<Sshd>, Proxy),
}

pub struct Arena {
    target: Target,
    pub entries: Config,
    site: Site,
    /// What errand runs in, if its processes are on this machine.
    cgroup: Option<Cgroup>,
    /// A directory that outlasts every fault, and always has room.
    pub home: String,
    /// A filesystem of a few megabytes, which is also the target's `TMPDIR`.
    pub small_disk: String,
}

impl Arena {
    pub async fn new(target: Target) -> Self {
        let mut entries = target.config().await;
        entries.push(("terminal.auto_source_bashrc".into(), json!(false)));
        let mut small_disk = String::from("/dev/shm");
        let site = match target {
            Target::Local => {
                let mounter;
                (mounter, small_disk) = mount_small_disk().await;
                entries.push(("$TMPDIR".into(), json!(small_disk)));
                Site::Host { _mounter: mounter }
            }
            Target::Singularity => {
                let (home, tmp) = (scratch_dir("faults-home"), scratch_dir("faults-tmp"));
                let (home, tmp) = (home.display().to_string(), tmp.display().to_string());
                entries.extend([
                    ("terminal.container_persistent".into(), json!(false)),
                    ("terminal.singularity_binds".into(), json!([home, format!("{tmp}:/tmp")])),
                    ("terminal.cwd".into(), json!(home)),
                ]);
                let (site, cgroup) = (Site::Apptainer, Cgroup::new(MEMORY_MB));
                return Self { target, entries, site, cgroup, home, small_disk: tmp };
            }
            Target::Ssh | Target::SshBare => {
                let config = vec![format!("SetEnv TMPDIR={small_disk}")];
                let server = Sshd::start(SshdOptions { config, shell: None }).await;
                let memory = format!("{MEMORY_MB}m");
                run(&[
                    "docker",
                    "update",
                    "-m",
                    &memory,
                    "--memory-swap",
                    &memory,
                    server.container(),
                ])
                .await;
                let proxy = Proxy::start(server.port).await;
                entries.extend(server.config_through(&proxy));
                entries.push(("terminal.silence_seconds".into(), json!(6)));
                Site::Server(Box::new(server), proxy)
            }
            _ => {
                let name = sandbox_name(&format!("faults-{}", random_hex(6)));
                entries.push(("terminal.sandbox".into(), json!(name)));
                entries.push(("terminal.docker_env".into(), json!({"TMPDIR": small_disk})));
                entries.push(("terminal.container_memory".into(), json!(MEMORY_MB)));
                Site::Container(String::new())
            }
        };
        let session = errand::Session::new(config_of(&entries)).expect("a session");
        let facts = session.backend().await.expect("the backend opens").facts().clone();
        session.close().await.expect("it closes");
        let (site, home) = match site {
            Site::Host { .. } => (site, scratch_dir("faults").to_string_lossy().into_owned()),
            Site::Container(_) => (Site::Container(facts.id), facts.home),
            Site::Server(..) | Site::Apptainer => (site, facts.home),
        };
        entries.push(("terminal.cwd".into(), json!(home)));
        let cgroup = (target == Target::Local).then(|| Cgroup::new(MEMORY_MB)).flatten();
        Self { target, entries, site, cgroup, home, small_disk }
    }

    fn is_on_this_machine(&self) -> bool {
        matches!(self.site, Site::Host { .. } | Site::Apptainer)
    }

    pub fn faults(&self) -> Vec<Fault> {
        let mut faults = vec![Fault::KillErrand, Fault::Interrupt];
        // At the limit on processes, the sh layer cannot clean up.
        if !self.target.is_bare() && (self.cgroup.is_some() || !self.is_on_this_machine()) {
            faults.extend([Fault::OutOfMemory, Fault::ProcessLimit]);
        }
        faults.extend((self.target != Target::Singularity).then_some(Fault::FullDisk));
        match self.site {
            Site::Host { .. } => return faults,
            Site::Apptainer => {}
            Site::Container(_) => faults.push(Fault::KillContainer),
            Site::Server(..) => faults.extend([Fault::Cut, Fault::Stall]),
        }
        // A bare target has no guest, has many connections, and promises nothing of a silence.
        if !self.target.is_bare() {
            faults.push(Fault::KillGuest);
        }
        if self.target == Target::Ssh {
            faults.extend([Fault::KillSshd, Fault::Silence]);
        }
        faults
    }

    pub async fn start_errand(&self) -> Served {
        let entry = self.cgroup.as_ref().map_or(":".into(), Cgroup::entry);
        Served::start(errand_after(&entry, &self.entries)).await
    }

    /// The output of a shell script, run on the target without errand.
    pub async fn observe(&self, script: &str) -> String {
        let argv = match &self.site {
            Site::Server(server, _) => return server.run(script).await,
            Site::Container(name) => vec!["docker", "exec", name, "sh", "-c", script],
            Site::Host { .. } | Site::Apptainer => vec!["sh", "-c", script],
        };
        run(&argv).await
    }

    /// `lineage` is what `lineage.sh` printed in the session to strike.
    pub async fn strike(&self, fault: Fault, lineage: &str, dice: &mut Dice) {
        let named = |name: &'static str| lineage.lines().filter_map(move |l| l.strip_suffix(name));
        let kill = async |pid: Option<&str>| {
            let pid = pid.unwrap_or_else(|| panic!("{fault:?} has no victim in {lineage}"));
            self.observe(&format!("kill -KILL {pid}")).await;
        };
        match (fault, &self.site) {
            // The lineage has the pids of the container's namespace.
            (Fault::KillGuest, Site::Apptainer) => {
                let members = self.cgroup.as_ref().expect("a cgroup").members();
                let guest = format!("$(pgrep -x errand-guest | grep -xFf {members})");
                kill(Some(&guest)).await;
            }
            (Fault::OutOfMemory, _) => {}
            (Fault::ProcessLimit, _) => self.limit_processes(Some(1 + dice.below(24))).await,
            (Fault::KillGuest, _) => kill(named(" (errand-guest)").next()).await,
            (Fault::KillSshd, _) => kill(named(" (sshd)").next()).await,
            (Fault::KillContainer, Site::Container(name)) => {
                run(&["docker", "kill", name]).await;
            }
            (Fault::Cut, Site::Server(_, proxy)) => proxy.cut(),
            (Fault::Silence, Site::Server(_, proxy)) => proxy.stall(),
            (Fault::Stall, Site::Server(_, proxy)) => {
                proxy.stall();
                tokio::time::sleep(Duration::from_millis(dice.scaled(10))).await;
                proxy.resume();
            }
            (Fault::FullDisk, _) => {
                let (filler, spare) = (format!("{}/filler", self.small_disk), dice.scaled(18));
                let fill = format!("cat /dev/zero >{filler}; truncate -s -{spare} {filler}");
                self.observe(&fill).await;
            }
            _ => unreachable!("{fault:?} cannot strike {:?} from outside", self.target),
        }
    }

    async fn limit_processes(&self, most: Option<u64>) {
        let container = match &self.site {
            Site::Container(name) => name,
            Site::Server(server, _) => server.container(),
            _ => return self.cgroup.as_ref().expect("a cgroup").limit_processes(most),
        };
        run(&["docker", "update", "--pids-limit", &most.unwrap_or(2048).to_string(), container])
            .await;
    }

    /// Ends a fault that would last.
    pub async fn mend(&self, fault: Fault) {
        match (fault, &self.site) {
            (Fault::Silence, Site::Server(_, proxy)) => proxy.resume(),
            (Fault::ProcessLimit, _) => self.limit_processes(None).await,
            (Fault::FullDisk, _) => {
                self.observe(&format!("rm {}/filler", self.small_disk)).await;
            }
            _ => {}
        }
    }

    /// Waits until the target holds what this many idle sessions need, and nothing else.
    pub async fn settles_at(&self, sessions: usize) {
        let disk = &self.small_disk;
        let mut look = format!("find {disk}/errand-[0-9a-f]* -maxdepth 1 ! -name stop");
        // On the host, the temp dir stays for as long as any of errand's helpers does.
        if !self.is_on_this_machine() {
            let own = "errand-init|docker-init|tini|sshd|sh|sleep|ps|grep|awk";
            look += &format!("; ps -e -o comm= | grep -vxE '{own}'");
        }
        // After a command, a guest starts the next one's shell, under a supervisor.
        if sessions > 0 && !self.is_on_this_machine() && !self.target.is_bare() {
            look += " | awk '!/^(errand-super|bash)$/ || seen[$0]++'";
        }
        // Each session has a directory, and a guest or the `cat` of a bare target's lifeline.
        let wanted = sessions * if self.is_on_this_machine() { 1 } else { 2 };
        let last = &LastSeen::default();
        eventually("nothing else is left on the target", || async {
            let seen = self.observe(&look).await;
            let is_settled = seen.lines().count() == wanted;
            last.0.set(seen);
            is_settled
        })
        .await;
    }
}

#[derive(Default)]
struct LastSeen(std::cell::Cell<String>);

impl Drop for LastSeen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the target had:\n{}", self.0.take());
        }
    }
}

async fn run(argv: &[&str]) -> String {
    let output = Command::new(argv[0]).args(&argv[1..]).output().await.expect("it starts");
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!complaint.contains("Error response from daemon"), "{argv:?}: {complaint}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Mounts a tmpfs in a namespace of its own, and gives the path to it from outside.
async fn mount_small_disk() -> (Child, String) {
    let point = scratch_dir(&format!("disk-{}", random_hex(6)));
    let script = r#"mount -t tmpfs -o size=8m none "$0" && echo && exec cat"#;
    let mut command = Command::new("unshare");
    command.args(["-rm", "sh", "-c", script]).arg(&point);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut mounter = command.spawn().expect("unshare starts");
    mounter.stdout.as_mut().expect("its output").read_u8().await.expect("the disk is mounted");
    let path = format!("/proc/{}/root{}", mounter.id().expect("it runs"), point.display());
    (mounter, path)
}
