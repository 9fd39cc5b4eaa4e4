//! Faults at random moments, while the real binary runs commands, scripts and edits.
//!
//! A round starts a job and keeps four kinds of call in flight (`work`), strikes one fault
//! (`arena`), recovers, and then checks the target from outside errand.

pub mod arena;
mod cgroup;
mod work;

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use errand_fixtures::{Suite, Target, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use self::arena::{Arena, Fault, MEMORY_MB};
use self::cgroup::Cgroup;
use self::work::Work;
use crate::harness::{EVERY_BARE, Sleeper, dial, on, text};
use crate::served::Served;

/// A round that takes longer has hung.
const HANG: Duration = Duration::from_secs(240);

/// A call that finds the backend gone may be followed by one that finds it not yet back.
const ATTEMPTS: usize = 3;

/// With no number given, there is one round for each of a target's faults.
fn rounds(usual: u64) -> u64 {
    dial("ERRAND_TEST_ROUNDS", usual)
}

pub fn add(suite: &mut Suite) {
    suite.allowing(Duration::from_secs(300 + 60 * rounds(0)), |suite| {
        let name = "faults::no_fault_hangs_replays_or_damages::local";
        suite.test_if(cannot_mount(), name, || no_fault_hangs_replays_or_damages(Target::Local));
        let no_cgroup =
            || Cgroup::new(MEMORY_MB).is_none().then(|| "cgroups of version 1, and root".into());
        let missing = Target::Singularity.missing().or_else(no_cgroup);
        let name = "faults::no_fault_hangs_replays_or_damages::singularity";
        suite.test_if(missing, name, || no_fault_hangs_replays_or_damages(Target::Singularity));
        let remote = [&[Target::Docker, Target::Ssh], EVERY_BARE].concat();
        on!(suite, &remote, no_fault_hangs_replays_or_damages);
    });
}

pub fn cannot_mount() -> Option<String> {
    let can_mount = Command::new("unshare").args(["-rm", "true"]).output();
    (!can_mount.is_ok_and(|output| output.status.success()))
        .then(|| "mounts: `unshare -rm` does not work".into())
}

/// SplitMix64, so that a seed means the same rounds in every version.
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % limit
    }

    /// A number below two to the power of `bits`, as likely to be small as large.
    pub fn scaled(&mut self, bits: u64) -> u64 {
        let limit = 2 << self.below(bits);
        self.below(limit)
    }
}

/// How often each thing happened, for the summary.
type Counts = BTreeMap<String, usize>;

async fn no_fault_hangs_replays_or_damages(target: Target) {
    let seed = dial("ERRAND_TEST_SEED", 1);
    let arena = Arena::new(target).await;
    let (faults, mut dice, mut counts) = (arena.faults(), Dice(seed), Counts::new());
    let mut errand = arena.start_errand().await;
    let rounds = rounds(faults.len() as u64);
    for (number, &fault) in (0..rounds).zip(faults.iter().cycle()) {
        let name = format!("{}, ERRAND_TEST_SEED={seed}, round {number}, {fault:?}", target.name());
        let _named = NameOnPanic(name);
        let dice = Dice(dice.below(u64::MAX));
        let round = round(&arena, &mut errand, fault, dice, &mut counts);
        timeout(HANG, round).await.expect("the round does not hang");
        *counts.entry(format!("{fault:?}")).or_default() += 1;
    }
    errand.child.kill().await.expect("errand dies");
    arena.settles_at(0).await;
    println!("{}: ERRAND_TEST_SEED={seed}, {rounds} rounds: {counts:?}", target.name());
}

struct NameOnPanic(String);

impl Drop for NameOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("that was in {}", self.0);
        }
    }
}

async fn round(
    arena: &Arena,
    errand: &mut Served,
    fault: Fault,
    mut dice: Dice,
    counts: &mut Counts,
) {
    let dir = if fault == Fault::FullDisk { &arena.small_disk } else { &arena.home };
    let mut work = Work::new(arena, dir, fault, Dice(dice.below(u64::MAX)));
    let prepare = format!("{}\n{}", work.preparation(), include_str!("faults/lineage.sh"));
    let lineage = next_call(errand, &prepare).await;
    let sleeper = Sleeper::new();
    let command = format!("trap '' TERM; setsid {sleeper} & echo up; wait");
    let job = errand.call("terminal", json!({"command": command, "background": true})).await;
    let on_job = |action| json!({"action": action, "session_id": job["session_id"]});
    let mut until_up = on_job("wait");
    until_up["pattern"] = "up".into();
    assert_eq!(errand.call("process", until_up).await["status"], "matched", "{job}");

    for _ in 0..dice.below(12) {
        work.step(errand).await;
    }
    work.begin(errand).await;
    let delay = Duration::from_micros(dice.scaled(16));
    let ends_errand = matches!(fault, Fault::KillErrand | Fault::Interrupt);
    if ends_errand {
        sleep(delay).await;
        let pid = errand.child.id().and_then(|id| Pid::from_raw(id as i32)).expect("a pid");
        let signal = if fault == Fault::Interrupt { Signal::INT } else { Signal::KILL };
        kill_process(pid, signal).expect("errand still runs");
        let status = errand.child.wait().await.expect("errand ends");
        assert_eq!(status.success(), fault == Fault::Interrupt);
        work.abandon();
        *errand = arena.start_errand().await;
    } else {
        if fault == Fault::OutOfMemory {
            work.begin_hog(errand).await;
        }
        let struck = std::cell::Cell::new(false);
        let strike = async {
            sleep(delay).await;
            arena.strike(fault, text(&lineage["output"]), &mut dice).await;
            struck.set(true);
        };
        let go_on = async {
            while !struck.get() || work.hog_runs() {
                work.step(errand).await;
            }
        };
        tokio::join!(strike, go_on);
        // Each call into a silent network would only wait out the same timeout again.
        for _ in 0..if fault == Fault::Silence { 0 } else { 8 } {
            work.step(errand).await;
        }
        work.finish(errand).await;
        arena.mend(fault).await;
    }

    next_call(errand, "true").await;
    if matches!(fault, Fault::FullDisk | Fault::Stall | Fault::OutOfMemory | Fault::ProcessLimit) {
        // Only these leave the job running.
        let killed = errand.call("process", on_job("kill")).await;
        assert_eq!(killed["status"], "killed", "{killed}");
    } else if !ends_errand {
        let ended = errand.call("process", on_job("wait")).await;
        assert_eq!(ended["completion_reason"], "lost", "{ended}");
        next_call(errand, "true").await;
    }
    let runs = format!("pgrep -fx '{sleeper}' || true");
    eventually("the job ends", || async { arena.observe(&runs).await.is_empty() }).await;
    arena.settles_at(1).await;
    work.verify(arena, counts).await;
}

/// Runs a command that may be repeated. An attempt that fails must say why.
pub async fn next_call(errand: &mut Served, command: &str) -> Value {
    let mut failures = Vec::new();
    while failures.len() < ATTEMPTS {
        let result = errand.call("terminal", json!({"command": command})).await;
        if result["error"].is_null() {
            assert_eq!(result["exit_code"], 0, "{result}");
            return result;
        }
        let kind = text(&result["error_kind"]);
        assert!(matches!(kind, "backend_lost" | "backend_unavailable"), "{result}");
        failures.push(result);
    }
    panic!("errand did not recover: {failures:?}");
}
