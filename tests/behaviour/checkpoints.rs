//! Checkpoints: what a call's result says, and the tool, the library and the commands.

mod faults;
mod fork;
mod property;
mod store;

use std::ops::Deref;
use std::path::PathBuf;

use errand::backend::{quote, random_hex};
use errand::{CancellationToken, Compact, ErrorKind, ToolResult};
use errand_fixtures::{Config, Suite, Target, scratch_dir};
use serde_json::{Value, json};

use crate::harness::{Extra, Place, SPINE, Sleeper, assert_has, on, text};

const FINGERPRINT: &str = include_str!("checkpoints/fingerprint.py");
const GIT: &str = "git -c user.name=a -c user.email=a@example.org";

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        SPINE,
        a_result_names_what_a_tool_a_command_or_a_script_changed,
        undo_keeps_later_edits_and_refuses_a_conflict,
        a_restore_leaves_alone_what_is_left_out,
        a_restore_follows_no_link,
        a_failed_script_is_rolled_back,
        the_owners_commands_work_after_the_agent_has_gone,
    );
    on!(
        suite,
        &[Target::Local],
        it_is_all_off_by_default,
        no_call_is_blamed_for_anothers_work,
        a_tree_past_the_limits_gets_a_notice_and_the_call_runs,
        git_survives_an_undo,
        a_call_that_outgrows_the_limits_is_still_reverted,
        what_became_of_a_file_that_was_left_out_is_held_on_to,
        undo_takes_whole_calls_in_order,
        undo_works_in_a_directory_that_is_gone,
        a_shell_that_leaves_the_paths_is_told_once,
        a_model_gets_a_bounded_diff_without_credentials,
        a_directory_that_became_ignored_is_restored,
        several_paths_are_held,
        hermes_settings_are_accepted,
    );
    on!(suite, &[Target::Ssh], what_was_closed_with_chmod_is_restored);
    on!(suite, &[Target::DockerBare], a_bare_target_says_what_it_lacks);
    on!(suite, &[Target::Docker], a_workspace_comes_back_after_its_container_is_lost);
    on!(suite, &[Target::Docker], root_gives_files_back_to_their_owner);
    property::add(suite);
    store::add(suite);
    fork::add(suite);
    faults::add(suite);
}

/// A place with checkpoints, in a store of its own.
struct Project {
    place: Place,
    store: PathBuf,
}

impl Deref for Project {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.place
    }
}

impl Project {
    async fn new(target: Target) -> Self {
        Self::with(target, &[]).await
    }

    async fn with(target: Target, extra: Extra<'_>) -> Self {
        Self::built(target.config().await, extra).await
    }

    async fn built(mut entries: Config, extra: Extra<'_>) -> Self {
        let state = scratch_dir(&format!("checkpoints/{}", random_hex(8)));
        // Singularity's own store stays where the other tests have it.
        entries
            .push(("terminal.scratch_dir".into(), json!(scratch_dir("state").join("singularity"))));
        entries.push(("terminal.sandbox_dir".into(), json!(state)));
        entries.push(("checkpoints.enabled".into(), json!(true)));
        Self {
            place: Place::built(entries, extra, |it| it).await,
            store: state.join("checkpoints"),
        }
    }

    async fn run(&self, command: &str) -> ToolResult {
        let result = self.ok("terminal", json!({"command": command})).await;
        assert_eq!(result["exit_code"], 0, "{result}");
        result
    }

    async fn act(&self, action: &str, id: &str) -> ToolResult {
        self.call("checkpoint", json!({"action": action, "id": id})).await
    }

    async fn create(&self) -> String {
        text(&self.ok("checkpoint", json!({"action": "create"})).await["id"]).into()
    }

    async fn fingerprint(&self) -> String {
        self.said(&format!("python3 -c {}", quote(FINGERPRINT))).await
    }

    /// The output of a script that errand's checkpoints do not see run.
    async fn said(&self, script: &str) -> String {
        String::from_utf8(self.raw(script, b"").await).expect("text")
    }

    /// The exit code, the output and the complaints of the real binary.
    async fn cli(&self, words: &[&str]) -> (i32, String, String) {
        let output = self.errand().args(words).output().await.expect("errand runs");
        let [out, err] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).expect("text"));
        (output.status.code().expect("an exit code"), out, err)
    }
}

async fn it_is_all_off_by_default(target: Target) {
    let place = Place::new(target).await;
    let result = place.ok("write_file", json!({"path": "a", "content": "1"})).await;
    assert!(result["changes"].is_null(), "{result}");
    let schemas = json!(place.tools()).to_string();
    assert!(!schemas.contains("checkpoint") && !schemas.contains("rollback"), "{schemas}");
    let script = json!({"code": "open('ran', 'w')", "rollback_on_error": true});
    assert_has(&place.call("execute_code", script).await["error"], "set checkpoints.enabled");
    assert!(place.holds("! test -e ran").await);
    assert_eq!(place.undo().await.expect_err("it is off").kind(), ErrorKind::Config);
}

async fn a_result_names_what_a_tool_a_command_or_a_script_changed(target: Target) {
    let project = Project::new(target).await;
    let written = project.ok("write_file", json!({"path": "src/a.py", "content": "1\n"})).await;
    assert_eq!(written["changes"], json!({"added": ["src/a.py"]}));
    let moved = project.run("mv src/a.py b; mkdir empty").await;
    assert_eq!(moved["changes"], json!({"added": ["b", "empty/"], "deleted": ["src/a.py"]}));
    let line = format!(
        "[added b, empty/; deleted src/a.py; checkpoint_before: {}]",
        text(&moved["checkpoint_before"])
    );
    assert_eq!(Compact::of("terminal", &moved).text, format!("[no output]\n{line}"));

    let code = "from hermes_tools import *\nprint(write_file('c', '').get('changes'))\nopen('b', 'a').write('2')\n1/0";
    let script = project.call("execute_code", json!({"code": code})).await;
    assert_eq!(script["changes"], json!({"added": ["c"], "modified": ["b"]}), "{script}");
    assert!(text(&script["output"]).starts_with("None"));
    assert!(project.run("cat b; touch b").await["changes"].is_null());

    let many = project.run("rm c; for n in $(seq 100); do : >new$n; done").await;
    assert_eq!(
        (&many["changes"]["deleted"], &many["changes"]["more"]),
        (&json!(["c"]), &json!(81))
    );
    project.restore(text(&moved["checkpoint_before"])).await.expect("it restores");
    assert_eq!(project.said("find . | sort").await, ".\n./src\n./src/a.py\n");
}

async fn no_call_is_blamed_for_anothers_work(target: Target) {
    let project = Project::new(target).await;
    let (first, second) = tokio::join!(
        project.run("touch a; until [ -e b ]; do sleep .02; done"),
        project.run("touch b; until [ -e a ]; do sleep .02; done")
    );
    for result in [first, second] {
        assert_has(&result["changes"]["uncertain"], "another call ran meanwhile");
    }
    assert_eq!(project.run("touch c").await["changes"], json!({"added": ["c"]}));

    let job =
        json!({"command": "until [ -e go ]; do sleep .02; done; touch by-job", "background": true});
    let job = project.ok("terminal", job).await;
    let beside = project.run("touch go; until [ -e by-job ]; do sleep .02; done").await;
    assert_has(&beside["changes"]["uncertain"], "a background job");
    project.ok("process", json!({"action": "wait", "session_id": job["session_id"]})).await;

    project.raw("touch by-owner", b"").await;
    let later = project.run("touch d").await;
    assert_eq!(later["changes"]["added"], json!(["d"]));
    assert_has(&later["changes"]["uncertain"], "between calls");
}

async fn a_tree_past_the_limits_gets_a_notice_and_the_call_runs(target: Target) {
    for (key, limit) in [("checkpoints.max_files", 5), ("checkpoints.max_total_size_mb", 1)] {
        let project = Project::with(target, &[(key, json!(limit))]).await;
        let small = project.create().await;
        project.raw("for n in $(seq 6); do head -c 200000 /dev/urandom >$n; done", b"").await;
        let result = project.run("touch ran").await;
        assert_has(&result["notice"], "This call has no checkpoint");
        assert_has(&result["notice"], key);
        assert_eq!(project.act("restore", &small).await["error_kind"], "too_large");
        let script = json!({"code": "open('script', 'w')", "rollback_on_error": true});
        assert_has(&project.call("execute_code", script).await["error"], "did not run");
        assert!(project.holds("test -e ran -a -e 6 -a ! -e script").await);
    }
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
    for piece in
        ["big (over checkpoints.max_file_size_mb)", "build (an ignored directory)", "data ("]
    {
        assert_has(&first["notice"], piece);
    }
    let id = project.create().await;
    let second = project
        .run("echo 2 >build/o; echo 2 >.env; echo 2 >>big; cp big grows; mkdir new; cp big new; touch new/small; mkfifo pipe")
        .await;
    assert!(!text(&second["notice"]).contains("build"), "{second}");
    let restored = project.act("restore", &id).await;
    assert_eq!(restored["changes"], json!({"modified": [".env"], "deleted": ["new/small"]}));
    assert_eq!(restored["kept"].as_array().map(Vec::len), Some(4), "{restored}");
    assert_eq!(
        project.said("cat build/o .env; cat big grows new/big | wc -c; test -p pipe").await,
        "2\n1\n60006\n"
    );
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

async fn git_survives_an_undo(target: Target) {
    let project = Project::new(target).await;
    project
        .raw(
            &format!(
                "git init -q; echo logs >.gitignore; echo 1 >a; git add .; {GIT} commit -qm one"
            ),
            b"",
        )
        .await;
    let before = project.fingerprint().await;
    let commit = format!("echo 2 >a; {GIT} commit -qam two");
    assert_eq!(project.run(&commit).await["changes"], json!({"modified": ["a", ".git/"]}));
    assert!(project.run("touch -t 200001010000 a; git status").await["changes"].is_null());
    project.undo().await.expect("the commit is undone");
    assert_eq!(project.said("git log --format=%s; git status --short").await, "one\n");
    project
        .restore(&project.checkpoints().await.expect("a list").pop().expect("one").id)
        .await
        .expect("it restores");
    assert_eq!(project.fingerprint().await, before);

    project.run(&commit).await;
    project.raw("git branch owners", b"").await;
    assert_has(&project.act("undo", "").await["error"], "changed again: .git.");
    project.raw("echo 3 >a; echo 3 >>.gitignore", b"").await;
    project.run("git add a").await;
    project.raw("git add .gitignore", b"").await;
    assert_eq!(project.act("undo", "").await["error_kind"], "changed");
    assert_eq!(project.run("git reset -q -- a").await["changes"]["modified"], json!([".git/"]));
    project.raw("touch -t 200001010000 .gitignore; git status", b"").await;
    project.undo().await.expect("a refresh of the index is no conflict");
    assert_eq!(project.said("git fsck; git status --short").await, "M  .gitignore\nM  a\n");
}

async fn a_call_that_outgrows_the_limits_is_still_reverted(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_files", json!(20))]).await;
    project.raw("mkdir src; echo 1 >src/a", b"").await;
    let result = project.run("rm -r src; mkdir deps; cd deps; touch $(seq 30)").await;
    assert_eq!(result["changes"], json!({"added": ["deps/"], "deleted": ["src/a"]}));
    assert_eq!(
        project.undo().await.expect("it is undone").kept,
        ["deps (new, in a tree that is past the limits)"]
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

async fn a_shell_that_leaves_the_paths_is_told_once(target: Target) {
    let project = Project::new(target).await;
    project.run("cd /").await;
    assert_has(&project.run("true").await["notice"], ", and not /.");
    assert!(project.run("true").await["notice"].is_null());
}

async fn a_model_gets_a_bounded_diff_without_credentials(target: Target) {
    let project = Project::with(target, &[("tool_output.max_bytes", json!(2000))]).await;
    project
        .run(
            "echo hunter2 >.env; echo 1 >a; seq 300 >b; seq 300 >c; head -c 9000 /dev/urandom >bin",
        )
        .await;
    let diff = project.act("diff", "").await;
    for piece in [
        "# Not shown: .env (it may hold",
        "bin (binary)",
        "c (no room",
        "+++ b/a\n@@ -0,0 +1,1 @@\n+1\n",
    ] {
        assert_has(&diff["diff"], piece);
    }
    assert!(!diff.to_string().contains("hunter2"));
    let code =
        "from hermes_tools import *\nprint(checkpoint('diff', path='c')['diff'].count('+++'))";
    assert_eq!(project.py(code).await, "1\n");
    assert!(project.diff(None, None).await.expect("the owner's diff").contains("+hunter2"));
}

async fn several_paths_are_held(target: Target) {
    let project =
        Project::with(target, &[("checkpoints.paths", json!(["a", "b/c", "a/in"]))]).await;
    let result = project.run("mkdir -p a/in b/c; touch a/1 a/in/2 b/c/3 b/not").await;
    assert_eq!(result["changes"], json!({"added": ["a/1", "b/c/3", "a/in/2"]}));
    let (id, before) = (project.create().await, project.fingerprint().await);
    project.run("rm -r a b/c").await;
    project.restore(&id).await.expect("it restores");
    assert_eq!(project.fingerprint().await, before);
}

async fn hermes_settings_are_accepted(_: Target) {
    let file = scratch_dir("hermes-checkpoints").join("config.yaml");
    let all = "{enabled: true, max_snapshots: 20, max_total_size_mb: 500, max_file_size_mb: 10, \
               auto_prune: true, retention_days: 7, delete_orphans: true, min_interval_hours: 24}";
    for (section, is_on) in [(all, true), ("true", true), ("false", false)] {
        std::fs::write(&file, format!("checkpoints: {section}\n")).expect("a config");
        let session = errand::Session::new(errand::Config::load(&file).expect("it loads"))
            .expect("a session");
        assert_eq!(session.warnings(), [""; 0]);
        assert_eq!(session.tools().iter().any(|tool| tool.name == "checkpoint"), is_on);
    }
}

async fn a_bare_target_says_what_it_lacks(target: Target) {
    let project = Project::new(target).await;
    assert_has(
        &project.run("touch a").await["notice"],
        "no checkpoint: checkpoints need the resident layer",
    );
    assert_eq!(project.act("create", "").await["error_kind"], "unsupported");
}

async fn the_owners_commands_work_after_the_agent_has_gone(target: Target) {
    let project = Project::new(target).await;
    project.raw("echo 1 >a", b"").await;
    let id = text(&project.run("echo 2 >a").await["checkpoint_before"]).to_owned();
    project.run("printf '\\033[2J\\n' >b").await;
    project.close().await.expect("it closes");

    let (_, listed, _) = project.cli(&["checkpoint", "list"]).await;
    assert!(
        listed.contains("after terminal: echo 2 >a\n              modified a\n")
            && listed.contains(&id),
        "{listed}"
    );
    let (_, patch, _) = project.cli(&["checkpoint", "diff", &id]).await;
    assert!(patch.contains("-1\n+2\n") && patch.contains("+\x1b[2J\n"), "{patch}");
    let on_a_terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
    let mut shown = crate::harness::errand_after(
        &format!("exec python3 -c '{on_a_terminal}' \"$0\" \"$@\""),
        &project.entries,
    );
    let shown = shown
        .args(["checkpoint", "diff"])
        .env_remove("NO_COLOR")
        .stdin(std::process::Stdio::null());
    let shown = String::from_utf8(shown.output().await.expect("it runs").stdout).expect("text");
    assert!(shown.contains("\x1b[32m+\\u{1b}[2J\x1b[0m"), "{shown:?}");

    assert!(project.cli(&["undo"]).await.1.contains("deleted b\nTo take that back: "));
    assert!(
        project.cli(&["checkpoint", "restore", &id]).await.1.starts_with("Restored: modified a\n")
    );
    assert_eq!(project.cli(&["exec", "sh", "-c", "cat *"]).await.1, "1\n");
    let (code, _, complaint) = project.cli(&["checkpoint", "restore", "../x"]).await;
    assert!(code == 1 && complaint.contains("there is no checkpoint `../x`"), "{complaint}");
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
