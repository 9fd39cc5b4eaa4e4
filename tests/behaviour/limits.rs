//! At a limit of the target, the result names the limit and the session lives.

use errand_fixtures::{Suite, Target, eventually};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Place, Sleeper, assert_has, errand_after, on, text};
use crate::served::Served;

const DOCKER: &[Target] = &[Target::Docker, Target::DockerBare];

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Docker],
        the_default_limits_allow_128_commands_at_once,
        a_paused_throwaway_container_is_found_again
    );
    on!(suite, DOCKER, the_memory_limit_is_named_and_the_sandbox_lives);
    on!(
        suite,
        &[Target::Docker, Target::DockerBare, Target::Busybox, Target::BusyboxBare],
        at_the_process_limit_it_is_named_and_a_job_can_be_killed
    );
    on!(suite, &[Target::Local, Target::Docker], a_kill_for_another_reason_is_not_blamed_on_memory);
    on!(
        suite,
        &[Target::Local],
        errand_raises_its_own_limit_on_open_files_and_not_its_commands,
        a_hard_limit_on_open_files_is_named
    );
    on!(
        suite,
        &[Target::Docker, Target::Singularity, Target::Kubernetes],
        a_throwaway_sandbox_keeps_its_files_when_the_guest_dies
    );
}

async fn throwaway(target: Target, limits: &[(&str, Value)]) -> Place {
    Place::with(target, &[limits, &[("terminal.container_persistent", json!(false))]].concat())
        .await
}

async fn docker(verb: &str, container: &str) {
    let output = tokio::process::Command::new("docker").args([verb, container]).output().await;
    assert!(output.as_ref().is_ok_and(|output| output.status.success()), "{output:?}");
}

async fn the_default_limits_allow_128_commands_at_once(target: Target) {
    let place = throwaway(target, &[]).await;
    let command = "touch $$; until set -- *; [ $# -ge 128 ]; do sleep 1; done";
    join_all((0..128).map(|_| place.sh(command))).await;
    place.close().await.expect("it closes");
}

async fn the_memory_limit_is_named_and_the_sandbox_lives(target: Target) {
    let place = throwaway(target, &[("terminal.container_memory", json!(100))]).await;
    place.sh("echo kept >mark").await;
    let script = place.call("execute_code", json!({"code": "bytearray(10**9)"})).await;
    assert_has(
        &script["error"],
        "lack of memory. Use less memory, or raise terminal.container_memory",
    );
    let command = place.ok("terminal", json!({"command": "python3 -c 'bytearray(10**9)'"})).await;
    assert_has(&command["notice"], "terminal.container_memory");

    let fill = json!({"command": "head -c 200000000 /dev/zero >/workspace/big"});
    assert_has(&place.ok("terminal", fill).await["notice"], "terminal.container_memory");
    let write = json!({"path": "/workspace/more", "content": "x".repeat(100_000)});
    assert_has(&place.call("write_file", write).await["error"], "terminal.container_memory");
    assert_eq!(place.sh("rm /workspace/big; cat mark").await, "kept");
    place.close().await.expect("it closes");
}

async fn a_kill_for_another_reason_is_not_blamed_on_memory(target: Target) {
    let place = throwaway(target, &[]).await;
    // The first kill takes note of those that this machine's cgroup has had before.
    let kill = || place.ok("terminal", json!({"command": "kill -KILL $$"}));
    kill().await;
    eventually("memory is not blamed", async || !kill().await.to_string().contains("memory")).await;
    place.close().await.expect("it closes");
}

async fn at_the_process_limit_it_is_named_and_a_job_can_be_killed(target: Target) {
    let place = throwaway(target, &[("terminal.docker_pids_limit", json!(64))]).await;
    let (victim, filler) = (Sleeper::new(), Sleeper::new());
    let job = async |command: String| {
        let job = place.ok("terminal", json!({"command": command, "background": true})).await;
        job["session_id"].clone()
    };
    let victim_job = job(format!("setsid {victim} & wait")).await;
    victim.started(&place).await;
    // A shell that cannot fork exits, but for `command eval`.
    let fill = format!("while command eval '{filler} &'; do :; done 2>/dev/null; echo full; wait");
    let filler_job = job(format!("exec sh -c \"{fill}\"")).await;
    let wait = json!({"action": "wait", "session_id": filler_job, "pattern": "full"});
    assert_eq!(place.ok("process", wait).await["status"], "matched");

    // One process of the command may fit where another has just ended.
    for refused in join_all((0..4).map(|_| {
        place
            .call("terminal", json!({"command": "exec sh -c 'ls | cat | cat | cat | cat'"}))
            .into_future()
    }))
    .await
    {
        if refused.is_error() {
            assert_has(&refused["error"], "Nothing ran. The limit on processes");
        }
        assert!(refused.to_string().contains("terminal.docker_pids_limit"), "{refused}");
    }
    for id in [victim_job, filler_job] {
        let killed = place.ok("process", json!({"action": "kill", "session_id": id})).await;
        assert_eq!(killed["status"], "killed", "{killed}");
    }
    assert!(!victim.runs(&place).await && !filler.runs(&place).await);
    assert_eq!(place.sh("echo on").await, "on");
    place.close().await.expect("it closes");
}

/// `errand mcp` under these arguments of `ulimit`.
async fn limited(place: &Place, limit: &str) -> Served {
    Served::start(errand_after(&format!("ulimit {limit}"), &place.entries)).await
}

async fn errand_raises_its_own_limit_on_open_files_and_not_its_commands(target: Target) {
    let mut errand = limited(&Place::new(target).await, "-S -n 256").await;
    for _ in 0..64 {
        let job = errand.call("terminal", json!({"command": "read x", "background": true})).await;
        assert_eq!(job["error"], Value::Null);
    }
    assert_eq!(errand.call("terminal", json!({"command": "ulimit -n"})).await["output"], "256");
}

async fn a_hard_limit_on_open_files_is_named(target: Target) {
    let mut errand = limited(&Place::new(target).await, "-n 64").await;
    let mut jobs = Vec::new();
    let refused = loop {
        let job = errand.call("terminal", json!({"command": "read x", "background": true})).await;
        if !job["error"].is_null() {
            break job;
        }
        jobs.push(job["session_id"].clone());
    };
    assert_has(&refused["error"], "Nothing ran. The limit on open files is reached");
    for id in jobs {
        errand.call("process", json!({"action": "kill", "session_id": id})).await;
    }
    assert_eq!(errand.call("terminal", json!({"command": "echo on"})).await["output"], "on");
}

async fn a_paused_throwaway_container_is_found_again(target: Target) {
    let place = throwaway(target, &[("terminal.silence_seconds", json!(3))]).await;
    place.sh("echo kept >mark").await;
    let container = place.backend().await.expect("it is open").facts().id.clone();
    docker("pause", &container).await;
    let lost = place.call("terminal", json!({"command": "true"})).await;
    let refused = place.call("terminal", json!({"command": "true"})).await;
    docker("unpause", &container).await;
    assert_eq!(lost["error_kind"], "backend_lost");
    assert_has(&refused["error"], "docker unpause");
    let again = place.ok("terminal", json!({"command": "cat mark"})).await;
    assert_eq!(again["output"], "kept");
    assert_has(&again["notice"], "the sandbox's files");
    place.close().await.expect("it closes");
    let inspect = tokio::process::Command::new("docker").args(["inspect", &container]).output();
    assert!(!inspect.await.expect("docker runs").status.success(), "the container is left");
}

async fn a_throwaway_sandbox_keeps_its_files_when_the_guest_dies(target: Target) {
    let place = throwaway(target, &[]).await;
    let lineage =
        place.sh(&format!("echo kept >mark\n{}", include_str!("faults/lineage.sh"))).await;
    let guest = lineage.lines().find_map(|line| line.strip_suffix(" (errand-guest)"));
    let kill = json!({"command": format!("kill -KILL {}; sleep 60", guest.expect("a guest"))});
    assert_eq!(place.call("terminal", kill).await["error_kind"], "backend_lost");
    let again = place.ok("terminal", json!({"command": "cat mark"})).await;
    assert_eq!(text(&again["output"]), "kept", "{again}");
    place.close().await.expect("it closes");
}
