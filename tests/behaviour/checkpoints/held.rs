//! What a checkpoint holds, and the truth about what it does not.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use super::Project;
use crate::harness::{assert_has, on, spine, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        spine(),
        tracked_and_ignored_files_come_back,
        a_change_to_a_cache_is_named_and_never_called_reverted,
        a_rollback_of_a_large_file_is_true_only_if_it_is_back,
        a_rollback_leaves_no_stale_bytecode,
        no_change_is_missed_when_events_are_lost,
    );
    on!(
        suite,
        &[Target::Local],
        a_new_cache_is_removed_and_a_disguised_one_restored,
        tracked_and_small_files_come_first_when_not_all_fits,
        a_tree_past_max_files_is_held_in_part_and_says_so,
        a_large_file_passes_through_in_bounded_memory,
    );
    let name = "checkpoints::held::with_no_watches_left_all_is_scanned::local";
    suite.test_if(crate::faults::cannot_mount(), name, with_no_watches_left_all_is_scanned);
    let name = "checkpoints::held::a_new_mount_and_one_with_no_events_are_scanned::local";
    suite.test_if(
        crate::faults::cannot_mount(),
        name,
        a_new_mount_and_one_with_no_events_are_scanned,
    );
}

async fn tracked_and_ignored_files_come_back(target: Target) {
    let project = Project::new(target).await;
    project
        .git("git init -q; printf 'test\\ndata/\\nnode_modules\\n' >.gitignore; mkdir -p lib/test data node_modules/x
              echo c >lib/test/t.c; echo rows >data/set; echo patched >node_modules/x/i.js; echo other >node_modules/x/o.js
              git add -f .gitignore lib node_modules/x/i.js; git commit -qm one")
        .await;
    project.run("echo good >edit").await;
    let before = project.fingerprint().await;
    let result = project.run("echo >lib/test/t.c; echo >node_modules/x/i.js").await;
    assert_eq!(result["changes"], json!({"modified": ["lib/test/t.c", "node_modules/x/i.js"]}));
    assert!(project.undone().await.complete);
    project.run("git clean -fdxq data edit").await;
    assert!(project.undone().await.complete);
    assert_eq!(project.fingerprint().await, before);
}

async fn a_change_to_a_cache_is_named_and_never_called_reverted(target: Target) {
    let project = Project::new(target).await;
    project
        .raw("mkdir -p .venv/lib/site; touch .venv/pyvenv.cfg; echo .venv >.gitignore", b"")
        .await;
    assert_has(&project.run("touch good").await["notice"], "leave out: .venv (a cache)");
    let result = project.run("echo 'import os' >.venv/lib/site/x.pth").await;
    assert_eq!(result["changes"], json!({"not_held": [".venv/lib/site/x.pth"]}));
    assert_has(
        &project.act("diff", "").await["diff"],
        "# Not shown: .venv/lib/site/x.pth (not held: a cache)",
    );
    let undone = project.act("undo", "").await;
    assert_eq!((text(&undone["error_kind"]), &undone["complete"]), ("incomplete", &json!(false)));
    assert!(undone.to_string().starts_with(r#"{"error":"Not all is back"#), "{undone}");
    assert_has(&undone["kept"][0], ".venv/lib/site/x.pth");
    assert!(project.holds("test -e good").await, "it stops at the call that it cannot revert");

    project.run("touch both .venv/lib/site/x.pth").await;
    let (code, said, complaint) = project.cli(&["undo"]).await;
    assert!(
        code == 1 && said.contains("in part: deleted both") && complaint.contains("x.pth"),
        "{said}{complaint}"
    );
}

async fn a_rollback_of_a_large_file_is_true_only_if_it_is_back(target: Target) {
    for (exclude, size) in [(json!([]), "11000000"), (json!(["*.db"]), "0")] {
        let project = Project::with(target, &[("checkpoints.exclude", exclude)]).await;
        project.raw("head -c 11000000 /dev/urandom >a.db", b"").await;
        let script = json!({"code": "open('a.db', 'w').close()\n1/0", "rollback_on_error": true});
        let result = project.call("execute_code", script).await;
        assert_eq!(result["rolled_back"], size != "0", "{result}");
        assert_eq!(
            text(&result["notice"]).contains("Not rolled back: a.db"),
            size == "0",
            "{result}"
        );
        assert_eq!(project.said("wc -c <a.db").await.trim(), size);
    }
}

async fn a_rollback_leaves_no_stale_bytecode(target: Target) {
    let project = Project::new(target).await;
    project.raw("echo 'LIMIT = 15' >limits.py", b"").await;
    // This bytecode would outlive its source however long the rollback takes.
    let code = "import py_compile as c
open('limits.py', 'w').write('LIMIT = 20\\n')
c.compile('limits.py', invalidation_mode=c.PycInvalidationMode.UNCHECKED_HASH)
1/0";
    let result =
        project.call("execute_code", json!({"code": code, "rollback_on_error": true})).await;
    assert_eq!(result["rolled_back"], true, "{result}");
    let import = project
        .run("PYTHONDONTWRITEBYTECODE= python3 -c 'import limits; print(limits.LIMIT)'; ls")
        .await;
    assert_eq!(
        (text(&import["output"]), import["changes"].is_null()),
        ("15\n__pycache__\nlimits.py", true)
    );
}

/// What a watch could miss, each with what it changes.
const ELUSIVE: [(&str, &str); 5] = [
    // More events than the kernel queues come first.
    (
        "python3 -c 'import os\nfor n in range(int(open(\"/proc/sys/fs/inotify/max_queued_events\").read())): os.utime(\"x\"); os.utime(\"d/e/f\")'; echo 1 >>d/e/g",
        "d/e/g",
    ),
    ("ln x $PWD-link; echo 2 >>$PWD-link; rm $PWD-link", "x"),
    ("mv d $PWD-away; echo 3 >>$PWD-away/e/f; mv $PWD-away d", "d/e/f"),
    ("cp -a d copy; echo 4 >>copy/e/g; rm -r d; mv copy d", "d/e/g"),
    (
        "python3 -c 'import mmap; f = open(\"d/e/g\", \"r+b\"); mmap.mmap(f.fileno(), 0)[0] += 1'",
        "d/e/g",
    ),
];
const ELUSIVE_FILES: &str = "mkdir -p d/e; touch x d/e/f d/e/g";

async fn no_change_is_missed_when_events_are_lost(target: Target) {
    let project = Project::with(target, &[("checkpoints.paths", json!(["in"]))]).await;
    project.run(&format!("mkdir in; cd in; {ELUSIVE_FILES}")).await;
    for (command, path) in ELUSIVE {
        assert_eq!(project.run(command).await["changes"], json!({"modified": [path]}), "{command}");
    }
    let swap = "cd ..; cp -a in next; mv in old; mv next in; cd in";
    assert!(project.run(swap).await["changes"].is_null());
    assert_eq!(project.run("echo 5 >d/e/f").await["changes"], json!({"modified": ["d/e/f"]}));
}

/// The real binary runs in a user namespace, which has limits of its own.
async fn with_no_watches_left_all_is_scanned() {
    for limit in ["max_inotify_watches 3", "max_inotify_instances 0"] {
        let project = Project::new(Target::Local).await;
        project.raw(&format!("{ELUSIVE_FILES}; echo 0 >d/e/g"), b"").await;
        let (name, value) = limit.split_once(' ').expect("a name and a value");
        let limited = format!(
            r#"exec unshare -Ur sh -ec 'echo {value} >/proc/sys/user/{name}; exec "$0" "$@"' "$0" "$@""#
        );
        for (command, path) in [ELUSIVE[2], ELUSIVE[4], ("echo 1 >d/e/f", "d/e/f")] {
            let mut errand = crate::harness::errand_after(&limited, &project.entries);
            let output = errand
                .args(["call", "terminal", &json!({"command": command}).to_string()])
                .output()
                .await;
            let result: serde_json::Value =
                serde_json::from_slice(&output.expect("it runs").stdout).expect("JSON");
            assert_eq!(result["changes"], json!({"modified": [path]}), "{limit}: {result}");
        }
    }
}

/// A message queue's filesystem stands for NFS: errand does not count on its events.
async fn a_new_mount_and_one_with_no_events_are_scanned() {
    let project = Project::new(Target::Local).await;
    project.raw("mkdir memory queues", b"").await;
    let private = r#"exec unshare -Urmi "$0" "$@""#;
    let mut errand =
        crate::served::Served::start(crate::harness::errand_after(private, &project.entries)).await;
    let mut run = async |command| errand.call("terminal", json!({"command": command})).await;
    let mounted = run("mount -t tmpfs none memory && mount -t mqueue none queues").await;
    assert_eq!(mounted["exit_code"], 0, "{mounted}");
    assert_eq!(
        run("touch memory/a queues/b").await["changes"],
        json!({"added": ["memory/a", "queues/b"]})
    );
}

async fn a_new_cache_is_removed_and_a_disguised_one_restored(target: Target) {
    let project = Project::new(target).await;
    project.raw("mkdir src; echo 1 >src/a", b"").await;
    let before = project.fingerprint().await;
    let result = project.run("mkdir -p node_modules/x; echo 1 >node_modules/x/i.js; seq 30 >src/CACHEDIR.TAG; echo 2 >src/a").await;
    assert_eq!(result["changes"], json!({"not_held": ["node_modules/", "src/"]}));
    let after = project.fingerprint().await;
    let undone = project.undone().await;
    assert!(undone.complete, "{undone:?}");
    assert_eq!(project.fingerprint().await, before);
    project.restore(&undone.previous).await.expect("what it removed was held");
    assert_eq!(project.fingerprint().await, after);
    assert!(project.run("true").await["changes"].is_null());

    project.run("mv node_modules moved; touch other").await;
    assert_has(&json!(project.undone().await.kept[0]), "moved (it may be all that is left");
    assert!(project.holds("test -e moved/x/i.js -a ! -e other").await);
}

async fn tracked_and_small_files_come_first_when_not_all_fits(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_total_size_mb", json!(4))]).await;
    project
        .git("git init -q; head -c 3000000 /dev/zero >tracked; git add .; git commit -qm one; head -c 2000000 /dev/zero >loose; echo 1 >small")
        .await;
    assert_has(&project.run("true").await["notice"], "leave out: loose (no room");
    let result = project.run("rm tracked loose small").await;
    assert_eq!(result["changes"], json!({"not_held": ["loose"], "deleted": ["small", "tracked"]}));
    let undone = project.undone().await;
    assert!(!undone.complete && undone.kept[0].starts_with("loose (gone"), "{undone:?}");
    assert_eq!(project.said("ls").await, "small\ntracked\n");
}

async fn a_tree_past_max_files_is_held_in_part_and_says_so(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_files", json!(20))]).await;
    project.raw("mkdir src many; echo 1 >src/a; cd many; touch $(seq 30)", b"").await;
    assert_has(&project.run("true").await["notice"], "many (past checkpoints.max_files)");
    for code in ["open('src/a', 'w')\n1/0", "open('many/unseen', 'w')\n1/0"] {
        let result =
            project.call("execute_code", json!({"code": code, "rollback_on_error": true})).await;
        assert_eq!(result["rolled_back"], false, "{result}");
        assert_has(&result["notice"], "many (changes there cannot be seen");
    }
    assert_eq!(project.said("cat src/a").await, "1\n");
}

async fn a_large_file_passes_through_in_bounded_memory(target: Target) {
    let project = Project::new(target).await;
    project.raw("yes | head -c 300000000 >large", b"").await;
    let peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
    for words in [&["exec", "rm", "large"][..], &["checkpoint", "diff"], &["undo"]] {
        let mut errand = crate::harness::errand_after(
            &format!("exec python3 -c '{peak}' \"$0\" \"$@\""),
            &project.entries,
        );
        let output =
            errand.args(words).stdin(std::process::Stdio::null()).output().await.expect("it runs");
        let kilobytes: u64 =
            String::from_utf8_lossy(&output.stdout).trim().parse().expect("a number");
        assert!(
            kilobytes < 150_000 || cfg!(target_os = "macos") && kilobytes < 150_000_000,
            "{words:?} took {kilobytes} KB"
        );
    }
    assert!(project.holds("yes | head -c 300000000 | cmp - large && rm large").await);
}
