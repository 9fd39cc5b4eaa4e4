//! Faults while the real binary takes checkpoints and restores them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use errand::backend::quote;
use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::{Value, json};

use super::FINGERPRINT;
use crate::faults::arena::{Arena, Fault};
use crate::faults::{Dice, next_call};
use crate::harness::{dial, errand, finish, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    suite.allowing(Duration::from_secs(300 + 30 * dial("ERRAND_TEST_ROUNDS", 0)), |suite| {
        on!(suite, &[Target::Docker, Target::Ssh], no_fault_loses_a_file);
        let name = "checkpoints::faults::no_fault_loses_a_file::local";
        suite.test_if(crate::faults::cannot_mount(), name, || no_fault_loses_a_file(Target::Local));
    });
}

/// Rewrites 300 files, and turns some directories into files or back.
fn version(number: u64) -> String {
    let code = format!(
        "import os, shutil
os.makedirs('project', exist_ok=True)
for n in range(30):
    top = 'project/%d' % n
    shutil.rmtree(top) if os.path.isdir(top) else os.path.exists(top) and os.unlink(top)
    names = [top] if (n + {number}) % 6 == 0 else os.makedirs(top) or ['%s/%d' % (top, i + {number} % 2) for i in range(12)]
    for name in names:
        with open(name, 'w') as file: file.write('%s {number}\\n' % name * 400)"
    );
    format!("python3 -c {}", quote(&code))
}

async fn no_fault_loses_a_file(target: Target) {
    let (seed, mut arena) = (dial("ERRAND_TEST_SEED", 1), Arena::new(target).await);
    arena.entries.extend([
        ("checkpoints.enabled".into(), json!(true)),
        ("checkpoints.paths".into(), json!([format!("{}/project", arena.home)])),
        ("checkpoints.max_snapshots".into(), json!(6)),
        ("terminal.sandbox_dir".into(), json!(scratch_dir(&format!("struck-{}", target.name())))),
    ]);
    let (arena, mut dice, mut counts) = (&arena, Dice::new(seed), BTreeMap::<_, usize>::new());
    let look = async || {
        arena
            .observe(&format!("cd {}/project && python3 -c {}", arena.home, quote(FINGERPRINT)))
            .await
    };
    let kinds =
        [Fault::KillErrand, Fault::KillGuest, Fault::KillContainer, Fault::KillSshd, Fault::Cut];
    let faults = Vec::from_iter(arena.faults().into_iter().filter(|fault| kinds.contains(fault)));
    let mut errand = arena.start_errand().await;
    next_call(&mut errand, &version(0)).await;
    for round in 0..dial("ERRAND_TEST_ROUNDS", 12) {
        let (action, fault) = (
            ["restore", "undo", "create"][round as usize % 3],
            faults[round as usize / 3 % faults.len()],
        );
        let named = format!("ERRAND_TEST_SEED={seed}, round {round}, {fault:?} during {action}");
        let lineage = next_call(&mut errand, include_str!("../faults/lineage.sh")).await;
        let (old, began) = (look().await, Instant::now());
        let id = next_call(&mut errand, &version(round + 1)).await["checkpoint_before"].take();
        if action == "create" {
            arena
                .observe(&format!(
                    "cd {} && {}; chown -R --reference=. project",
                    arena.home,
                    version(round + 100)
                ))
                .await;
        }
        let (new, span) = (look().await, began.elapsed());

        let request =
            json!({"action": action, "id": if action == "restore" { &id } else { &Value::Null }});
        let number = errand.begin("checkpoint", request.clone()).await;
        tokio::time::sleep(span * dice.below(100) as u32 / 300).await;
        if fault == Fault::KillErrand {
            errand.child.kill().await.expect("errand dies");
            errand = arena.start_errand().await;
        } else {
            arena.strike(fault, text(&lineage["output"]), &mut dice).await;
            while errand.next().await["id"] != number {}
        }
        // This takes no checkpoint. The first try may find the backend gone.
        for _ in 0..3 {
            errand.call("read_file", json!({"path": "/etc/passwd"})).await;
        }
        arena.settles_at(1).await;

        let found = look().await;
        let known = BTreeSet::from_iter(old.lines().chain(new.lines()));
        let is_whole = |line: &str| {
            known.contains(line)
                || line.ends_with("0o40700")
                || line.contains(".errand-restore.tmp")
        };
        assert!(found.lines().all(is_whole), "{named}: a file is neither old nor new: {found}");
        *counts
            .entry(if found == old {
                "done"
            } else if found == new {
                "unchanged"
            } else {
                "half done"
            })
            .or_default() += 1;
        if action == "restore" && found != new && dice.below(2) == 0 {
            act(&mut errand, json!({"action": "undo"}), &named).await;
            assert_eq!(look().await, new, "{named}: it was not reversed");
        }
        if action == "create" {
            // The last changes are not the session's, so only the owner can restore past them.
            let previous = restore_as_owner(arena, text(&id), &named).await;
            assert_eq!(look().await, old, "{named}: it was not restored");
            restore_as_owner(arena, &previous, &named).await;
            assert_eq!(look().await, new, "{named}: the newest files were not held");
            continue;
        }
        let finish = if action == "undo" && found != old {
            request
        } else {
            json!({"action": "restore", "id": id})
        };
        act(&mut errand, finish, &named).await;
        assert_eq!(look().await, old, "{named}: it was not finished");
    }
    println!("{}: ERRAND_TEST_SEED={seed}: {counts:?}", target.name());
}

async fn act(errand: &mut Served, arguments: Value, named: &str) {
    let result = errand.call("checkpoint", arguments).await;
    assert!(result["error"].is_null(), "{named}: {result}");
}

/// Returns the checkpoint that takes it back.
async fn restore_as_owner(arena: &Arena, id: &str, named: &str) -> String {
    let (code, said, complaint) =
        finish(errand(&arena.entries), &["checkpoint", "restore", id], "").await;
    assert_eq!(code, 0, "{named}: {complaint}");
    said.split_whitespace().last().expect("an id").into()
}
