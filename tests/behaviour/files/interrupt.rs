//! Calls that are interrupted, or that take long, in the real binary with its one async thread.

use std::process::Stdio;

use errand_fixtures::{Suite, Target, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::{everywhere, in_places, put, run};
use crate::harness::{Place, Sleeper};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    in_places!(suite, everywhere(); an_interrupted_change_is_whole_and_its_result_is_true);
    in_places!(suite, &[Target::Local, Target::Docker];
        a_long_patch_holds_up_no_other_call_and_can_be_cancelled,
    );
}

const SIZE: usize = 12_000_000;

async fn an_interrupted_change_is_whole_and_its_result_is_true(place: &Place) {
    let content = format!("new{}", "x".repeat(SIZE));
    let write = ("write_file", json!({"path": "f", "content": content}));
    let patch = ("patch", json!({"path": "f", "old_string": "old", "new_string": "new"}));
    run(
        place,
        &format!(
            r"for word in old new; do
                {{ printf $word; head -c {SIZE} /dev/zero | tr '\0' x; }} >$word
            done; : >f; ln f hard"
        ),
    )
    .await;
    for (tool, arguments) in [write, patch] {
        // The draft is there while the content arrives, and the recovery copy during the commit.
        for ending in ["tmp", "old"] {
            run(place, "cat old >f").await;
            let mut errand = place.errand();
            errand.args(["call", tool, "-"]).stdin(Stdio::piped());
            let mut child = errand.spawn().expect("errand starts");
            let mut stdin = child.stdin.take().expect("its stdin");
            stdin.write_all(arguments.to_string().as_bytes()).await.expect("errand reads");
            drop(stdin);
            let wait = format!(
                r#"until ls .errand-*.{ending} || [ "$(head -c 3 f)" = new ]; do sleep 0.002; done"#
            );
            run(place, &wait).await;
            let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).expect("a pid");
            kill_process(pid, Signal::INT).expect("the signal is sent");
            let output = child.wait_with_output().await.expect("errand ends");
            let result: Value = serde_json::from_slice(&output.stdout).expect("a result");
            let version = if result["error"].is_null() { "new" } else { "old" };
            assert!(version == "new" || result["error_kind"] == "interrupted", "{result:.300}");
            assert!(result["files_in_doubt"].is_null(), "{result}");
            let state = run(place, &format!("cmp f {version} && cmp hard f; ls -A | xargs")).await;
            assert_eq!(state, "f hard new old\n", "{tool}, at .{ending}: {}", result["error"]);
        }
    }
    run(place, "rm f hard new old").await;
}

/// The state and the CPU time in ticks of each of errand's threads but the first.
fn helper_threads(errand: &Served) -> Vec<(String, u64)> {
    let pid = errand.child.id().expect("it runs").to_string();
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).expect("its threads").flatten();
    let describe = |task: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(task.path().join("stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        Some((fields[0].to_owned(), fields[11].parse().ok()?))
    };
    tasks.filter(|task| task.file_name() != *pid).filter_map(describe).collect()
}

async fn a_long_patch_holds_up_no_other_call_and_can_be_cancelled(place: &Place) {
    // Each hunk matches only at the last step, and each step goes over the whole file.
    let file: String = (0..500_000).map(|number| format!("say  “{number}”\n")).collect();
    let hunk = |number| format!("@@\n-say \"{number}\"\n+shout \"{number}\"\n");
    let patch = format!("*** Update File: f\n{}", (0..1000).map(hunk).collect::<String>());
    put(place, "f", &file).await;
    let (mut errand, sleeper) = (Served::start(place.errand()).await, Sleeper::new());
    let command = errand.begin("terminal", json!({"command": sleeper.to_string()})).await;
    sleeper.started(place).await;

    let patch = errand.begin("patch", json!({"mode": "patch", "patch": patch})).await;
    let is_busy = || async { helper_threads(&errand).iter().any(|(_, ticks)| *ticks > 50) };
    eventually("the patch is at work on another thread", is_busy).await;
    errand.notify("notifications/cancelled", json!({"requestId": command})).await;
    sleeper.gone(place).await;
    let page = errand.call("read_file", json!({"path": "f", "limit": 1})).await;
    assert_eq!(page["content"], "1|say  “0”");

    errand.notify("notifications/cancelled", json!({"requestId": patch})).await;
    let is_idle = || async { helper_threads(&errand).iter().all(|(state, _)| state == "S") };
    eventually("the work stops", is_idle).await;
    let small = json!({"path": "f", "old_string": "“0”", "new_string": "“none”"});
    assert_eq!(errand.call("patch", small).await["success"], true);
    assert_eq!(run(place, "head -n 2 f; rm f").await, "say  “none”\nsay  “1”\n");
}
