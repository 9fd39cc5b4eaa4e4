//! Restores, undos and rollbacks.

use errand::CancellationToken;
use errand_fixtures::{Suite, Target};
use serde_json::{Value, json};

use super::{Project, property};
use crate::harness::{Place, Sleeper, assert_has, on, spine, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        spine(),
        undo_keeps_later_edits_and_refuses_a_conflict,
        a_restore_leaves_alone_what_is_left_out,
        a_restore_follows_no_link,
        a_failed_script_is_rolled_back
    );
    on!(
        suite,
        &[Target::Local],
        a_call_that_outgrows_the_limits_is_still_reverted,
        what_became_of_a_file_that_was_left_out_is_held_on_to,
        undo_takes_whole_calls_in_order,
        undo_works_in_a_directory_that_is_gone,
        a_directory_that_became_ignored_is_restored
    );
    on!(suite, &[Target::Ssh], what_was_closed_with_chmod_is_restored);
    on!(
        suite,
        &[Target::Docker],
        a_workspace_comes_back_after_its_container_is_lost,
        root_gives_files_back_to_their_owner
    );
}

async fn undo_keeps_later_edits_and_refuses_a_conflict(target: Target) {
    let project = Project::new(target).await;
    assert_eq!(project.act("undo", "").await["error_kind"], "not_found");
    project.raw("echo 0 >a; echo 0 >b", b"").await;
    project.run("echo 1 >a").await;
    project.run("echo 2 >a; mkdir new; echo 2 >new/agent").await;
    project.run("cat a").await;
    project.raw("echo owner >b; echo owner >new/owner; echo owner >a", b"").await;

    let before = project.fingerprint().await;
    let refused = project.act("undo", "").await;
    assert_eq!(refused["error_kind"], "changed");
    assert_has(&refused["error"], "changed again: a.");
    assert_eq!(project.fingerprint().await, before);

    project.raw("echo 2 >a", b"").await;
    let undone = project.act("undo", "").await;
    assert_eq!(undone["changes"], json!({"modified": ["a"], "deleted": ["new/agent"]}));
    assert_eq!(project.said("cat a b new/*").await, "1\nowner\nowner\n");
    assert_eq!(
        project.undo().await.expect("it goes further back").undone.as_deref(),
        Some("terminal: echo 1 >a")
    );
    assert_eq!(project.said("cat a b").await, "0\nowner\n");
    project.restore(text(&undone["previous"])).await.expect("an undo is reversed");
    assert_eq!(project.said("cat a new/agent").await, "2\n2\n");
}

async fn a_restore_leaves_alone_what_is_left_out(target: Target) {
    let limits =
        [("checkpoints.max_file_size_mb", json!(0.01)), ("checkpoints.exclude", json!(["data"]))];
    let project = Project::with(target, &limits).await;
    let seed = "printf 'build/\\n.env\\n' >.gitignore; mkdir build data; echo 1 >build/o; echo 1 >.env; \
                echo 1 >grows; head -c 20000 /dev/zero >big";
    project.raw(seed, b"").await;
    let first = project.run("true").await;
    for piece in ["big (over checkpoints.max_file_size_mb)", "data (in checkpoints.exclude)"] {
        assert_has(&first["notice"], piece);
    }
    let id = project.create().await;
    let second = project
        .run("echo 2 >build/o; echo 2 >.env; echo 2 >>big; cp big grows; mkdir new; cp big new; touch new/small data/new; mkfifo pipe")
        .await;
    assert!(!text(&second["notice"]).contains("data"), "{second}");
    let restored = project.act("restore", &id).await;
    assert_eq!(
        restored["changes"],
        json!({"modified": [".env", "build/o", "grows"], "deleted": ["new/small"]})
    );
    let kept = restored["kept"].as_array().expect("a list").iter();
    let kept = Vec::from_iter(kept.filter_map(|it| text(it).split(' ').next()));
    assert_eq!(
        (kept, text(&restored["error_kind"])),
        (vec!["big", "data/new", "new/big", "pipe"], "incomplete")
    );
    assert_eq!(
        project.said("cat build/o .env grows; cat big new/big | wc -c; test -p pipe").await,
        "1\n1\n1\n40004\n"
    );
    project.restore(text(&restored["previous"])).await.expect("what it replaced was held");
    assert_eq!(project.said("wc -c <grows").await.trim(), "20002");
}

async fn a_restore_follows_no_link(target: Target) {
    let project = Project::with(target, &[("checkpoints.paths", json!(["in"]))]).await;
    project.raw("mkdir -p in/dir out; echo in >in/dir/f; echo in >in/g; echo out >out/f; echo out >out/h", b"").await;
    let (id, before) = (project.create().await, project.fingerprint().await);
    project
        .run("cd in; rm -r dir g; ln -s ../out dir; ln -s ../out/f g; ln -s ../out new; cd ..")
        .await;
    project.restore(&id).await.expect("it restores");
    assert_eq!(project.fingerprint().await, before);

    project.run("rm -r in; ln -s out in").await;
    assert_has(&project.act("restore", &id).await["error"], "is not a directory");
    let (code, _, complaint) = project.cli(&["checkpoint", "restore", &id]).await;
    assert!(code == 1 && complaint.contains("in another directory"), "{complaint}");
    assert_eq!(project.said("cat out/*").await, "out\nout\n");
}

async fn a_failed_script_is_rolled_back(target: Target) {
    let project = Project::with(target, &[("code_execution.timeout", json!(8))]).await;
    project.raw("echo 1 >a; echo 1 >b", b"").await;
    let (before, sleeper) = (project.fingerprint().await, Sleeper::new());
    let script = |ending: &str| {
        let code = format!(
            "from hermes_tools import *\nwrite_file('a', '2')\nterminal('rm b; mkdir c')\n{ending}"
        );
        project.call("execute_code", json!({"code": code, "rollback_on_error": true}))
    };
    let stop = CancellationToken::new();
    let interrupted = async {
        let call = script(&format!("terminal('{sleeper}')")).cancel_on(&stop).into_future();
        let stopping = async {
            sleeper.started(&project).await;
            stop.cancel();
        };
        tokio::join!(call, stopping).0
    };
    let mut results = vec![script("1/0").await, interrupted.await];
    if target == Target::Local {
        results.push(script("while True: terminal('sleep 1')").await);
    }
    for (result, status) in results.iter().zip(["error", "interrupted", "timeout"]) {
        assert_eq!(
            (text(&result["status"]), &result["rolled_back"]),
            (status, &json!(true)),
            "{result}"
        );
        assert_has(&result["notice"], "rolled back (added c/; modified a; deleted b)");
    }
    assert_eq!(project.fingerprint().await, before);
    assert_eq!(project.act("undo", "").await["error_kind"], "not_found");

    let closing = async {
        sleeper.started(&project).await;
        project.close().await.expect("it closes");
    };
    let (result, ()) =
        tokio::join!(script(&format!("terminal('{sleeper}')")).into_future(), closing);
    assert_eq!(result["rolled_back"], true, "{result}");
    let kept = json!({"code": "open('d', 'w')", "rollback_on_error": true}).to_string();
    let kept: Value =
        serde_json::from_str(&project.cli(&["call", "execute_code", &kept]).await.1).expect("JSON");
    assert_eq!((&kept["changes"], &kept["rolled_back"]), (&json!({"added": ["d"]}), &Value::Null));
    assert_eq!(project.cli(&["exec", "cat", "a", "b"]).await.1, "1\n1\n");
}

async fn a_call_that_outgrows_the_limits_is_still_reverted(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_files", json!(20))]).await;
    project.raw("mkdir src; echo 1 >src/a", b"").await;
    let result = project.run("rm -r src; mkdir deps; cd deps; touch $(seq 30)").await;
    assert_eq!(result["changes"], json!({"not_held": ["deps/"], "deleted": ["src/a"]}));
    assert_eq!(
        project.undo().await.expect("it is undone").kept,
        ["deps (not held: past checkpoints.max_files)"]
    );
    assert!(project.holds("test -e src/a -a -e deps/30").await);
}

async fn what_became_of_a_file_that_was_left_out_is_held_on_to(target: Target) {
    let limits =
        [("checkpoints.max_file_size_mb", json!(0.01)), ("checkpoints.max_snapshots", json!(4))];
    let project = Project::with(target, &limits).await;
    project.raw("head -c 20000 /dev/zero >big", b"").await;
    project.run("gzip big").await;
    let undone = project.undo().await.expect("it is undone");
    assert!(
        undone.kept[0].starts_with("big (gone") && undone.kept[1].contains(&undone.previous),
        "{undone:?}"
    );
    for number in 0..6 {
        project.run(&format!("touch {number}")).await;
    }
    project.restore(&undone.previous).await.expect("it has not been pruned");
    assert!(project.holds("test -e big.gz").await);
}

async fn undo_takes_whole_calls_in_order(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_snapshots", json!(6))]).await;
    for number in 0..4 {
        project.run(&format!("touch {number}")).await;
    }
    project.py("from hermes_tools import *\nid = checkpoint('create')['id']\nopen('junk', 'w')\ncheckpoint('restore', id)").await;
    let sleeper = Sleeper::new();
    let (stop, command) = (CancellationToken::new(), json!({"command": sleeper.to_string()}));
    tokio::join!(project.call("terminal", command).cancel_on(&stop).into_future(), async {
        sleeper.started(&project).await;
        assert!(project.cli(&["undo"]).await.2.contains("is still running"));
        stop.cancel();
    });
    for number in [3, 2, 1] {
        assert_eq!(
            project.undo().await.expect("it is undone").changes.to_string(),
            format!("deleted {number}")
        );
    }
}

async fn undo_works_in_a_directory_that_is_gone(target: Target) {
    let mut project = Project::new(target).await;
    project.raw("echo 1 >a", b"").await;
    project.place.entries.retain(|(name, _)| name != "terminal.cwd");
    let removal = format!(
        r#"cd {}; "$0" call terminal '{{"command": "rm -rf $PWD"}}'; export PWD"#,
        project.dir
    );
    let undone =
        crate::harness::errand_after(&removal, &project.entries).arg("undo").output().await;
    assert!(undone.expect("it runs").status.success() && project.holds("test -e a").await);
}

async fn a_directory_that_became_ignored_is_restored(target: Target) {
    let project = Project::new(target).await;
    project.raw("mkdir src; echo 1 >src/a", b"").await;
    let (id, before) = (project.create().await, project.fingerprint().await);
    project.run("echo src >.gitignore; echo 2 >src/a; echo 2 >src/b").await;
    let after = project.fingerprint().await;
    let restored = project.restore(&id).await.expect("it restores");
    assert_eq!(project.fingerprint().await, before);
    project.restore(&restored.previous).await.expect("what it removed was held");
    assert_eq!(project.fingerprint().await, after);
}

async fn what_was_closed_with_chmod_is_restored(target: Target) {
    let project = Project::new(target).await;
    project.raw("test $(id -u) != 0 && mkdir -p a/b && echo 1 >a/b/c && echo 1 >d", b"").await;
    let before = project.fingerprint().await;
    project.run("echo 2 >a/b/c; chmod 0 a/b/c a/b a d").await;
    project.undo().await.expect("it is undone");
    assert_eq!(project.fingerprint().await, before);
}

async fn a_workspace_comes_back_after_its_container_is_lost(target: Target) {
    let project = Project::with(target, &[("terminal.container_persistent", json!(false))]).await;
    project.run(&property::mutation(7, 60)).await;
    let before = project.fingerprint().await;
    let id = text(&project.run("rm -rf \"$PWD\"").await["checkpoint_before"]).to_owned();
    let backend = project.backend().await.expect("it is open");
    let mut removal = tokio::process::Command::new("docker");
    assert!(
        removal
            .args(["rm", "-fv", &backend.facts().id])
            .output()
            .await
            .expect("docker runs")
            .status
            .success()
    );
    errand_fixtures::eventually("the loss is seen", || async { backend.is_lost() }).await;
    let restored = project.act("restore", &id).await;
    assert!(!restored.is_error(), "{restored}");
    assert_eq!(project.fingerprint().await, before);
    project.close().await.expect("it closes");

    let session =
        errand::Session::new(crate::harness::config_of(&project.entries)).expect("a session");
    let next = Project {
        place: Place { session, dir: project.dir.clone(), entries: project.entries.clone() },
        store: project.store,
    };
    assert_eq!(
        next.act("list", "").await["checkpoints"],
        json!([]),
        "a model sees only its own sandbox's"
    );
    assert!(next.checkpoints().await.expect("a list").iter().any(|it| it.id == id));
    next.restore(&id).await.expect("it restores in another container");
    assert_eq!(next.fingerprint().await, before);
    next.close().await.expect("it closes");
}

async fn root_gives_files_back_to_their_owner(target: Target) {
    let project = Project::new(target).await;
    project.raw("mkdir d; echo 1 >d/a; echo 1 >b; ln -s b c; chown -hR 1234:5678 .", b"").await;
    project.run("rm -r d c; echo 2 >b").await;
    project.undo().await.expect("it is undone");
    assert_eq!(project.said("stat -c %u:%g d d/a b c | uniq").await, "1234:5678\n");
}
