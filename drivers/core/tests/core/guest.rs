//! How the real guest ends, and what it withstands.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use errand_core::{
    Backend, Channel, ExecRequest, Exit, Facts, OpenRequest, Process, Result, RunDir, Transport,
    connect,
};
use errand_fixtures::{Suite, eventually, scratch_dir};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncReadExt, duplex};
use tokio_util::sync::CancellationToken;

use crate::{open, request, start, tests, transport};

/// Prints the pid of an orphan that ignores TERM, in a session of its own.
const STUBBORN: &str =
    r#"(setsid env -i /bin/sh -c 'trap "" TERM; echo $$; exec sleep 300' &); exec sleep 300"#;

pub fn add(suite: &mut Suite) {
    if !cfg!(target_os = "linux") {
        return suite.test_if(Some("the guest's tests need Linux".into()), "guest", async || {});
    }
    tests!(suite:
        closing_ends_the_tree_and_the_scratch_dir,
        the_guests_sigkill_ends_the_tree_and_the_scratch_dir,
        the_guest_survives_a_commands_sigterm,
        a_killed_supervisor_costs_only_its_command,
        leftovers_outlive_the_guest,
        the_lease_ends_a_guest_that_hears_nothing,
        a_reconnect_ends_the_old_guest_and_no_other,
        a_removed_scratch_dir_is_made_again,
        many_commands_leave_no_descriptor_and_no_zombie,
        the_relay_follows_no_planted_link,
    );
}

/// A field of `/proc/PID/stat`, counted from the state.
fn stat(pid: &str, field: usize) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(field)?.to_owned())
}

fn is_dead(pid: &str) -> bool {
    stat(pid, 0).is_none_or(|state| state == "Z")
}

fn signal(pid: &str, signal: Signal) {
    let pid = Pid::from_raw(pid.parse().expect("a pid")).expect("a pid");
    kill_process(pid, signal).expect("the test started it");
}

/// The supervisor and the guest above a process.
fn ancestors(process: &Process) -> [String; 2] {
    let mut pid = process.pid.to_string();
    ["errand-super\n", "errand-guest\n"].map(|name| {
        pid = stat(&pid, 1).expect("a parent");
        assert_eq!(std::fs::read_to_string(format!("/proc/{pid}/comm")).expect("a name"), name);
        pid.clone()
    })
}

fn has_scratch_dir(backend: &dyn Backend) -> bool {
    Path::new(&backend.facts().scratch_dir).exists()
}

async fn closing_ends_the_tree_and_the_scratch_dir() {
    let backend = open(transport(), &request()).await;
    let (process, orphan) = start(&*backend, STUBBORN).await;
    let ours = ancestors(&process);
    backend.close().await.expect("it closes");
    assert!(is_dead(&orphan) && !has_scratch_dir(&*backend));
    assert_eq!(process.control.wait().await.exit, Exit::Signal(15));
    eventually("the guest has gone", async || ours.iter().all(|pid| is_dead(pid))).await;
    backend.close().await.expect("closing twice is harmless");
}

async fn the_guests_sigkill_ends_the_tree_and_the_scratch_dir() {
    let backend = open(transport(), &request()).await;
    let (process, orphan) = start(&*backend, STUBBORN).await;
    signal(&ancestors(&process)[1], Signal::KILL);
    assert_eq!(process.control.wait().await.exit, Exit::Lost);
    assert!(backend.is_lost());
    eventually("all is gone", async || is_dead(&orphan) && !has_scratch_dir(&*backend)).await;
}

async fn the_guest_survives_a_commands_sigterm() {
    let backend = open(transport(), &request()).await;
    let (process, _) = start(&*backend, "echo; exec sleep 300").await;
    ancestors(&process).iter().for_each(|pid| signal(pid, Signal::TERM));
    assert_eq!(start(&*backend, "echo fine").await.1, "fine");
    process.control.kill_tree();
    assert_eq!(process.control.wait().await.exit, Exit::Signal(15));
}

async fn a_killed_supervisor_costs_only_its_command() {
    let backend = open(transport(), &request()).await;
    let (process, child) = start(&*backend, "setsid sleep 300 & echo $!; wait").await;
    signal(&ancestors(&process)[0], Signal::KILL);
    assert_eq!(process.control.wait().await.exit, Exit::Signal(9));
    eventually("the child is dead", async || is_dead(&child)).await;
    assert_eq!(start(&*backend, "echo fine").await.1, "fine");
}

async fn leftovers_outlive_the_guest() {
    let backend = open(transport(), &request()).await;
    let dir = scratch_dir("leftovers");
    let chatter = "until [ -e go ]; do echo tick; sleep .1; done; seq 100000 && touch done";
    let (process, _) =
        start(&*backend, &format!("cd '{}'; ({chatter}) & echo", dir.display())).await;
    process.control.wait().await;
    backend.close().await.expect("it closes");
    std::fs::write(dir.join("go"), "").expect("room");
    eventually("the leftover finishes", async || dir.join("done").exists()).await;
}

/// A network that can stop carrying bytes without closing.
#[derive(Default)]
struct Network {
    down: CancellationToken,
    held: Arc<Mutex<Vec<Channel>>>,
}

#[async_trait]
impl Transport for Network {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        let mut far = transport().spawn(argv).await?;
        let ((stdin, mut up), (mut back, stdout)) = (duplex(1 << 16), duplex(1 << 16));
        let (down, held) = (self.down.clone(), self.held.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = down.cancelled() => {}
                _ = tokio::io::copy(&mut up, &mut far.stdin) => {}
                _ = tokio::io::copy(&mut far.stdout, &mut back) => {}
            }
            let near = Channel::over_pipes(back, up, tokio::io::empty());
            held.lock().expect("no panic").extend([far, near]);
        });
        Ok(Channel::over_pipes(stdin, stdout, tokio::io::empty()))
    }

    fn describe(&self, _: &mut Facts) {}

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

async fn over_network(request: &OpenRequest) -> (Arc<dyn Backend>, Arc<Network>) {
    let network = Arc::new(Network::default());
    (connect(network.clone(), request).await.expect("it connects"), network)
}

async fn the_lease_ends_a_guest_that_hears_nothing() {
    let mut request = request();
    request.lease = Duration::from_secs(3);
    let (backend, network) = over_network(&request).await;
    let (_process, orphan) = start(&*backend, STUBBORN).await;
    // Pings alone keep it alive past the lease.
    assert_eq!(start(&*backend, "sleep 4; echo alive").await.1, "alive");
    network.down.cancel();
    eventually("all is gone", async || is_dead(&orphan) && !has_scratch_dir(&*backend)).await;
}

async fn a_reconnect_ends_the_old_guest_and_no_other() {
    let (bystander, request) = (open(transport(), &request()).await, request());
    let (old, network) = over_network(&request).await;
    let (_process, orphan) = start(&*old, STUBBORN).await;
    network.down.cancel();
    let new = open(transport(), &request).await;
    assert!(is_dead(&orphan) && !has_scratch_dir(&*old));
    for backend in [new, bystander] {
        assert_eq!(start(&*backend, "echo fine").await.1, "fine");
        assert!(has_scratch_dir(&*backend));
    }
}

async fn a_removed_scratch_dir_is_made_again() {
    let backend = open(transport(), &request()).await;
    std::fs::remove_dir_all(&backend.facts().scratch_dir).expect("it is ours");
    let mut request = ExecRequest::new(["true"]);
    request.run_dir = Some(RunDir::new(&backend.facts().scratch_dir));
    let process = backend.exec(request).await.expect("it starts");
    assert_eq!(process.control.wait().await.exit, Exit::Code(0));
    backend.close().await.expect("it closes");
    assert!(!has_scratch_dir(&*backend));
}

async fn many_commands_leave_no_descriptor_and_no_zombie() {
    let backend = open(transport(), &request()).await;
    let (process, _) = start(&*backend, "echo; exec sleep 300").await;
    let [_, guest] = ancestors(&process);
    let descriptors = || std::fs::read_dir(format!("/proc/{guest}/fd")).expect("/proc").count();
    let before = descriptors();
    for round in 0..120 {
        let mut request = ExecRequest::new([["true", "/none", "cat"][round % 3]]);
        request.side = Some("state".into());
        request.pty = (round % 2 == 0).then_some(errand_core::PtySize { rows: 24, cols: 80 });
        request.run_dir.insert(RunDir::new(&backend.facts().scratch_dir)).mailbox = true;
        drop(backend.exec(request).await);
    }
    eventually("the descriptors are back", async || descriptors() <= before).await;
    let pids = std::fs::read_dir("/proc").expect("/proc").flatten();
    let pids: Vec<_> = pids.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let supervisors = || pids.iter().filter(|pid| stat(pid, 1).as_ref() == Some(&guest)).count();
    eventually("the supervisors are collected", async || supervisors() == 1).await;
    let entries = || std::fs::read_dir(&backend.facts().scratch_dir).expect("it exists").count();
    eventually("only the stop FIFO is left", async || entries() == 1).await;
}

async fn the_relay_follows_no_planted_link() {
    let backend = open(transport(), &request()).await;
    let outside = scratch_dir("outside");
    std::fs::write(outside.join("victim"), "private").expect("room");
    let mut run_dir = RunDir::new(&backend.facts().scratch_dir);
    run_dir.mailbox = true;
    let mut request = ExecRequest::new(["sh", "-ec", include_str!("planter.sh"), "planter"]);
    request.argv.extend([run_dir.path.clone(), outside.display().to_string()]);
    request.run_dir = Some(run_dir);
    request.timeout = Some(Duration::from_secs(60));
    let mut process = backend.exec(request).await.expect("it starts");
    let mut letters = process.letters.take().expect("a mailbox");
    let mut requests = Vec::new();
    while let Some(letter) = letters.recv().await {
        requests.push(letter.request);
        let _ = letter.reply.send("answer".into());
    }
    let mut replies = String::new();
    process.stdout.read_to_string(&mut replies).await.expect("its output");
    assert_eq!(replies, "1=\n2=\n3=\n4=answer\n5=\n6=answer\n7=answer\n");
    assert_eq!(requests, ["four", "five", "six", "seven"]);
    assert_eq!(std::fs::read(outside.join("victim")).expect("it exists"), b"private");
    assert_eq!(std::fs::read_dir(outside).expect("it exists").count(), 1);
}
